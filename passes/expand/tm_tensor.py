"""torch-mlir's scan, scatter and sort, as StableHLO's."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import BoolAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from mesh_dialect.descriptions.registry import scalar_function
from mesh_dialect.dialects.dense import splat
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.stablehlo.attributes import ScatterAttr
from mesh_dialect.dialects.stablehlo.dimensions import ScatterDimensionNumbers
from mesh_dialect.dialects.stablehlo.op_table import int_array, number_attr, pairs_attr
from mesh_dialect.dialects.stablehlo.ops import make_op
from mesh_dialect.ir.types import element_of, shape_of, tensor_type
from mesh_dialect.passes.expand.builder import Expander, expansion
from mesh_dialect.rules.local.scalars import neutral_element
from mesh_dialect.rules.reductions import body_kinds


def _applied(b: Expander, body: Block, arguments: Sequence[SSAValue]) -> SSAValue:
    """The scalar `body`, on tensors of rank 0."""
    boxed = dict(zip(body.args, arguments, strict=True))

    def of(value: SSAValue) -> SSAValue:
        return boxed[value] if value in boxed else b.boxed(value)  # pyright: ignore[reportArgumentType]

    *ops, end = body.ops
    for op in ops:
        if isinstance(op, arith.ConstantOp):
            new = b.boxed(b.value(op.clone()))
        elif scalar_function(op) is None:
            raise ValueError(f"its body has {op.name}, which is not elementwise")
        else:
            types = [tensor_type((), op.results[0].type)]
            operands = [*map(of, op.operands)]
            new = b.value(
                op.create(operands=operands, result_types=types, properties=op.properties)
            )
        boxed[op.results[0]] = new  # pyright: ignore[reportArgumentType]
    return of(end.operands[0])


def _region(b: Expander, op: Operation, emit: Callable[..., SSAValue]) -> list[Region]:
    """What `emit(body, arguments)` gives, as a StableHLO region."""
    body = op.regions[0].block
    block = Block(arg_types=[tensor_type((), type_) for type_ in body.arg_types])
    with b.inside(block):
        b.add(make_op("stablehlo.return", [emit(body, block.args)], ()))
    return [Region(block)]


@expansion
def scan(b: Expander, op: Operation, value: SSAValue, *_: SSAValue) -> list[SSAValue | None]:
    kinds, d, shape = body_kinds(op.regions[0].block), integer(op, "dimension"), shape_of(value)
    if not kinds or not integer(op, "inclusive") or not (size := shape[d]):
        raise ValueError("it must be inclusive, of known length, and a sum, product or extreme")
    type_ = tensor_type((), element_of(value))
    neutral = splat(neutral_element(kinds[0], element_of(value)), type_)
    running = b.hlo(
        "reduce_window",
        op.results[0],
        value,
        b.value(make_op("stablehlo.constant", (), [type_], value=neutral)),
        regions=_region(b, op, lambda body, arguments: _applied(b, body, arguments)),
        window_dimensions=int_array(size if n == d else 1 for n in range(len(shape))),
        padding=pairs_attr([((size - 1) * (n == d), 0) for n in range(len(shape))]),
    )
    if op.results[1].first_use is None:
        return [running, None]
    starts, sizes = [(size - 1) * (n == d) for n in range(len(shape))], b.sizes(value, {d: 1})
    last = tensor.ExtractSliceOp(running, starts, sizes, [1] * len(shape), op.results[1].type)  # pyright: ignore[reportArgumentType]
    return [running, b.value(last)]


@expansion
def scatter(
    b: Expander, op: Operation, updates: SSAValue, indices: SSAValue, table: SSAValue
) -> SSAValue:
    window = len(shape_of(updates)) - 1
    inserted = tuple(range(len(shape_of(table)) - window))
    numbers = ScatterDimensionNumbers(
        tuple(range(1, window + 1)), inserted, (), (), ints(op, "dimension_map"), 1
    )
    regions = _region(b, op, lambda body, arguments: _applied(b, body, arguments[::-1]))
    fields = {"scatter_dimension_numbers": ScatterAttr(numbers), "regions": regions}
    return b.hlo("scatter", op.results[0], table, indices, updates, **fields)


@expansion
def sort(b: Expander, op: Operation, *values: SSAValue) -> Sequence[SSAValue]:
    def precedes(body: Block, pairs: Sequence[SSAValue]) -> SSAValue:
        """Its comparator may hold for equal elements, and StableHLO's must not."""
        ahead = _applied(b, body, pairs)
        behind = _applied(b, body, [pairs[i ^ 1] for i in range(len(pairs))])
        return b.hlo("and", ahead, ahead, b.hlo("not", behind, behind))

    fields = {
        "dimension": number_attr(integer(op, "dimension")),
        "is_stable": BoolAttr.from_bool(True),
    }
    regions = _region(b, op, precedes)
    return b.add(make_op("stablehlo.sort", values, op.result_types, regions, **fields)).results
