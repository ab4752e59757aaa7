"""The estimated time of one run of a per-device function, or of a driver, on a machine."""

from collections.abc import Callable
from dataclasses import replace

from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.listings import Lister
from mesh_dialect.analysis.pipeline import Pipeline, TransferSeconds, pipeline_of
from mesh_dialect.analysis.pipeline_timing import Timeline
from mesh_dialect.cost.scheduler import Scheduler, StepTime, in_turn
from mesh_dialect.machine.machine import Machine

_TRANSFERS = "transfers"


class Timer:
    """Schedules each function once, however often it is called."""

    def __init__(
        self,
        machine: Machine,
        lister: Lister | None = None,
        pipelines: Callable[[FuncOp], Pipeline | None] = pipeline_of,
    ) -> None:
        """Several estimates of one program can share `lister`, and a cache of `pipelines`."""
        self._machine = machine
        self._lister = lister or Lister()
        self._pipeline_of = pipelines
        self._scheduler = Scheduler(machine)

    def step(self, function: FuncOp) -> StepTime:
        pipeline = self._pipeline_of(function)
        return self._driver(pipeline) if pipeline else self._task(function)

    def _task(self, function: FuncOp) -> StepTime:
        return self._scheduler.step(self._lister.function(function))

    def _driver(self, pipeline: Pipeline) -> StepTime:
        machine = self._machine
        transfers = {c: c.seconds(machine) or TransferSeconds(0, 0) for c in pipeline.crossings}
        timeline = Timeline(
            pipeline, lambda task: self._task(task).seconds, transfers, machine.overlap
        )
        sending = dict.fromkeys(pipeline.stages, 0.0)
        for crossing, seconds in transfers.items():
            for end, part in zip((crossing.op.source, crossing.op.target), seconds, strict=True):
                for stage in pipeline.stages_of[end.mesh]:
                    sending[stage] += part * crossing.runs
        stages = {}
        for stage, bars in timeline.bars.items():
            tasks = [(self._task(task), runs) for task, runs in stage.tasks.items()]
            work = in_turn(pipeline.driver, tasks)
            idle = max(timeline.seconds - sum(bar.busy_seconds for bar in bars), 0.0)
            traffic = {**work.traffic, _TRANSFERS: sending[stage]}
            stages[stage] = StepTime(
                timeline.seconds, work.compute_seconds, traffic, (), idle, bars
            )
        return replace(min(stages.values(), key=lambda own: own.idle_seconds), stages=stages)


def estimate_step(function: FuncOp, machine: Machine) -> StepTime:
    """Of several branches, the slowest counts."""
    return Timer(machine).step(function)
