"""The time of a pipeline that is not written yet, from a chain of tasks under the real schedule."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mesh_dialect.machine.machine import Machine
from mesh_dialect.passes.autoshard.layers import Layer
from mesh_dialect.passes.pipeline.tables import Unit, table_for
from mesh_dialect.resharding.traffic import link_between

_FORWARD_SHARE = 1 / 3
_TIMED_GROUPS = 2, 3
"""Of a microbatch for each stage. Each further group takes as long as the last of these."""


class _Task(NamedTuple):
    stage: int
    seconds: float
    sending_seconds: float
    """Of its result, to the next task."""


class Sketch(NamedTuple):
    stages: int
    schedule: str
    loads: Sequence[float]
    """The share of the FLOPs in each run of layers, along the forward pass."""
    crossings: Sequence[float]
    """The seconds in which the whole batch goes from each run to the next."""
    overlap: float

    @staticmethod
    def of(
        layers: Sequence[Layer],
        cuts: Sequence[int],
        stages: int,
        schedule: str,
        machine: Machine,
        devices: int,
    ) -> "Sketch":
        total = sum(layer.flops for layer in layers)
        loads = [sum(own.flops for own in layers[a:b]) / total for a, b in pairwise(cuts)]
        size = devices // stages
        crossings = []
        for run, cut in enumerate(cuts[1:-1]):
            link = link_between(machine, run % stages * size, (run + 1) % stages * size)
            crossings.append(layers[cut].entering_bytes / size / link.bandwidth)
        return Sketch(stages, schedule, loads, crossings, machine.overlap)

    def seconds(self, microbatches: int, least: float, busy: float) -> float:
        """A stage works for `busy` seconds in the mean, and would need `least` if it lost none.

        What it loses, to collectives and to small kernels, does not go by the FLOPs.
        """
        lost = (busy - least) / len(self.loads)
        runs = [self.stages * (least * load + lost) for load in self.loads]
        tasks = self._tasks(runs, microbatches)
        if self.schedule == "none":
            return microbatches * sum(task.seconds + task.sending_seconds for task in tasks)
        few, more = (groups * self.stages for groups in _TIMED_GROUPS)
        if microbatches <= more:
            return self._end(tasks, microbatches)
        shorter = self._end(tasks, few)
        longer = self._end(tasks, more)
        return longer + (longer - shorter) * (microbatches - more) / (more - few)

    def _tasks(self, runs: Sequence[float], microbatches: int) -> list[_Task]:
        """Of one microbatch. The last run goes forward and backward in one task."""
        *earlier, last = (seconds / microbatches for seconds in runs)
        crossings = [0.0, *(own / microbatches for own in self.crossings)]
        forward = []
        backward = []
        for run, seconds in enumerate(earlier):
            stage = run % self.stages
            forward.append(_Task(stage, seconds * _FORWARD_SHARE, crossings[run + 1]))
            backward.append(_Task(stage, seconds * (1 - _FORWARD_SHARE), crossings[run]))
        return [*forward, _Task(self.stages - 1, last, crossings[-1]), *reversed(backward)]

    def _end(self, tasks: Sequence[_Task], microbatches: int) -> float:
        units = [Unit(task.stage, range(max(n - 1, 0), n)) for n, task in enumerate(tasks)]
        table = table_for(self.schedule, units, microbatches)
        turns = [(number, own) for number in table.starts for own in range(microbatches)]
        free = [0.0] * self.stages
        link_free = [0.0] * self.stages
        arrivals = [0.0] * microbatches
        for number, microbatch in sorted(turns, key=lambda turn: table.round_of(*turn)):
            stage, seconds, sending = tasks[number]
            done = max(free[stage], arrivals[microbatch]) + seconds
            link_free[stage] = max(link_free[stage], done) + sending
            arrivals[microbatch] = link_free[stage]
            free[stage] = done + (1 - self.overlap) * sending
        return max(free)
