"""Upstream's halos and offsets, and the ops that serve them, in the ops that we have."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from xdsl.dialects import arith, shard
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, DictionaryAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.properties import constant_number, ints
from mesh_dialect.dialects.shard import NeighborsLinearIndicesOp, ShardShapeOp, UpdateHaloOp
from mesh_dialect.dialects.slices import mixed
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.blocks import HALO_SIZES, OFFSETS, blocks_of, lists_in
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import find_mesh, find_mesh_op
from mesh_dialect.ir.types import from_sentinels, shape_of
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.sharding.sharding import Sharding

Attributes = dict[str, Attribute]


def _constants(op: Operation, name: str, dynamic: Sequence[SSAValue]) -> list[int]:
    entries = mixed(from_sentinels(ints(op, f"static_{name}", ())), dynamic)
    numbers = [entry if isinstance(entry, int) else constant_number(entry) for entry in entries]
    if None in numbers:
        raise MeshError(f"`{name}` must be constants, since they decide the types of tiles", op)
    return [int(number) for number in numbers]


def _by_dimension(
    op: Operation, name: str, numbers: Sequence[int], counts: Sequence[int]
) -> list[list[int]]:
    if len(numbers) != sum(counts):
        raise MeshError(f"expected {sum(counts)} `{name}`, got {len(numbers)}", op)
    remaining = iter(numbers)
    return [list(islice(remaining, count)) for count in counts]


def block_attributes(op: shard.ShardingOp, placement: Placement) -> Attributes:
    """The halos and offsets of `op`, as an annotation has them."""
    split, mesh, found = placement.sharding.split, find_mesh(op, placement.mesh), {}
    if any(halos := _constants(op, "halo_sizes", op.dynamic_halo_sizes)):
        found[HALO_SIZES] = _by_dimension(op, "halo_sizes", halos, [2 * bool(a) for a in split])
    if offsets := _constants(op, "sharded_dims_offsets", op.dynamic_sharded_dims_offsets):
        if any(mesh.group_size(axes) is None for axes in split):
            raise MeshError(f"`sharded_dims_offsets` needs the sizes of @{placement.mesh}", op)
        counts = [(mesh.group_size(axes) or 0) + 1 if axes else 0 for axes in split]
        found[OFFSETS] = _by_dimension(op, "sharded_dims_offsets", offsets, counts)
    return {
        name: ArrayAttr(DenseArrayBase.from_list(i64, entry) for entry in lists)
        for name, lists in found.items()
    }


def blocks_on(annotations: Sequence[object]) -> Attributes:
    """By the first plain one, or else by the first for users."""
    ours = (op for op in annotations if isinstance(op, ShardOp))
    if (op := min(ours, key=lambda op: op.for_users, default=None)) is None:
        return {}
    return {name: op.attributes[name] for name in (HALO_SIZES, OFFSETS) if name in op.attributes}


def check_blocks(op: ShardOp) -> None:
    with errors_at(op):
        blocks_of(
            op.attributes, find_mesh(op, op.placement.mesh), op.placement.sharding, shape_of(op.src)
        )


def mark_signature(function: FuncOp) -> None:
    """Annotations are gone by the time that tiles get their types."""
    if (end := function.get_return_op()) is None:
        return
    arguments = [blocks_on([use.operation for use in value.uses][::-1]) for value in function.args]
    results = [blocks_on([value.owner]) for value in end.operands]
    for name, added in (("arg_attrs", arguments), ("res_attrs", results)):
        if any(added):
            old = [entry.data for entry in getattr(function, name) or ()] or [{}] * len(added)
            merged = (DictionaryAttr({**a, **b}) for a, b in zip(old, added, strict=True))
            function.properties[name] = ArrayAttr(merged)


@contextmanager
def _replacing(op: Operation, mesh: str) -> Iterator[tuple[DeviceBuilder, list[SSAValue]]]:
    try:
        build, results = DeviceBuilder(Block(), find_mesh_op(op, mesh)), []
    except VerifyException as error:
        raise MeshError(str(error), op) from None
    build.location = op.location
    with errors_at(op):
        yield build, results
    Rewriter.inline_block(build.block, InsertPoint.before(op))
    Rewriter.replace_op(op, [], results)


def lower_update_halo(op: UpdateHaloOp) -> None:
    """As upstream: the last dimension first, and a halo at the edge of the grid stays as it is."""
    name, sharding = (
        op.grid.root_reference.data,
        Sharding(a.get_values() for a in op.split_axes.axes),
    )
    counts = [2 * bool(axes) for axes in sharding.split]
    sizes = _constants(op, "halo_sizes", op.halo_sizes) or [0] * sum(counts)
    halos = {
        d: own for d, own in enumerate(_by_dimension(op, "halo_sizes", sizes, counts)) if any(own)
    }
    with _replacing(op, name) as (build, results):
        sharding.check(build.mesh, shape_of(op.destination), f"@{name}")
        value, cores = op.destination, {}
        for d, (before, after) in halos.items():
            cores[d] = before, build.minus(build.size(value, d), before + after)
            if min(before, after) < 0 or (
                isinstance(core := cores[d][1], int) and core < max(before, after)
            ):
                raise ValueError(
                    f"halos of {before} and {after} rows do not fit dimension {d}: the rows "
                    "between them must be enough to fill each"
                )
        for d, (before, after) in reversed(halos.items()):
            axes, (_, core) = sharding.split[d], cores.pop(d)
            if len(axes) > 1 and build.mesh.group_size(axes) is None:
                raise ValueError(f"a halo along several axes needs the sizes of @{name}")
            last = build.minus(build.group_size(axes), 1)
            sides = (before, core, 0, 1, 0), (after, before, build.plus(core, before), -1, last)
            for rows, source, target, offset, edge in (
                side for side in sides if side[0] and last != 0
            ):
                sent = build.rotate(build.slice(value, {**cores, d: (source, rows)}), axes, offset)
                old = build.slice(value, {**cores, d: (target, rows)})
                new = build.select(build.compare("eq", build.position(axes), edge), old, sent)
                value = build.insert(
                    new, value, {**{i: at for i, (at, _) in cores.items()}, d: target}
                )
        results.append(value)


def _row_major(build: DeviceBuilder, device: Sequence[Index], sizes: Sequence[Index]) -> Index:
    number: Index = 0
    for coordinate, size in zip(device, sizes, strict=True):
        number = build.plus(build.times(number, size), coordinate)
    return number


def _axis_sizes(build: DeviceBuilder, device: Sequence[Index]) -> list[Index]:
    if len(device) != build.mesh.rank:
        raise ValueError(f"expected {build.mesh.rank} coordinates of a device, got {len(device)}")
    return [build.group_size(axes) for axes in Sharding([n] for n in range(len(device))).split]


def lower_neighbors(op: NeighborsLinearIndicesOp) -> None:
    name, axes = op.grid.root_reference.data, ints(op, "split_axes")
    with _replacing(op, name) as (build, results):
        Sharding([axes]).check(build.mesh, None, f"@{name}")
        if len(axes) != 1:
            raise ValueError(f"neighbours lie along one axis, but `split_axes` has {len(axes)}")
        sizes, (axis,) = _axis_sizes(build, op.device), axes
        for step in (-1, 1):
            device: list[Index] = list(op.device)
            device[axis] = build.plus(device[axis], step)
            exists = build.compare("ult", device[axis], sizes[axis])
            number = build.index(_row_major(build, device, sizes))
            results.append(build.select(exists, number, build.index(-1)))


def _block_size(build: DeviceBuilder, size: Index, count: Index, place: Index) -> Index:
    """As upstream, the last blocks get the remainder."""
    if isinstance(size, int) and isinstance(count, int):
        least, rest = divmod(size, count)
        if not rest or isinstance(place, int):
            return least + (isinstance(place, int) and place >= count - rest)
    ends = build.index(size), build.index(count)
    least, rest = build.value(arith.DivUIOp(*ends)), build.value(arith.RemUIOp(*ends))
    is_longer = build.compare("uge", place, build.minus(count, rest))
    return build.select(is_longer, build.index(build.plus(least, 1)), least)


def lower_shard_shape(op: ShardShapeOp, placement: Placement, attributes: Attributes) -> None:
    """Without the halos, as upstream."""
    shape = mixed(from_sentinels(ints(op, "dims")), op.dims_dynamic)
    device = mixed(from_sentinels(ints(op, "device")), op.device_dynamic)
    with _replacing(op, placement.mesh) as (build, results):
        if len(shape) != len(op.results):
            raise ValueError(f"expected {len(shape)} results, one for each of `dims`")
        offsets = lists_in(attributes, OFFSETS)
        for d, size in enumerate(shape):
            axes = placement.sharding.split_of(d)
            count = build.group_size(axes)
            if d not in offsets and (
                count == 1
                or (isinstance(size, int) and isinstance(count, int) and size % count == 0)
            ):
                results.append(build.index(_block_size(build, size, count, 0) if axes else size))
                continue
            sizes = _axis_sizes(build, device)
            place = _row_major(build, *([own[a.number] for a in axes] for own in (device, sizes)))
            if d in offsets:
                widths = [b - a for a, b in zip(offsets[d], offsets[d][1:], strict=False)]
                results.append(
                    build.index(build.entry(widths, build.clamp(place, 0, len(widths) - 1)))
                )
            else:
                results.append(build.index(_block_size(build, size, count, place)))
