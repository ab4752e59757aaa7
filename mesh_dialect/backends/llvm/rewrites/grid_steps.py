"""What the body of a loop does with its grids: their views, ghost rows, readers and writers."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.backends.llvm.rewrites.aliasing import computes_results
from mesh_dialect.backends.llvm.rewrites.index_boxes import (
    IndexBox,
    border,
    box_of,
    moved,
    overlap,
    parts_of,
    place_of,
    starts_of,
)
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    map_of,
    nest_of,
)
from mesh_dialect.descriptions.movement import Pad, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.types import is_tensor


class View(NamedTuple):
    grid: SSAValue
    box: IndexBox
    """Counted from the grid's first element, so the ghost rows before that are negative."""


class Ghost(NamedTuple):
    op: Operation
    grid: SSAValue
    box: IndexBox
    content: SSAValue | Attribute
    """A tensor, or a constant."""


class Writing(NamedTuple):
    """A nest that computes a box of a new grid."""

    op: Operation
    box: IndexBox
    update: Operation | None
    """Puts the box into another grid, which gives the rest."""


class Step:
    """What the body of a loop does with the grids of one type."""

    def __init__(self, loop: Operation, places: list[int]) -> None:
        """`places` are those of the grids among the loop's results."""
        self.body = loop.regions[-1].block
        assert self.body.last_op is not None
        self.end = self.body.last_op
        self.places = places
        carried = self.body.args[-len(loop.results) :]
        self.old: list[SSAValue] = [carried[i] for i in places]
        self.yielded = [self.end.operands[i] for i in self.places]
        self.whole = box_of(self.old[0])
        results = (value for op in self.body.ops for value in op.results)
        self.new: list[SSAValue] = [value for value in results if value in self.yielded]
        self.views = {grid: View(grid, self.whole) for grid in self.old}
        self.frames: list[SSAValue] = []
        """The views that have ghost rows of their own."""
        self.ghosts: list[Ghost] = []
        for op in self.body.ops:
            if any(result in self.new for result in op.results):
                self.views |= {v: View(v, self.whole) for v in op.results if v in self.new}
            elif op.results and any(value in self.views for value in op.operands):
                self._follow(op)
        self.writings = {grid: found for grid in self.new if (found := self._writing(grid))}

    def _follow(self, op: Operation) -> None:
        """Makes the result a view, if the ghost rows that it adds are few and have room."""
        result = op.results[0]
        parts = parts_of(result)
        viewed = [part for part in parts if part[0] in self.views]
        if not viewed:
            return
        source, place = middle = max(viewed, key=lambda part: prod(map(len, part[1])))
        grid, box = self.views[source]
        offsets = [a - b for a, b in zip(starts_of(box), starts_of(place), strict=True)]
        outer = moved(box_of(result), offsets)
        parts.remove(middle)
        ghosts = [Ghost(op, grid, moved(own, offsets), piece) for piece, own in parts if all(own)]
        if isinstance(pad := describe(op), Pad):
            assert isinstance(pad.fill, Block) and pad.fill.last_op is not None
            if (fill := constant_attr(pad.fill.last_op.operands[0])) is None:
                return
            ghosts = [Ghost(op, grid, margin, fill) for margin in border(outer, box)]
        own = [ghost for ghost in self.ghosts if ghost.grid is grid]
        is_taken = any(overlap(g.box, self.whole) or clashes(g, own) for g in ghosts)
        sizes = zip(outer, self.whole, strict=True)
        if not is_taken and all(len(rows) <= 3 * len(inner) for rows, inner in sizes):
            self.views[result] = View(grid, outer)
            self.ghosts += ghosts
            if ghosts:
                self.frames.append(result)

    def _writing(self, value: SSAValue) -> Writing | None:
        """Looks through the updates that follow the nest, such as of a source or a boundary."""
        op = value.owner
        if not isinstance(op, Operation) or op.parent is not self.body:
            return None
        if map_of(op):
            return Writing(op, self.whole, None)
        update = describe(op)
        if not isinstance(update, Update) and not isinstance(op, tensor.InsertOp):
            return None
        piece, into = op.operands[:2]
        if into not in self.views:
            return self._writing(into) if into.has_one_use() else None
        box = place_of(piece, update.ranges) if isinstance(update, Update) else None
        nest = piece.owner
        if box and isinstance(nest, Operation) and nest.parent is self.body:
            is_large = 2 * prod(map(len, box)) > prod(map(len, self.whole))
            if is_large and piece.has_one_use() and map_of(nest):
                return Writing(nest, box, op)
        return None

    def aliases(self, grid: SSAValue) -> tuple[set[SSAValue], list[Operation]]:
        """The values that may share memory with `grid`, and the ops that use them."""
        updates = [writing.update for writing in self.writings.values()]
        values, readers = {grid}, []
        for op in self.body.ops:
            if values.intersection((*op.operands, *captured_values(op))):
                readers.append(op)
                if op not in updates and not computes_results(op):
                    values.update(v for v in op.results if is_tensor(v) and v not in self.new)
        return values, readers

    def may_overwrite(self, grid: SSAValue, writing: Writing) -> bool:
        """Whether only the nest reads `grid` any more, and just the element that it writes."""
        values, readers = self.aliases(grid)
        op, box, update = writing
        if update is not None and self.views[update.operands[1]] == View(grid, self.whole):
            readers.remove(update)
        if any(op.is_before_in_block(reader) for reader in readers):
            return False
        nest = nest_of(op)
        assert nest is not None
        operands = zip(op.operands, nest.maps, nest.body.args, strict=True)
        return not values.intersection(captured_values(op)) and all(
            self.views.get(value) == View(grid, box) and indexing == nest.maps[-1]
            for value, indexing, argument in operands
            if value in values and argument.uses
        )

    def first_reader(self, ghost: Ghost) -> Operation | None:
        for op in self.body.ops:
            values = [*op.operands, *captured_values(op)]
            if any(result in self.views and result not in self.new for result in op.results):
                values = [other.content for other in self.ghosts if other.op is op]
            if any(self.shows(value, ghost) for value in values):
                return op
        return None

    def shows(self, value: SSAValue | Attribute, ghost: Ghost) -> bool:
        view = self.views.get(value) if isinstance(value, SSAValue) else None
        return view is not None and view.grid is ghost.grid and overlap(view.box, ghost.box)


def clashes(ghost: Ghost, others: Sequence[Ghost]) -> bool:
    """Equal constants may overlap. They are compared as text, which tells -0 from +0."""
    contents = [other.content for other in others if overlap(ghost.box, other.box)]
    if isinstance(ghost.content, SSAValue):
        return bool(contents)
    return any(str(content) != str(ghost.content) for content in contents)
