"""When each task of a loop runs, relative to the others."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Unit(NamedTuple):
    """A task in the body of a loop."""

    stage: int
    sources: Collection[int]
    """The earlier units whose results it reads."""


def _neighbours(units: Sequence[Unit]) -> tuple[list[int | None], set[int]]:
    """The unit before each on its stage, and the last one of each stage."""
    latest: dict[int, int] = {}
    previous = []
    for number, unit in enumerate(units):
        previous.append(latest.get(unit.stage))
        latest[unit.stage] = number
    return previous, set(latest.values())


def lags_of(units: Sequence[Unit]) -> list[int]:
    """For 1F1B: in round k, a unit works on microbatch k - lag.

    Each hop of the forward pass takes a round, and the backward pass runs within one. So of p
    stages, stage s holds the activations of p - s microbatches.
    """
    previous, last = _neighbours(units)
    lags: list[int] = []
    for number, (unit, before) in enumerate(zip(units, previous, strict=True)):
        returns = number in last and before is not None
        hops = (
            lags[source] + (units[source].stage != unit.stage and not (returns and source in last))
            for source in unit.sources
        )
        lags.append(max((0 if before is None else lags[before], *hops)))
    return lags


def round_order(units: Sequence[Unit]) -> list[int]:
    """Stage by stage, along the backward pass. What a stage sends is then read in its next task."""
    lasts = sorted(_neighbours(units)[1])
    return [n for last in lasts for n, unit in enumerate(units) if unit.stage == units[last].stage]


def phases_of(units: Sequence[Unit]) -> list[int]:
    """For GPipe: each phase is a loop of its own, in which no stage has two units."""
    phases: list[int] = []
    for unit, before in zip(units, _neighbours(units)[0], strict=True):
        earliest = 0 if before is None else phases[before] + 1
        phases.append(max((earliest, *(phases[source] for source in unit.sources))))
    return phases
