"""Building the solver's graph from a function and, call by call, its callees."""

from collections.abc import Sequence
from functools import cache, lru_cache

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of, reachable_ops
from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.pipeline_marks import far_end_of, own_arguments_of, turn_of
from mesh_dialect.analysis.trips import guessed_trips, trip_count
from mesh_dialect.descriptions.control import Link, Use, is_loop, links_of
from mesh_dialect.descriptions.movement import Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.spec_limits import SpecLimits, read_spec_limits
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.rules.registry import is_repeatable
from mesh_dialect.rules.rule import ALL_KINDS, Linear, Rule, plain
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver import tuning
from mesh_dialect.solver.annotations import (
    can_share_sharding,
    check_interface,
    check_placement,
    check_producer_claims,
    claim_within,
    extends,
    is_within,
    producer_claim,
)
from mesh_dialect.solver.call_graph import CallGraph
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import CostModel
from mesh_dialect.solver.graph import (
    Assignment,
    Frame,
    Graph,
    Node,
    NodeRole,
    Place,
    Reader,
    Stretch,
    Value,
)
from mesh_dialect.solver.instances import Instance, Instances
from mesh_dialect.solver.restating import restate_on_mesh


@lru_cache(maxsize=256)
def _identity(rank: int, sources: int, targets: int, for_caller: bool) -> Rule:
    """Unannotated arguments and results get plain block shardings, which callers can supply."""
    dimensions = plain(range(rank))
    return Rule(
        (dimensions,) * sources,
        (dimensions,) * targets,
        linear=() if for_caller else (Linear(ALL_KINDS, tuple(range(sources))),),
        in_blocks=frozenset(range(rank) if for_caller else ()),
        localize=lambda local: local.operands,
    )


def _only_block(function: FuncOp) -> Block:
    if len(function.body.blocks) != 1:
        raise MeshError(
            f"cannot partition @{function.sym_name.data}: it has several blocks; "
            "use scf ops for its control flow",
            function,
        )
    return function.body.block


def _work_port(op: Operation, instance: Instance, inputs: dict[int, Value]) -> int | None:
    """The largest tensor of an op that reduces, the piece of an update, or else the result."""
    rule = instance.rule
    ports = instance.signature.ports
    if rule.heavy:
        return None
    if rule.localize and not instance.absorbed and isinstance(update := describe(op), Update):
        return update.piece
    reduces = rule.reduced and rule.repeats is None and Reduction.SELECTION not in rule.kinds
    candidates = [*inputs] if reduces else range(instance.signature.operands, len(ports))
    return max(candidates, key=lambda port: ports[port].tile_bytes(0), default=None)


def _count_in_flight(stage: Frame) -> None:
    """Moves price one microbatch, so they must know how many more of each activation are kept."""
    for call in stage.callees:
        loop = call.parent_op()
        trips = trip_count(loop) if loop is not None and is_loop(loop) else None
        if not trips:
            continue
        for result in filter(is_tensor, call.results):
            ops = (call, *(use.operation for use in result.uses))
            tasks = (op for op in ops if op.parent is call.parent and not far_end_of(op))
            turns = filter(None, map(turn_of, tasks))
            rounds = [turn.phase * trips + turn.start // turn.pace.laps for turn in turns]
            if rounds:
                stage.values[result].in_flight = min(max(rounds) - min(rounds), trips - 1)


class GraphReader:
    def __init__(self, calls: CallGraph, root: FuncOp, costs: CostModel) -> None:
        self.calls = calls
        self.costs = costs
        self.graph = Graph(Frame(root))
        self.instances = Instances(costs)
        self.claims: Assignment = {}
        """What the annotations say, without the axes that an open dimension may gain."""
        self._claimed: dict[tuple[object, ...], tuple[Choice, Sharding, bool]] = {}
        self._trip_count = cache(trip_count)
        self._work_ports: dict[int, int | None] = {}
        """By the id of an instance."""

    def read(self) -> Graph:
        frame = self.graph.root
        place = Place()
        block = _only_block(frame.function)
        reachable_ops(frame.function)  # It refuses at once the calls that are too many to expand.
        returned = terminator_of(frame.function.body)
        limits = read_spec_limits(frame.function)
        claims = [
            claim_within(limits.get(number), v.owner) if isinstance(v.owner, ShardOp) else None
            for number, v in enumerate(returned.operands, len(block.args))
        ]
        partners = donated(frame.function)
        tied = {}
        for argument in filter(is_tensor, block.args):
            claim = claim_within(limits.get(argument.index), producer_claim(argument))
            i = partners.get(argument.index)
            if i is None or not can_share_sharding(
                argument, claim, returned.operands[i], claims[i]
            ):
                node = self._interface(
                    NodeRole.ARGUMENT, claim or frame.function, [], argument, claim
                )
            else:  # Its buffer becomes the result's, so one node decides for both.
                op = claim or frame.function
                claim = claim or claims[i]
                node = tied[i] = self._interface(NodeRole.ARGUMENT, op, [argument], argument, claim)
            self._limit(node, limits.get(argument.index))
            self._define(frame, argument, node, len(node.ports) - 1, place)
        self._block(frame, block, place)
        for i, result in enumerate(returned.operands):
            if is_tensor(result):
                node = tied.get(i) or self._interface(
                    NodeRole.RESULT, returned, [result], result, claims[i]
                )
                self._limit(node, limits.get(len(block.args) + i))
                self._feed(frame, (returned, i), node, 0, place)
        own_arguments = own_arguments_of(frame.function)
        if own_arguments is not None:
            self.graph.is_stage = True
            self.graph.received.update(frame.values[own] for own in block.args[own_arguments:])
            _count_in_flight(frame)
        return self.graph

    def _limit(self, node: Node, limits: SpecLimits | None) -> None:
        if limits is not None:
            mesh = self.costs.mesh
            shape = node.signature.ports[-1].shape
            node.constrain(lambda choice: is_within(limits, mesh, choice.shardings[-1], shape))

    def _interface(
        self,
        role: NodeRole,
        op: Operation,
        sources: list[SSAValue],
        value: SSAValue,
        claim: ShardOp | None,
    ) -> Node:
        node = self._pass_through(role, op, sources, [value], Place(), for_caller=not claim)
        if claim:
            check_interface(claim.placement, claim)
            self._constrain(node, claim)
        return node

    def _pass_through(
        self,
        role: NodeRole,
        op: Operation,
        sources: Sequence[SSAValue],
        targets: Sequence[SSAValue],
        place: Place,
        for_caller: bool = False,
    ) -> Node:
        """Each port has its own type: in StableHLO, some may have a `?` that others lack."""
        rule = _identity(len(shape_of(targets[0])), len(sources), len(targets), for_caller)
        instance = Instance(rule, self.instances.signature(rule, sources, targets), True)
        return self._node(role, op, instance, place)

    def _node(self, role: NodeRole, op: Operation, instance: Instance, place: Place) -> Node:
        signature = instance.signature
        node = Node(
            role, op, signature, place.trips, self.graph.steps, [None] * len(signature.ports)
        )
        self.graph.nodes.append(node)
        return node

    def _define(self, frame: Frame, ssa: SSAValue, node: Node, port: int, place: Place) -> Value:
        tensor = node.signature.ports[port]
        value = Value(ssa, tensor, node, port, place, self.graph.steps)
        value.ends.append((node, port))
        node.links.append((port, value))
        frame.values[ssa] = node.ports[port] = value
        self.graph.values.append(value)
        return value

    def _use(
        self,
        value: Value,
        node: Node,
        port: int,
        place: Place,
        reads: bool = True,
        held: Stretch | None = None,
    ) -> None:
        node.ports[port] = value
        if value.producer is not None:
            value.ends.append((node, port))
            node.links.append((port, value))
            if reads:
                self._read(value, node, port, place, held)

    def _read(
        self, value: Value, node: Node, port: int, place: Place, held: Stretch | None
    ) -> None:
        now = self.graph.steps
        depth = len(value.place.loops)
        span = place.loops[depth] if len(place.loops) > depth else held or Stretch(now - 1, now)
        value.readers.append(Reader(node, port, place, now, span))
        # What is annotated for users is a copy of the operand, and may be gathered again from it.
        if (
            value.is_alias
            and (annotation := value.producer)
            and annotation.role is NodeRole.ANNOTATION
        ):
            assert annotation.ports[0] is not None
            self._read(annotation.ports[0], annotation, 0, place, held)

    def _value(self, frame: Frame, ssa: SSAValue, user: Operation) -> Value:
        if (value := frame.values.get(ssa)) is None:
            raise MeshError("this op uses a tensor before it is defined", user)
        return value

    def _feed(
        self,
        frame: Frame,
        use: Use,
        node: Node,
        port: int,
        place: Place,
        held: Stretch | None = None,
    ) -> None:
        frame.uses[use] = node, port
        value = self._value(frame, use[0].operands[use[1]], use[0])
        self._use(value, node, port, place, held=held)

    def _constrain(self, node: Node, op: ShardOp) -> None:
        key = node.signature, op.shard.data, id(op.src.type)
        if (known := self._claimed.get(key)) is None:
            check_placement(op.src, placement := op.placement, op)
            mesh = find_mesh(op, placement.mesh)
            sharding = restate_on_mesh(self.costs.mesh, mesh, placement.sharding)[0]
            if (choice := node.signature.fit([sharding] * len(node.ports))) is None:
                raise MeshError("the sharding names a mesh axis that is manual here", op)
            known = self._claimed[key] = choice, sharding, mesh is self.costs.mesh
        (choice, sharding, is_on_home_mesh) = known
        left_open = op.open_dimensions, op.open_sums
        self.claims[node] = choice
        if any(left_open) and is_on_home_mesh:
            node.constrain(lambda other: extends(other.shardings[0], sharding, *left_open))
        else:
            node.fixed = choice

    def _block(self, frame: Frame, block: Block, place: Place) -> None:
        *ops, terminator = self.instances.ops_in(block)
        for op in ops:
            self.graph.steps += 2  # One for the reshards ahead of the op.
            if type(op) is ShardOp:
                self._annotation(frame, op, place)
            elif (
                op.name == CallOp.name and isinstance(op, CallOp) and (callee := self._followed(op))
            ):
                self._call(frame, op, callee, place)
            elif (links := links_of(op)) is not None:
                self._control(frame, op, links, place)
            else:
                self._compute(frame, op, place)
        self.graph.steps += 2
        frame.times[terminator] = self.graph.steps

    def _followed(self, call: CallOp) -> FuncOp | None:
        """A callee that is recursive or has several blocks is an op without a rule."""
        callee = callee_of(call)
        if callee is None or (len(callee.body.blocks) == 1 and not self.calls.is_recursive(callee)):
            return callee
        if self.calls.annotations(callee):
            _only_block(callee)
            raise MeshError(f"cannot partition @{callee.sym_name.data}: it calls itself", call)
        return None

    def _annotation(self, frame: Frame, op: ShardOp, place: Place) -> None:
        check_producer_claims(op)
        node = frame.nodes[op] = self._pass_through(
            NodeRole.ANNOTATION, op, [op.src], [op.src], place
        )
        self._constrain(node, op)
        source = self._value(frame, op.src, op)
        self._use(source, node, 0, place, reads=op.result.first_use is not None or not op.for_users)
        self.graph.steps += 1
        value = self._define(frame, op.result, node, 1, place)
        value.splat = source.splat
        value.is_alias = op.for_users and source.producer is not None

    def _call(self, frame: Frame, call: CallOp, callee: FuncOp, place: Place) -> None:
        inner = frame.callees[call] = Frame(callee, self.graph.steps)
        frame.times[call] = self.graph.steps
        block = callee.body.block
        running = Stretch(self.graph.steps - 1, 0)
        for i, argument in enumerate(block.args):
            if is_tensor(argument):
                node = self._pass_through(NodeRole.LINK, call, [argument], [argument], place)
                self._feed(frame, (call, i), node, 0, place, running)
                self._define(inner, argument, node, 1, place).is_alias = True
        self._block(inner, block, place)
        running.last = self.graph.steps
        assert block.last_op is not None
        for i, result in enumerate(call.results):
            if is_tensor(result):
                node = self._pass_through(NodeRole.LINK, call, [result], [result], place)
                self._feed(inner, (block.last_op, i), node, 0, place)
                self._define(frame, result, node, 1, place).born += 1
        self.graph.steps += 1

    def _control(self, frame: Frame, op: Operation, links: list[Link], place: Place) -> None:
        inside = place._replace(branches=place.branches + 1)
        start = frame.times[op] = self.graph.steps
        running = Stretch(start - 1, 0)
        if is_loop(op):
            trips = self._trip_count(op)
            trips = guessed_trips(op) if trips is None else max(trips, 1)
            inside = place._replace(trips=place.trips * trips, loops=(*place.loops, running))
        nodes = []
        for sources, targets in links:
            entering = [user.operands[i] for user, i in sources]
            nodes.append(node := self._pass_through(NodeRole.LINK, op, entering, targets, place))
            for port, use in enumerate(sources):
                if use[0] is op:
                    self._feed(frame, use, node, port, place)
        self.graph.steps += 1
        results = []
        for node, (sources, targets) in zip(nodes, links, strict=True):
            for port, target in enumerate(targets, len(sources)):
                is_result = target.owner is op
                value = self._define(frame, target, node, port, place if is_result else inside)
                value.is_alias = target.first_use is None and not is_result
                results += [value] * is_result
        blocks = [block for region in op.regions for block in region.blocks if block.last_op]
        for block in blocks:
            self._block(frame, block, inside)
        for node, link in zip(nodes, links, strict=True):
            for port, use in enumerate(link.sources):
                if use[0] is not op:
                    self._feed(frame, use, node, port, inside)
        # Every device must take the same way, so conditions are replicated.
        for user in (op, *filter(None, (block.last_op for block in blocks))):
            for i, operand in enumerate(user.operands):
                if is_tensor(operand) and (user, i) not in frame.uses:
                    node = self._pass_through(NodeRole.LINK, op, [operand], [operand], place)
                    node.fixed = node.signature.replicated
                    self._feed(frame, (user, i), node, 0, place if user is op else inside)
        running.last = self.graph.steps
        self.graph.steps += 1
        for value in results:
            value.born = self.graph.steps

    def _compute(self, frame: Frame, op: Operation, place: Place) -> None:
        if op.regions and (inner := next((o for o in all_ops(op) if type(o) is ShardOp), None)):
            raise MeshError(f"cannot partition inside {name_of(op)}; annotate outside of it", inner)
        if (instance := self.instances.of(op)) is None:
            return
        frame.instances[op], rule, inputs = instance, instance.rule, instance.inputs(op)
        values = {}
        depth = 1
        is_constant = True
        for port, ssa in enumerate(inputs):
            if is_tensor(ssa):
                value = values[port] = self._value(frame, ssa, op)
                depth = max(depth, value.depth + 1)
                is_constant = is_constant and not value.producer
        splat = rule.splat
        source = rule.repeats
        if source is not None and source in values:
            splat = instance.splat(op, {source: values[source].splat})
        if (
            is_constant
            and len(op.results) == 1
            and is_tensor(result := op.results[0])
            and instance.has_rule
            and not (rule.heavy or instance.absorbed)
            and depth <= tuning.DEEPEST_CONSTANT
            and (instance.is_shared or is_repeatable(op))
        ):
            tensor = instance.signature.ports[-1]
            frame.values[result] = Value(result, tensor, None, 0, place, 0, splat, depth)
            return
        role = NodeRole.COMPUTE if instance.has_rule else NodeRole.FALLBACK
        node = frame.nodes[op] = self._node(role, op, instance, place)
        if id(instance) not in self._work_ports:
            self._work_ports[id(instance)] = _work_port(op, instance, values)
        node.work_port = self._work_ports[id(instance)]
        if instance.absorbed:
            node.absorbed = instance.absorbed.ops(op)[1:]
            frame.absorbed.update(node.absorbed)
        for port, value in values.items():
            self._use(value, node, port, place, reads=port not in rule.unread)
        for port, result in enumerate(op.results, len(inputs)):
            if is_tensor(result):
                self._define(frame, result, node, port, place).splat = splat
