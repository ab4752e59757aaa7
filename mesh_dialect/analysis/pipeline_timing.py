"""When each stage of a driver works, and when it waits.

A stage runs its tasks in order. A transfer starts when its sender has reached it and has sent the
earlier ones, and the receiver waits for it where it first reads the value.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.pipeline import Crossing, Pipeline, Stage, TransferSeconds
from mesh_dialect.analysis.schedule import Call, Fold, Send, Step
from mesh_dialect.cost.max_plus import Vector, after_trips, later_by, latest, unit_vectors

_Clocks = dict[Hashable, Vector]
"""When each stage is free, when each stage's link is free, and when each slot in flight arrives."""


class Bar(NamedTuple):
    """A time in which a stage works: on a task or a transfer, or on the folded trips of a loop."""

    op: Operation | None
    start: float
    seconds: float
    busy_seconds: float


def _link_of(stage: Stage) -> Hashable:
    return stage, "link"


class _Run:
    """It only adds to clocks and takes their maxima, so they are vectors.

    Those of the real run have one entry.
    """

    def __init__(self, clocks: _Clocks, bars: dict[Stage, list[Bar]] | None = None) -> None:
        self.clocks = clocks
        self.bars = bars
        self.busy: dict[Stage, float] = defaultdict(float)

    def latest(self, keys: Sequence[Hashable]) -> Vector:
        return latest(self.clocks[key] for key in keys)

    def work(self, stages: Sequence[Stage], op: Operation, seconds: float) -> None:
        start = self.latest(stages)
        for stage in stages:
            self.clocks[stage] = later_by(start, seconds)
            self.busy[stage] += seconds
            if seconds and self.bars is not None:
                self.bars[stage].append(Bar(op, start[0], seconds, seconds))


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
        clocks: _Clocks = {key: [0.0] for s in pipeline.stages for key in (s, _link_of(s))}
        schedule = pipeline.schedule
        self._advance(_Run(clocks, self.bars), 0, len(schedule.steps), schedule.folds)
        self.seconds = max((time for (time,) in clocks.values()), default=0.0)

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
                arrival = later_by(run.latest([*senders, *links]), crossing)
                clocks.update(dict.fromkeys([step.result, *links], arrival))
                for stage in senders:
                    run.work([stage], step.op, (1 - self._overlap) * crossing)
            else:
                receivers = stages_of[step.result.mesh]
                arrival = clocks.pop(step.result)
                clocks.update((stage, latest([clocks[stage], arrival])) for stage in receivers)
                if relay:
                    run.work(receivers, step.op, relay)

    def _skip_to_last_trip(self, run: _Run, fold: Fold) -> None:
        before = dict(run.clocks)
        # Running the trip on unit vectors gives its matrix.
        trip = _Run(dict(zip(before, unit_vectors(len(before)), strict=True)))
        self._advance(trip, fold.start, fold.stop, fold.inner)
        matrix = [trip.clocks[fold.successors.get(key, key)] for key in before]  # pyright: ignore[reportArgumentType, reportCallIssue]
        times = after_trips(matrix, [*before.values()], fold.trips - 1)
        run.clocks.update(zip(before, times, strict=True))
        for stage, seconds in trip.busy.items():
            busy = seconds * (fold.trips - 1)
            run.busy[stage] += busy
            if busy and run.bars is not None:
                (start,) = before[stage]
                (end,) = run.clocks[stage]
                run.bars[stage].append(Bar(None, start, end - start, busy))
