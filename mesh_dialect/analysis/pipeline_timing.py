"""When each stage of a driver works, and when it waits.

A stage runs its tasks in order. A transfer starts when its sender has reached it and has sent the
earlier ones, and the receiver waits for it where it first reads the value.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.pipeline import Crossing, Pipeline, Stage, TransferSeconds
from mesh_dialect.analysis.schedule import Call, Fold, Send, Step

_Clocks = dict[Hashable, Any]
"""When each stage is free, when each stage's link is free, and when each slot in flight arrives."""


class Bar(NamedTuple):
    """A time in which a stage works: on a task or a transfer, or on the folded trips of a loop."""

    op: Operation | None
    start: float
    seconds: float
    busy_seconds: float


def _link_of(stage: Stage) -> Hashable:
    return stage, "link"


def _after_trips(trip: np.ndarray, times: np.ndarray, trips: int) -> np.ndarray:
    """A trip turns `times` into the highest of `trip[i, j] + times[j]`, for each i.

    That is a matrix product in the max-plus algebra, so many trips are found by repeated squaring.
    """
    while trips > 2 * len(times):  # Below that, squaring costs more than it saves.
        times = (trip + times).max(1) if trips % 2 else times
        trip, trips = np.stack([(row[:, None] + trip).max(0) for row in trip]), trips // 2
    for _ in range(trips):
        times = (trip + times).max(1)
    return times


class Timeline:
    def __init__(
        self,
        pipeline: Pipeline,
        task_seconds: Callable[[FuncOp], float],
        transfer_seconds: Mapping[Crossing, TransferSeconds],
        overlap: float,
    ) -> None:
        self._pipeline, self._overlap = pipeline, overlap
        self._task_seconds, self._transfer_seconds = task_seconds, transfer_seconds
        self.bars: dict[Stage, list[Bar]] = {stage: [] for stage in pipeline.stages}
        clocks: _Clocks = {key: 0.0 for s in pipeline.stages for key in (s, _link_of(s))}
        steps, done = pipeline.schedule.steps, 0
        for fold in pipeline.schedule.folds:
            self._run(steps[done : fold.start], clocks, self.bars)
            self._skip_to_last_trip(fold, clocks)
            done = fold.start
        self._run(steps[done:], clocks, self.bars)
        self.seconds = float(max(clocks.values(), default=0.0))

    def _run(self, steps: Sequence[Step], clocks: _Clocks, bars: dict[Stage, list[Bar]]) -> None:
        """It only adds to clocks and takes their maxima, so they may be vectors."""
        stages_of, crossing_of = self._pipeline.stages_of, self._pipeline.crossing_of

        def latest(keys: Sequence[Hashable]) -> Any:
            return reduce(np.maximum, (clocks[key] for key in keys))

        def work(stages: Sequence[Stage], op: Operation, seconds: float) -> None:
            start = latest(stages)
            for stage in stages:
                clocks[stage] = start + seconds
                bars[stage] += [Bar(op, start, seconds, seconds)] if seconds else []

        for step in steps:
            if isinstance(step, Call):
                work(stages_of[step.mesh], step.op, self._task_seconds(step.callee))
                continue
            crossing, relay = self._transfer_seconds[crossing_of[step.op]]
            if isinstance(step, Send):
                senders = stages_of[step.op.source.mesh]
                links = [*map(_link_of, senders)]
                arrival = latest([*senders, *links]) + crossing
                clocks.update(dict.fromkeys([step.result, *links], arrival))
                for stage in senders:
                    work([stage], step.op, (1 - self._overlap) * crossing)
            else:
                receivers, arrival = stages_of[step.result.mesh], clocks.pop(step.result)
                clocks.update((stage, np.maximum(clocks[stage], arrival)) for stage in receivers)
                if relay:
                    work(receivers, step.op, relay)

    def _skip_to_last_trip(self, fold: Fold, clocks: _Clocks) -> None:
        keys, before = list(clocks), dict(clocks)
        # Running the trip on unit vectors gives its matrix.
        units = np.where(np.eye(len(keys), dtype=bool), 0.0, -np.inf)
        rows: _Clocks = dict(zip(keys, units, strict=True))
        bars: dict[Stage, list[Bar]] = {stage: [] for stage in self.bars}
        self._run(self._pipeline.schedule.steps[fold.start : fold.stop], rows, bars)
        rows |= {old: rows[new] for old, new in fold.successors.items() if old in clocks}
        trip = np.stack([rows[key] for key in keys])
        times = _after_trips(trip, np.array(list(clocks.values())), fold.trips - 1)
        clocks.update(zip(keys, times, strict=True))
        for stage, own in bars.items():
            if busy := sum(bar.seconds for bar in own) * (fold.trips - 1):
                start = before[stage]
                self.bars[stage].append(Bar(None, start, clocks[stage] - start, busy))
