"""Ops that copy elements by offsets. Each gives a view where it can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Reverse,
    Slice,
    Tile,
    Transpose,
    Update,
)
from mesh_dialect.ir.types import shape_of
from mesh_dialect.runtime.guards import check_size
from mesh_dialect.runtime.kernels.common import number
from mesh_dialect.runtime.kernels.evaluation import generated
from mesh_dialect.runtime.kernels.open_sizes import broadcast_shape, reshaped
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.numbers import Arrays


def _view(
    value: np.ndarray, moved: Slice | Update, operands: Arrays, piece: Sequence[int] = ()
) -> np.ndarray:
    """The ranges of `value`, in the dimensions that are kept. `piece` is an update's shape."""
    window = []
    for d, (extent, rows) in enumerate(zip(value.shape, moved.ranges, strict=True)):
        start, size, stride = (number(entry, operands) for entry in rows)
        if rows.size == -1:
            size = piece[moved.kept.index(d)] if piece else extent - start
        if moved.clamps:
            start = max(min(start, extent - size), 0)
        last = start + (size - 1) * stride
        if size < 0 or (size and not (0 <= start < extent and 0 <= last < extent)):
            raise ValueError(
                f"the slice of size {size} at offset {start} with stride {stride} is out of range "
                f"for dimension {d} of size {extent}"
            )
        stop = last + (1 if stride > 0 else -1)
        window.append(slice(start, stop if stop >= 0 else None, stride) if size else slice(0))
    return value[*window, ...].squeeze(tuple(d for d in range(value.ndim) if d not in moved.kept))


@computes(Slice)
def _slice(op: Operation, moved: Slice, *operands: np.ndarray) -> np.ndarray:
    return _view(operands[0], moved, operands) if moved.ranges else operands[0]


@computes(Update)
def _update(op: Operation, moved: Update, *operands: np.ndarray) -> np.ndarray:
    result, piece = operands[moved.into].copy(), operands[moved.piece]
    window = _view(result, moved, operands, piece.shape)
    if window.shape != piece.shape:
        raise ValueError(f"the source has shape {piece.shape}, but the slice {window.shape}")
    window[...] = piece
    return result


def padded(value: np.ndarray, fill: Any, margins: Sequence[Sequence[int]]) -> np.ndarray:
    """`margins` has (low, high, interior) for each dimension. A negative one removes rows."""
    shape, sources, targets = [], [], []
    for size, (low, high, interior) in zip(value.shape, margins, strict=True):
        step = interior + 1
        length = max(low + size + max(size - 1, 0) * interior + high, 0)
        first = max(-(low // step), 0)
        count = max(min(size, -((low - length) // step)) - first, 0)
        shape.append(length)
        sources.append(slice(first, first + count))
        targets.append(slice(low + first * step, low + (first + count) * step, step))
    check_size(shape, value.dtype)
    result = np.full(
        shape, generated(fill, shape) if isinstance(fill, Block) else fill, value.dtype
    )
    result[tuple(targets)] = value[tuple(sources)]
    return result


@computes(Pad)
def _pad(op: Operation, pad: Pad, *operands: np.ndarray) -> np.ndarray:
    margins = [[number(entry, operands) for entry in margin] for margin in pad.margins]
    if not pad.crops and (least := min(map(min, margins), default=0)) < 0:
        raise ValueError(f"the padding {least} is negative")
    fill = operands[pad.fill.operand].reshape(()) if isinstance(pad.fill, FromOperand) else pad.fill
    return padded(operands[0], fill, margins)


@computes(Concat)
def _concat(op: Operation, concat: Concat, *pieces: np.ndarray) -> np.ndarray:
    return np.concatenate(pieces, concat.dimension)


@computes(Reverse)
def _reverse(op: Operation, reverse: Reverse, value: np.ndarray) -> np.ndarray:
    return np.flip(value, reverse.dimensions)


@computes(Tile)
def _tile(op: Operation, tile: Tile, *operands: np.ndarray) -> np.ndarray:
    value, counts = operands[0], [number(entry, operands) for entry in tile.multiples]
    check_size([n * size for n, size in zip(counts, value.shape, strict=True)], value.dtype)
    return np.tile(value, counts)


def _keeps_a_scalar(op: Operation) -> bool:
    """In a vectorized body, the array of such an op has further dimensions that must stay."""
    return not shape_of(op.operands[0]) and not shape_of(op.results[0])


@computes(Transpose)
def _transpose(op: Operation, transpose: Transpose, value: np.ndarray, *_: np.ndarray) -> Any:
    return value if _keeps_a_scalar(op) else value.transpose(transpose.order)


@computes(Broadcast)
def _broadcast(op: Operation, broadcast: Broadcast, value: np.ndarray) -> np.ndarray:
    if _keeps_a_scalar(op):
        return value
    shape, places = broadcast_shape(op, broadcast, value.shape), broadcast.places
    check_size(shape, value.dtype)
    ordered = value.transpose(sorted(range(len(places)), key=places.__getitem__))
    added = [d for d in range(len(shape)) if d not in places]
    return np.broadcast_to(np.expand_dims(ordered, added), shape)


@computes(Reshape)
def _reshape(op: Operation, reshape: Reshape, *operands: np.ndarray) -> np.ndarray:
    value, sizes = operands[0], [number(entry, operands) for entry in reshape.sizes or ()]
    return value if _keeps_a_scalar(op) else value.reshape(reshaped(reshape, value.shape, sizes))
