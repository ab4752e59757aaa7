"""Links between devices, and the speed that they give a collective over some mesh axes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil, inf, prod
from typing import NamedTuple

from mesh_dialect.sharding.mesh import Axis, Mesh

NOMINAL_AXIS = 2
"""The size that a `?` axis counts as: the least that sends anything."""
_POINT_TO_POINT = ("collective_permute", "shift", "send", "recv")


class Link(NamedTuple):
    """What one device of a group gets. A collective takes `latency + bytes sent / bandwidth`."""

    bandwidth: float
    latency: float


@dataclass(frozen=True)
class Level:
    """Joins consecutive device ids into domains, such as nodes, behind a switch or as a torus."""

    bandwidth: float
    """Bytes per second that collectives achieve one way: for a device, or on a torus's link."""
    latency: float
    """Of one hop."""
    devices: int | None = None
    """In one domain. None takes in all."""
    torus: int = 0
    """The number of its dimensions. 0 is a switch."""
    wraps: int = 1
    """A torus closes into rings along the sides whose length is a multiple of this."""
    startup: float = 0.0
    """The latency of a collective that does not grow with its hops."""


class _Run(NamedTuple):
    """The devices along one mesh axis: `size` ids, `stride` apart on average."""

    stride: float
    size: int


class _Group:
    """The ids of a collective's devices, described without listing them."""

    def __init__(self, mesh: Mesh, axes: Iterable[Axis]) -> None:
        if not mesh.is_static:
            mesh = Mesh(size or NOMINAL_AXIS for size in mesh.shape)
        ids = mesh.devices
        self.devices = max(mesh.device_ids) + 1 if mesh.device_ids else mesh.size
        self.runs: list[_Run] = []
        for axis in axes:
            if not axis.is_unsplit and (size := mesh.axis_size(axis) or 1) > 1:
                stride = mesh.stride(axis)
                if mesh.device_ids:
                    line = ids[: stride * size : stride]
                    stride = (max(line) - min(line)) / (size - 1)
                self.runs.append(_Run(stride, size))
        self.size = prod(run.size for run in self.runs)

    def within(self, domain: int) -> int:
        """How many of the group share a domain of so many consecutive ids."""
        if domain >= self.devices:
            return self.size
        count = 1
        for stride, size in self.runs:
            length = round(stride * size)
            straddles = length < domain and domain % length
            count *= ceil(size / 2) if straddles else min(size, ceil(domain / stride))
        return count

    def spacing(self, domain: int) -> float:
        """How many domains lie from one of the group's to its next."""
        strides = (run.stride for run in self.runs if run.stride * run.size > domain)
        return max(min(strides, default=domain) / domain, 1)


def torus_sides(devices: int, dimensions: int) -> list[int]:
    """The shape closest to a cube, longest side first: the one that clouds hand out."""
    factors = []
    factor = 2
    while devices > 1:
        while devices % factor and factor * factor <= devices:
            factor += 1
        factors.append(devices if devices % factor else factor)
        devices //= factors[-1]
    sides = [1] * dimensions
    for factor in reversed(factors):
        sides[sides.index(min(sides))] *= factor
    return sorted(sides, reverse=True)


def _on_torus(level: Level, group: _Group, inner: int, collective: str) -> Link:
    """`inner` devices share each place of the torus."""
    places = ceil(min(level.devices or group.devices, group.devices) / inner)
    links = []
    hops = 0.0
    bisection = inf
    for side in torus_sides(places, level.torus):
        members = group.within(inner * side) / group.within(inner)
        spacing = group.spacing(inner)
        inner *= side
        if members > 1:
            directions = 2 if side % level.wraps == 0 and members * spacing >= side else 1
            # Groups whose members alternate along a line share its links.
            links.append(directions / spacing)
            hops += (members - 1) * spacing / directions
            bisection = min(bisection, 4 * links[-1] / members)
    if collective in _POINT_TO_POINT:
        return Link(level.bandwidth * min(1, *links), level.latency * len(links))
    share = min(sum(links), bisection) if collective == "all_to_all" else sum(links)
    return Link(level.bandwidth * share, level.latency * hops)


def _on_switch(level: Level, group: _Group, inner: int, collective: str) -> Link:
    """`inner` devices make one domain of the level below."""
    if collective in _POINT_TO_POINT:
        return Link(level.bandwidth, level.latency)
    near = group.within(inner)
    far = group.within(level.devices or group.devices)
    # Rings cross the level through the links of all near devices at once.
    share = (group.size - 1) / (group.size - near) * (1 if collective == "all_to_all" else near)
    return Link(level.bandwidth * share, level.latency * (far / near - 1))


def link_through(
    levels: Sequence[Level], mesh: Mesh, axes: Iterable[Axis], collective: str
) -> Link:
    """The slowest level that the group crosses sets the pace, and the hops of all add up."""
    group = _Group(mesh, axes)
    inner = 1
    bandwidth = inf
    latency = 0.0
    for level in levels:
        outer = level.devices or group.devices
        if group.within(outer) > group.within(inner):
            link = (_on_torus if level.torus else _on_switch)(level, group, inner, collective)
            bandwidth = min(bandwidth, link.bandwidth)
            latency += level.startup + link.latency
        inner = outer
    return Link(bandwidth, latency)
