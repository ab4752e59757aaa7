"""StableHLO's ops with a shape operand: static ones where the types allow, or else tensor ops."""

from typing import Any

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import i64
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.stablehlo.op_table import int_array
from mesh_dialect.ir.types import element_of, is_dynamic, shape_of, tensor_type, to_sentinels
from mesh_dialect.passes.expand.builder import Expander, expansion
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import dynamic_part, static_part


def _constants(b: Expander, listed: SSAValue, what: str) -> list[int]:
    entries = b.extents(listed)
    if dynamic_part(entries):
        raise ValueError(f"its {what} must be constants")
    return [entry for entry in entries if isinstance(entry, int)]


@expansion
def get_dimension_size(b: Expander, op: Operation, value: SSAValue) -> SSAValue:
    return b.boxed(b.index_cast(b.size(value, integer(op, "dimension")), element_of(op.results[0])))


@expansion
def dynamic_reshape(b: Expander, op: Operation, value: SSAValue, shape: SSAValue) -> SSAValue:
    (result,) = op.results
    if not is_dynamic((value, result)):
        return b.hlo("reshape", result, value)
    operands = [value, b.listed(b.result_sizes(result, shape))]
    return b.value(tensor.ReshapeOp.create(operands=operands, result_types=[result.type]))


@expansion
def dynamic_iota(b: Expander, op: Operation, shape: SSAValue) -> SSAValue:
    (result,), d = op.results, integer(op, "iota_dimension")
    if not is_dynamic([result]):
        return b.hlo("iota", result, **op.properties)
    blank = b.empty(b.result_sizes(result, shape), i64)
    counts = b.map([blank], lambda _: b.index_cast(b.loop_index(d), i64))
    return b.like_result(b.convert(counts, element_of(result)), result)


@expansion
def dynamic_broadcast_in_dim(
    b: Expander, op: Operation, value: SSAValue, shape: SSAValue
) -> SSAValue:
    """A `?` of the operand must not be a 1 that spreads, since then it could not be split."""
    (result,), places = op.results, ints(op, "broadcast_dimensions")
    if not is_dynamic((value, result)):
        return b.hlo("broadcast_in_dim", result, value, broadcast_dimensions=int_array(places))
    sizes, indices = b.result_sizes(result, shape), []
    for own, d in zip(b.sizes(value), places, strict=True):
        if own not in (1, sizes[d]):
            b.require(b.compare("eq", own, sizes[d]), "a dynamic dimension cannot be broadcast")
        indices.append(AffineExpr.constant(0) if own == 1 != sizes[d] else AffineExpr.dimension(d))
    maps = [AffineMap(len(sizes), 0, tuple(indices)), AffineMap.identity(len(sizes))]
    if value.type == result.type and maps[0] == maps[1]:
        return value
    body = Block(arg_types=[element_of(value)] * 2)
    body.add_op(linalg.YieldOp(body.args[0]))
    blank = b.empty(sizes, element_of(value))
    copy = b.generic([value], [blank], maps, ["parallel"] * len(sizes), body)
    return b.like_result(copy.results[0], result)


@expansion
def dynamic_gather(
    b: Expander, op: Operation, table: SSAValue, indices: SSAValue, sizes: SSAValue
) -> SSAValue:
    listed = int_array(_constants(b, sizes, "slice sizes"))
    return b.hlo("gather", op.results[0], table, indices, slice_sizes=listed, **op.properties)


@expansion
def real_dynamic_slice(b: Expander, op: Operation, value: SSAValue, *lists: SSAValue) -> SSAValue:
    (result,), strides = op.results, _constants(b, lists[2], "strides")

    def count(start: Index, limit: Index, stride: int, size: int | None) -> Index:
        if size is not None or stride == 1:
            return b.minus(limit, start) if size is None else size
        span = b.index(b.plus(b.minus(limit, start), stride - 1))
        return b.value(arith.DivUIOp(span, b.index(stride)))

    starts = b.extents(lists[0])
    sizes = list(map(count, starts, b.extents(lists[1]), strides, shape_of(result)))
    type_ = tensor_type(static_part(sizes), element_of(value))
    return b.like_result(
        b.value(tensor.ExtractSliceOp(value, starts, sizes, strides, type_)), result
    )


@expansion
def dynamic_pad(
    b: Expander, op: Operation, value: SSAValue, fill: SSAValue, *lists: SSAValue
) -> SSAValue:
    low, high, interior = map(b.extents, lists)
    if not dynamic_part(low + high + interior):
        names = ("edge_padding_low", "edge_padding_high", "interior_padding")
        amounts = dict(zip(names, map(int_array, (low, high, interior)), strict=True))  # pyright: ignore[reportArgumentType]
        return b.hlo("pad", op.results[0], value, fill, **amounts)
    if any(gap != 0 for gap in interior):
        raise ValueError("with interior padding, all amounts must be constants")
    body = Block([tensor.YieldOp(b.element(fill))], arg_types=[INDEX] * len(low))
    lows, highs = (to_sentinels(static_part(side)) for side in (low, high))
    type_: Any = op.results[0].type
    padded = tensor.PadOp(
        value, dynamic_part(low), dynamic_part(high), Region(body), lows, highs, type_
    )
    return b.value(padded)
