"""Schedules as data: on which microbatch each task of a loop works, round by round.

For two stages and three microbatches, with F for a forward task and B for a backward one:

    1F1B    round    0    1      2      3          GPipe   0   1   2   3   4   5
            stage 0  F0   F1 B0  F2 B1  B2                 F0  F1  F2  B0  B1  B2
            stage 1       F0 B0  F1 B1  F2 B2              F0  F1  F2  B0  B1  B2

A round is an order, and takes no fixed time: a stage goes on as soon as it has what it reads.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

_Task = TypeVar("_Task", bound=Hashable)


class Unit(NamedTuple):
    """A task in the body of a loop."""

    stage: int
    sources: Collection[int]
    """The earlier units whose results it reads."""


@dataclass(frozen=True)
class Table(Generic[_Task]):
    """Each task takes the microbatches in order, one in each round, so its first round says all."""

    microbatches: int
    starts: dict[_Task, int]
    """The round in which each task works on microbatch 0. They are in the order of a round."""

    def round(self, number: int) -> list[tuple[_Task, int]]:
        """The tasks that work in it, each with its microbatch."""
        return [
            (task, number - start)
            for task, start in self.starts.items()
            if 0 <= number - start < self.microbatches
        ]

    def phases(self) -> list["Table[_Task]"]:
        """The table, cut wherever all tasks that have started have also ended."""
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


def _one_forward_one_backward(units: Sequence[Unit], microbatches: int) -> Table[int]:
    """Each hop of the forward pass takes a round, and the backward pass runs within one.

    So of p stages, stage s holds the activations of p - s microbatches.
    """
    last_on = {unit.stage: number for number, unit in enumerate(units)}
    lasts = set(last_on.values())
    starts: list[int] = []
    for number, (unit, before) in enumerate(zip(units, _predecessors(units), strict=True)):
        start = 0 if before is None else starts[before]
        for source in unit.sources:
            is_backward = before is not None and number in lasts and source in lasts
            takes_a_round = units[source].stage != unit.stage and not is_backward
            start = max(start, starts[source] + takes_a_round)
        starts.append(start)
    # Stage by stage, along the backward pass. What a stage sends is then read in its next task.
    order = sorted(range(len(units)), key=lambda number: last_on[units[number].stage])
    return Table(microbatches, {number: starts[number] for number in order})


def _gpipe(units: Sequence[Unit], microbatches: int) -> Table[int]:
    """A stage runs a task on all microbatches before it starts its next."""
    starts: dict[int, int] = {}
    for number, (unit, before) in enumerate(zip(units, _predecessors(units), strict=True)):
        earliest = 0 if before is None else starts[before] + microbatches
        starts[number] = max((earliest, *(starts[source] for source in unit.sources)))
    return Table(microbatches, starts)


_SCHEDULES = {"1f1b": _one_forward_one_backward, "gpipe": _gpipe}


def table_for(schedule: str, units: Sequence[Unit], microbatches: int) -> Table[int]:
    """Its tasks are the numbers of `units`."""
    return _SCHEDULES[schedule](units, microbatches)
