"""The figures of a stage, for all its microbatches and under its schedule."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from mesh_dialect.analysis.pipeline import TransferSeconds, transfer_seconds
from mesh_dialect.analysis.pipeline_marks import given_up_by
from mesh_dialect.cost.arranging import Arrangement, Arranger
from mesh_dialect.cost.buffers import Memory
from mesh_dialect.cost.listing import Listing
from mesh_dialect.cost.scheduler import StepTime, in_turn
from mesh_dialect.cost.sequences import rearranged
from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.move import Move
from mesh_dialect.solver.outline import (
    Copy,
    Line,
    Outline,
)
from mesh_dialect.solver.pasting import Level, ListingWriter, extent, levels_of
from mesh_dialect.solver.placing import Outlines
from mesh_dialect.solver.staging import Staging, Step, TransferEnd
from mesh_dialect.solver.unrolling import Slot, unrolled


@lru_cache(maxsize=1024)
def _seconds_of(move: Move, element_bytes: int, machine: Machine) -> TransferSeconds:
    return transfer_seconds(move.priced_route, element_bytes, machine) or TransferSeconds(0, 0)


def _slot_bytes(slot: Slot) -> int:
    return extent(slot[0]).size


class StageMeasurement:
    """As in the report, each task has a listing, and the driver holds what lies between them."""

    def __init__(self, outlines: Outlines, memory: Memory) -> None:
        self._staging = staging = Staging(outlines)
        self._memory = memory
        root = outlines.root
        end = root.lines[-1]
        writer = ListingWriter(outlines.problem)
        self.listings: dict[Step, Listing] = {}
        for task in staging.tasks:
            lines = [*task.lines, replace(end, inputs=task.results, time=task.lines[-1].time)]
            self.listings[task] = writer.block(Outline(task.inputs, lines[0].time, lines))
        given_up = {root.arguments[n] for n in given_up_by(outlines.problem.graph.root.function)}
        run = unrolled(staging, given_up)
        self._argument_bytes = sum(map(_slot_bytes, run.arguments))
        self._around: dict[tuple[Step, frozenset[int]], int] = {}
        """The most that is held beside a step, by the operands that it may overwrite."""
        for step, around, free in run.moments(_slot_bytes):
            self._around[step, free] = max(self._around.get((step, free), around), around)

    def peak_bytes(self, listings: Mapping[Step, Listing]) -> int:
        peak = self._argument_bytes
        for (step, free), around in self._around.items():
            own = self._memory.usage(listings[step], free).peak if step in listings else 0
            peak = max(peak, around + own)
        return peak

    def arranged(self, arranger: Arranger, headroom: float) -> Arrangement:
        tasks = {task: arranger.arranged(own, headroom) for task, own in self.listings.items()}
        parts = [(own.step, task.runs) for task, own in tasks.items()]
        for end in self._staging.ends:
            parts.append((StepTime(self._seconds_at(end, arranger.machine)), end.runs))
        step = in_turn(None, parts)
        return _StageArrangement(arranger, {}, Listing(), step, {}, headroom, self, tasks)

    def _seconds_at(self, end: TransferEnd, machine: Machine) -> float:
        """For how long a transfer keeps the stage from its tasks."""
        (copy,) = end.results or end.inputs
        assert type(copy) is Copy
        plan = self._staging.plan_of(end.line, copy)
        seconds = _seconds_of(plan.move, plan.element_bytes, machine)
        return seconds.relay if end.results else (1 - machine.overlap) * seconds.crossing

    def at_their_fullest(self, levels: Sequence[Level]) -> list[Level]:
        """`levels`, each with the most that the stage holds there for any microbatch."""
        listed = {level.item.origin for level in levels}
        # What the driver adds is in no outline, and counts for the lines of the same time.
        most: Counter[tuple[Line | None, int]] = Counter()
        for (step, free), around in self._around.items():
            if isinstance(step, TransferEnd):
                most[None, step.line.time] = max(most[None, step.line.time], around)
                continue
            listing = self.listings[step]
            usage = self._memory.usage(listing, free)
            for held, item, time in levels_of(self._memory, listing, usage, around):
                key = item.origin if item.origin in listed else None, time
                most[key] = max(most[key], held)
        return [
            Level(max(most[item.origin, time], most[None, time]), item, time)
            for _, item, time in levels
        ]


@dataclass
class _StageArrangement(Arrangement):
    """`mesh-schedule` arranges each task on its own."""

    stage: StageMeasurement
    tasks: dict[Step, Arrangement]

    @cached_property
    def peak_bytes(self) -> int:
        fragments = self.arranger.fragments
        tasks = self.tasks.items()
        final = {task: rearranged(own.bundled, own.order, fragments) for task, own in tasks}
        return self.stage.peak_bytes(final)
