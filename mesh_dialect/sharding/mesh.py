"""A grid of devices, and references to its axes."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from mesh_dialect.limits import MAX_DEVICES, MAX_LINK_FIGURE, MAX_MESH_RANK

Shape = tuple[int | None, ...]
"""Sizes of a tensor or a mesh. None is `?`."""


def format_shape(shape: Shape) -> str:
    return "x".join("?" if size is None else str(size) for size in shape)


class Axis(NamedTuple):
    """A mesh axis, or the part of it that has `size` steps and follows parts of `before` steps.

    An axis of 8 seen as 2x4 has the parts `Axis(i, 1, 2)` and `Axis(i, 2, 4)`.
    """

    number: int
    before: int = 1
    size: int = 0
    """0 stands for the whole axis, whatever its size."""

    @staticmethod
    def unsplit(size: int) -> Axis:
        """A factor of a dimension that every device keeps whole, ahead of further axes."""
        return Axis(-1, 1, size)

    @property
    def is_unsplit(self) -> bool:
        return self.number == -1 and self.size > 0

    def clashes_with(self, other: Axis) -> bool:
        """Whether one sharding cannot hold both: they overlap, or cut the axis differently."""
        if self.number != other.number or self.is_unsplit:
            return False
        if not self.size or not other.size:
            return True
        major, minor = sorted((self, other))
        return minor.before % (major.before * major.size) != 0

    def __str__(self) -> str:
        if self.is_unsplit:
            return f"*{self.size}"
        return f"{self.number}:({self.before}){self.size}" if self.size else str(self.number)


Axes = tuple[Axis, ...]


@dataclass(frozen=True, init=False)
class Mesh:
    """Devices in a row-major grid. A *position* counts them 0..n-1; an *id* names one globally."""

    shape: Shape
    device_ids: tuple[int, ...] | None
    """The id at each position. None means that they are the positions."""
    axis_names: tuple[str, ...] | None
    bandwidths: tuple[float, ...] | None
    """Bytes per second that a device sends along each axis."""
    latencies: tuple[float, ...] | None
    """Seconds that a collective along each axis takes before any byte arrives."""

    def __init__(
        self,
        shape: Iterable[int | None],
        device_ids: Iterable[int] | None = None,
        axis_names: Iterable[str] | None = None,
        *,
        bandwidths: Iterable[float] | None = None,
        latencies: Iterable[float] | None = None,
    ) -> None:
        fields = {
            "shape": tuple(None if size is None else operator.index(size) for size in shape),
            "device_ids": None if device_ids is None else tuple(map(operator.index, device_ids)),
            "axis_names": None if axis_names is None else tuple(axis_names),
            "bandwidths": None if bandwidths is None else tuple(map(float, bandwidths)),
            "latencies": None if latencies is None else tuple(map(float, latencies)),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        self._check_shape()
        self._check_axis_lists()
        self._check_device_ids()
        if self.device_ids == tuple(range(len(self.device_ids or ()))):
            object.__setattr__(self, "device_ids", None)

    def __hash__(self) -> int:
        """Meshes are part of many keys, and their ids may be thousands."""
        return hash((self.shape, self.device_ids and self.device_ids[0]))

    def _check_shape(self) -> None:
        if not self.shape:
            raise ValueError("a mesh needs at least one axis")
        if self.rank > MAX_MESH_RANK:
            raise ValueError(f"the mesh has rank {self.rank}; the limit is {MAX_MESH_RANK}")
        known = [size for size in self.shape if size is not None]
        if any(size < 1 for size in known):
            raise ValueError(f"mesh sizes must be positive, got {format_shape(self.shape)}")
        if math.prod(known) > MAX_DEVICES:
            raise ValueError(f"the mesh has {math.prod(known)} devices; the limit is {MAX_DEVICES}")

    def _check_axis_lists(self) -> None:
        for name in ("axis_names", "bandwidths", "latencies"):
            values = getattr(self, name)
            if values is not None and len(values) != self.rank:
                raise ValueError(f"{name} has {len(values)} entries for {self.rank} mesh axes")
        for name, count in Counter(self.axis_names or ()).items():
            if count > 1:
                raise ValueError(f"axis_names repeats {name!r}")
        if not all(0 < value < math.inf for value in self.bandwidths or ()):
            raise ValueError("bandwidths must be positive and finite")
        if not all(0 <= value < math.inf for value in self.latencies or ()):
            raise ValueError("latencies must be finite and not negative")
        # Costs multiply and divide these figures, and must stay finite.
        low = 1 / MAX_LINK_FIGURE
        high = MAX_LINK_FIGURE
        if not all(low <= value <= high for value in self.bandwidths or ()):
            raise ValueError(f"bandwidths must lie within {low:g} and {high:g}, the limits")
        if not all(value <= high for value in self.latencies or ()):
            raise ValueError(f"latencies must be at most {high:g}, the limit")
        if self.latencies and not self.bandwidths:
            raise ValueError("latencies need bandwidths, to weigh them against bytes")

    def _check_device_ids(self) -> None:
        if self.device_ids is None:
            return
        if not self.is_static:
            raise ValueError("device_ids need a mesh without `?` axes")
        if len(self.device_ids) != self.size:
            raise ValueError(
                f"device_ids has {len(self.device_ids)} entries, but a mesh of shape "
                f"{format_shape(self.shape)} has {self.size} devices"
            )
        check_ids("device_ids", self.device_ids)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    @property
    def static_shape(self) -> tuple[int, ...]:
        if not self.is_static:
            raise ValueError(f"the mesh shape {format_shape(self.shape)} is not known")
        return tuple(size for size in self.shape if size is not None)

    @property
    def size(self) -> int:
        return math.prod(self.static_shape)

    @property
    def devices(self) -> Sequence[int]:
        """The global id at each position."""
        return self.device_ids or range(self.size)

    def axis_number(self, axis: int | str) -> int:
        """The number of an axis given by name or number."""
        if isinstance(axis, str):
            if axis not in (self.axis_names or ()):
                known = ", ".join(map(repr, self.axis_names or ())) or "no named axes"
                raise ValueError(f"unknown axis {axis!r}; the mesh has {known}")
            return (self.axis_names or ()).index(axis)
        if not 0 <= axis < self.rank:
            raise ValueError(f"axis {axis} is out of range for a mesh of rank {self.rank}")
        return axis

    def axis_size(self, axis: Axis) -> int | None:
        return axis.size or self.shape[axis.number]

    def group_size(self, axes: Iterable[Axis]) -> int | None:
        """The number of devices in each group of a collective over `axes`."""
        count = 1
        for axis in axes:
            if not axis.is_unsplit:
                size = self.axis_size(axis)
                if size is None:
                    return None
                count *= size
        return count

    def part(self, number: int, before: int, size: int) -> Axis:
        """A part of an axis, or the plain axis if the part covers all of it."""
        return Axis(number) if size == self.shape[number] else Axis(number, before, size)

    def stride(self, axis: Axis) -> int:
        """How many positions one step along `axis` skips."""
        sizes = self.static_shape
        return math.prod(sizes[axis.number :]) // (axis.before * (axis.size or sizes[axis.number]))

    def index_along(self, axes: Iterable[Axis], position: int) -> int:
        """The place of the device at `position` in its group, counted row-major over `axes`."""
        index = 0
        for axis in axes:
            size = axis.size or self.static_shape[axis.number]
            index = index * size + position // self.stride(axis) % size
        return index

    def groups(self, axes: Iterable[int]) -> list[list[int]]:
        """The positions in each group of a collective over `axes`, in the group's order."""
        inside = list(axes)
        outside = [number for number in range(self.rank) if number not in inside]

        def offsets(numbers: list[int]) -> list[int]:
            steps = [(self.stride(Axis(n)), self.static_shape[n]) for n in numbers]
            return list(map(sum, product(*(range(0, s * size, s) for s, size in steps))))

        members = offsets(inside)
        return [[first + member for member in members] for first in offsets(outside)]

    def global_groups(self, axes: Iterable[int]) -> list[list[int]]:
        """As `groups`, in global ids."""
        devices = self.devices
        return [[devices[position] for position in group] for group in self.groups(axes)]

    def sub_mesh(self, offsets: Sequence[int], shape: Sequence[int]) -> Mesh:
        """The block of `shape` devices that starts at `offsets`. It keeps their global ids."""
        if len(offsets) != self.rank or len(shape) != self.rank:
            raise ValueError(f"a sub-mesh needs {self.rank} offsets and sizes, one for each axis")
        steps = []
        for number, (start, size) in enumerate(zip(offsets, shape, strict=True)):
            if start < 0 or start + size > self.static_shape[number]:
                raise ValueError(
                    f"the sub-mesh takes {start}..{start + size - 1} of axis {number}, "
                    f"which has size {self.shape[number]}"
                )
            stride = self.stride(Axis(number))
            steps.append(range(start * stride, (start + size) * stride, stride))
        devices = self.devices
        ids = [devices[sum(parts)] for parts in product(*steps)]
        return Mesh(
            shape, ids, self.axis_names, bandwidths=self.bandwidths, latencies=self.latencies
        )


def check_ids(name: str, ids: Sequence[int]) -> None:
    for device, count in Counter(ids).items():
        if device < 0:
            raise ValueError(f"{name} holds the negative id {device}")
        if device >= 2**63:
            raise ValueError(f"{name} holds an id that does not fit into 64 bits")
        if count > 1:
            raise ValueError(f"{name} repeats device {device}")


def positions_in(mesh: Mesh) -> dict[int, int]:
    """The position of each global id."""
    return {device: position for position, device in enumerate(mesh.devices)}


def same_devices(first: Mesh, second: Mesh) -> bool:
    """Whether both are known to hold the same devices, in any order."""
    if not first.is_static or not second.is_static or first.size != second.size:
        return False
    return first.device_ids == second.device_ids or set(first.devices) == set(second.devices)
