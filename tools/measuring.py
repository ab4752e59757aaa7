"""Timing kernels and collectives on devices that are all at work at once, for a machine file."""

import os
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Protocol

import numpy as np

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.machine.calibration import (
    TimedCollective,
    with_fitted_links,
    with_fitted_matmuls,
)
from mesh_dialect.machine.machine import Machine, MatrixShape
from mesh_dialect.machine.network import Level
from mesh_dialect.progress import Progress

Probe = Callable[[int], float]
"""Runs something so many times on every device. All processes get the same seconds."""

COLLECTIVES = "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "shift"
ELEMENT_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "f32_highest": 4, "f64": 8}
CACHED_ELEMENTS = 1 << 14
_SAMPLES = 5
_SAMPLE_SECONDS = 0.01
_MOST_REPEATS = 1000
_LONG_KERNEL = 0.02
_LONG_COLLECTIVE = 0.25
"""Sizes stop growing once they take so many seconds."""
_LARGEST_SIDE = 8192
_SMALLEST_COLLECTIVE = 1024


class Devices(Protocol):
    """Those of a job. Collectives and elementwise kernels work on f32."""

    hosts: Sequence[Hashable]
    """For each device, what it shares with the others of its node."""
    kind: str
    """As JAX names it, or `cpu`."""
    memory_bytes: int | None
    """None if the devices share their host's."""
    elements: Sequence[str]
    """The keys of `matrix_flops` to measure, the most used first."""
    is_leader: bool

    def matmul(self, element: str, shape: MatrixShape) -> Probe: ...

    def add(self, count: int) -> Probe: ...

    def arithmetic(self) -> tuple[int, Probe]:
        """Its FLOPs, on an array that stays in a CPU's cache."""
        ...

    def collective(
        self, name: str, groups: np.ndarray, count: int, beside: MatrixShape | None = None
    ) -> Probe:
        """Of `count` elements, in each row of `groups`. A matmul may run `beside` it."""
        ...


def _seconds(probe: Probe) -> float:
    probe(1)  # Compiles, connects and allocates.
    repeats = min(int(_SAMPLE_SECONDS / probe(1)) + 1, _MOST_REPEATS)
    return statistics.median(probe(repeats) for _ in range(_SAMPLES)) / repeats


def node_size_of(hosts: Sequence[Hashable]) -> int:
    runs = [len(list(run)) for _, run in groupby(hosts)]
    if len(set(runs)) > 1 or len(runs) > len(set(hosts)):
        raise MeshError(
            "each node must have as many ranks as the others, with consecutive numbers; "
            f"the nodes have {', '.join(map(str, Counter(hosts).values()))}"
        )
    return runs[0]


def with_nodes(machine: Machine, node_size: int) -> Machine:
    """With a level for a node of that size, and one for the network."""
    nearest = replace(machine.links[0], devices=node_size)
    return replace(machine, links=(nearest, machine.links[-1]))


def _large_matmul(devices: Devices, element: str) -> tuple[int, float]:
    """The side of a square one that takes long, and its FLOP/s."""
    side = 256
    while True:
        seconds = _seconds(devices.matmul(element, MatrixShape(side, side, side)))
        if seconds > _LONG_KERNEL or side == _LARGEST_SIDE:
            return side, 2 * side**3 / seconds
        side *= 2


def _with_kernels(machine: Machine, devices: Devices, largest: int, side: int) -> Machine:
    latency = _seconds(devices.add(8))
    count = largest // 4

    def rate(amount: int, probe: Probe) -> float:
        seconds = _seconds(probe)
        return amount / max(seconds - latency, seconds / 2)

    machine = replace(
        machine,
        kernel_latency=latency,
        memory_bandwidth=rate(3 * 4 * count, devices.add(count)),
    )
    if devices.kind == "cpu":
        machine = replace(machine, vector_flops=rate(*devices.arithmetic()))
    main = devices.elements[0]
    sides = side, side // 4, side // 16
    shapes = [MatrixShape(rows, rows, depth) for rows in sides for depth in sides]
    # With few rows, loading the other matrix takes about as long as multiplying.
    # Like a layer's weights, it is too large for a cache.
    shapes += (MatrixShape(side // share, 4 * side, 2 * side) for share in (16, 32, 64, 128))
    timings = {shape: _seconds(devices.matmul(main, shape)) for shape in shapes}
    return with_fitted_matmuls(machine, main, timings, ELEMENT_BYTES[main])


def _with_rates(machine: Machine, rates: dict[str, float], has_base: bool) -> Machine:
    """Types that were not timed keep their ratio to the first, and a base keeps its peak."""
    main = next(iter(rates))
    scale = rates[main] / machine.matrix_rate(main)
    others = {name: rate * scale for name, rate in machine.matrix_flops} if has_base else {}
    return replace(machine, matrix_flops=tuple((others | rates).items()))


def _groupings(count: int, node_size: int, is_torus: bool) -> Iterator[tuple[np.ndarray, int]]:
    """Rows of ranks, and the nodes that each row spans."""
    ranks = np.arange(count)
    sizes = {node_size, count} if is_torus else {2, node_size, 2 * node_size, count}
    for size in sorted(sizes):
        if size > 1 and not count % size and not max(size, node_size) % min(size, node_size):
            yield ranks.reshape(-1, size), max(size // node_size, 1)
    if 1 < node_size < count:
        yield ranks.reshape(-1, node_size).T, count // node_size


def _time_collectives(
    devices: Devices, groups: np.ndarray, nodes: int, largest: int
) -> Iterator[TimedCollective]:
    members = groups.shape[1]
    for name in COLLECTIVES:
        Progress.say(f"timing {name} among {members} devices")
        for size in reversed([largest >> shift for shift in range(0, 40, 3)]):
            count = size // 4 // members * members
            if size >= _SMALLEST_COLLECTIVE and count:
                seconds = _seconds(devices.collective(name, groups, count))
                yield TimedCollective(name, members, nodes, 4 * count, seconds)
                if seconds > _LONG_COLLECTIVE:
                    break


def _overlap(devices: Devices, timings: Sequence[TimedCollective], side: int) -> float:
    """Of the longest all_reduce of all devices that a large matmul could cover."""
    count = len(devices.hosts)
    shape = MatrixShape(side, side, side)
    kernel = _seconds(devices.matmul(devices.elements[0], shape))
    sums = [each for each in timings if each.collective == "all_reduce" and each.devices == count]
    alone = max((each for each in sums if each.seconds <= kernel), default=sums[0])
    groups = np.arange(count).reshape(1, count)
    both = _seconds(devices.collective("all_reduce", groups, alone.size // 4, shape))
    return round(min(max((kernel + alone.seconds - both) / alone.seconds, 0), 1), 1)


def measure(
    devices: Devices, base: Machine | None, node_size: int | None, largest: int
) -> tuple[Machine, list[TimedCollective]]:
    """`base` gives what is not measured. No array has over `largest` bytes, but a matmul's."""
    count = len(devices.hosts)
    on_host = node_size_of(devices.hosts)
    node_size = node_size or on_host
    if count % node_size:
        raise MeshError(f"{count} devices do not fill nodes of {node_size}")
    if count < 2 and base is None:
        raise MeshError("links are timed between two or more devices; start more, or give --base")
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = base or Machine("", 1, 1, (("f32", 1),), 1, (Level(1e10, 1e-6),))
    memory = devices.memory_bytes or host_bytes // on_host
    machine = replace(machine, memory_bytes=memory, reserved_bytes=0)

    Progress.say("timing kernels")
    large = {element: _large_matmul(devices, element) for element in devices.elements}
    rates = {element: rate for element, (_, rate) in large.items()}
    main = devices.elements[0]
    side, _ = large[main]
    machine = _with_rates(machine, rates, base is not None)
    if base is None:  # An accelerator's vector units do about what its exact f32 matmuls do.
        machine = replace(machine, vector_flops=min(rates.values()))
    machine = _with_kernels(machine, devices, largest, side)
    if base is not None:
        efficiency = min(machine.matrix_rate(main) / base.peak_rate(main), 1.0)
        machine = replace(machine, matrix_efficiency=max(efficiency, 0.001))
    if count < 2:
        return machine, []

    if node_size == 1:
        machine = replace(machine, links=machine.links[-1:])
    elif node_size < count or node_size > (machine.links[0].devices or count):
        machine = with_nodes(machine, node_size)
    timings = [
        timing
        for groups, nodes in _groupings(count, node_size, bool(machine.links[0].torus))
        for timing in _time_collectives(devices, groups, nodes if node_size > 1 else 1, largest)
    ]
    machine = replace(machine, overlap=_overlap(devices, timings, side))
    return with_fitted_links(machine, timings), timings
