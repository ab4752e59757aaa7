"""The wrapper that keeps global device ids beside XLA's positions."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from mesh_dialect.sharding.mesh import Axes, Mesh, check_ids
from mesh_dialect.sharding.op_sharding import partition_spec, text, tile_assignment, wire
from mesh_dialect.sharding.op_sharding.proto import OpShardingProto, ShardingType
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding


def _ids(name: str, ids: Iterable[int]) -> tuple[int, ...]:
    ids = tuple(map(operator.index, ids))
    check_ids(name, ids)
    return ids


def _in_mesh_order(proto: OpShardingProto, tile_ids: tuple[int, ...]) -> tuple[int, ...]:
    if not proto.positions:
        return tile_ids
    if len(tile_ids) != len(proto.positions):
        raise ValueError(
            f"the sharding has {len(proto.positions)} tiles, but {len(tile_ids)} global ids"
        )
    if proto.devices_needed > len(tile_ids):
        raise ValueError(
            f"{text.to_text(proto)} is one of at least {proto.devices_needed} devices; "
            "give them all as device_assignment"
        )
    return tuple(device for _, device in sorted(zip(proto.positions, tile_ids, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class OpSharding:
    """An XLA sharding and its devices. Give either list of ids; the other follows.

    Without ids the devices are the positions. Two are equal if they mean the same on the same
    device assignment, however they are spelled. A subclass may add fields of its own.
    """

    proto: OpShardingProto
    """jaxlib's own `OpSharding` is accepted too."""
    global_tile_assignment: Sequence[int] = ()
    """Global ids in tile order. A sharding without tiles has them in mesh order."""
    _: KW_ONLY
    device_assignment: Sequence[int] = ()
    """Global ids in mesh order: position p is device `device_assignment[p]`."""
    mesh: Mesh | None = field(default=None, compare=False)
    """The mesh that this was made from, which `to_mesh` and `to_jax` prefer."""

    def __post_init__(self) -> None:
        proto: Any = self.proto
        if not isinstance(proto, OpShardingProto):
            if not hasattr(proto, "SerializeToString"):
                raise ValueError(f"expected an OpSharding message, got {type(proto).__name__}")
            proto = wire.from_bytes(proto.SerializeToString())
        given = _ids("global_tile_assignment", self.global_tile_assignment)
        devices = _ids("device_assignment", self.device_assignment)
        if not devices:
            devices = _in_mesh_order(proto, given) if given else tuple(range(proto.devices_needed))
        if len(devices) < proto.devices_needed or proto.tile_count not in (0, len(devices)):
            raise ValueError(
                f"the sharding needs {proto.devices_needed} devices, "
                f"but device_assignment has {len(devices)}"
            )
        tile_ids = tuple(devices[position] for position in proto.positions) or devices
        if given and given != tile_ids:
            raise ValueError(
                f"global_tile_assignment is {list(given)}, "
                f"but device_assignment puts the tiles on {list(tile_ids)}"
            )
        object.__setattr__(self, "proto", proto)
        object.__setattr__(self, "global_tile_assignment", tile_ids)
        object.__setattr__(self, "device_assignment", devices)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OpSharding):
            return NotImplemented
        same_devices = self.device_assignment == other.device_assignment
        return same_devices and self.proto.meaning == other.proto.meaning

    def __hash__(self) -> int:
        return hash((self.proto.meaning, self.device_assignment))

    def __repr__(self) -> str:
        devices = list(self.device_assignment)
        return f"{self.__class__.__name__}({self.to_hlo()}, device_assignment={devices})"

    @property
    def type(self) -> ShardingType:
        return self.proto.type

    @property
    def tile_assignment_dimensions(self) -> tuple[int, ...]:
        return self.proto.tile_assignment_dimensions

    @property
    def tile_assignment_devices(self) -> tuple[int, ...]:
        """Empty in the iota form, as in the message. `proto.positions` serves both forms."""
        return self.proto.tile_assignment_devices

    @property
    def replicate_on_last_tile_dim(self) -> bool:
        return self.proto.replicate_on_last_tile_dim

    @property
    def last_tile_dims(self) -> tuple[ShardingType, ...]:
        return self.proto.last_tile_dims

    @property
    def iota_reshape_dims(self) -> tuple[int, ...]:
        return self.proto.iota_reshape_dims

    @property
    def iota_transpose_perm(self) -> tuple[int, ...]:
        return self.proto.iota_transpose_perm

    @property
    def tuple_shardings(self) -> tuple[OpSharding, ...]:
        return tuple(
            OpSharding(leaf, device_assignment=self.device_assignment, mesh=self.mesh)
            for leaf in self.proto.tuple_shardings
        )

    @classmethod
    def from_hlo(cls, hlo: str, device_assignment: Sequence[int] = (), **fields: Any) -> Self:
        """Reads HLO text. `fields` are a subclass's own."""
        return cls(text.from_text(hlo), device_assignment=device_assignment, **fields)

    @classmethod
    def from_bytes(cls, data: bytes, device_assignment: Sequence[int] = (), **fields: Any) -> Self:
        """Reads a serialized `xla.OpSharding`."""
        return cls(wire.from_bytes(data), device_assignment=device_assignment, **fields)

    @classmethod
    def from_leaves(cls, leaves: Sequence[OpSharding], **fields: Any) -> Self:
        """The sharding of a tuple. Tuples among `leaves` are flattened, as XLA does."""
        assignments = list(
            dict.fromkeys(leaf.device_assignment for leaf in leaves if leaf.device_assignment)
        )
        if len(assignments) > 1:
            raise ValueError(
                f"a tuple has one device assignment, but its leaves have "
                f"{list(assignments[0])} and {list(assignments[1])}"
            )
        flat: list[OpShardingProto] = []
        for leaf in leaves:
            flat += leaf.proto.tuple_shardings if leaf.type is ShardingType.TUPLE else [leaf.proto]
        proto = OpShardingProto(ShardingType.TUPLE, tuple_shardings=tuple(flat))
        return cls(proto, device_assignment=assignments[0] if assignments else (), **fields)

    @classmethod
    def from_jax(cls, sharding: Any, rank: int | None = None, **fields: Any) -> Self:
        """Reads a `NamedSharding` or a `SingleDeviceSharding`, for a tensor of `rank`."""
        if hasattr(sharding, "spec"):
            mesh = partition_spec.read_jax_mesh(sharding.mesh)
            manual = partition_spec.axes_of(mesh, tuple(sharding.mesh.manual_axes))
            proto = _tile(mesh, sharding.spec, rank, manual)
            return cls(proto, device_assignment=mesh.devices, mesh=mesh, **fields)
        if len(getattr(sharding, "device_set", ())) != 1:
            raise ValueError(f"expected a NamedSharding, got {sharding.__class__.__name__}")
        proto = OpShardingProto(ShardingType.MAXIMAL, tile_assignment_devices=(0,))
        return cls(proto, device_assignment=[d.id for d in sharding.device_set], **fields)

    def to_hlo(self) -> str:
        """HLO text. Like the bytes it holds positions, so pass `device_assignment` along."""
        return text.to_text(self.proto)

    def to_bytes(self) -> bytes:
        return wire.to_bytes(self.proto)

    def to_sharding(self, mesh: Mesh) -> Sharding:
        """The sharding on `mesh` under which every device holds the same data as under this."""
        return tile_assignment.sharding_on(mesh, self.proto, self.device_assignment)

    def to_mesh(self) -> tuple[Mesh, Sharding]:
        """A mesh that this fits, and the sharding on it."""
        mesh = self.mesh or tile_assignment.fitting_mesh(self.proto, self.device_assignment)
        return mesh, self.to_sharding(mesh)

    def to_jax(self, mesh: Any = None) -> Any:
        """A `NamedSharding` on `mesh`, ours or JAX's, or else on a mesh that fits."""
        if mesh is None:
            mesh, sharding = self.to_mesh()
            if any(axis.size for axis in sharding.axes):
                mesh = tile_assignment.fitting_mesh(self.proto, self.device_assignment)
        sharding = self.to_sharding(_our_mesh(mesh))
        if isinstance(mesh, Mesh):
            # JAX allows unreduced values on explicit axes only.
            mesh = partition_spec.make_jax_mesh(mesh, explicit=bool(sharding.partial))
        return partition_spec.make_named_sharding(mesh, sharding)


def _our_mesh(mesh: Any) -> Mesh:
    return mesh if isinstance(mesh, Mesh) else partition_spec.read_jax_mesh(mesh)


def _tile(mesh: Mesh, spec: Any, rank: int | None, manual: Axes = ()) -> OpShardingProto:
    if not isinstance(spec, Sharding):
        spec, length = partition_spec.read_spec(mesh, spec)
        if rank is not None and rank < length:
            raise ValueError(f"the spec has {length} entries, but the tensor has rank {rank}")
        rank = length if rank is None else rank
    elif spec.kind is not Reduction.SUM:
        # Only a JAX spec may have another kind, as it proves that the installed XLA supports it.
        raise ValueError(f"{spec} has no OpSharding: older XLAs would read it as a partial sum")
    if rank is None and spec.axes:
        raise ValueError("a Sharding does not know its tensor's rank, so give rank= as well")
    return tile_assignment.tile(mesh, spec, rank or 0, manual)


def get_op_sharding(mesh: Mesh | Any, spec: Sharding | Any, rank: int | None = None) -> OpSharding:
    """The `OpSharding` of a tensor of `rank` on `mesh`, which may be JAX's too.

    `spec` is a `Sharding`, JAX's `PartitionSpec`, or a tuple with an entry for each dimension:
    None, an axis name or number, or a tuple of those. `rank` defaults to the spec's length.
    """
    mesh = _our_mesh(mesh)
    return OpSharding(_tile(mesh, spec, rank), device_assignment=mesh.devices, mesh=mesh)
