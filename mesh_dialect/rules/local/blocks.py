"""Between our tiles and those of arguments and results with halos or offsets."""

from bisect import bisect_right
from collections.abc import Mapping

from xdsl.ir import Attribute, SSAValue

from mesh_dialect.ir.blocks import Blocks
from mesh_dialect.ir.types import shape_of, with_shape
from mesh_dialect.resharding.exchange import Needs, plan_exchange
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.sharding.mesh import Axes
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.sharding.tiles import ceil_div


def to_blocks(
    build: DeviceBuilder, value: SSAValue, sharding: Sharding, blocks: Mapping[int, Blocks]
) -> SSAValue:
    """A result's halos get filled."""
    for d, own in blocks.items():
        value = _to_blocks(build, value, d, sharding.split_of(d), own)
    return value


def from_blocks(
    build: DeviceBuilder, value: SSAValue, sharding: Sharding, blocks: Mapping[int, Blocks]
) -> SSAValue:
    """An argument's halos count as filled."""
    for d, own in blocks.items():
        value = _from_blocks(build, value, d, sharding.split_of(d), own)
    return value


def block_type(tile: Attribute, blocks: Mapping[int, Blocks]) -> Attribute:
    sizes = enumerate(shape_of(tile))
    return with_shape(tile, tuple(blocks[d].length if d in blocks else n for d, n in sizes))


def _to_blocks(
    build: DeviceBuilder, tile: SSAValue, d: int, axes: Axes, blocks: Blocks
) -> SSAValue:
    held, size = blocks.with_halos(), blocks.bounds[-1]
    wanted = tuple(range(max(rows.start, 0), min(rows.stop, size)) for rows in held)
    needs = Needs(tuple(rows.start for rows in held), blocks.length, wanted)
    exchange = plan_exchange(shape_of(tile)[d] or 1, needs, shifts_only=True)
    return build.exchange(tile, d, axes, exchange)


def _from_blocks(
    build: DeviceBuilder, block: SSAValue, d: int, axes: Axes, blocks: Blocks
) -> SSAValue:
    """Padding lies between the blocks, so rows from different holders are fetched apart."""
    bounds, devices = blocks.bounds, len(blocks.bounds) - 1
    tile = ceil_div(bounds[-1], devices)
    by_distance: dict[int, dict[int, tuple[int, range]]] = {}
    for k in range(devices):
        row, stop = k * tile, min((k + 1) * tile, bounds[-1])
        while row < stop:
            holder = bisect_right(bounds, row) - 1
            end = min(bounds[holder + 1], stop)
            start = holder * blocks.length + blocks.before + k * tile - bounds[holder]
            by_distance.setdefault(holder - k, {})[k] = start, range(row - k * tile, end - k * tile)
            row = end
    result = None
    for pieces in by_distance.values():
        starts, rows = zip(*(pieces.get(k, (0, range(0))) for k in range(devices)), strict=True)
        wanted = tuple(
            range(at + own.start, at + own.stop) for at, own in zip(starts, rows, strict=True)
        )
        exchange = plan_exchange(blocks.length, Needs(starts, tile, wanted), shifts_only=True)
        value = build.exchange(block, d, axes, exchange)
        if result is not None:
            first = build.per_device(axes, [own.start for own in rows])
            count = build.per_device(axes, [len(own) for own in rows])
            value = build.where_rows(value, {d: (first, count, 1)}, result)
        result = value
    return result or build.slice(block, {d: (0, 0)})
