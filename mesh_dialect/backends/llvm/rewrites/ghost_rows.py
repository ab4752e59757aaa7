"""A grid that a loop carries has room for its ghost rows, so that a step does not copy it.

All grids of one type share an array of *slots*, and the loop carries the number of each one's slot.

    concat(above, u, below)      `above` and `below` are written beside u, and the three are a view
    pad(u)                       a view, whose margins are filled before the loop
    next = nest(...)             is written over a grid that nothing reads later, or a spare one

Bufferization does not know that these views overlap, so this file keeps reads and writes apart.
"""

from xdsl.dialects import bufferization, scf
from xdsl.dialects.bufferization import AllocTensorOp, MaterializeInDestinationOp
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.backends.llvm.rewrites.grid_slots import Slots, copy_of, store, writable
from mesh_dialect.backends.llvm.rewrites.grid_steps import Ghost, Step, clashes
from mesh_dialect.backends.llvm.rewrites.grid_sweeps import Sweep
from mesh_dialect.backends.llvm.rewrites.index_boxes import border
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before
from mesh_dialect.passes.support.carries import rebuilt
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import TensorBuilder


class _Rewrite:
    def __init__(self, loop: Operation, step: Step) -> None:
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
        self._stored: list[Ghost] = []

    def run(self) -> Operation:
        loop, step = self._loop, self._step
        self._copy_what_escapes()
        count = len(step.old) + len(self._dying)
        starts = list(loop.operands[-len(loop.results) :])
        with emitting_before(loop) as build:
            self._slots = slots = Slots(build, step, count)
            numbers = [build.index(slot) for slot in range(count)]
            for place, slot in zip(step.places, numbers, strict=False):
                store(build, starts[place], slots.buffer(build, slot, step.whole))
                starts[place] = slot
            # A constant is written once, unless something else goes to the same place.
            constants = [ghost for ghost in step.ghosts if isinstance(ghost.content, Attribute)]
            lasting = [ghost for ghost in constants if not clashes(ghost, step.ghosts)]
            for ghost in lasting:
                for slot in numbers:
                    store(build, ghost.content, slots.buffer(build, slot, ghost.box))
        self._rewrite_body([ghost for ghost in step.ghosts if ghost not in lasting])
        with emitting_before(loop) as build:
            spares = numbers[len(step.old) :]
            new = build.add(rebuilt(loop, [*starts, *spares, build.index(0)]))
            results: list[SSAValue] = list(new.results[: len(starts)])
            for place in step.places:
                buffer = slots.buffer(build, results[place], step.whole)
                results[place] = _taken_out(build, loop.results[place], buffer)
        Rewriter.replace_op(loop, [], results)
        return new

    def _copy_what_escapes(self) -> None:
        """Another carried tensor may be a slice of a grid, whose slot a later step overwrites."""
        step = self._step
        shared = {value for grid in step.old + step.new for value in step.aliases(grid)[0]}
        for place, value in enumerate(step.end.operands):
            if place not in step.places and value in shared:
                with emitting_before(step.end) as build:
                    step.end.operands[place] = copy_of(build, value)

    def _rewrite_body(self, ghosts: list[Ghost]) -> None:
        step, slots = self._step, self._slots
        body = step.body
        spares: list[SSAValue] = [body.insert_arg(INDEX, len(body.args)) for _ in self._dying]
        for old in step.old:
            self._slot[old] = body.insert_arg(INDEX, body.args.index(old))
        for grid in step.new:
            old = self._overwritten.get(grid)
            self._slot[grid] = spares.pop() if old is None else self._slot[old]
        self._yield_slots(spares)
        sweeps = body.insert_arg(INDEX, len(body.args))  # The loop also counts these.
        with emitting_before(step.end) as build:
            count = build.index(build.plus(sweeps, len(step.writings)))
            step.end.operands = [*step.end.operands, count]
        written = [self._write(grid, sweeps, n) for n, grid in enumerate(step.writings)]
        for ghost in (ghost for ghost in ghosts if ghost not in self._stored):
            with emitting_before(ghost.op) as build:
                store(build, ghost.content, slots.buffer(build, self._slot[ghost.grid], ghost.box))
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
                    store(build, value, self._slots.buffer(build, slot, step.whole))
            operands[place] = slot
        step.end.operands = [*operands, *(self._slot[old] for old in self._dying)]

    def _write(
        self, grid: SSAValue, sweeps: SSAValue, number: int
    ) -> tuple[list[Operation], SSAValue]:
        """Computes in the slot of `grid`. Gives the ops that this replaces, and their result."""
        step, slots, slot = self._step, self._slots, self._slot[grid]
        op, box, update = writing = step.writings[grid]
        old = self._overwritten.get(grid)
        sweep = Sweep(step, writing, slots, slot, old)
        with emitting_before(op) as build:
            sweep.emit(build, build.plus(sweeps, number), self._slot)
        self._stored += sweep.late_ghosts
        with emitting_before(update or op) as build:
            if update and step.views[update.operands[1]] != (old, step.whole):
                for part in border(step.whole, box):
                    windows = {d: (rows.start, len(rows)) for d, rows in enumerate(part)}
                    piece = build.slice(update.operands[1], windows)
                    store(build, piece, slots.buffer(build, slot, part))
            result = writable(build, slots.buffer(build, slot, step.whole))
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
                store(build, value, buffer)
            build.add(view)


def _only_fills_buffers(value: SSAValue) -> bool:
    return all(
        isinstance(use.operation, MaterializeInDestinationOp) and not use.operation.results
        for use in value.uses
    )


def _taken_out(build: TensorBuilder, result: SSAValue, buffer: SSAValue) -> SSAValue:
    """A dense copy of a last grid, unless that would only be copied on into the caller's field."""
    for user in [use.operation for use in result.uses]:
        if isinstance(user, AllocTensorOp) and _only_fills_buffers(user.results[0]):
            Rewriter.replace_op(user, [], [result])
    view = writable(build, buffer)
    return view if _only_fills_buffers(result) else copy_of(build, view)


def _places_of_grids(loop: Operation) -> dict[Attribute, list[int]]:
    """By type. The test of an `scf.while` must hand on all its arguments, and read no grid."""
    is_unread = [True] * len(loop.results)
    if isinstance(loop, scf.WhileOp):
        test = loop.before_region.block
        if test.last_op is None or tuple(test.last_op.operands[1:]) != test.args:
            return {}
        is_unread = [argument.has_one_use() for argument in test.args]
    places: dict[Attribute, list[int]] = {}
    for place, result in enumerate(loop.results):
        if shape_of(result) and all(shape_of(result)) and is_unread[place]:
            places.setdefault(result.type, []).append(place)
    return places


def keep_grids_in_place(module: ModuleOp) -> None:
    for loop in [op for op in module.walk(region_first=True) if is_loop(op)]:
        for places in _places_of_grids(loop).values():
            step = Step(loop, places)
            if step.ghosts or any(writing.update for writing in step.writings.values()):
                loop = _Rewrite(loop, step).run()
                erase_dead_ops(loop)
