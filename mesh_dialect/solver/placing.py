"""Where reshards stand: one for each sharding in which a tensor is wanted, outside of loops."""

from functools import cache

from xdsl.ir import Block, Operation, OpResult, SSAValue

from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.dialects.shortcuts import operands_in, ops_of
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import GlobalTensor, Interface
from mesh_dialect.ir.shard_op import ShardOp, unannotated
from mesh_dialect.ir.types import shape_of
from mesh_dialect.sharding.tiles import local_shape
from mesh_dialect.solver.choices import Choice, Signature
from mesh_dialect.solver.costs import ShardingId
from mesh_dialect.solver.graph import Assignment, Frame, Node, NodeRole, Value
from mesh_dialect.solver.instances import Instance
from mesh_dialect.solver.outline import Copy, Operand, OpLine, Outline, PlainLine, ReshardLine
from mesh_dialect.solver.problem import Problem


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


def _choice_for_constant(signature: Signature, wanted: ShardingId) -> Choice:
    """It computes as small a tile as the op can without communication."""
    choice = signature.replicated
    tensor = signature.ports[-1]
    for d, axes in enumerate(signature.costs.shardings[wanted].split):
        finer = choice.extended(signature.operands, d, axes)
        if not finer.cost and not tensor.sends(finer.ids[-1], wanted):
            choice = finer
    return choice


def _global_tensor(operand: Operand) -> GlobalTensor | None:
    if type(operand) is not Copy:
        return None
    return GlobalTensor(operand.value.tensor.shape, operand.placement)


class CallKinds:
    """Numbers the calls of functions, so that two have one number if they are split alike."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._by_frame: dict[int, int] = {}
        self._numbers: dict[object, int] = {}

    def of(self, frame: Frame) -> int:
        if id(frame) not in self._by_frame:
            producers = (value.producer for value in frame.values.values() if value.producer)
            nodes = (*producers, *frame.nodes.values(), *(node for node, _ in frame.uses.values()))
            choices = (self._assignment[node] for node in nodes)
            description = frame.function, *choices, *map(self.of, frame.callees.values())
            self._by_frame[id(frame)] = self._numbers.setdefault(description, len(self._numbers))
        return self._by_frame[id(frame)]


class Outlines:
    """Of a function and its callees under one assignment."""

    def __init__(self, problem: Problem, assignment: Assignment) -> None:
        self.problem = problem
        self.assignment = assignment
        self.kinds = CallKinds(assignment)
        self.placement = cache(self._placement)
        self.choice_for_constant = cache(_choice_for_constant)
        self._callees: dict[int, Outline] = {}
        self.root = _Placer(self, problem.graph.root).outline()

    @property
    def interface(self) -> Interface:
        arguments = tuple(map(_global_tensor, self.root.arguments))
        results = tuple(map(_global_tensor, self.root.lines[-1].inputs))
        return Interface(self.problem.meshes, arguments, results)

    def of_callee(self, frame: Frame) -> Outline:
        kind = self.kinds.of(frame)
        if kind not in self._callees:
            self._callees[kind] = _Placer(self, frame).outline()
        return self._callees[kind]

    def _placement(self, sharding: ShardingId) -> Placement:
        return Placement(self.problem.meshes[0], self.problem.costs.shardings[sharding])


class _Placer:
    """Visits one call's function in program order."""

    def __init__(self, outlines: Outlines, frame: Frame) -> None:
        self._outlines = outlines
        self._assignment = outlines.assignment
        self._costs = outlines.problem.costs
        self._frame = frame
        self._now = frame.start
        self._blocks: dict[Block, Outline] = {}
        self._current: dict[Block, Operation] = {}
        self._copies: dict[tuple[SSAValue, Block, ShardingId], Copy] = {}
        self._reshards: dict[tuple[Copy, Block, ShardingId], Copy] = {}
        """By operand, which an annotation that changes nothing shares with the value before it."""

    def outline(self) -> Outline:
        return self._block(self._frame.function.body.block)

    def _block(self, block: Block) -> Outline:
        frame = self._frame
        outline = self._blocks[block] = Outline(self._produced(block.args), self._now)
        defined = zip(block.args, outline.arguments, strict=True)
        for op in ops_of(block):
            self._current[block] = op
            for ssa, copy in defined:
                if type(copy) is Copy:
                    self._define(ssa, copy, block)
            defined = ()
            if type(op) is ShardOp:
                self._annotation(op, frame.nodes[op], block)
            elif op in frame.nodes:
                line = self._op(op, frame.instances[op], frame.nodes[op])
                outline.lines.append(line)
                defined = zip(op.results, line.results, strict=True)
            elif op not in frame.instances and op not in frame.absorbed:
                line = self._plain(op)
                outline.lines.append(line)
                defined = zip(op.results, line.results, strict=True)
        return outline

    def _new_copy(self, value: Value, sharding: ShardingId) -> Copy:
        return Copy(value, sharding, self._outlines.placement(sharding))

    def _produced(self, values: tuple[SSAValue, ...]) -> list[Operand]:
        produced: list[Operand] = []
        for ssa in values:
            value = self._frame.values.get(ssa)
            produced.append(self._new_copy(value, value.source(self._assignment)) if value else ssa)
        return produced

    def _define(self, ssa: SSAValue, copy: Copy, block: Block) -> None:
        value = copy.value
        node = value.producer
        assert node is not None
        claim = node.op
        is_claimed = node.role is NodeRole.ARGUMENT and node.fixed and isinstance(claim, ShardOp)
        if is_claimed and claim.placement != copy.placement:  # pyright: ignore[reportAttributeAccessIssue]
            own = self._new_copy(value, copy.sharding)
            copy.placement = claim.placement  # pyright: ignore[reportAttributeAccessIssue]
            copy = self._between_meshes(copy, own, claim, block)
        self._offer(ssa, value, copy, block)

    def _offer(self, ssa: SSAValue, value: Value, copy: Copy, block: Block) -> None:
        """`copy` is the tensor `ssa` as its producer shards it."""
        self._copies[ssa, block, copy.sharding] = copy
        if not self._costs.shardings[copy.sharding].partial:
            return
        # Reducing at once frees the partial sums, such as a gradient of which a slice is kept.
        self._now = max(self._now, value.born + 2)
        for reader in value.readers:
            choice = self._assignment[reader.node]
            if not value.is_in_branch(reader) and not choice.shardings[reader.port].partial:
                self._copy(ssa, choice.ids[reader.port], block)

    def _between_meshes(self, source: Copy, target: Copy, claim: Operation, block: Block) -> Copy:
        """Arguments and results keep the mesh, and the spelling, of their annotation."""
        line = ReshardLine([source], [target], self._now, annotation=claim)
        self._blocks[block].lines.append(line)
        return target

    def _annotation(self, op: ShardOp, node: Node, block: Block) -> None:
        self._now = node.time
        if op.result.first_use is not None:
            copy = self._use(op.src, node, 0, op)
            self._offer(op.result, self._frame.values[op.result], copy, block)
        elif isinstance(op.src, OpResult) and op.src.op.results[1:]:
            # The op's rule counted on this use.
            value = self._frame.values[op.src]
            copy = self._copies[op.src, _block_defining(op.src), value.source(self._assignment)]
            line = ReshardLine([copy], [self._new_copy(value, copy.sharding)], self._now)
            self._blocks[block].lines.append(line)

    def _op(self, op: Operation, instance: Instance, node: Node) -> OpLine:
        self._now = node.time
        inputs: list[Operand] = [
            self._input(op, instance, node, port, ssa) if node.ports[port] else ssa
            for port, ssa in enumerate(instance.inputs(op))
        ]
        results = self._produced(op.results)
        return OpLine(inputs, results, node.time, op, instance, self._assignment[node], node)

    def _input(
        self, op: Operation, instance: Instance, node: Node, port: int, ssa: SSAValue
    ) -> Copy:
        rule = instance.rule
        is_parameter = instance.has_rule and port >= len(rule.operands)
        if not is_parameter and port not in rule.unread:
            return self._use(ssa, node, port, op)
        choice = self._assignment[node]
        if is_parameter and isinstance(ssa.owner, ShardOp) and constant_attr(ssa) is not None:
            # The likes of a permutation must stay constants, however they are annotated.
            constant = unannotated(ssa)
            return self._copy(constant, choice.ids[port], _block_defining(constant))
        value = self._frame.values[ssa]
        if port in rule.unread and value.producer is not None:
            tile = local_shape(self._costs.mesh, choice.shardings[port], shape_of(ssa))
            if None not in tile:  # Only its shape counts.
                return self._copies[ssa, _block_defining(ssa), value.source(self._assignment)]
        return self._use(ssa, node, port, op)

    def _plain(self, op: Operation) -> PlainLine:
        frame = self._frame
        callee = frame.callees.get(op)
        self._now = start = frame.times.get(op, self._now)
        inputs: list[Operand] = [
            self._use(ssa, *frame.uses[op, i], op) if (op, i) in frame.uses else ssa
            for i, ssa in enumerate(operands_in(op))
        ]
        line = PlainLine(inputs, self._produced(op.results), start, op)
        if callee is not None:
            line.callee = self._outlines.of_callee(callee)
        elif op in frame.times:
            line.bodies = [self._block(block) for region in op.regions for block in region.blocks]
        return line

    def _use(self, ssa: SSAValue, node: Node, port: int, user: Operation) -> Copy:
        wanted = self._assignment[node].ids[port]
        home = _block_defining(ssa)
        copy = self._copies.get((ssa, home, wanted))
        if copy is None:
            value = self._frame.values[ssa]
            is_nested = user.parent is not home
            if is_nested and value.readers and wanted not in self._surely_wanted(value):
                home = _branch_around(user, home)
            copy = self._copy(ssa, wanted, home)
        if node.role is NodeRole.RESULT and node.fixed:
            claim = ssa.owner
            if isinstance(claim, ShardOp) and claim.placement != copy.placement:
                result = Copy(copy.value, wanted, claim.placement)
                return self._between_meshes(copy, result, claim, home)
        return copy

    def _surely_wanted(self, value: Value) -> set[ShardingId]:
        """The shardings that are read whichever branches are taken."""
        readers = (reader for reader in value.readers if not value.is_in_branch(reader))
        return {self._assignment[reader.node].ids[reader.port] for reader in readers}

    def _copy(self, ssa: SSAValue, wanted: ShardingId, home: Block) -> Copy:
        copy = self._copies.get((ssa, home, wanted))
        if copy is not None:
            return copy
        value = self._frame.values[ssa]
        if value.producer is None:
            copy = self._constant(ssa, value, wanted)
        else:
            copy = self._nearest(ssa, value, wanted, home)
        if copy.sharding != wanted:
            key = copy, home, wanted
            if key not in self._reshards:
                self._reshards[key] = self._reshard(value, copy, wanted, home)
            copy = self._reshards[key]
        self._copies[ssa, home, wanted] = copy
        return copy

    def _nearest(self, ssa: SSAValue, value: Value, wanted: ShardingId, home: Block) -> Copy:
        """The copy from which the value's route makes the `wanted` one."""
        defining = _block_defining(ssa)
        produced = value.source(self._assignment)
        route = {target: source for source, target in value.route(self._assignment)[1]}
        source = route.get(wanted, produced)
        if (ssa, defining, source) in self._copies or source in self._surely_wanted(value):
            return self._copy(ssa, source, defining)
        if home is defining:  # The nearest copy is made only in some branch.
            return self._copies[ssa, home, produced]
        return self._copy(ssa, source, home)

    def _reshard(self, value: Value, source: Copy, target: ShardingId, home: Block) -> Copy:
        assignment = self._assignment
        readers = (r for r in value.readers if assignment[r.node].ids[r.port] == target)
        current = self._frame.nodes.get(self._current[home])
        reader = min(
            readers, key=lambda r: (r.node is not current, value.is_in_branch(r)), default=None
        )
        copy = self._new_copy(value, target)
        line = ReshardLine([source], [copy], self._time_in(home), reader)
        self._blocks[home].lines.append(line)
        return copy

    def _time_in(self, block: Block) -> int:
        """The step ahead of the op of `block` that is being visited."""
        return max(self._frame.times.get(self._current[block], self._now) - 1, 0)

    def _constant(self, ssa: SSAValue, value: Value, wanted: ShardingId) -> Copy:
        assert isinstance(ssa, OpResult)
        instance = self._frame.instances[ssa.op]
        home = _block_defining(ssa)
        choice = self._outlines.choice_for_constant(instance.signature, wanted)
        key = ssa, home, choice.ids[-1]
        if key not in self._copies:
            inputs: list[Operand] = [
                self._copy(v, choice.ids[port], _block_defining(v))
                if v in self._frame.values
                else v
                for port, v in enumerate(instance.inputs(ssa.op))
            ]
            copy = self._copies[key] = self._new_copy(value, choice.ids[-1])
            line = OpLine(inputs, [copy], self._time_in(home), ssa.op, instance, choice, None)
            self._blocks[home].lines.append(line)
        return self._copies[key]
