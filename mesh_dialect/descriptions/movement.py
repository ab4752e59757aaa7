"""Ops that compute nothing: each element of the result is a copy. Operand 0 is the source."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block

from mesh_dialect.descriptions.base import Description, Number
from mesh_dialect.dialects.stablehlo.dimensions import GatherDimensionNumbers


@dataclass(frozen=True)
class Movement(Description):
    """Along each dimension, evenly spaced rows of the operands become such rows of the result."""


class Range(NamedTuple):
    """`size` rows, `stride` apart. A size of -1 takes all from `start` on."""

    start: Number
    size: Number
    stride: Number = 1


@dataclass(frozen=True)
class Slice(Movement):
    ranges: tuple[Range, ...]
    kept: tuple[int, ...]
    """The dimensions that the result has. The others have size 1."""
    clamps: bool = False
    """A start moves until the range fits. Otherwise, a range that sticks out is an error."""


@dataclass(frozen=True)
class Update(Movement):
    """The operand `into`, with the operand `piece` written over `ranges`."""

    piece: int
    into: int
    ranges: tuple[Range, ...]
    """A size of -1 is that of the piece."""
    kept: tuple[int, ...]
    """The dimensions that the piece has."""
    clamps: bool = False


class Margin(NamedTuple):
    """Rows added before, behind and between the operand's."""

    low: Number
    high: Number
    interior: int = 0


@dataclass(frozen=True)
class Pad(Movement):
    margins: tuple[Margin, ...]
    fill: Number | Block
    """A block gives the element at each index of the result."""
    crops: bool = False
    """A negative margin removes rows. Otherwise it is an error."""


@dataclass(frozen=True)
class Concat(Movement):
    """Joins all operands."""

    dimension: int


@dataclass(frozen=True)
class Reverse(Movement):
    dimensions: tuple[int, ...]


@dataclass(frozen=True)
class Transpose(Description):
    order: tuple[int, ...]
    """The operand's dimension for each of the result's."""


@dataclass(frozen=True)
class Broadcast(Description):
    """To the shape of the result's type. Where that has a `?`, the operand's size stays."""

    places: tuple[int, ...]
    """The result's dimension for each of the operand's. One of size 1 may spread."""


@dataclass(frozen=True)
class Tile(Description):
    multiples: tuple[Number, ...]


@dataclass(frozen=True)
class Reshape(Description):
    """Keeps the elements in row-major order."""

    sizes: tuple[Number, ...] | None
    """The result's; a negative one is inferred. None: each is the product of its group."""
    groups: tuple[tuple[int, ...], ...] | None = None
    """If dimensions only join or only part: those that make up each of the other side's."""


@dataclass(frozen=True)
class Gather(Description):
    """Slices of the table, which start where operand 1 says, as in StableHLO."""

    numbers: GatherDimensionNumbers
    sizes: tuple[int | None, ...]
    """Of a slice. None takes a whole dimension of unknown size."""
    clamps: bool
    """A start moves until the slice fits. Otherwise, a slice that sticks out is an error."""
    is_sorted: bool = False
    """A promise about the indices, which lets a compiler do less."""


@dataclass(frozen=True)
class Scatter(Description):
    """The operands are a table for each result, the indices, and an update for each table."""

    numbers: GatherDimensionNumbers
    """Of the gather that reads what this updates."""
    combiner: Block | None
    """Takes the old elements and then the updates. None overwrites."""
    drops: bool
    """An update that sticks out is skipped. Otherwise it is an error."""
    is_sorted: bool = False
    is_unique: bool = False
    """Two promises about the indices, which spare a compiler a sort and atomic updates."""
