"""Sums of floats of 8 bits or fewer are formed in f32, and rounded once.

One device keeps such a sum in a wide register. Split over devices, each part would be rounded to
the narrow type, where 512 - 480 is NaN. A partial value never passes a narrowing conversion, so
after this rewrite the parts are reduced as f32. Products of many elements are treated alike.

    %y = dot(%a, %b) : f8    ->    %wide = dot(%a, %b) : f32
                                   %y = convert(%wide) : f8
"""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.descriptions.arithmetic import Contraction, Reduce, Window
from mesh_dialect.descriptions.movement import Scatter
from mesh_dialect.descriptions.registry import applies, describe
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.elements import is_tiny_float
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured
from mesh_dialect.dialects.shortcuts import all_ops, clone
from mesh_dialect.ir.manual import add_manual_axes, manual_axes
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of, tensor_type
from mesh_dialect.rules.linalg.body import combiner, combiner_kind
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.rules.reductions import body_kinds
from mesh_dialect.rules.registry import has_users_rule, rule_for
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.solver.call_graph import CallGraph

_ROUNDING = {Reduction.SUM, Reduction.PRODUCT}


def _is_tiny(value: SSAValue) -> bool:
    return is_tiny_float(element_of(value))


def _type_with(value: SSAValue, element: Attribute) -> Any:
    return tensor_type(shape_of(value), element) if is_tensor(value) else element


def _filling(value: SSAValue) -> Any:
    """The number that fills a constant, a broadcast of one, or the like. Otherwise None."""
    if not isinstance(value, OpResult) or not is_tensor(value) or is_dynamic([value]):
        return None
    rule = rule_for(value.op, Evaluator())
    if rule is None:
        return None
    if rule.repeats is None or not is_tensor(source := value.op.operands[rule.repeats]):
        return rule.splat
    return _filling(source) if element_of(source) == element_of(value) else None


def _rounds(kinds: Block | Reduction | None) -> bool:
    return not _ROUNDING.isdisjoint(body_kinds(kinds) if isinstance(kinds, Block) else [kinds])


class _Widener(TensorBuilder):
    """Builds the wide form of `op`, with conversions in the dialect that its back ends expect."""

    def __init__(self, op: Operation) -> None:
        super().__init__(Block())
        self.op = op
        self.location = op.location
        self.is_stablehlo = op.name.startswith(("stablehlo.", "chlo."))

    def widened(self, value: SSAValue) -> SSAValue:
        if not _is_tiny(value):
            return value
        wide = _type_with(value, f32)
        # The solver knows a splat's value, and would lose it behind a conversion.
        if (number := _filling(value)) is not None:
            return self.value(arith.ConstantOp(splat(number, wide)))
        if self.is_stablehlo:
            return self.convert(value, f32)
        return self.value(arith.ExtFOp.create(operands=[value], result_types=[wide]))

    def narrowed(self, value: SSAValue, like: SSAValue) -> SSAValue:
        if self.is_stablehlo or value.type == like.type:
            return self.convert(value, element_of(like))
        return self.value(arith.TruncFOp.create(operands=[value], result_types=[like.type]))

    def retyped(self, op: Operation, operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
        """The results of a copy of `op` that makes f32 wherever it made a tiny float."""
        copy = self.add(clone(op))
        copy.operands = operands
        arguments = [value for region in copy.regions for value in region.block.args]
        results = [value for inner in copy.walk() for value in inner.results]
        for value in filter(_is_tiny, arguments + results):
            Rewriter.replace_value_with_new_type(value, _type_with(value, f32))
        return copy.results

    def _loop_nest(self) -> Sequence[SSAValue] | None:
        nest = structured(self.op)
        if "reduction" not in nest.iterators or len(nest.outputs) != 1:
            return None
        total = combiner(nest, 0, [0])
        if total is None or combiner_kind(total) not in _ROUNDING:
            return None
        # As in a matrix unit, the products that are summed are not rounded either.
        products = (v.owner for v in total.operands if v.has_one_use())
        wide = {total, *(op for op in products if applies(op, "multiply"))}
        body = Block(arg_types=[*nest.body.arg_types[:-1], f32])
        values: dict[SSAValue, SSAValue] = dict(zip(nest.body.args, body.args, strict=True))
        with self.inside(body):
            for op in nest.body.ops:
                if op in wide:
                    operands = [self.widened(values.get(value, value)) for value in op.operands]
                    (values[op.results[0]],) = self.retyped(op, operands)
                else:
                    self.add(op.clone(values))
        start = self.widened(nest.outputs[0])
        return self.generic(nest.inputs, [start], nest.maps, nest.iterators, body).results

    def wide_results(self) -> Sequence[SSAValue] | None:
        """None if the op forms no sum that could be split."""
        op = self.op
        if op.name in STRUCTURED_OPS:
            return self._loop_nest()
        description = describe(op)
        inner = description.inner if isinstance(description, Window) else description
        # These take any result type. The solver does not split the sums of tosa's, which do not.
        if op.name == "chlo.ragged_dot" or (isinstance(inner, Contraction) and self.is_stablehlo):
            return self.retyped(op, op.operands)
        is_sum = isinstance(inner, Reduce) and _rounds(inner.combiner)
        # The updates of any other table are not split.
        is_histogram = (
            isinstance(inner, Scatter)
            and _rounds(inner.combiner)
            and _filling(op.operands[0]) is not None
        )
        if is_sum or is_histogram or op.name == "linalg.softmax":
            return self.retyped(op, [*map(self.widened, op.operands)])
        return None


def _widen(op: Operation) -> None:
    build = _Widener(op)
    if (wide := build.wide_results()) is None:
        return
    results = [*map(build.narrowed, wide, op.results)]
    for new in build.block.ops:
        add_manual_axes(new, manual_axes(op))
    operands = list(op.operands)
    Rewriter.inline_block(build.block, InsertPoint.before(op))
    Rewriter.replace_op(op, [], results)
    erase_behind(operands)


def widen_tiny_sums(module: ModuleOp) -> None:
    """In the functions that will be partitioned."""
    calls = CallGraph(module)
    for function in calls.reached_from(*calls.roots()):
        for op in [op for op in all_ops(function) if any(map(_is_tiny, op.results))]:
            if op.parent and is_tensor(op.results[0]) and not has_users_rule(op):
                _widen(op)
