"""What each stage of a driver holds: arguments, values between tasks, and a task's temporaries.

A transfer's result takes memory from the step that sends it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.pipeline import Pipeline, Stage
from mesh_dialect.analysis.schedule import Call, Send, Slot, access_of

_Origin = TypeVar("_Origin")
_Slot = TypeVar("_Slot", bound=Hashable)

TaskPeak = Callable[[FuncOp, frozenset[int]], tuple[Operation, int]]
"""Where a task holds the most and how much, if it may overwrite the arguments of these numbers."""


class StageStep(NamedTuple, Generic[_Origin, _Slot]):
    """A task, or the stage's end of a transfer."""

    origin: _Origin
    is_task: bool
    reads: Sequence[_Slot]
    writes: Sequence[_Slot]


class Moment(NamedTuple, Generic[_Origin]):
    """What is held while a step runs."""

    origin: _Origin
    around: int
    """The bytes beside those that a task counts as its own."""
    given_up: frozenset[int]
    """The numbers of the operands that a task may overwrite."""


@dataclass
class StageRun(Generic[_Origin, _Slot]):
    """One stage's steps. The report reads them off a driver, and the solver off an outline."""

    arguments: Sequence[_Slot]
    steps: Sequence[StageStep[_Origin, _Slot]]
    kept: Sequence[_Slot]
    """What is needed after the last step."""

    @cached_property
    def _endings(self) -> list[set[_Slot]]:
        """For each step, the slots that nothing needs after it."""
        needed = set(self.kept)
        endings = []
        for step in reversed(self.steps):
            endings.append({*step.reads, *step.writes} - needed)
            needed |= endings[-1]
        return endings[::-1]

    def held_bytes(self, size: Callable[[_Slot], int]) -> Iterator[int]:
        """Ahead of each step, and after the last."""
        held = sum(map(size, self.arguments))
        for step, ending in zip(self.steps, self._endings, strict=True):
            yield held
            writes = set(step.writes)
            held += sum(map(size, writes - ending)) - sum(map(size, ending - writes))
        yield held

    def moments(self, size: Callable[[_Slot], int]) -> Iterator[Moment[_Origin]]:
        ahead = self.held_bytes(size)
        for step, ending, held in zip(self.steps, self._endings, ahead, strict=False):
            if step.is_task:
                reads = Counter(step.reads)
                free = {slot for slot in ending if reads[slot] == 1}
                given_up = frozenset(n for n, slot in enumerate(step.reads) if slot in free)
                yield Moment(step.origin, held - sum(map(size, step.reads)), given_up)
            elif step.writes:
                yield Moment(step.origin, held + sum(map(size, step.writes)), frozenset())


@dataclass
class StageMemory:
    argument_bytes: int = 0
    activation_bytes: int = 0
    """The most that it keeps for microbatches in flight."""
    points: list[tuple[Operation, int]] = field(default_factory=list, repr=False)
    """The bytes at the peak of each task that it runs, and at each transfer that it is sent."""

    @property
    def peak_bytes(self) -> int:
        return max([self.argument_bytes, *(held for _, held in self.points)])


def _activations(pipeline: Pipeline) -> set[Slot]:
    """What one task of a microbatch leaves for another, as opposed to weights and running sums."""
    runs = {task: count for stage in pipeline.stages for task, count in stage.tasks.items()}
    repeated = {task for task, count in runs.items() if count > 1} or set(runs)
    makers: dict[Slot, FuncOp] = {}
    found: set[Slot] = set()
    for step in pipeline.schedule.steps:
        if isinstance(step, Send) and step.operand in makers:
            makers[step.result] = makers[step.operand]
        elif isinstance(step, Call) and step.callee in repeated:
            found.update(s for s in step.operands if makers.get(s, step.callee) is not step.callee)
            makers.update(dict.fromkeys(step.results, step.callee))
    return found


def _runs_by_stage(pipeline: Pipeline) -> dict[Stage, StageRun[Call | Operation, Slot]]:
    schedule = pipeline.schedule
    stages_of = pipeline.stages_of

    def on(stage: Stage, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if stage in stages_of[slot.mesh]]

    steps: dict[Stage, list[StageStep[Call | Operation, Slot]]] = {s: [] for s in pipeline.stages}
    for step in schedule.steps:
        reads, writes = access_of(step)
        if isinstance(step, Call):
            for stage in stages_of[step.mesh]:
                steps[stage].append(StageStep(step, True, reads, writes))
            continue
        for stage in {stage for slot in (*reads, *writes) for stage in stages_of[slot.mesh]}:
            steps[stage].append(StageStep(step.op, False, on(stage, reads), on(stage, writes)))
    given_up = donated(pipeline.driver)
    kept = [slot for number, slot in enumerate(schedule.arguments) if number not in given_up]
    kept += schedule.results
    return {s: StageRun(on(s, schedule.arguments), own, on(s, kept)) for s, own in steps.items()}


def memory_by_stage(pipeline: Pipeline, task_peak: TaskPeak) -> dict[Stage, StageMemory]:
    activations = _activations(pipeline)
    sizes: dict[int, int] = {}

    def size(slot: Slot) -> int:
        # By identity, since hashing a type takes longer than measuring it.
        if slot.mesh and id(slot.type) not in sizes:
            sizes[id(slot.type)] = slot.tile_bytes
        return sizes[id(slot.type)] if slot.mesh else 0

    def size_in_flight(slot: Slot) -> int:
        return size(slot) if slot in activations else 0

    memory = {}
    for stage, run in _runs_by_stage(pipeline).items():
        in_flight = max(run.held_bytes(size_in_flight))
        own = memory[stage] = StageMemory(sum(map(size, run.arguments)), in_flight)
        for step, around, given_up in run.moments(size):
            if isinstance(step, Call):
                op, peak = task_peak(step.callee, given_up)
                own.points.append((op, around + peak))
            else:
                own.points.append((step, around))
    return memory
