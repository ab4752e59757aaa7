"""What is known of a tensor inside a nest of loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from mesh_dialect.passes.tiled_loops.trip_tables import Box, Table, Window, same_boxes

Filler = Callable[[Sequence[int]], SSAValue]
"""Builds a tensor of a given shape whose elements are all alike."""


@dataclass(eq=False)
class Carry:
    """A tensor that a nest of loops passes from trip to trip."""

    loop: Operation
    lanes: tuple[int, ...] = ()
    """Further dimensions, along which the trips keep partial results that are combined later."""
    combiner: str = ""
    """The name of the op that combines the lanes."""
    reads: list["Part"] = field(default_factory=list)


class Part(NamedTuple):
    """Of a carried tensor, as a trip finds it."""

    carry: Carry
    box: Box
    lanes: Box = ()

    def at(self, box: Box, lanes: Box) -> "Part":
        return Part(self.carry, within(self.box, box), within(self.lanes, lanes))


class Unfinished(NamedTuple):
    """A reduction of which each trip does a share."""

    points: Box
    """Along each loop of the op."""
    reductions: tuple[int, ...]
    accumulator: Part | None


@dataclass(frozen=True)
class Tile:
    """In each trip the value is `whole[box]`, unless it is `unfinished`."""

    whole: SSAValue
    box: Box
    filler: Filler | None = None
    part: Part | None = None
    """Set if it is read from a carried tensor. Then `whole` is what that holds at first."""
    unfinished: Unfinished | None = None


class Written(NamedTuple):
    """A part of a carried tensor, once a trip has put `tile` at `place` within it."""

    before: Part
    place: Part
    tile: Tile


def from_origin(sizes: Sequence[Table]) -> Box:
    return tuple(Window(np.array(0), size) for size in sizes)


def within(outer: Box, inner: Box) -> Box:
    return tuple(Window(a.start + b.start, b.size) for a, b in zip(outer, inner, strict=True))


def same_parts(first: Part, second: Part) -> bool:
    return first.carry is second.carry and same_boxes(
        first.box + first.lanes, second.box + second.lanes
    )
