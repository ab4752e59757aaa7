"""A grid that a loop carries has room for its ghost rows, so that a step does not copy it.

All grids of one type share an array of *slots*, and the loop carries the number of each one's slot.

    concat(above, u, below)      `above` and `below` are written beside u, and the three are a view
    pad(u)                       a view, whose margins are filled before the loop
    next = nest(...)             is written over a grid that nothing reads later, or a spare one

Bufferization does not know that these views overlap, so this file keeps reads and writes apart.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from xdsl.dialects import arith, bufferization, memref, scf, tensor
from xdsl.dialects.builtin import MemRefType, ModuleOp, StridedLayoutAttr, UnitAttr
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.backends.llvm.rewrites.index_boxes import (
    Box,
    border,
    box_of,
    moved,
    overlap,
    parts_of,
    place_of,
    starts_of,
)
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    NestBuilder,
    emitting_before,
    map_of,
    nest_of,
    results_of,
)
from mesh_dialect.descriptions.movement import Pad, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.passes.mesh_to_mpi import layouts
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.sharding.tiles import ceil_div

_VECTOR_BYTES = 32


class _View(NamedTuple):
    grid: SSAValue
    box: Box
    """Counted from the grid's first element, so the ghost rows before that are negative."""


class _Ghost(NamedTuple):
    op: Operation
    grid: SSAValue
    box: Box
    content: SSAValue | Attribute
    """A tensor, or a constant."""


class _Writing(NamedTuple):
    """A nest that computes a box of a new grid."""

    op: Operation
    box: Box
    update: Operation | None
    """Puts the box into another grid, which gives the rest."""


def _store(build: TensorBuilder, content: SSAValue | Attribute, buffer: SSAValue) -> None:
    if isinstance(content, SSAValue):
        copy = bufferization.MaterializeInDestinationOp.create
        build.add(copy(operands=[content, buffer], properties={"writable": UnitAttr()}))
    else:
        scalar = build.value(arith.ConstantOp(content))  # pyright: ignore
        build.add(linalg.FillOp([scalar], [buffer], []))


def _writable(build: TensorBuilder, buffer: SSAValue) -> SSAValue:
    return build.value(bufferization.ToTensorOp(buffer, restrict=True, writable=True))


def _copy_of(build: TensorBuilder, value: SSAValue) -> SSAValue:
    return build.value(bufferization.AllocTensorOp(value.type, copy=value))


class _Step:
    """What the body of a loop does with the grids of one type."""

    def __init__(self, loop: scf.ForOp, type_: Attribute) -> None:
        self.body = loop.body.block
        assert self.body.last_op is not None
        self.end = self.body.last_op
        self.places = [i for i, result in enumerate(loop.results) if result.type == type_]
        self.old: list[SSAValue] = [self.body.args[i + 1] for i in self.places]
        self.yielded = [self.end.operands[i] for i in self.places]
        self.whole = box_of(self.old[0])
        self.new = [value for op in self.body.ops for value in op.results if value in self.yielded]
        self.views = {grid: _View(grid, self.whole) for grid in self.old}
        self.frames: list[SSAValue] = []
        """The views that have ghost rows of their own."""
        self.ghosts: list[_Ghost] = []
        for op in self.body.ops:
            if any(result in self.new for result in op.results):
                self.views |= {v: _View(v, self.whole) for v in op.results if v in self.new}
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
        ghosts = [_Ghost(op, grid, moved(own, offsets), piece) for piece, own in parts if all(own)]
        if isinstance(pad := describe(op), Pad):
            assert isinstance(pad.fill, Block) and pad.fill.last_op is not None
            if (fill := constant_attr(pad.fill.last_op.operands[0])) is None:
                return
            ghosts = [_Ghost(op, grid, margin, fill) for margin in border(outer, box)]
        own = [ghost for ghost in self.ghosts if ghost.grid is grid]
        is_taken = any(overlap(g.box, self.whole) or _clashes(g, own) for g in ghosts)
        sizes = zip(outer, self.whole, strict=True)
        if not is_taken and all(len(rows) <= 3 * len(inner) for rows, inner in sizes):
            self.views[result] = _View(grid, outer)
            self.ghosts += ghosts
            if ghosts:
                self.frames.append(result)

    def _writing(self, value: SSAValue) -> _Writing | None:
        """Looks through the updates that follow the nest, such as of a source or a boundary."""
        op = value.owner
        if not isinstance(op, Operation) or op.parent is not self.body:
            return None
        if map_of(op):
            return _Writing(op, self.whole, None)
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
                return _Writing(nest, box, op)
        return None

    def aliases(self, grid: SSAValue) -> tuple[set[SSAValue], list[Operation]]:
        """The values that may share memory with `grid`, and the ops that use them."""
        updates = [writing.update for writing in self.writings.values()]
        values, readers = {grid}, []
        for op in self.body.ops:
            if values.intersection((*op.operands, *captured_values(op))):
                readers.append(op)
                if op not in updates and nest_of(op) is None:
                    values.update(v for v in op.results if is_tensor(v) and v not in self.new)
        return values, readers

    def may_overwrite(self, grid: SSAValue, writing: _Writing) -> bool:
        """Whether only the nest reads `grid` any more, and just the element that it writes."""
        values, readers = self.aliases(grid)
        op, box, update = writing
        if update is not None and self.views[update.operands[1]] == _View(grid, self.whole):
            readers.remove(update)
        if any(op.is_before_in_block(reader) for reader in readers):
            return False
        nest = nest_of(op)
        assert nest is not None
        operands = zip(op.operands, nest.maps, nest.body.args, strict=True)
        return not values.intersection(captured_values(op)) and all(
            self.views.get(value) == _View(grid, box) and indexing == nest.maps[-1]
            for value, indexing, argument in operands
            if value in values and argument.uses
        )


def _clashes(ghost: _Ghost, others: Sequence[_Ghost]) -> bool:
    """Equal constants may overlap. They are compared as text, which tells -0 from +0."""
    contents = [other.content for other in others if overlap(ghost.box, other.box)]
    if isinstance(ghost.content, SSAValue):
        return bool(contents)
    return any(str(content) != str(ghost.content) for content in contents)


class _Slots:
    def __init__(self, build: TensorBuilder, step: _Step, count: int) -> None:
        self._whole = step.whole
        self._element = element_of(step.old[0])
        boxes = [step.whole, *(view.box for view in step.views.values())]
        self._lows = [-min(rows.start for rows in along) for along in zip(*boxes, strict=True)]
        stops = [max(rows.stop for rows in along) for along in zip(*boxes, strict=True)]
        lanes = ceil_div(_VECTOR_BYTES, byte_size(self._element))
        if stops[-1] >= 8 * lanes:  # What a step writes of a long row starts at a whole vector.
            first = max((writing.box[-1].start for writing in step.writings.values()), default=0)
            self._lows[-1] += -(self._lows[-1] + first) % lanes
            stops[-1] += -(self._lows[-1] + stops[-1]) % lanes
        self._shape = [low + stop for low, stop in zip(self._lows, stops, strict=True)]
        type_ = MemRefType(self._element, [count, *self._shape])
        self._array = build.value(memref.AllocOp([], [], type_, layouts.ALIGNMENT))

    def buffer(self, build: TensorBuilder, slot: Index, box: Box) -> SSAValue:
        sizes = list(map(len, box))
        starts = [low + rows.start for low, rows in zip(self._lows, box, strict=True)]
        strides = [prod(self._shape[d + 1 :]) for d in range(len(box))]
        type_ = MemRefType(self._element, sizes, StridedLayoutAttr(strides, None))
        lists = [build.index(slot), *starts], [1, *sizes], [1] * (len(box) + 1)
        return build.value(memref.SubviewOp.get(self._array, *lists, type_))


class _Rewrite:
    def __init__(self, loop: scf.ForOp, step: _Step) -> None:
        self._loop = loop
        self._step = step
        self._overwritten: dict[SSAValue, SSAValue] = {}
        """For a new grid, the old one whose slot it takes."""
        for grid, writing in step.writings.items():
            background = writing.update and step.views[writing.update.operands[1]].grid
            for old in sorted(step.old, key=lambda old: old is not background):
                if old not in self._overwritten.values() and step.may_overwrite(old, writing):
                    self._overwritten[grid] = old
                    break
        taken = [*self._overwritten.values(), *step.yielded]
        self._dying = [old for old in step.old if old not in taken]
        self._slot: dict[SSAValue, SSAValue] = {}

    def run(self) -> scf.ForOp:
        loop, step = self._loop, self._step
        self._copy_what_escapes()
        count = len(step.old) + len(self._dying)
        starts = list(loop.iter_args)
        with emitting_before(loop) as build:
            self._slots = slots = _Slots(build, step, count)
            numbers = [build.index(slot) for slot in range(count)]
            for place, slot in zip(step.places, numbers, strict=False):
                _store(build, starts[place], slots.buffer(build, slot, step.whole))
                starts[place] = slot
            lasting = [ghost for ghost in step.ghosts if not _clashes(ghost, step.ghosts)]
            for ghost in lasting:
                for slot in numbers:
                    _store(build, ghost.content, slots.buffer(build, slot, ghost.box))
        self._rewrite_body([ghost for ghost in step.ghosts if ghost not in lasting])
        with emitting_before(loop) as build:
            carried = [*starts, *numbers[len(step.old) :]]
            body = loop.detach_region(loop.body)
            new = build.add(scf.ForOp(loop.lb, loop.ub, loop.step, carried, body))
            new.attributes = loop.attributes
            results: list[SSAValue] = list(new.results[: len(starts)])
            for place in step.places:
                buffer = slots.buffer(build, results[place], step.whole)
                results[place] = _copy_of(build, _writable(build, buffer))
        Rewriter.replace_op(loop, [], results)
        return new

    def _copy_what_escapes(self) -> None:
        """Another carried tensor may be a slice of a grid, whose slot a later step overwrites."""
        step = self._step
        shared = {value for grid in step.old + step.new for value in step.aliases(grid)[0]}
        for place, value in enumerate(step.end.operands):
            if place not in step.places and value in shared:
                with emitting_before(step.end) as build:
                    step.end.operands[place] = _copy_of(build, value)

    def _rewrite_body(self, ghosts: list[_Ghost]) -> None:
        step, slots = self._step, self._slots
        body = step.body
        spares: list[SSAValue] = [body.insert_arg(INDEX, len(body.args)) for _ in self._dying]
        for old in step.old:
            self._slot[old] = body.insert_arg(INDEX, body.args.index(old))
        for grid in step.new:
            old = self._overwritten.get(grid)
            self._slot[grid] = spares.pop() if old is None else self._slot[old]
        self._yield_slots(spares)
        written = [self._write(grid, writing) for grid, writing in step.writings.items()]
        for ghost in ghosts:
            with emitting_before(ghost.op) as build:
                _store(build, ghost.content, slots.buffer(build, self._slot[ghost.grid], ghost.box))
        for value in (*step.old, *step.frames, *step.new):
            self._read_from_slot(value)
        for ops, value in written:
            ops[-1].results[0].replace_all_uses_with(value)
            for op in reversed(ops):
                Rewriter.erase_op(op)
        for old in step.old:
            body.erase_arg(old)  # pyright: ignore

    def _yield_slots(self, spares: list[SSAValue]) -> None:
        step = self._step
        operands = list(step.end.operands)
        unclaimed = dict(self._slot)
        for place, value in zip(step.places, step.yielded, strict=True):
            if (slot := unclaimed.pop(value, None)) is None:  # From outside, or yielded twice.
                slot = spares.pop()
                with emitting_before(step.end) as build:
                    _store(build, value, self._slots.buffer(build, slot, step.whole))
            operands[place] = slot
        step.end.operands = [*operands, *(self._slot[old] for old in self._dying)]

    def _write(self, grid: SSAValue, writing: _Writing) -> tuple[list[Operation], SSAValue]:
        """Computes in the slot of `grid`. Gives the ops that this replaces, and their result."""
        step, slots, slot = self._step, self._slots, self._slot[grid]
        op, box, update = writing
        old = self._overwritten.get(grid)
        nest = nest_of(op)
        assert nest is not None
        with emitting_before(op) as build:
            target = slots.buffer(build, slot, box)
            new = NestBuilder(build, len(box), [_writable(build, target)])
            arguments: list[SSAValue | None] = []
            for value, indexing, argument in zip(
                op.operands, nest.maps, nest.body.args, strict=True
            ):
                if not argument.uses:
                    arguments.append(None)
                elif step.views.get(value) == (old, box):
                    arguments.append(new.accumulators[0])
                else:
                    arguments.append(new.read(value, indexing.results))
            point = nest.maps[-1].results
            elements = results_of(nest, new.inline(nest, point, arguments))
            _store(build, new.finish(elements, point).results[0], target)
        with emitting_before(update or op) as build:
            if update and step.views[update.operands[1]] != (old, step.whole):
                for part in border(step.whole, box):
                    windows = {d: (rows.start, len(rows)) for d, rows in enumerate(part)}
                    piece = build.slice(update.operands[1], windows)
                    _store(build, piece, slots.buffer(build, slot, part))
            result = _writable(build, slots.buffer(build, slot, step.whole))
        return [op, update] if update else [op], result

    def _read_from_slot(self, value: SSAValue) -> None:
        step = self._step
        grid, box = step.views[value]
        first = value.op.next_op if isinstance(value, OpResult) else step.body.first_op
        assert first is not None
        with emitting_before(first) as build:
            buffer = self._slots.buffer(build, self._slot[grid], box)
            view = bufferization.ToTensorOp(buffer, restrict=True)
            value.replace_all_uses_with(view.results[0])
            if value in step.new:  # If it is there already, MLIR drops the copy.
                _store(build, value, buffer)
            build.add(view)


def _keep_in_place(loop: scf.ForOp) -> None:
    static = [value for value in loop.results if shape_of(value) and all(shape_of(value))]
    for type_ in dict.fromkeys(value.type for value in static):
        step = _Step(loop, type_)
        if step.ghosts or any(writing.update for writing in step.writings.values()):
            loop = _Rewrite(loop, step).run()
            erase_dead_ops(loop)


def keep_grids_in_place(module: ModuleOp) -> None:
    for loop in [op for op in module.walk(region_first=True) if isinstance(op, scf.ForOp)]:
        _keep_in_place(loop)
