"""Boxes of indices, and the tensors that hold them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.descriptions.movement import Concat, Pad, Range, Slice
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.types import is_dynamic, shape_of
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape

IndexBox = tuple[range, ...]


def box_of(value: SSAValue) -> IndexBox:
    return tuple(map(range, static_shape(value)))


def moved(box: IndexBox, offsets: Sequence[int]) -> IndexBox:
    return tuple(range(r.start + n, r.stop + n) for r, n in zip(box, offsets, strict=True))


def starts_of(box: IndexBox) -> list[int]:
    return [rows.start for rows in box]


def overlap(one: IndexBox, other: IndexBox) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(one, other, strict=True))


def contains(outer: IndexBox, inner: IndexBox) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def border(outer: IndexBox, inner: IndexBox) -> Iterator[IndexBox]:
    """Boxes that make up what `outer` has beyond `inner`."""
    for d, (whole, part) in enumerate(zip(outer, inner, strict=True)):
        for rows in (range(whole.start, part.start), range(part.stop, whole.stop)):
            if rows:
                yield (*inner[:d], rows, *outer[d + 1 :])


def place_of(piece: SSAValue, ranges: Sequence[Range]) -> IndexBox | None:
    """Where a slice lies, if that is known, and it has all dimensions and no gaps."""
    starts = [start for start, _, stride in ranges if isinstance(start, int) and stride == 1]
    if is_dynamic([piece]) or not len(starts) == len(ranges) == len(shape_of(piece)):
        return None
    return moved(box_of(piece), starts)


def parts_of(value: SSAValue) -> list[tuple[SSAValue, IndexBox]]:
    """If `value` is sliced, padded or joined: each operand, and where it lies in `value`."""
    if not isinstance(value, OpResult) or is_dynamic([value, *value.op.operands]):
        return []
    operands = value.op.operands
    match describe(value.op):
        case Slice(ranges=ranges) if place := place_of(value, ranges):
            return [(operands[0], moved(box_of(operands[0]), [-n for n in starts_of(place)]))]
        case Pad(margins=margins) if len(operands) == 1:
            lows = [low for low, _, _ in margins if isinstance(low, int)]
            return [(operands[0], moved(box_of(operands[0]), lows))]
        case Concat(dimension=joined):
            edges = accumulate((static_shape(piece)[joined] for piece in operands), initial=0)
            dimensions = range(len(shape_of(value)))
            return [
                (piece, moved(box_of(piece), [edge * (d == joined) for d in dimensions]))
                for piece, edge in zip(operands, edges, strict=False)
            ]
    return []


def sliced(
    build: TensorBuilder, value: SSAValue, box: IndexBox, may_skip: Callable[[Operation], bool]
) -> SSAValue:
    """From the earliest tensor that has all of `box`, so that a pad or a concat may go unused."""
    for source, place in parts_of(value):
        assert isinstance(value, OpResult)
        if contains(place, box) and may_skip(value.op):
            return sliced(build, source, moved(box, [-n for n in starts_of(place)]), may_skip)
    return build.slice(value, {d: (rows.start, len(rows)) for d, rows in enumerate(box)})


def unsliced(value: SSAValue) -> SSAValue:
    while isinstance(value, OpResult) and isinstance(describe(value.op), Slice):
        value = value.op.operands[0]
    return value
