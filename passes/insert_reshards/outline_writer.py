"""Writing an outline into its function."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, StringAttr, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.dialects.shortcuts import clone
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.cause import Cause, place_of
from mesh_dialect.ir.collective_base import REGATHERED
from mesh_dialect.ir.shard_op import ReshardOp, ShardOp
from mesh_dialect.ir.shardings import REASON, SHARDINGS, write_shardings
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.insert_reshards.reasons import Reasons
from mesh_dialect.solver.graph import Frame
from mesh_dialect.solver.outline import (
    BarrierLine,
    Copy,
    Line,
    Operand,
    OpLine,
    Outline,
    PlainLine,
    ReshardLine,
)
from mesh_dialect.solver.solution import Solution

Placements = dict[SSAValue, list[Placement]]
"""Each way in which a tensor of the input is produced. A constant or a callee's has several."""


def _placements(operands: Sequence[Operand]) -> list[Placement | None]:
    return [own.placement if type(own) is Copy else None for own in operands]


class OutlineWriter:
    """For the root, or for the copy of a callee that `frame` describes."""

    def __init__(
        self, solution: Solution, frame: Frame, reasons: Reasons, placements: Placements
    ) -> None:
        self._solution = solution
        self._frame = frame
        self._reasons = reasons
        self._placements = placements
        self._values: dict[Copy, SSAValue] = {}
        self._written: set[Operation] = set()
        self._listed: dict[int, Attribute] = {}
        """The `mesh.shardings` of an op with one result, by the id of its placement."""

    def edit(self) -> None:
        frame = self._frame
        outlines = self._solution.outlines
        outline = outlines.of_callee(frame.original) if frame.original else outlines.root
        self._block(outline, frame.function.body.block)
        write_shardings(frame.function, _placements(outline.arguments))
        for op, node in frame.nodes.items():
            if type(op) is ShardOp:
                solved = frame.values[op.result]
                self._placements.setdefault(solved.ssa, [self._solution.placement(node, 0)])
        annotations = [op for op in frame.nodes if type(op) is ShardOp]
        unused = [op for op in frame.instances if op not in self._written]
        for op in (*annotations, *unused):
            op.detach()
            op.drop_all_references()  # They may still use each other, in any order.
        if self._solution.regathers:
            erase_dead_ops(frame.function)

    def _own(self, op: Operation) -> Operation:
        return self._frame.clones.get(op, op)

    def _bind(self, operands: Sequence[Operand], values: Sequence[SSAValue]) -> None:
        for copy, value in zip(operands, values, strict=True):
            if type(copy) is Copy:
                self._values[copy] = value
                known = self._placements.setdefault(copy.value.ssa, [])
                placement = self._solution.outlines.placement(copy.sharding)
                if placement not in known:
                    known.append(placement)

    def _inputs(self, line: Line, old: Sequence[SSAValue]) -> list[SSAValue]:
        pairs = zip(line.inputs, old, strict=True)
        return [self._values[own] if type(own) is Copy else value for own, value in pairs]

    def _block(self, outline: Outline, block: Block) -> None:
        """An op that keeps its place gets the new ones ahead of it."""
        self._bind(outline.arguments, block.args)
        new: list[Operation] = []
        for line in outline.lines:
            if type(line) is OpLine:
                op = self._op(line, block, new)
            elif type(line) is PlainLine:
                op = self._plain(line)
            elif type(line) is ReshardLine:
                op = self._reshard(line)
            else:
                assert type(line) is BarrierLine
                op = self._barrier(line)
            if op.parent is None:
                new.append(op)
            elif new:
                block.insert_ops_before(new, op)
                new.clear()

    def _op(self, line: OpLine, block: Block, new: list[Operation]) -> Operation:
        op = original = self._own(line.op)
        if original in self._written:
            op = clone(original)
        elif line.node is None:  # A constant stands where it is first needed.
            op.detach()
        self._written.add(original)
        if line.instance.absorbed and new:  # The absorbed ops will move between these and `op`.
            block.insert_ops_before(new, op)
            new.clear()
        line.instance.set_inputs(op, self._inputs(line, line.instance.inputs(op)))
        self._bind(line.results, op.results)
        if line.node is not None and line.choice.cost:
            op.attributes[REASON] = StringAttr(self._reasons.for_exchange(line.node))
        placements = _placements(line.results)
        if len(placements) == 1 and id(placements[0]) in self._listed:
            op.attributes[SHARDINGS] = self._listed[id(placements[0])]
        elif any(placements):
            write_shardings(op, placements)
            if len(placements) == 1:
                self._listed[id(placements[0])] = op.attributes[SHARDINGS]
        return op

    def _plain(self, line: PlainLine) -> Operation:
        op = self._own(line.op)
        for i, operand in enumerate(line.inputs):
            if type(operand) is Copy:
                op.operands[i] = self._values[operand]
        blocks = (block for region in op.regions for block in region.blocks)
        placements = _placements(line.results)
        for body, block in zip(line.bodies, blocks, strict=False):
            self._block(body, block)
            placements += _placements(body.arguments)
        self._bind(line.results, op.results)
        if any(placements):
            write_shardings(op, placements)
        return op

    def _reshard(self, line: ReshardLine) -> Operation:
        source, target = line.ends
        op = ReshardOp(self._values[source], target.placement)
        self._values[target] = op.result
        place = reason = None
        if line.annotation is not None:
            place = place_of(line.annotation)
            reason = f"the annotation at {place} is on a mesh that orders the devices differently"
        elif line.reader is not None:
            place = place_of(line.reader.node.op)
            reason = self._reasons.for_operand(line.reader.node, line.reader.port)
        if place is not None and reason is not None:
            cause = Cause(place, shape_of(op.src), source.placement, target.placement, reason)
            op.location = cause.location()
        if line.regathered is not None:
            op.attributes[REGATHERED] = IntegerAttr(line.regathered, i64)
        return op

    def _barrier(self, line: BarrierLine) -> Operation:
        from mesh_dialect.dialects.stablehlo.ops import make_op

        operands = [self._values[own] for own in line.inputs if type(own) is Copy]
        op = make_op("stablehlo.optimization_barrier", operands, [v.type for v in operands])
        if isinstance(line.user, OpLine | PlainLine):
            op.location = line.user.op.location
        write_shardings(op, _placements(line.results))
        self._values.update(zip(line.results, op.results, strict=True))  # pyright: ignore
        return op
