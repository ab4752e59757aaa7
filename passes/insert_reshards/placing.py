"""Where reshards stand: one for each sharding in which a tensor is wanted, outside of loops."""

from functools import cache, partial
from operator import is_

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.dialects.shortcuts import clone
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.cause import Cause, place_of
from mesh_dialect.ir.shard_op import ReshardOp, ShardOp, unannotated
from mesh_dialect.ir.shardings import REASON, SHARDINGS, STATED, defined_by, write_shardings
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.insert_reshards.reasons import Reasons
from mesh_dialect.passes.support.editing import FunctionEditor
from mesh_dialect.sharding.tiles import local_shape
from mesh_dialect.solver.choices import Choice, Signature
from mesh_dialect.solver.costs import COLLECTIVE, ShardingId
from mesh_dialect.solver.graph import Frame, Node, Role, Value
from mesh_dialect.solver.instances import Instance
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.search import Solution

Placements = dict[SSAValue, list[Placement]]
"""Each way in which a tensor of the input is produced. A constant or a callee's has several."""


def _block_defining(value: SSAValue) -> Block:
    block = value.op.parent if isinstance(value, OpResult) else value.owner
    assert isinstance(block, Block)
    return block


def _branch_around(user: Operation, outermost: Block) -> Block:
    """The innermost block around `user` that is in no loop inside `outermost`."""
    block = chosen = user.parent
    while block is not None and block is not outermost:
        parent = block.parent_op()
        assert parent is not None
        block = parent.parent
        if is_loop(parent):
            chosen = block
    return chosen or outermost


def _placement(problem: Problem, sharding: ShardingId) -> Placement:
    return Placement(problem.meshes[0], problem.costs.shardings[sharding])


def _choice_for_constant(signature: Signature, wanted: ShardingId) -> Choice:
    """It computes as small a tile as the op can without communication."""
    choice, tensor = signature.replicated, signature.ports[-1]
    for d, axes in enumerate(signature.costs.shardings[wanted].split):
        finer = choice.extended(signature.operands, d, axes)
        if not finer.cost and tensor.cost(finer.ids[-1], wanted) < COLLECTIVE:
            choice = finer
    return choice


class ReshardPlacer(FunctionEditor):
    def __init__(
        self, solution: Solution, frame: Frame, reasons: Reasons, placements: Placements
    ) -> None:
        super().__init__(solution, frame)
        self.reasons, self.placements, self.costs = reasons, placements, solution.problem.costs
        self.copies: dict[tuple[SSAValue, Block, ShardingId], SSAValue] = {}
        self._reshards: dict[tuple[SSAValue, Block, ShardingId], SSAValue] = {}
        """By operand, which an annotation that changes nothing shares with the value before it."""
        self._produced: dict[SSAValue, Placement] = {}
        self._obsolete: dict[Operation, None] = {}
        self._placement = cache(partial(_placement, solution.problem))
        self._choice_for_constant = cache(_choice_for_constant)

    def edit(self) -> None:
        super().edit()
        for op in reversed(self._obsolete):
            op.detach()
            op.erase()
        others: dict[Operation | None, None] = {self.frame.function: None}
        written: dict[int, Attribute] = {}
        for value, placement in self._produced.items():
            if not isinstance(value, OpResult):
                others[value.owner.parent_op()] = None
            elif len((op := value.op).results) > 1 or op.regions:
                others[op] = None
            elif (listed := written.get(id(placement))) is not None:
                op.attributes[SHARDINGS] = listed
            else:
                write_shardings(op, [placement])
                written[id(placement)] = op.attributes[SHARDINGS]
        for op in filter(None, others):
            write_shardings(op, [self._produced.get(value) for value in defined_by(op)])

    def _record(self, ssa: SSAValue, value: Value, sharding: ShardingId) -> Placement:
        self._produced[ssa] = placement = self._placement(sharding)
        if placement not in (known := self.placements.setdefault(value.ssa, [])):
            known.append(placement)
        return placement

    def define(self, value: SSAValue, block: Block) -> None:
        solved, tile = self.frame.values[value], value
        if (node := solved.producer) is None:
            return
        claim, own = node.op, self._record(value, solved, solved.source(self.assignment))
        is_claimed = node.role is Role.ARGUMENT and node.fixed and isinstance(claim, ShardOp)
        if is_claimed and claim.placement != own:  # pyright: ignore[reportAttributeAccessIssue]
            self._produced[value] = claim.placement  # pyright: ignore[reportAttributeAccessIssue]
            tile = self._between_meshes(value, self._produced[value], own, claim, block)
        self._offer(value, solved, tile, block)

    def _offer(self, ssa: SSAValue, value: Value, tile: SSAValue, block: Block) -> None:
        """`tile` is the tensor `ssa` as its producer shards it."""
        source = value.source(self.assignment)
        self.copies[ssa, block, source] = tile
        # Reducing at once frees the partial sums, such as a gradient of which a slice is kept.
        for reader in value.readers if self.costs.shardings[source].partial else ():
            choice = self.assignment[reader.node]
            if not value.is_in_branch(reader) and not choice.shardings[reader.port].partial:
                self._copy(ssa, choice.ids[reader.port], block)

    def _between_meshes(
        self, value: SSAValue, source: Placement, target: Placement, claim: Operation, block: Block
    ) -> SSAValue:
        """Arguments and results keep the mesh, and the spelling, of their annotation."""
        place = place_of(claim)
        reason = f"the annotation at {place} is on a mesh that orders the devices differently"
        self.insert(op := ReshardOp(value, target), block)
        op.location = Cause(place, shape_of(value), source, target, reason).location()
        return op.result

    def use(self, value: SSAValue, node: Node, port: int, user: Operation) -> SSAValue:
        wanted, home = self.assignment[node].ids[port], _block_defining(value)
        solved = self.frame.values[value]
        is_new = user.parent is not home and (value, home, wanted) not in self.copies
        if is_new and solved.readers and wanted not in self._surely_wanted(solved):
            home = _branch_around(user, home)
        copy, claim = self._copy(value, wanted, home), value.owner
        if node.role is Role.RESULT and node.fixed and isinstance(claim, ShardOp):
            own = self._placement(wanted)
            if claim.placement != own:
                return self._between_meshes(copy, own, claim.placement, claim, home)
        return copy

    def _surely_wanted(self, value: Value) -> set[ShardingId]:
        """The shardings that are read whichever branches are taken."""
        readers = (reader for reader in value.readers if not value.is_in_branch(reader))
        return {self.assignment[reader.node].ids[reader.port] for reader in readers}

    def _copy(self, ssa: SSAValue, wanted: ShardingId, home: Block) -> SSAValue:
        if (known := self.copies.get((ssa, home, wanted))) is not None:
            return known
        value, defining = self.frame.values[ssa], _block_defining(ssa)
        if value.producer is None:
            copy, source = self._constant(ssa, wanted)
        else:
            produced = value.source(self.assignment)
            route = {target: source for source, target in value.route(self.assignment)[1]}
            source = route.get(wanted, produced)
            if (ssa, defining, source) in self.copies or source in self._surely_wanted(value):
                copy = self._copy(ssa, source, defining)
            elif home is defining:  # The nearest copy is made only in some branch.
                copy, source = self.copies[ssa, home, produced], produced
            else:
                copy = self._copy(ssa, source, home)
        if source != wanted:
            if (key := (copy, home, wanted)) not in self._reshards:
                self._reshards[key] = self._reshard(value, copy, source, wanted, home)
            copy = self._reshards[key]
        self.copies[ssa, home, wanted] = copy
        return copy

    def _reshard(
        self, value: Value, copy: SSAValue, source: ShardingId, target: ShardingId, home: Block
    ) -> SSAValue:
        self.insert(op := ReshardOp(copy, self._placement(target)), home)
        readers = (r for r in value.readers if self.assignment[r.node].ids[r.port] == target)
        since = self.frame.nodes.get(self._following[home])
        reader = min(
            readers, key=lambda r: (r.node is not since, value.is_in_branch(r)), default=None
        )
        if reader is not None:
            reason = self.reasons.for_operand(reader.node, reader.port)
            ends = self._placement(source), op.placement
            op.location = Cause(place_of(reader.node.op), shape_of(copy), *ends, reason).location()
        ends = self.costs.shardings[source], self.costs.shardings[target]
        if not self.costs.has_reshapes and any(end.has_unsplit_factor for end in ends):
            op.attributes[STATED] = UnitAttr()
        return op.result

    def _constant(self, ssa: SSAValue, wanted: ShardingId) -> tuple[SSAValue, ShardingId]:
        assert isinstance(ssa, OpResult)
        instance, home = self.frame.instances[ssa.op], _block_defining(ssa)
        choice = self._choice_for_constant(instance.signature, wanted)
        key = ssa, home, choice.ids[-1]
        if (copy := self.copies.get(key)) is None:
            old = instance.inputs(op := ssa.op)
            inputs = [
                self._copy(v, choice.ids[port], _block_defining(v)) if v in self.frame.values else v
                for port, v in enumerate(old)
            ]
            if op in self._obsolete and all(map(is_, inputs, old)):  # The original can serve.
                del self._obsolete[op]
                op.detach()
            else:
                op = clone(op)
                instance.set_inputs(op, inputs)
            self.insert(op, home)
            copy = self.copies[key] = op.results[0]
            self._record(copy, self.frame.values[ssa], choice.ids[-1])
        return copy, key[2]

    def edit_annotation(self, op: ShardOp, node: Node) -> None:
        self._obsolete[op] = None
        solved = self.frame.values[op.result]
        self.placements.setdefault(solved.ssa, [self._placement(self.assignment[node].ids[0])])
        assert op.parent is not None
        if op.result.first_use is not None:
            self._offer(op.result, solved, self.use(op.src, node, 0, op), op.parent)
        elif op.src in self._produced and isinstance(op.src, OpResult) and op.src.op.results[1:]:
            # The op's rule counted on this use.
            self.insert(ReshardOp(op.src, self._produced[op.src]), op.parent)

    def edit_op(self, op: Operation, instance: Instance, node: Node | None) -> None:
        if node is None:
            self._obsolete[op] = None
            return
        inputs, choice = instance.inputs(op), self.assignment[node]
        for port, ssa in enumerate(inputs):
            if not self._is_ready(node.ports[port], choice.ids[port]):
                inputs[port] = self._input(op, instance, node, port, ssa)
        instance.set_inputs(op, inputs)
        if choice.cost:
            op.attributes[REASON] = StringAttr(self.reasons.for_exchange(node))

    def _is_ready(self, value: Value | None, wanted: ShardingId) -> bool:
        """The common case: an op's result is read as it is."""
        if value is None or (producer := value.producer) is None:
            return False
        return producer.role is Role.COMPUTE and self.assignment[producer].ids[value.port] == wanted

    def _input(
        self, op: Operation, instance: Instance, node: Node, port: int, ssa: SSAValue
    ) -> SSAValue:
        if (value := self.frame.values.get(ssa)) is None:
            return ssa
        choice = self.assignment[node]
        is_parameter = instance.has_rule and port >= len(instance.rule.operands)
        if is_parameter and isinstance(ssa.owner, ShardOp) and constant_attr(ssa) is not None:
            # The likes of a permutation must stay constants, however they are annotated.
            constant = unannotated(ssa)
            return self._copy(constant, choice.ids[port], _block_defining(constant))
        if port in instance.rule.unread and value.producer is not None:
            tile = local_shape(self.costs.mesh, choice.shardings[port], shape_of(ssa))
            if None not in tile:  # Only its shape counts.
                return self.copies[ssa, _block_defining(ssa), value.source(self.assignment)]
        return self.use(ssa, node, port, op)
