"""Ops that only copy elements, by offsets or by indices."""

from collections.abc import Iterable
from dataclasses import astuple

from xdsl.dialects.builtin import i1
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.descriptions.base import FromOperand, Number
from mesh_dialect.descriptions.movement import (
    Concat,
    Gather,
    Pad,
    Reshape,
    Reverse,
    Scatter,
    Slice,
    Tile,
    Transpose,
    Update,
)
from mesh_dialect.dialects.stablehlo.attributes import GatherAttr, ScatterAttr
from mesh_dialect.dialects.stablehlo.dimensions import ScatterDimensionNumbers
from mesh_dialect.dialects.stablehlo.op_table import int_array
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import Sizes, sizes, static
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, Values
from mesh_dialect.passes.mesh_to_stablehlo.described import form_of, number
from mesh_dialect.runtime.kernels.open_sizes import reshaped


def _static(entries: Iterable[Number], operands: Values) -> Sizes:
    values = (number(entry, operands) for entry in entries)
    return static([value if isinstance(value, int) else None for value in values])


def _ranges(moved: Slice | Update, operands: Values) -> tuple[list[int | SSAValue], Sizes, Sizes]:
    starts, strides = ([number(rows[i], operands) for rows in moved.ranges] for i in (0, 2))
    if not all(isinstance(stride, int) and stride > 0 for stride in strides):
        raise ValueError("the strides must be positive constants")
    return starts, _static((rows.size for rows in moved.ranges), operands), tuple(strides)


@form_of(Slice)
def _slice(b: Converter, op: Operation, moved: Slice, *operands: SSAValue) -> SSAValue:
    starts, lengths, strides = _ranges(moved, operands)
    rows = zip(starts, lengths, sizes(operands[0]), strict=True)
    shape = tuple(whole - at if n == -1 and isinstance(at, int) else n for at, n, whole in rows)
    return b.reshape(b.slice(operands[0], starts, shape, strides), [shape[d] for d in moved.kept])


@form_of(Update)
def _update(b: Converter, op: Operation, moved: Update, *operands: SSAValue) -> SSAValue:
    starts, shape, strides = _ranges(moved, operands)
    piece, into = b.reshape(operands[moved.piece], shape), operands[moved.into]
    if any(step > 1 for step in strides):
        edges, gaps = (0,) * len(shape), tuple(step - 1 for step in strides)
        mask = b.pad(b.constant(True, i1, shape), b.constant(False, i1), edges, edges, gaps)
        spread = b.pad(piece, b.constant(0, element_of(piece)), edges, edges, gaps)
        piece = b.select(mask, spread, b.slice(into, starts, sizes(spread)))
    return b.update(into, piece, starts)


@form_of(Pad)
def _pad(b: Converter, op: Operation, pad: Pad, *operands: SSAValue) -> SSAValue:
    source = operands[0]
    lows, highs, gaps = ([number(m[i], operands) for m in pad.margins] for i in range(3))
    parts = zip(lows, sizes(source), highs, shape_of(op.results[0]), strict=True)
    shape = static(
        [
            low + size + high if isinstance(low, int) and isinstance(high, int) else declared
            for low, size, high, declared in parts
        ]
    )
    if isinstance(pad.fill, Block):
        fill = b.lower_elementwise(pad.fill, shape)
    elif isinstance(pad.fill, FromOperand):
        fill = b.reshape(operands[pad.fill.operand], ())
    else:
        fill = b.constant(pad.fill, element_of(source))
    if sizes(fill) or not all(isinstance(edge, int) for edge in (*lows, *highs)):
        return b.update(b.broadcast(fill, shape), source, lows)
    return b.pad(source, fill, tuple(lows), tuple(highs), tuple(gaps))


@form_of(Concat)
def _concat(b: Converter, op: Operation, concat: Concat, *pieces: SSAValue) -> SSAValue:
    return b.concatenate(pieces, concat.dimension)


@form_of(Reverse)
def _reverse(b: Converter, op: Operation, reverse: Reverse, value: SSAValue) -> SSAValue:
    return b.emit("reverse", [value], dimensions=int_array(reverse.dimensions))


@form_of(Transpose)
def _transpose(b: Converter, op: Operation, moved: Transpose, *operands: SSAValue) -> SSAValue:
    return b.transpose(operands[0], moved.order)


@form_of(Tile)
def _tile(b: Converter, op: Operation, tile: Tile, *operands: SSAValue) -> SSAValue:
    pairs = list(zip(_static(tile.multiples, operands), sizes(operands[0]), strict=True))
    repeated = b.broadcast(operands[0], sum(pairs, ()), range(1, 2 * len(pairs), 2))
    return b.reshape(repeated, [count * size for count, size in pairs])


@form_of(Reshape)
def _reshape(b: Converter, op: Operation, reshape: Reshape, *operands: SSAValue) -> SSAValue:
    wanted = _static(reshape.sizes or (), operands)
    return b.reshape(operands[0], reshaped(reshape, sizes(operands[0]), wanted))


@form_of(Gather)
def _gather(b: Converter, op: Operation, gather: Gather, *operands: SSAValue) -> SSAValue:
    numbers, (table, indices) = gather.numbers, map(sizes, operands)
    lengths = [whole if n is None else n for n, whole in zip(gather.sizes, table, strict=True)]
    shape = [size for d, size in enumerate(indices) if d != numbers.index_vector_dim]
    for offset, d in zip(numbers.offset_dims, numbers.window_dims(len(table)), strict=True):
        shape.insert(offset, lengths[d])
    attr = GatherAttr(numbers)
    return b.emit("gather", operands, shape, dimension_numbers=attr, slice_sizes=int_array(lengths))


@form_of(Scatter)
def _scatter(b: Converter, op: Operation, scatter: Scatter, *operands: SSAValue) -> SSAValue:
    assert scatter.combiner is None, "only StableHLO's own ops have bodies"
    numbers = ScatterAttr(ScatterDimensionNumbers(*astuple(scatter.numbers)))
    replace = b.reducer(element_of(operands[0]), lambda old, new: new)
    return b.emit("scatter", operands, regions=[replace], scatter_dimension_numbers=numbers)
