"""Schedules as data: on which microbatch each task of a loop works, round by round.

For two stages and three microbatches, with F for a forward task and B for a backward one:

    1F1B    round    0    1      2      3          GPipe   0   1   2   3   4   5
            stage 0  F0   F1 B0  F2 B1  B2                 F0  F1  F2  B0  B1  B2
            stage 1       F0 B0  F1 B1  F2 B2              F0  F1  F2  B0  B1  B2

With two runs of layers on each stage, f then F, the microbatches go round in groups of two:

    interleaved   round    0   1   2   3      4      5      6      7      8      9   10
                  stage 0  f0  f1  F0  F1     f2 B0  f3 B1  F2 b0  F3 b1  B2     B3  b2 ...
                  stage 1      f0  f1  F0 B0  F1 B1  f2 b0  f3 b1  F2 B2  F3 B3  b2  b3

A round is an order, and takes no fixed time: a stage goes on as soon as it has what it reads.
"""

from bisect import bisect_left
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from mesh_dialect.analysis.pipeline_marks import Pace

_Task = TypeVar("_Task", bound=Hashable)


class Unit(NamedTuple):
    """A task in the body of a loop."""

    stage: int
    sources: Collection[int]
    """The earlier units whose results it reads."""


@dataclass(frozen=True)
class Table(Generic[_Task]):
    """Each task takes the microbatches in order, so its first round and its pace say all."""

    microbatches: int
    starts: dict[_Task, int]
    """The round in which each task works on microbatch 0. They are in the order of a round."""
    paces: dict[_Task, Pace] = field(default_factory=dict)
    """They differ only in their laps. Without any, a task takes a microbatch in each round."""

    def pace_of(self, task: _Task) -> Pace:
        return self.paces.get(task, Pace())

    def round_of(self, task: _Task, microbatch: int) -> int:
        return self.starts[task] + self.pace_of(task).delay(microbatch)

    def done_before(self, task: _Task, round_: int) -> int:
        """How many microbatches the task has taken when that round begins."""
        delay = round_ - self.starts[task]
        return bisect_left(range(self.microbatches), delay, key=self.pace_of(task).delay)

    def round(self, number: int) -> list[tuple[_Task, int]]:
        """The tasks that work in it, each with its microbatch."""
        following = ((task, self.done_before(task, number)) for task in self.starts)
        return [
            (task, microbatch)
            for task, microbatch in following
            if microbatch < self.microbatches and self.round_of(task, microbatch) == number
        ]

    def phases(self) -> list["Table[_Task]"]:
        """The table, cut wherever all tasks that have started have also ended."""
        if self.paces:
            return [self]
        groups: list[list[int]] = []
        for start in sorted(set(self.starts.values())):
            if not groups or start >= groups[-1][-1] + self.microbatches:
                groups.append([])
            groups[-1].append(start)
        return [
            Table(self.microbatches, {t: s - own[0] for t, s in self.starts.items() if s in own})
            for own in groups
        ]


def _predecessors(units: Sequence[Unit]) -> list[int | None]:
    """The unit before each on its stage."""
    latest: dict[int, int] = {}
    previous = []
    for number, unit in enumerate(units):
        previous.append(latest.get(unit.stage))
        latest[unit.stage] = number
    return previous


def _stage_by_stage(units: Sequence[Unit]) -> list[int]:
    """Along the backward pass. What a stage sends is then read in its next task."""
    last_on = {unit.stage: number for number, unit in enumerate(units)}
    return sorted(range(len(units)), key=lambda number: last_on[units[number].stage])


def _one_forward_one_backward(units: Sequence[Unit], microbatches: int) -> Table[int]:
    """Each hop of the forward pass takes a round, and the backward pass runs within one.

    So of p stages, stage s holds the activations of p - s microbatches.
    """
    lasts = set({unit.stage: number for number, unit in enumerate(units)}.values())
    starts: list[int] = []
    for number, (unit, before) in enumerate(zip(units, _predecessors(units), strict=True)):
        start = 0 if before is None else starts[before]
        for source in unit.sources:
            is_backward = before is not None and number in lasts and source in lasts
            takes_a_round = units[source].stage != unit.stage and not is_backward
            start = max(start, starts[source] + takes_a_round)
        starts.append(start)
    return Table(microbatches, {number: starts[number] for number in _stage_by_stage(units)})


def _gpipe(units: Sequence[Unit], microbatches: int) -> Table[int]:
    """A stage runs a task on all microbatches before it starts its next."""
    starts: dict[int, int] = {}
    for number, (unit, before) in enumerate(zip(units, _predecessors(units), strict=True)):
        earliest = 0 if before is None else starts[before] + microbatches
        starts[number] = max((earliest, *(starts[source] for source in unit.sources)))
    return Table(microbatches, starts)


def _longest_ways(units: Sequence[Unit]) -> list[tuple[int, ...]]:
    """For each unit, the stages that a microbatch passes on the longest way to it."""
    ways: list[tuple[int, ...]] = []
    for unit, before in zip(units, _predecessors(units), strict=True):
        sources = sorted(unit.sources) if before is None else [before, *sorted(unit.sources)]
        onward = (ways[n] + (unit.stage,) * (units[n].stage != unit.stage) for n in sources)
        ways.append(max(onward, key=len, default=(unit.stage,)))
    return ways


def _forward_pass(way: Sequence[int]) -> tuple[int, int]:
    """How many stages `way` goes around at first, and how many it passes until it turns back."""
    ring = next((n for n, stage in enumerate(way) if stage in way[:n]), len(way))
    length = next((n for n in range(ring, len(way)) if way[n] != way[n - ring]), len(way))
    # Between two stages, the way back looks like a further lap.
    return ring, min(length, (len(way) + 1) // 2) if way[0] == way[-1] else length


def _interleaved(units: Sequence[Unit], microbatches: int) -> Table[int]:
    """Megatron's order. Each hop takes a round, and a group has a microbatch for each stage.

    Those that are left over join the first groups, so that no lap has a gap.
    """
    ways = _longest_ways(units)
    longest = max(ways, key=len)
    ring, forward = _forward_pass(longest)
    laps = forward // ring
    if laps < 2:
        return _one_forward_one_backward(units, microbatches)
    groups = max(microbatches // ring, 1)
    group, larger_groups = divmod(max(microbatches, ring), groups)
    longer_by = group + bool(larger_groups) - ring
    starts = {}
    paces = {}
    for number in _stage_by_stage(units):
        hops = len(ways[number]) - 1
        # The last task of the forward pass starts the backward pass too, and keeps to its pace.
        is_backward = hops >= forward - 1 and len(longest) > forward
        lap = min((hops - (forward - 1) * is_backward) // ring, laps - 1)
        starts[number] = hops + longer_by * (lap + (laps - 1) * is_backward)
        paces[number] = Pace(lap, laps, group, larger_groups)
    return Table(microbatches, starts, paces)


_SCHEDULES = {"1f1b": _one_forward_one_backward, "gpipe": _gpipe, "interleaved": _interleaved}


def table_for(schedule: str, units: Sequence[Unit], microbatches: int) -> Table[int]:
    """Its tasks are the numbers of `units`."""
    return _SCHEDULES[schedule](units, microbatches)
