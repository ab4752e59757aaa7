"""When each stage of a driver works, and when it waits.

A stage runs its tasks in order. A transfer starts when its sender has reached it and has sent the
earlier ones, and the receiver waits for it where it first reads the value.
"""

from collections import defaultdict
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


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """In the max-plus algebra: the highest of `left[i, j] + right[j]`, for each i."""
    if right.ndim == 1:
        return (left + right).max(1)
    return np.stack([(row[:, None] + right).max(0) for row in left])


def _after_trips(trip: np.ndarray, times: np.ndarray, trips: int) -> np.ndarray:
    """A trip multiplies `times` by its matrix, so many trips are found by repeated squaring."""
    while trips * times.size > 2 * trip.size:  # Below that, squaring costs more than it saves.
        if trips % 2:
            times = _product(trip, times)
        trip = _product(trip, trip)
        trips //= 2
    for _ in range(trips):
        times = _product(trip, times)
    return times


class _Run:
    """It only adds to clocks and takes their maxima, so they may be vectors."""

    def __init__(self, clocks: _Clocks, bars: dict[Stage, list[Bar]] | None = None) -> None:
        self.clocks = clocks
        self.bars = bars
        self.busy: dict[Stage, float] = defaultdict(float)

    def latest(self, keys: Sequence[Hashable]) -> Any:
        return reduce(np.maximum, (self.clocks[key] for key in keys))

    def work(self, stages: Sequence[Stage], op: Operation, seconds: float) -> None:
        start = self.latest(stages)
        for stage in stages:
            self.clocks[stage] = start + seconds
            self.busy[stage] += seconds
            if seconds and self.bars is not None:
                self.bars[stage].append(Bar(op, start, seconds, seconds))


class Timeline:
    def __init__(
        self,
        pipeline: Pipeline,
        task_seconds: Callable[[FuncOp], float],
        transfer_seconds: Mapping[Crossing, TransferSeconds],
        overlap: float,
    ) -> None:
        self._pipeline = pipeline
        self._overlap = overlap
        self._task_seconds = task_seconds
        self._transfer_seconds = transfer_seconds
        self.bars: dict[Stage, list[Bar]] = {stage: [] for stage in pipeline.stages}
        clocks: _Clocks = {key: 0.0 for s in pipeline.stages for key in (s, _link_of(s))}
        schedule = pipeline.schedule
        self._advance(_Run(clocks, self.bars), 0, len(schedule.steps), schedule.folds)
        self.seconds = float(max(clocks.values(), default=0.0))

    def _advance(self, run: _Run, start: int, stop: int, folds: Sequence[Fold]) -> None:
        steps = self._pipeline.schedule.steps
        for fold in folds:
            self._take(run, steps[start : fold.start])
            self._skip_to_last_trip(run, fold)
            self._advance(run, fold.start, fold.stop, fold.inner)
            start = fold.stop
        self._take(run, steps[start:stop])

    def _take(self, run: _Run, steps: Sequence[Step]) -> None:
        stages_of = self._pipeline.stages_of
        clocks = run.clocks
        for step in steps:
            if isinstance(step, Call):
                run.work(stages_of[step.mesh], step.op, self._task_seconds(step.callee))
                continue
            crossing, relay = self._transfer_seconds[self._pipeline.crossing_of[step.op]]
            if isinstance(step, Send):
                senders = stages_of[step.op.source.mesh]
                links = [*map(_link_of, senders)]
                arrival = run.latest([*senders, *links]) + crossing
                clocks.update(dict.fromkeys([step.result, *links], arrival))
                for stage in senders:
                    run.work([stage], step.op, (1 - self._overlap) * crossing)
            else:
                receivers = stages_of[step.result.mesh]
                arrival = clocks.pop(step.result)
                clocks.update((stage, np.maximum(clocks[stage], arrival)) for stage in receivers)
                if relay:
                    run.work(receivers, step.op, relay)

    def _skip_to_last_trip(self, run: _Run, fold: Fold) -> None:
        before = dict(run.clocks)
        # Running the trip on unit vectors gives its matrix.
        units = np.where(np.eye(len(before), dtype=bool), 0.0, -np.inf)
        trip = _Run(dict(zip(before, units, strict=True)))
        self._advance(trip, fold.start, fold.stop, fold.inner)
        matrix = np.stack([trip.clocks[fold.successors.get(key, key)] for key in before])  # pyright: ignore[reportArgumentType, reportCallIssue]
        times = _after_trips(matrix, np.array(list(before.values())), fold.trips - 1)
        run.clocks.update(zip(before, times, strict=True))
        for stage, seconds in trip.busy.items():
            busy = seconds * (fold.trips - 1)
            run.busy[stage] += busy
            if busy and run.bars is not None:
                start = before[stage]
                run.bars[stage].append(Bar(None, start, run.clocks[stage] - start, busy))
