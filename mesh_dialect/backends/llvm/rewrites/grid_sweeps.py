"""Computes a new grid in its slot: the interior while the ghost rows travel, and then the edges.

A large interior goes in chunks of rows, so that MPI can move data between them.
"""

from collections.abc import Mapping
from math import prod

from xdsl.dialects import arith, bufferization, func, tensor
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from mesh_dialect.backends.llvm.rewrites.grid_slots import Slots, store, writable
from mesh_dialect.backends.llvm.rewrites.grid_steps import Ghost, Step, Writing
from mesh_dialect.backends.llvm.rewrites.index_boxes import (
    IndexBox,
    border,
    contains,
)
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    NestBuilder,
    copy_body,
    is_projection,
    nest_of,
    results_of,
)
from mesh_dialect.descriptions.movement import Reshape
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.ir.symbols import lookup_function
from mesh_dialect.ir.types import is_dynamic
from mesh_dialect.passes.mesh_to_mpi.messages import POLL
from mesh_dialect.passes.mesh_to_mpi.overlap import is_wait
from mesh_dialect.passes.mesh_to_mpi.scf_builder import counted_loop
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import TensorBuilder

_MOST_CHUNKS = 32
_FEWEST_POINTS_IN_A_CHUNK = 2**13


def _arrival(ghost: Ghost) -> list[Operation]:
    """The wait for a ghost's message and the ops that shape it, if they serve nothing else."""
    ops: list[Operation] = []
    value = ghost.content
    while (
        isinstance(value, OpResult) and value.has_one_use() and value.op.parent is ghost.op.parent
    ):
        op = value.op
        if isinstance(op, bufferization.ToTensorOp) and op.prev_op and is_wait(op.prev_op):
            return [op.prev_op, op, *ops]
        if not isinstance(op, tensor.CastOp) and not isinstance(describe(op), Reshape):
            break
        ops.insert(0, op)
        value = op.operands[0]
    return []


class Sweep:
    def __init__(
        self, step: Step, writing: Writing, slots: Slots, slot: SSAValue, old: SSAValue | None
    ) -> None:
        """`old` is the grid that is in `slot` now, if any."""
        self._step = step
        self._op, self._box, _ = writing
        self._slots = slots
        self._slot = slot
        self._old = old
        nest = nest_of(self._op)
        assert nest is not None
        self._nest = nest
        is_plain = all(is_projection(indexing.results) for indexing in nest.maps)
        self._may_cut = is_plain and not is_dynamic(self._op.operands)
        self.late_ghosts = [ghost for ghost in step.ghosts if self._may_come_late(ghost)]
        """The sweep stores these itself."""
        if not all(self._interior()):
            self.late_ghosts = []

    def _may_come_late(self, ghost: Ghost) -> bool:
        step, nest = self._step, self._nest
        # An edge of short rows would cost a cache line for each of its elements.
        has_long_rows = len(ghost.box) == 1 or contains(step.whole[-1:], ghost.box[-1:])
        if not (self._may_cut and has_long_rows and _arrival(ghost)):
            return False
        operands = zip(self._op.operands, nest.maps, strict=True)
        others = [value for value, indexing in operands if indexing != nest.maps[-1]]
        is_indirect = any(step.shows(v, ghost) for v in (*others, *captured_values(self._op)))
        return not is_indirect and step.first_reader(ghost) is self._op

    def _interior(self) -> IndexBox:
        """The points that read no late ghost."""
        step, inner = self._step, list(self._box)
        for ghost in self.late_ghosts:
            for view in (step.views[v] for v in self._op.operands if step.shows(v, ghost)):
                for d, rows in enumerate(step.whole):
                    if not contains((rows,), (ghost.box[d],)):
                        offset = view.box[d].start - self._box[d].start
                        stop = min(inner[d].stop, rows.stop - offset)
                        inner[d] = range(max(inner[d].start, -offset), stop)
        return tuple(inner)

    def emit(
        self, build: TensorBuilder, number: Index, slot_of: Mapping[SSAValue, SSAValue]
    ) -> None:
        """A sweep with an odd `number` starts at the last chunk, which is still in the cache."""
        rows, *others = inner = self._interior()
        wanted = min(prod(map(len, inner)) // _FEWEST_POINTS_IN_A_CHUNK, _MOST_CHUNKS, len(rows))
        if self._may_cut and wanted > 1:
            height = len(rows) // wanted
            count = len(rows) // height
            inner = rows[: count * height], *others

            def chunk(counter: SSAValue) -> None:
                parity = build.value(arith.AndIOp(build.index(number), build.index(1)))
                backwards = build.index(build.minus(count - 1, counter))
                place = build.select(build.compare("eq", parity, 0), counter, backwards)
                self._compute(build, (rows[:height], *others), build.times(place, height))
                if lookup_function(self._op, POLL):
                    build.add(func.CallOp(POLL, [], [INDEX]))

            counted_loop(build, 0, count, chunk)
        else:
            self._compute(build, inner)
        for ghost in self.late_ghosts:
            for op in _arrival(ghost):
                op.detach()
                build.block.add_op(op)
            store(build, ghost.content, self._slots.buffer(build, slot_of[ghost.grid], ghost.box))
        for edge in border(self._box, inner):
            self._compute(build, edge)

    def _compute(self, build: TensorBuilder, part: IndexBox, shift: Index = 0) -> None:
        nest = self._nest
        starts: list[Index] = [a.start - b.start for a, b in zip(part, self._box, strict=True)]
        starts[0] = build.plus(shift, starts[0])
        target = self._slots.buffer(build, self._slot, part, shift)
        new = NestBuilder(build, len(part), [writable(build, target)])

        def element(value: SSAValue, indexing: AffineMap) -> SSAValue:
            if self._step.views.get(value) == (self._old, self._box):
                return new.accumulators[0]
            windows = {
                d: (starts[index.position], len(part[index.position]))
                for d, index in enumerate(indexing.results)
                if isinstance(index, AffineDimExpr) and part != self._box
            }
            return new.read(build.slice(value, windows), indexing.results)

        operands = zip(self._op.operands, nest.maps, nest.body.args, strict=True)
        arguments = [element(value, map_) if arg.uses else None for value, map_, arg in operands]
        counters = [
            new.build.index(new.build.plus(*pair))
            for pair in zip(new.counters, starts, strict=True)
        ]
        elements = results_of(nest, copy_body(new.build, nest, arguments, counters))
        store(build, new.finish(elements, nest.maps[-1].results).results[0], target)
