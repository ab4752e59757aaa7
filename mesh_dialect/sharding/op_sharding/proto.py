"""XLA's OpSharding message as a checked value. It numbers devices by position, 0..n-1."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from mesh_dialect.limits import MAX_DEVICES
from mesh_dialect.sharding.mesh import check_ids
from mesh_dialect.sharding.reduction import Reduction


class ShardingType(IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    """On one device."""
    TUPLE = 2
    OTHER = 3
    """Tiled."""
    MANUAL = 4
    UNKNOWN = 5
    UNREDUCED = 6


SUBGROUP_TYPES = (ShardingType.MANUAL, ShardingType.UNREDUCED, ShardingType.REPLICATED)
"""What a trailing entry of the tile assignment can stand for, in XLA's order."""

_UNREDUCED_KINDS = (Reduction.SUM, Reduction.MAX, Reduction.MIN)
KIND_METADATA = "sdy::reduction_op"
"""The `op_type` of the metadata entry whose `op_name` is the kind, in capitals."""

_INTEGER_LISTS = (
    "tile_assignment_dimensions",
    "tile_assignment_devices",
    "iota_reshape_dims",
    "iota_transpose_perm",
)
_TILING_FIELDS = (*_INTEGER_LISTS, "replicate_on_last_tile_dim", "last_tile_dims")


def transposed_iota(shape: Sequence[int], permutation: Sequence[int]) -> list[int]:
    """`arange(n).reshape(shape).transpose(permutation).ravel()`."""
    numbers = [0]
    for axis in permutation:
        if shape[axis] > 1:
            stride = math.prod(shape[axis + 1 :])
            steps = range(0, stride * shape[axis], stride)
            numbers = [number + step for number in numbers for step in steps]
    return numbers


def kind_in_metadata(entries: Iterable[tuple[str, str]]) -> Reduction:
    """The kind that the `op_type` and `op_name` of these entries give an unreduced value."""
    names = {name for type_, name in entries if type_ == KIND_METADATA} or {"SUM"}
    if len(names) > 1 or not names <= {kind.name for kind in _UNREDUCED_KINDS}:
        raise ValueError(f"{KIND_METADATA} must be one of SUM, MAX and MIN, got {sorted(names)}")
    return Reduction[names.pop()]


def _device_count(name: str, sizes: Sequence[int]) -> int:
    count = 1
    for size in sizes:
        if size < 1:
            raise ValueError(f"{name} must be positive, got {size}")
        count *= size
        if count > MAX_DEVICES:
            raise ValueError(f"{name} make too many devices; the limit is {MAX_DEVICES}")
    return count


@dataclass(frozen=True)
class OpShardingProto:
    """The fields of the message, under their own names. jaxlib checks few of them; we check all."""

    type: ShardingType = ShardingType.REPLICATED
    tile_assignment_dimensions: tuple[int, ...] = ()
    tile_assignment_devices: tuple[int, ...] = ()
    tuple_shardings: tuple[OpShardingProto, ...] = ()
    replicate_on_last_tile_dim: bool = False
    last_tile_dims: tuple[ShardingType, ...] = ()
    iota_reshape_dims: tuple[int, ...] = ()
    iota_transpose_perm: tuple[int, ...] = ()
    is_shard_group: bool = False
    shard_group_id: int = 0
    shard_group_type: int = 0
    """0 for `shard_as`, 1 for `shard_like`."""
    unreduced_kind: Reduction = Reduction.SUM
    """How unreduced pieces combine. The message has no such field, and says it in `metadata`."""

    def __post_init__(self) -> None:
        for name in _INTEGER_LISTS:
            object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
        object.__setattr__(self, "type", ShardingType(self.type))
        object.__setattr__(self, "last_tile_dims", tuple(map(ShardingType, self.last_tile_dims)))
        object.__setattr__(self, "tuple_shardings", tuple(self.tuple_shardings))
        self._check_unused_fields()
        self._check_shard_group()
        self._check_unreduced_kind()
        if self.type is ShardingType.OTHER:
            self._check_subgroups()
            self._check_tile_devices()
        elif self.type is ShardingType.MAXIMAL:
            self._check_single_device()
        elif self.type is ShardingType.TUPLE:
            self._check_leaves()

    def _check_unused_fields(self) -> None:
        used = {
            ShardingType.OTHER: _TILING_FIELDS,
            ShardingType.MAXIMAL: ("tile_assignment_dimensions", "tile_assignment_devices"),
            ShardingType.TUPLE: ("tuple_shardings",),
        }.get(self.type, ())
        for name in (*_TILING_FIELDS, "tuple_shardings"):
            if name not in used and getattr(self, name):
                raise ValueError(f"a sharding of type {self.type.name} cannot have {name}")

    def _check_shard_group(self) -> None:
        if not self.is_shard_group:
            object.__setattr__(self, "shard_group_id", 0)
            object.__setattr__(self, "shard_group_type", 0)
        elif self.type is ShardingType.TUPLE:
            raise ValueError("a tuple cannot be in a shard group; its leaves can")
        elif self.shard_group_type not in (0, 1):
            raise ValueError(f"shard_group_type is {self.shard_group_type}, not 0 (AS) or 1 (LIKE)")
        elif not 0 <= self.shard_group_id < 2**63:
            raise ValueError(f"shard_group_id {self.shard_group_id} is out of range")

    def _check_unreduced_kind(self) -> None:
        is_unreduced = ShardingType.UNREDUCED in (self.type, *self.last_tile_dims)
        kind = Reduction(self.unreduced_kind) if is_unreduced else Reduction.SUM
        if kind not in _UNREDUCED_KINDS:
            raise ValueError(f"an unreduced value is a partial sum, max or min, not a {kind}")
        object.__setattr__(self, "unreduced_kind", kind)

    def _check_subgroups(self) -> None:
        if not self.tile_assignment_dimensions:
            raise ValueError("a tiled sharding needs tile_assignment_dimensions")
        if self.replicate_on_last_tile_dim and self.last_tile_dims:
            raise ValueError("replicate_on_last_tile_dim and last_tile_dims exclude each other")
        for kind in self.last_tile_dims:
            if kind not in SUBGROUP_TYPES:
                raise ValueError(f"last_tile_dims cannot hold {kind.name}")
        if len(self.last_tile_dims) > len(self.tile_assignment_dimensions):
            raise ValueError(
                f"last_tile_dims has {len(self.last_tile_dims)} entries, but the tile assignment "
                f"has {len(self.tile_assignment_dimensions)} dimensions"
            )

    def _check_tile_devices(self) -> None:
        count = _device_count("tile_assignment_dimensions", self.tile_assignment_dimensions)
        listed = self.tile_assignment_devices
        shape = self.iota_reshape_dims
        if listed and (shape or self.iota_transpose_perm):
            raise ValueError("the devices are given both as a list and as an iota")
        given = _device_count("iota_reshape_dims", shape) if shape else len(listed)
        if given != count:
            raise ValueError(f"the tile assignment has {count} tiles, but {given} devices")
        if sorted(self.iota_transpose_perm) != list(range(len(shape))):
            raise ValueError(
                f"iota_transpose_perm {list(self.iota_transpose_perm)} is not a permutation "
                f"of the {len(shape)} dimensions of the iota"
            )
        check_ids("the tile assignment", listed)
        if listed and max(listed) >= count:
            raise ValueError(
                f"the tile assignment names device {max(listed)}, but it holds positions "
                f"0..{count - 1}; global ids belong in the device assignment"
            )

    def _check_single_device(self) -> None:
        listed = self.tile_assignment_devices
        if len(listed) != 1:
            raise ValueError(f"a maximal sharding names one device, not {len(listed)}")
        if not 0 <= listed[0] < MAX_DEVICES:
            raise ValueError(f"device {listed[0]} is out of range; the limit is {MAX_DEVICES}")
        if any(size != 1 for size in self.tile_assignment_dimensions):
            raise ValueError("a maximal sharding has one tile")

    def _check_leaves(self) -> None:
        if any(leaf.type is ShardingType.TUPLE for leaf in self.tuple_shardings):
            raise ValueError("a tuple sharding lists its leaves flat; it cannot hold a tuple")
        counts = sorted({leaf.tile_count for leaf in self.tuple_shardings} - {0})
        if len(counts) > 1:
            raise ValueError(f"the tuple's leaves lie on {counts[0]} and on {counts[1]} devices")
        if counts and self.devices_needed > counts[0]:
            raise ValueError(
                f"the tuple lies on {counts[0]} devices, "
                f"but a leaf names device {self.devices_needed - 1}"
            )

    @property
    def tile_count(self) -> int:
        """The number of devices that a tiling fixes, or 0 if there is no tiling."""
        if self.type is ShardingType.OTHER:
            return math.prod(self.tile_assignment_dimensions)
        return max((leaf.tile_count for leaf in self.tuple_shardings), default=0)

    @property
    def devices_needed(self) -> int:
        """The length of the shortest device assignment that fits."""
        if self.type is ShardingType.MAXIMAL:
            return self.tile_assignment_devices[0] + 1
        return max((leaf.devices_needed for leaf in self.tuple_shardings), default=self.tile_count)

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """The owner of each tile, whichever form holds them."""
        if self.iota_reshape_dims:
            return tuple(transposed_iota(self.iota_reshape_dims, self.iota_transpose_perm))
        return self.tile_assignment_devices

    @property
    def subgroup_types(self) -> tuple[ShardingType, ...]:
        if self.replicate_on_last_tile_dim:
            return (ShardingType.REPLICATED,)
        return self.last_tile_dims

    @property
    def tiles_per_dimension(self) -> tuple[int, ...]:
        sizes = self.tile_assignment_dimensions
        return sizes[: len(sizes) - len(self.subgroup_types)]

    def subgroups(self) -> tuple[dict[ShardingType, int], list[int]]:
        """The size of each of `SUBGROUP_TYPES`, and the positions with the subgroups in that order.

        Replicas are sorted, since their order means nothing.
        """
        sizes = self.tile_assignment_dimensions
        rank = len(self.tiles_per_dimension)
        order = list(range(rank))
        counts = {}
        for kind in SUBGROUP_TYPES:
            entries = [i for i, other in enumerate(self.subgroup_types, rank) if other is kind]
            counts[kind] = math.prod(sizes[i] for i in entries)
            order += entries
        positions = [self.positions[i] for i in transposed_iota(sizes, order)]
        replicas = counts[ShardingType.REPLICATED]
        for start in range(0, len(positions) if replicas > 1 else 0, replicas):
            positions[start : start + replicas] = sorted(positions[start : start + replicas])
        return counts, positions

    @cached_property
    def meaning(self) -> Hashable:
        """Equal for two spellings of one sharding, such as an iota and its list."""
        labels = (
            self.is_shard_group,
            self.shard_group_id,
            self.shard_group_type,
            self.unreduced_kind,
        )
        if self.type is not ShardingType.OTHER:
            leaves = tuple(leaf.meaning for leaf in self.tuple_shardings)
            return self.type, labels, self.tile_assignment_devices, leaves
        counts, positions = self.subgroups()
        for kind in reversed(SUBGROUP_TYPES):
            if counts[kind] == self.tile_count:
                return kind, labels, (), ()
        return self.type, labels, self.tiles_per_dimension, tuple(counts.values()), tuple(positions)
