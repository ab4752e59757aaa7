"""Between a tile assignment and a sharding over the axes of a mesh."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise

from mesh_dialect.sharding.mesh import Axes, Axis, Mesh, format_shape, positions_in
from mesh_dialect.sharding.op_sharding.proto import OpShardingProto, ShardingType
from mesh_dialect.sharding.op_sharding.text import to_text
from mesh_dialect.sharding.sharding import REPLICATED, Sharding, unused_axes

_NO_MESH_FORM = {
    ShardingType.TUPLE: "it is a tuple; convert each of its tuple_shardings",
    ShardingType.MANUAL: "it is manual, so the devices' data is not one global tensor",
    ShardingType.UNKNOWN: "it leaves the layout undecided",
}


def _iota(mesh: Mesh, axes: Sequence[Axis]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shortest iota that counts positions row-major over `axes`, as XLA spells it."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        stride = mesh.stride(axis)
        size = mesh.group_size([axis]) or 1
        if runs and runs[-1][0] == stride * size:
            size *= runs.pop()[1]
        runs.append((stride, size))
    by_stride = sorted(runs, reverse=True)
    return tuple(size for _, size in by_stride), tuple(map(by_stride.index, runs))


def tile(mesh: Mesh, sharding: Sharding, rank: int, manual: Axes = ()) -> OpShardingProto:
    """The message for a tensor of `rank` that has `sharding` on `mesh`."""
    sharding.check(mesh)
    if len(sharding.split) > rank:
        raise ValueError(
            f"the sharding splits {len(sharding.split)} dimensions, but the tensor has rank {rank}"
        )
    sharding = sharding.normalized(mesh)
    if sharding.has_unsplit_factor:
        raise ValueError(f"{sharding} has no OpSharding: its tiles are not contiguous")
    manual = tuple(axis for axis in manual if mesh.axis_size(axis) != 1)
    subgroups = {
        ShardingType.MANUAL: manual,
        ShardingType.UNREDUCED: sharding.partial,
        ShardingType.REPLICATED: unused_axes(mesh, sharding.axes + manual),
    }
    kinds = tuple(kind for kind, axes in subgroups.items() if axes)
    if not sharding.split and len(kinds) < 2:
        return OpShardingProto(
            kinds[0] if kinds else ShardingType.REPLICATED, unreduced_kind=sharding.kind
        )
    entries = [*map(sharding.split_of, range(rank)), *(subgroups[kind] for kind in kinds)]
    shape, permutation = _iota(mesh, list(chain(*entries)))
    only_replicas = kinds == (ShardingType.REPLICATED,)
    return OpShardingProto(
        ShardingType.OTHER,
        tuple(mesh.group_size(axes) or 1 for axes in entries),
        replicate_on_last_tile_dim=only_replicas,
        last_tile_dims=() if only_replicas else kinds,
        iota_reshape_dims=shape,
        iota_transpose_perm=permutation,
        unreduced_kind=sharding.kind,
    )


def _axes_enumerating(mesh: Mesh, positions: Sequence[int]) -> list[Axis] | None:
    """The only axes whose row-major order could give `positions`, or None."""
    axes: list[Axis] = []
    while len(positions) > 1:
        stride = positions[1]
        spans = (math.prod(mesh.static_shape[number:]) for number in range(mesh.rank))
        around = [(number, span) for number, span in enumerate(spans) if span > stride > 0]
        if not around:
            return None
        number, span = around[-1]
        size = 2
        while size < len(positions) and positions[size] == size * stride < span:
            size += 1
        before, remainder = divmod(span, stride * size)
        if remainder or mesh.static_shape[number] % (before * size):
            return None
        axes.insert(0, mesh.part(number, before, size))
        positions = positions[::size]
    return axes


def _holders(proto: OpShardingProto, order: Sequence[int]) -> list[list[list[int]]]:
    """For each tile and each partial value in it, the sorted `order[position]` of the replicas."""
    counts, positions = proto.subgroups()
    replicas = counts[ShardingType.REPLICATED]
    partials = counts[ShardingType.UNREDUCED]
    pieces = [
        sorted(order[position] for position in positions[start : start + replicas])
        for start in range(0, len(positions), replicas)
    ]
    return [sorted(pieces[start : start + partials]) for start in range(0, len(pieces), partials)]


def _check_mesh_form(proto: OpShardingProto) -> None:
    kind = ShardingType.MANUAL if ShardingType.MANUAL in proto.subgroup_types else proto.type
    if kind in _NO_MESH_FORM:
        raise ValueError(f"{to_text(proto)} has no mesh form: {_NO_MESH_FORM[kind]}")


def _untile(proto: OpShardingProto, mesh: Mesh, order: Sequence[int]) -> Sharding | None:
    """Reads the axes off the edges of the tile assignment, then checks them on all of it."""
    holders = _holders(proto, order)
    sizes = proto.tiles_per_dimension
    edges = [
        [holders[index * math.prod(sizes[dimension + 1 :])][0][0] for index in range(size)]
        for dimension, size in enumerate(sizes)
    ]
    edges.append([replicas[0] for replicas in holders[0]])
    found = [_axes_enumerating(mesh, edge) for edge in edges]
    *split, partial = (axes or () for axes in found)
    sharding = Sharding(split, partial, proto.unreduced_kind)
    if None in found or any(a.clashes_with(b) for a, b in pairwise(sorted(sharding.axes))):
        return None
    if not sharding.split and not sharding.partial:
        return REPLICATED
    rebuilt = tile(mesh, sharding, len(sizes))
    if rebuilt.type is ShardingType.OTHER and _holders(rebuilt, range(mesh.size)) != holders:
        return None
    return sharding.normalized(mesh)


def sharding_on(mesh: Mesh, proto: OpShardingProto, devices: Sequence[int]) -> Sharding:
    """The sharding on `mesh` that gives each of `devices` the data that `proto` gives it."""
    _check_mesh_form(proto)
    if proto.type is ShardingType.MAXIMAL:
        devices = [devices[proto.tile_assignment_devices[0]]]
    if devices and sorted(devices) != sorted(mesh.devices):
        raise ValueError(
            f"the sharding lies on devices {list(devices)}, but the mesh on {list(mesh.devices)}"
        )
    if proto.type is ShardingType.UNREDUCED:
        return Sharding((), range(mesh.rank), proto.unreduced_kind).normalized(mesh)
    if proto.type is not ShardingType.OTHER:
        return REPLICATED
    position_of = positions_in(mesh)
    sharding = _untile(proto, mesh, [position_of[device] for device in devices])
    if sharding is None:
        raise ValueError(
            f"{to_text(proto)} has no form on a mesh of shape {format_shape(mesh.shape)}: "
            "its tiles do not follow the mesh's axes; to_mesh() makes a mesh that fits"
        )
    return sharding


def fitting_mesh(proto: OpShardingProto, devices: Sequence[int]) -> Mesh:
    """A mesh on which `proto` takes whole axes, with `devices` in their order where that can be."""
    _check_mesh_form(proto)
    if not devices:
        raise ValueError(f"{to_text(proto)} was given no devices to make a mesh of")
    if proto.type is ShardingType.MAXIMAL:
        return Mesh([1], [devices[proto.tile_assignment_devices[0]]])
    line = Mesh([len(devices)], devices)
    if proto.type is not ShardingType.OTHER:
        return line
    sharding = _untile(proto, line, range(line.size))
    if sharding is None:
        shape = [size for size in proto.tile_assignment_dimensions if size > 1]
        return Mesh(shape, [devices[position] for position in proto.positions])
    parts = sorted((*sharding.axes, *unused_axes(line, sharding.axes)))
    return Mesh([line.axis_size(part) for part in parts] or [1], devices)
