"""Puts the shardings of a module on as few of our meshes as can hold them, usually one."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from xdsl.dialects.builtin import DenseArrayBase, i64
from xdsl.ir import SSAValue

from mesh_dialect.dialects.stablehlo.sdy_attributes import (
    AxisRef,
    DimensionSharding,
    SdyMesh,
    TensorSharding,
)
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import unused_name
from mesh_dialect.sharding.mesh import Axis, Mesh
from mesh_dialect.sharding.op_sharding import OpSharding, ShardingType, get_op_sharding
from mesh_dialect.sharding.sharding import REPLICATED, Sharding


class Layout(NamedTuple):
    placement: Placement
    open_dimensions: tuple[int, ...] = ()
    only_device: int | None = None
    """Set where the source asked for this one device, and we replicate instead."""

    def annotation(self, value: SSAValue, for_users: bool) -> ShardOp:
        op = ShardOp(value, self.placement, for_users)
        if self.open_dimensions:
            op.attributes["open_dims"] = DenseArrayBase.from_list(i64, self.open_dimensions)
        return op


def mesh_of(declared: SdyMesh) -> Mesh | None:
    """None for an empty or a maximal mesh."""
    if not declared.axes:
        if len(declared.device_ids) > 1 or min(declared.device_ids, default=0) < 0:
            raise ValueError("a mesh without axes names one device at most")
        return None
    names, sizes = zip(*declared.axes, strict=True)
    return Mesh(sizes, declared.device_ids or None, names)


def _axis(mesh: Mesh, reference: AxisRef) -> Axis:
    number = mesh.axis_number(reference.name)
    if reference.part is None:
        return Axis(number)
    before, size = reference.part
    if before < 1 or size < 1 or mesh.static_shape[number] % (before * size):
        raise ValueError(f"{reference} is no part of an axis of size {mesh.shape[number]}")
    return mesh.part(number, before, size)


def fits_into(main: Mesh, other: Mesh) -> bool:
    """Whether each axis of `other` is made of parts of the axes of `main`."""
    every_axis = Sharding([number] for number in range(other.rank))
    try:
        get_op_sharding(other, every_axis, other.rank).to_sharding(main)
    except ValueError:
        return False
    return True


def _common_grid(tiled: list[OpSharding], devices: Iterable[int]) -> Mesh:
    """A mesh over `devices`, in order, on which all of `tiled` take whole axes if they can."""
    devices = list(devices)
    line = Mesh([len(devices)], devices)
    cuts = {1, line.size}
    for sharding in tiled:
        for axis in sharding.to_sharding(line).axes:
            cuts |= {axis.before, axis.before * (axis.size or line.size)}
    steps = list(pairwise(sorted(cuts)))
    if not steps or any(after % before for before, after in steps):
        return line
    return Mesh([after // before for before, after in steps], devices)


def mesh_for_strings(shardings: Iterable[OpSharding]) -> Mesh | None:
    """The strings carry no mesh, so we look for one that suits them all."""
    tiled = [s for s in dict.fromkeys(shardings) if s.type is ShardingType.OTHER]
    own_meshes = []
    for sharding in tiled:
        with suppress(ValueError):
            own_meshes.append(sharding.to_mesh()[0])
    for devices in dict.fromkeys(tuple(mesh.devices) for mesh in own_meshes):
        with suppress(ValueError):
            return _common_grid(tiled, devices)
    return max(own_meshes, key=lambda mesh: mesh.rank, default=None)


class Meshes:
    """Raises ValueError for a sharding that does not fit its mesh or tensor."""

    def __init__(
        self, declared: dict[str, SdyMesh], main: Mesh | None, other_symbols: set[str]
    ) -> None:
        self._declared = declared
        self._taken = other_symbols | declared.keys()
        self._name_of: dict[Mesh, str] = {}
        for name, mesh in declared.items():
            if value := mesh_of(mesh):
                self._name_of.setdefault(value, name)
        self._main = main
        ids = [mesh.device_ids for mesh in self._name_of if mesh.device_ids]
        self._has_stages = len(self._name_of) > 1 and any(max(own) >= len(own) for own in ids)
        """Then a mesh says where a tensor is, also one that it does not split."""
        self.used: dict[str, Mesh] = {}
        """What the module must declare, the main mesh first."""
        if main is not None:
            self._use(main)

    def _use(self, mesh: Mesh) -> str:
        if mesh not in self._name_of:
            self._name_of[mesh] = unused_name("mesh", self._taken)
            self._taken.add(self._name_of[mesh])
        self.used[self._name_of[mesh]] = mesh
        return self._name_of[mesh]

    def _place(self, mesh: Mesh, sharding: Sharding, rank: int) -> Placement:
        if self._main is not None and mesh != self._main:
            with suppress(ValueError):
                axes = Sharding(sharding.split, sharding.partial)
                axes = get_op_sharding(mesh, axes, rank).to_sharding(self._main)
                sharding = Sharding(axes.split, axes.partial, sharding.kind)
                mesh = self._main
        return Placement(self._use(mesh), sharding)

    def _on_one_device(self, device: int) -> Layout:
        if self._main is None:
            self._main = Mesh([1], [device])
        alone = list(self._main.devices) == [device] if self._main.size == 1 else False
        return Layout(Placement(self._use(self._main), REPLICATED), (), None if alone else device)

    def from_sdy(self, written: TensorSharding, rank: int) -> Layout | None:
        """None if `written` leaves everything undecided."""
        declared = written.mesh
        if isinstance(declared, str):
            if declared not in self._declared:
                raise ValueError(f"the sharding names @{declared}, which no sdy.mesh declares")
            declared = self._declared[declared]
        mesh = mesh_of(declared)
        if mesh is None and declared.device_ids:
            return self._on_one_device(declared.device_ids[0])
        if len(written.dimensions) != rank:
            listed = len(written.dimensions)
            raise ValueError(f"the sharding has {listed} dimensions, but the tensor has {rank}")
        # We cannot bar single axes from an open dimension, so `replicated` closes them all.
        opened = [d for d, entry in enumerate(written.dimensions) if entry.is_open]
        open_dimensions = () if written.replicated else tuple(opened)
        split = [entry.axes for entry in written.dimensions]
        names_stage = mesh is not None and self._has_stages
        if not (any(split) or written.unreduced or written.replicated or names_stage):
            mesh = self._main or mesh
            if mesh is None or 0 < rank == len(opened):
                return None
        elif mesh is None:
            raise ValueError("the sharding names an axis, but its mesh is empty")
        sharding = Sharding(
            ([_axis(mesh, reference) for reference in axes] for axes in split),
            [_axis(mesh, reference) for reference in written.unreduced],
            written.unreduced_kind,
        )
        Sharding([sharding.axes, [_axis(mesh, r) for r in written.replicated]]).check(mesh)
        return Layout(self._place(mesh, sharding, rank), open_dimensions)

    def numbers(self, mesh: str | SdyMesh, names: Iterable[str]) -> tuple[int, ...]:
        """The axes of the main mesh that hold these axes of `mesh`."""
        together = DimensionSharding(tuple(map(AxisRef, names)))
        layout = self.from_sdy(TensorSharding(mesh, (together,)), 1)
        assert layout is not None
        return tuple(sorted({axis.number for axis in layout.placement.sharding.axes}))

    def from_hlo(self, written: OpSharding, rank: int) -> Layout | None:
        if written.type is ShardingType.UNKNOWN:
            return None
        if written.type is ShardingType.MAXIMAL:
            return self._on_one_device(written.tile_assignment_devices[0])
        if written.type is ShardingType.OTHER and len(written.proto.tiles_per_dimension) != rank:
            raise ValueError(f"{written.to_hlo()} does not suit a tensor of rank {rank}")
        if self._main is None and written.type is ShardingType.REPLICATED:
            return None
        if self._main is not None:
            with suppress(ValueError):
                sharding = written.to_sharding(self._main)
                return Layout(Placement(self._use(self._main), sharding))
        mesh, sharding = written.to_mesh()
        return Layout(Placement(self._use(mesh), sharding))
