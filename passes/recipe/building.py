"""Emitting stacks, accumulators and loop carries, in StableHLO where the program is in that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import arith
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import reachable_ops
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.elements import bit_width, is_float
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.dialects.stablehlo.ops import make_op
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, tensor_type
from mesh_dialect.passes.support.inlining import inline_calls, may_inline
from mesh_dialect.rules.local.tensors import TensorBuilder, index_list, static_shape
from mesh_dialect.sharding.reduction import Reduction

_Combiner = Callable[[SSAValue, SSAValue], Operation]
_COMBINERS: dict[Reduction, tuple[str, _Combiner | None, _Combiner]] = {
    Reduction.SUM: ("add", arith.AddfOp, arith.AddiOp),
    Reduction.PRODUCT: ("multiply", arith.MulfOp, arith.MuliOp),
    Reduction.MAX: ("maximum", arith.MaximumfOp, arith.MaxSIOp),
    Reduction.MIN: ("minimum", arith.MinimumfOp, arith.MinSIOp),
    Reduction.BITWISE_AND: ("and", None, arith.AndIOp),
    Reduction.BITWISE_OR: ("or", None, arith.OrIOp),
    Reduction.BITWISE_XOR: ("xor", None, arith.XOrIOp),
}
"""StableHLO's, and arith's for floats and for integers."""


def is_in_stablehlo(function: FuncOp) -> bool:
    return any(op.name.startswith("stablehlo.") for op in reachable_ops(function))


class ProgramBuilder(TensorBuilder):
    def __init__(self, block: Block, is_stablehlo: bool) -> None:
        super().__init__(block)
        self.is_stablehlo = is_stablehlo

    @contextmanager
    def before(self, place: Operation) -> Iterator[None]:
        self.location = place.location
        block = Block()
        with self.inside(block):
            yield
        Rewriter.inline_block(block, InsertPoint.before(place))

    def filled(self, number: object, shape: Sequence[int], element: Attribute) -> SSAValue:
        type_ = tensor_type(tuple(shape), element)
        contents = splat(number, type_)
        if self.is_stablehlo:
            return self.value(make_op("stablehlo.constant", [], [type_], value=contents))
        return self.value(arith.ConstantOp(contents))

    def reshape(self, value: SSAValue, shape: Sequence[int]) -> SSAValue:
        if not self.is_stablehlo or shape_of(value) == tuple(shape):
            return super().reshape(value, shape)
        type_ = tensor_type(tuple(shape), element_of(value))
        return self.value(make_op("stablehlo.reshape", [value], [type_]))

    def as_float(self, value: SSAValue, element: Attribute) -> SSAValue:
        old = element_of(value)
        if self.is_stablehlo or old == element:
            return self.convert(value, element)
        kind = arith.ExtFOp if bit_width(element) > bit_width(old) else arith.TruncFOp
        type_ = tensor_type(shape_of(value), element)
        return self.value(kind.create(operands=[value], result_types=[type_]))

    def combined(self, kind: Reduction, left: SSAValue, right: SSAValue) -> SSAValue:
        name, of_floats, of_integers = _COMBINERS[kind]
        if self.is_stablehlo:
            return self.value(make_op(f"stablehlo.{name}", [left, right], [left.type]))
        combiner = of_floats if is_float(element_of(left)) else of_integers
        assert combiner is not None
        return self.value(combiner(left, right))

    def _starts(self, index: SSAValue, rank: int, dimension: int) -> list[SSAValue]:
        zero = self.filled(0, (), element_of(index))
        return [index if d == dimension else zero for d in range(rank)]

    def row(self, stack: SSAValue, index: SSAValue, dimension: int = 0) -> SSAValue:
        """Without that dimension. `index` is an `index`, or a scalar of StableHLO."""
        sizes = static_shape(stack)
        sizes[dimension] = 1
        if is_tensor(index):
            operands = [stack, *self._starts(index, len(sizes), dimension)]
            types = [tensor_type(tuple(sizes), element_of(stack))]
            op = make_op("stablehlo.dynamic_slice", operands, types, slice_sizes=index_list(sizes))
            piece = self.value(op)
        else:
            piece = self.slice(stack, {dimension: (index, 1)})
        return self.reshape(piece, sizes[:dimension] + sizes[dimension + 1 :])

    def with_row(
        self, stack: SSAValue, index: SSAValue, row: SSAValue, dimension: int = 0
    ) -> SSAValue:
        sizes = static_shape(stack)
        sizes[dimension] = 1
        piece = self.reshape(row, sizes)
        if not is_tensor(index):
            return self.insert(piece, stack, {dimension: index})
        operands = [stack, piece, *self._starts(index, len(sizes), dimension)]
        return self.value(make_op("stablehlo.dynamic_update_slice", operands, [stack.type]))


def inline_where(block: Block, should: Callable[[Operation], bool]) -> None:
    """The calls in `block`, and then those that their callees bring. None may be recursive."""
    while calls := [op for op in ops_of(block) if may_inline(op) and should(op)]:
        inline_calls(calls)
