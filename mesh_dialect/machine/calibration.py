"""Fitting a machine's figures to timed collectives and kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from mesh_dialect.limits import MAX_MATRIX_TRAFFIC
from mesh_dialect.machine.machine import Machine, MatrixShape
from mesh_dialect.machine.network import Level, Link
from mesh_dialect.sharding.mesh import Mesh

Figures = dict[str, float]

_PULL = 0.02
"""Keeps a figure at its start if the timings say nothing of it."""
_PROBE = 0.02
_LONGEST_STEP = 0.7
"""Both in the logarithm of a figure."""
_MOST_STEPS = 60
_LEAST_GAIN = 1e-4
_SHORT = 1e-6
"""Seconds, in place of a 0 that a fit could not leave."""
_LEAST_SHARE = 0.001


class TimedCollective(NamedTuple):
    collective: str
    """As a mesh op is called."""
    devices: int
    nodes: int
    """Over which the devices are spread evenly."""
    size: int
    """As in nccl-tests: the bytes of the whole array of a gather or scatter, or else of a tile."""
    seconds: float

    @property
    def bytes_sent(self) -> float:
        if self.collective == "shift":
            return self.size
        passes = 2 if self.collective == "all_reduce" else 1
        return passes * self.size * (self.devices - 1) / self.devices


@cache
def _mesh_on_nodes(devices: int, nodes: int, node_size: int | None) -> Mesh:
    each = devices // nodes
    ids = [node * (node_size or each) + own for node in range(nodes) for own in range(each)]
    return Mesh((nodes, each), ids)


def collective_seconds(machine: Machine, timings: Sequence[TimedCollective]) -> np.ndarray:
    """The estimates for `timings`. The first level of the machine's links is a node."""

    @cache
    def link(collective: str, devices: int, nodes: int) -> Link:
        mesh = _mesh_on_nodes(devices, nodes, machine.links[0].devices)
        return machine.link(mesh, [0, 1], collective)

    return np.array([link(*timing[:3]).seconds(timing.bytes_sent) for timing in timings])


def fit(
    start: Mapping[str, float],
    estimate: Callable[[Figures], np.ndarray],
    measured: Sequence[float] | np.ndarray,
    weights: np.ndarray | float = 1.0,
    highest: Mapping[str, float] | None = None,
    spread: float = 0.2,
) -> Figures:
    """The positive figures whose estimates are off by the least factors, by Gauss-Newton.

    The loss is Cauchy's: a timing that is off by far more than `spread` hardly pulls on the fit.
    """
    origin = np.log(list(start.values()))
    ceiling = np.log([(highest or {}).get(name, np.inf) for name in start])

    def figures(point: np.ndarray) -> Figures:
        return dict(zip(start, np.exp(point).tolist(), strict=True))

    def errors(point: np.ndarray) -> np.ndarray:
        return np.log(estimate(figures(point)) / measured)

    def loss(point: np.ndarray) -> float:
        misfit = weights * spread**2 * np.log1p((errors(point) / spread) ** 2)
        return misfit.sum() + _PULL**2 * ((point - origin) ** 2).sum()

    point = origin
    least = loss(point)
    axes = np.eye(len(point))
    for _ in range(_MOST_STEPS):
        here = errors(point)
        slopes = np.stack([(here - errors(point - _PROBE * axis)) / _PROBE for axis in axes], 1)
        trust = np.sqrt(weights / (1 + (here / spread) ** 2))
        rows = np.vstack([slopes * trust[:, None], _PULL * axes])
        step = np.linalg.lstsq(rows, np.hstack([-here * trust, _PULL * (origin - point)]))[0]
        step = step.clip(-_LONGEST_STEP, _LONGEST_STEP)
        trials = [np.minimum(point + step * length, ceiling) for length in (1, 0.3, 0.1)]
        lowest, best = min(((loss(trial), trial) for trial in trials), key=lambda pair: pair[0])
        if lowest >= least * (1 - _LEAST_GAIN):
            break
        point = best
        least = lowest
    return figures(point)


def _level_figures(level: Level, is_nearest: bool) -> Figures:
    """Where a fit starts. A node's bulk delay is one startup, and a network's grows with rings."""
    delay = "bulk_startup" if is_nearest else "bulk_latency"
    figures = {name: getattr(level, name) for name in ("bandwidth", "small_share", "send_share")}
    figures |= {name: getattr(level, name) or _SHORT for name in ("latency", "startup", delay)}
    return figures | ({"switch_share": level.switch_share} if level.switch_share else {})


def _with_fitted_level(
    machine: Machine, number: int, timings: Sequence[TimedCollective]
) -> Machine:
    start = _level_figures(machine.links[number], number == 0)
    ports = min(each.devices // each.nodes for each in timings)
    if number and ports > 1:
        # The network starts as the slower level, or else no estimate would depend on it.
        start["bandwidth"] = min(start["bandwidth"], machine.links[0].bandwidth / ports / 2)
    shares = {name: 1.0 for name in start if name.endswith("share")}

    def with_figures(figures: Figures) -> Machine:
        figures = figures | {name: max(figures[name], _LEAST_SHARE) for name in shares}
        levels = list(machine.links)
        levels[number] = replace(levels[number], **figures)
        return replace(machine, links=tuple(levels))

    def estimate(figures: Figures) -> np.ndarray:
        return collective_seconds(with_figures(figures), timings)

    measured = [each.seconds for each in timings]
    # The first fit is pulled by every timing, however far off the start is.
    rough = fit(start, estimate, measured, highest=shares, spread=10)
    return with_figures(fit(rough, estimate, measured, highest=shares))


def with_fitted_links(machine: Machine, timings: Sequence[TimedCollective]) -> Machine:
    """Fits a node's links to the timings within one, and then the network to the others."""
    within = [each for each in timings if each.nodes == 1]
    across = [each for each in timings if each.nodes > 1]
    for number, own in enumerate([within, across]):
        if own:
            machine = _with_fitted_level(machine, number, own)
    return machine


def with_fitted_matmuls(
    machine: Machine, element: str, timings: Mapping[MatrixShape, float], element_bytes: int
) -> Machine:
    """Scales all matrix rates, and sets the figures that depend on a shape."""

    def with_figures(figures: Figures) -> Machine:
        return replace(
            machine,
            matrix_flops=tuple(
                (name, rate * figures["scale"]) for name, rate in machine.matrix_flops
            ),
            matrix_prologue=figures["prologue"],
            matrix_tail=figures["tail"],
            matrix_overlap=figures["overlap"],
            matrix_traffic=max(figures["traffic"], 1),
        )

    def estimate(figures: Figures) -> np.ndarray:
        own = with_figures(figures)
        seconds = []
        for shape in timings:
            rows, columns, depth = shape
            moved = element_bytes * (rows * depth + depth * columns + rows * columns)
            seconds.append(own.kernel_seconds(2 * prod(shape), 0, element, moved, shape))
        return np.array(seconds)

    start = {
        "scale": 1,
        "prologue": machine.matrix_prologue or 8,
        "tail": machine.matrix_tail or 512,
        "overlap": machine.matrix_overlap or 0.5,
    }
    highest = {"overlap": 1, "traffic": MAX_MATRIX_TRAFFIC}
    measured = list(timings.values())
    # A fit cannot walk from a library that packs its operands to one that does not.
    fits = [
        fit(start | {"traffic": times}, estimate, measured, highest=highest) for times in (1.1, 4)
    ]
    figures = min(fits, key=lambda own: np.abs(np.log(estimate(own) / measured)).sum())
    return with_figures(figures | {name: round(figures[name]) for name in ("prologue", "tail")})
