"""What each stage of a driver holds: arguments, values between tasks, and a task's temporaries.

A transfer's result takes memory from the step that sends it.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.pipeline import Pipeline, Stage
from mesh_dialect.analysis.schedule import Call, Send, Slot, access_of

TaskPeak = Callable[[FuncOp, frozenset[int]], tuple[Operation, int]]
"""Where a task holds the most and how much, if it may overwrite the arguments of these numbers."""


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


def memory_by_stage(pipeline: Pipeline, task_peak: TaskPeak) -> dict[Stage, StageMemory]:
    schedule = pipeline.schedule
    activations = _activations(pipeline)
    memory = {stage: StageMemory() for stage in pipeline.stages}
    held = Counter[Stage]()
    in_flight = Counter[Stage]()
    sizes: dict[int, int] = {}

    def size(slot: Slot) -> int:
        # By identity, since hashing a type takes longer than measuring it.
        if slot.mesh and id(slot.type) not in sizes:
            sizes[id(slot.type)] = slot.tile_bytes
        return sizes[id(slot.type)] if slot.mesh else 0

    def change(slots: Iterable[Slot], sign: int) -> None:
        for slot in slots:
            for stage in pipeline.stages_of[slot.mesh]:
                held[stage] += sign * size(slot)
                if slot in activations:
                    in_flight[stage] += sign * size(slot)
                    own = memory[stage]
                    own.activation_bytes = max(own.activation_bytes, in_flight[stage])

    change(schedule.arguments, 1)
    for stage, own in memory.items():
        own.argument_bytes = held[stage]
    given_up = donated(pipeline.driver)
    kept = {slot for number, slot in enumerate(schedule.arguments) if number not in given_up}
    for step, released in zip(schedule.steps, schedule.released, strict=True):
        ending = set(released) - kept
        if isinstance(step, Call):
            reads = Counter(step.operands)
            free = (n for n, slot in enumerate(step.operands) if slot in ending and reads[slot] < 2)
            op, peak = task_peak(step.callee, frozenset(free))
            more = max(peak - sum(map(size, step.operands)), 0)
            for stage in pipeline.stages_of[step.mesh]:
                memory[stage].points.append((op, held[stage] + more))
        elif isinstance(step, Send):
            for stage in pipeline.stages_of[step.result.mesh]:
                memory[stage].points.append((step.op, held[stage] + size(step.result)))
        writes = set(access_of(step).writes)
        change(ending - writes, -1)
        change(writes - ending, 1)
    return memory
