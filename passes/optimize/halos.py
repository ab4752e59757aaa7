"""One halo for all who read a tensor: shifts of rows that overlap become one."""

from collections.abc import Iterator
from math import prod

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.slices import slice_lists
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import ShiftOp
from mesh_dialect.ir.types import is_dynamic, shape_of, with_shape
from mesh_dialect.resharding.exchange import hull
from mesh_dialect.rules.local.replacing import building_before, replace
from mesh_dialect.rules.local.tensors import static_shape


def _starts(op: object) -> list[int] | None:
    """If `op` cuts a block from a known place."""
    if not isinstance(op, Operation) or op.name != "tensor.extract_slice" or len(op.operands) > 1:
        return None
    source = op.operands[0]
    result = op.results[0]
    if is_dynamic([source, result]) or len(shape_of(source)) != len(shape_of(result)):
        return None
    starts, _, strides = slice_lists(op, ())
    return [at for at in starts if isinstance(at, int)] if set(strides) == {1} else None


def _block_sent(shift: ShiftOp) -> tuple[SSAValue, list[range]]:
    value = shift.input
    rows = [range(size) for size in static_shape(value)]
    while isinstance(cut := value.owner, Operation) and (starts := _starts(cut)):
        rows = [range(at + own.start, at + own.stop) for at, own in zip(starts, rows, strict=True)]
        value = cut.operands[0]
    return value, rows


def _shifts_of(value: SSAValue) -> Iterator[ShiftOp]:
    for user in [use.operation for use in value.uses]:
        if isinstance(user, ShiftOp):
            yield user
        elif _starts(user):
            yield from _shifts_of(user.results[0])


def _volume(rows: list[range]) -> int:
    return prod(map(len, rows))


def _windows(rows: list[range], within: list[range]) -> dict[int, tuple[int, int]]:
    return {d: (own.start - within[d].start, len(own)) for d, own in enumerate(rows)}


def share_halos(op: CollectiveOp) -> list[Operation] | None:
    """Two like shifts of one tensor's rows -> one of the block around both, if that is no more."""
    if not isinstance(op, ShiftOp) or not _starts(op.input.owner):
        return None
    source, rows = _block_sent(op)
    tile = [range(size) for size in static_shape(source)]
    for other in _shifts_of(source):
        if other is op or other.parent is not op.parent or other.properties != op.properties:
            continue
        blocks = {op: rows, other: _block_sent(other)[1]}
        both = list(map(hull, zip(*blocks.values(), strict=True)))
        # The block lives until its last reader, which only a thin one can afford.
        if not 0 < _volume(both) <= min(sum(map(_volume, blocks.values())), _volume(tile) // 2):
            continue
        first = op if op.is_before_in_block(other) else other
        with building_before(first, first) as build:
            block = build.slice(source, _windows(both, tile))
            shift = build.add(
                ShiftOp.create(
                    operands=[block],
                    result_types=[with_shape(op.result.type, shape_of(block))],
                    properties=dict(op.properties),
                    attributes=dict(first.attributes),
                )
            )
            shift.location = first.location
        for old, own in blocks.items():
            with building_before(old, old) as build:
                value = build.slice(shift.result, _windows(own, both))
            replace(old, value)
        return [shift]
    return None
