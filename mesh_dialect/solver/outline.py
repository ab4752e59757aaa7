"""An outline: a function as it will be written, with each copy of a tensor and each reshard.

`mesh-insert-reshards` only writes it down, and the solver prices it without writing any IR.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from mesh_dialect.cost.listing import Listing
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import ShardingId
from mesh_dialect.solver.graph import Node, Reader, Value
from mesh_dialect.solver.instances import Instance


@dataclass(eq=False, repr=False, slots=True)
class Copy:
    """A tensor in one sharding. It lives from the line that makes it to the last that reads it."""

    value: Value
    sharding: ShardingId
    placement: Placement
    """The sharding as the IR spells it. An argument or a result may name another mesh."""


Operand = Copy | SSAValue
"""What is no tensor stays the value that it is."""


@dataclass(eq=False, repr=False, slots=True)
class Line:
    inputs: list[Operand]
    results: Sequence[Operand]
    time: int
    """The step of the solver's graph."""


@dataclass(eq=False, repr=False, slots=True)
class OpLine(Line):
    """An op on tensors, with the ops that it absorbs."""

    op: Operation
    instance: Instance
    choice: Choice
    node: Node | None
    """None for a constant."""


@dataclass(eq=False, repr=False, slots=True)
class PlainLine(Line):
    """An op that no rule splits: control flow, a call, a terminator, or an op on scalars."""

    op: Operation
    bodies: Sequence[Outline] = ()
    callee: Outline | None = None


@dataclass(eq=False, repr=False, slots=True)
class ReshardLine(Line):
    reader: Reader | None = None
    """For whose sake it runs."""
    annotation: Operation | None = None
    """Or the annotation on another mesh that asks for it."""
    regathered: int | None = None
    """A number, if it makes a copy again that was dropped to save memory."""

    @property
    def ends(self) -> tuple[Copy, Copy]:
        return self.inputs[0], self.results[0]  # pyright: ignore[reportReturnType]

    @property
    def sends(self) -> bool:
        source, target = self.ends
        return source.value.tensor.sends(source.sharding, target.sharding)


@dataclass(eq=False, repr=False, slots=True)
class BarrierLine(Line):
    """It keeps a compiler from merging a repeated gather with the first, or running it early."""

    user: Line


@dataclass(eq=False, repr=False, slots=True)
class AliasLine(Line):
    """Only in a stage's tasks. Its results are its inputs, as where a call is inlined."""


@dataclass(eq=False, repr=False, slots=True)
class StackLine(Line):
    """Only in a stage's tasks. It makes a stack, or stores or loads a microbatch's row."""

    fragment: Listing


@dataclass(eq=False, repr=False)
class Outline:
    """Of one block."""

    arguments: list[Operand]
    start: int
    """The step at which it begins. Calls that are split alike share the first one's outline."""
    lines: list[Line] = field(default_factory=list)

    def walk(self) -> Iterator[Line]:
        """With the lines of bodies, but not those of callees."""
        for line in self.lines:
            yield from lines_in(line)


def lines_in(line: Line) -> Iterator[Line]:
    """`line`, and those of its bodies."""
    yield line
    if type(line) is PlainLine:
        for body in line.bodies:
            yield from body.walk()
