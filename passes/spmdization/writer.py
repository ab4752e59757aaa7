"""The per-device form of a solved function."""

from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.cause import Cause, place_of
from mesh_dialect.ir.shard_op import ShardOp, unannotated
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, with_shape
from mesh_dialect.passes.solver import Solution
from mesh_dialect.passes.solver.choices import Choice
from mesh_dialect.passes.solver.costs import COLLECTIVE, ShardingId
from mesh_dialect.passes.solver.graph import Frame, Node, Recipe
from mesh_dialect.passes.solver.rebuilding import FunctionWriter, Specializations
from mesh_dialect.passes.spmdization.reasons import Reasons
from mesh_dialect.passes.spmdization.steps import emit_plan
from mesh_dialect.resharding.planner import plan
from mesh_dialect.rules.control import LOOPS
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.sharding.tiles import local_shape


def _block_defining(value: SSAValue) -> Block:
    block = value.op.parent if isinstance(value, OpResult) else value.owner
    assert isinstance(block, Block)
    return block


class DeviceWriter(FunctionWriter):
    """A tensor gets one copy for each sharding in which it is wanted, made outside of loops."""

    def __init__(
        self,
        solution: Solution,
        frame: Frame,
        callees: Specializations,
        reasons: Reasons,
        bounded: bool,
    ) -> None:
        super().__init__(solution, frame, callees)
        self.reasons, self.bounded = reasons, bounded
        self.prices = solution.prices
        self.build = DeviceBuilder(Block(), solution.declaration)
        self.copies: dict[tuple[SSAValue, Block, ShardingId], SSAValue] = {}
        self._resharded: dict[tuple[object, ...], SSAValue] = {}
        """By local value, which an annotation that changes nothing shares with its operand."""
        self._types: dict[tuple[int, ShardingId], Attribute] = {}

    def for_callee(self, frame: Frame) -> FunctionWriter:
        return DeviceWriter(self.solution, frame, self.callees, self.reasons, self.bounded)

    def _local_type(self, value: SSAValue, sharding: ShardingId) -> Attribute:
        key = id(value.type), sharding
        if key not in self._types:
            tile = local_shape(self.prices.mesh, self.prices.shardings[sharding], shape_of(value))
            self._types[key] = with_shape(value.type, tile)
        return self._types[key]

    def type_of(self, value: SSAValue) -> Attribute:
        return (
            self._local_type(value, self.frame.values[value].source)
            if is_tensor(value)
            else value.type
        )

    def define(self, old: SSAValue, new: SSAValue) -> None:
        value, home = self.frame.values[old], _block_defining(old)
        self.copies[old, home, value.source] = new
        # Reducing at once frees the summands, such as a whole gradient of which a slice is kept.
        if self.prices.shardings[value.source].partial:
            for node, port, in_branch in value.readers:
                if not in_branch and not node.choice.shardings[port].partial:
                    self._copy(old, node.choice.ids[port], home)

    def use(self, value: SSAValue, node: Node, port: int, user: Operation) -> SSAValue:
        wanted, home = node.choice.ids[port], _block_defining(value)
        tensor = self.frame.values[value]
        is_new = user.parent is not home and (value, home, wanted) not in self.copies
        if is_new and tensor.readers and wanted not in tensor.surely_wanted():
            home = self._branch_around(user, home)
        return self._copy(value, wanted, home)

    def _branch_around(self, user: Operation, outermost: Block) -> Block:
        """The innermost block around `user` that is in no loop inside `outermost`."""
        block = chosen = user.parent
        while block is not None and block is not outermost:
            parent = block.parent_op()
            assert parent is not None
            block = parent.parent
            if parent.name in LOOPS:
                chosen = block
        return chosen or outermost

    def _copy(self, ssa: SSAValue, wanted: ShardingId, home: Block) -> SSAValue:
        if (known := self.copies.get((ssa, home, wanted))) is not None:
            return known
        value, defining = self.frame.values[ssa], _block_defining(ssa)
        if value.producer is None:
            local, source = self._remake(ssa, wanted)
        else:
            route = {target: source for source, target in value.route()[1]}
            source = route.get(wanted, value.source)
            if (ssa, defining, source) in self.copies or source in value.surely_wanted():
                local = self._copy(ssa, source, defining)
            elif home is defining:  # The nearest copy is made only in some branch.
                local, source = self.copies[ssa, home, value.source], value.source
            else:
                local = self._copy(ssa, source, home)
        if source != wanted:
            key = local, value.tensor, source, wanted, home
            if key not in self._resharded:
                self._resharded[key] = self._reshard(ssa, local, source, wanted, home)
            local = self._resharded[key]
        self.copies[ssa, home, wanted] = local
        return local

    def _reshard(
        self, ssa: SSAValue, local: SSAValue, source: ShardingId, target: ShardingId, home: Block
    ) -> SSAValue:
        value, build = self.frame.values[ssa], self.build
        request = value.tensor.request(source, target, self.bounded)
        readers = (r for r in value.readers if r.node.choice.ids[r.port] == target)
        reader = min(
            readers, key=lambda r: (not home.is_ancestor(r.node.op), r.in_branch), default=None
        )
        saved = build.location, build.cause
        if reader is not None:
            old, new = (Placement(build.mesh_name, s) for s in (request.source, request.target))
            reason = self.reasons.for_operand(reader.node, reader.port)
            build.location = reader.node.op.location
            build.cause = Cause(
                place_of(reader.node.op), request.shape, old, new, reason
            ).location()
        splat = None if request.source.partial else value.splat
        with build.inside(self.blocks[home]):
            local = emit_plan(build, local, plan(request), request.source, splat)
        build.location, build.cause = saved
        return local

    def _remake(self, ssa: SSAValue, wanted: ShardingId) -> tuple[SSAValue, ShardingId]:
        """Makes as small a tile as the op can without communication."""
        assert isinstance(ssa, OpResult)
        recipe, home = self.solution.graph.recipes[ssa.op], _block_defining(ssa)
        assert recipe is not None
        choice, tensor = recipe.signature.replicated, recipe.signature.ports[-1]
        for d, axes in enumerate(self.prices.shardings[wanted].split):
            finer = choice.extended(len(recipe.inputs), d, axes)
            if not finer.cost and tensor.cost(finer.ids[-1], wanted) < COLLECTIVE:
                choice = finer
        key = ssa, home, choice.ids[-1]
        if key not in self.copies:
            inputs = [
                self._copy(v, choice.ids[port], _block_defining(v))
                if is_tensor(v)
                else self.rewritten[v]
                for port, v in enumerate(recipe.inputs)
            ]
            (self.copies[key],) = self._localize(ssa.op, recipe, choice, inputs)
            self.copies[key].name_hint = ssa.name_hint
            self.frame.values[ssa].made_as.append(choice.ids[-1])
        return self.copies[key], key[2]

    def _localize(
        self, op: Operation, recipe: Recipe, choice: Choice, inputs: list[SSAValue]
    ) -> list[SSAValue]:
        build, count = self.build, len(op.operands)
        captured = {
            value: self.rewritten[value] for value in recipe.captured if not is_tensor(value)
        }
        captured.update(zip(recipe.inputs[count:], inputs[count:], strict=True))
        types = [
            self._local_type(result, sharding) if is_tensor(result) else result.type
            for result, sharding in zip(op.results, choice.ids[len(inputs) :], strict=True)
        ]
        local = LocalOp(
            op, recipe.rule, choice.shares, inputs[:count], captured, list(types), build
        )
        build.location = op.location
        with build.inside(self.block_of(op)):
            if not choice.axes:
                return list(local.clone())
            local.mask_padding()
            results = (recipe.rule.localize or LocalOp.clone)(local)
            # A hook's result may know a size that the op's type has as `?`.
            pairs = zip(results, types, strict=True)
            return [build.cast(new, type_) if is_tensor(new) else new for new, type_ in pairs]

    def write_annotation(self, op: ShardOp, node: Node) -> None:
        if op.result.first_use is not None:
            self.define(op.result, self.use(op.src, node, 0, op))

    def _input(self, op: Operation, node: Node, recipe: Recipe, port: int) -> SSAValue:
        ssa, wanted = recipe.inputs[port], node.choice.ids[port]
        if not is_tensor(ssa):
            return self.rewritten[ssa]
        is_parameter = recipe.has_rule and port >= len(recipe.rule.operands)
        if is_parameter and isinstance(ssa.owner, ShardOp) and constant_attr(ssa) is not None:
            # The likes of a permutation must stay constants, however they are annotated.
            constant = unannotated(ssa)
            return self._copy(constant, wanted, _block_defining(constant))
        value = self.frame.values[ssa]
        if port in recipe.rule.unread and value.producer is not None and value.source != wanted:
            tile = shape_of(self._local_type(ssa, wanted))
            if None not in tile:
                with self.build.inside(self.block_of(op)):
                    return self.build.empty([size or 0 for size in tile], element_of(ssa))
        return self.use(ssa, node, port, op)

    def write_op(self, op: Operation, node: Node | None) -> None:
        recipe = self.solution.graph.recipes[op]
        if node is None or recipe is None:
            return
        choice, build = node.choice, self.build
        inputs = [self._input(op, node, recipe, port) for port in range(len(recipe.inputs))]
        if choice.cost:
            here = Placement(build.mesh_name, choice.shardings[0])
            reason = self.reasons.for_exchange(node)
            build.cause = Cause(
                place_of(op), shape_of(op.operands[0]), here, here, reason
            ).location()
        for old, new in zip(op.results, self._localize(op, recipe, choice, inputs), strict=True):
            self.bind(old, new)
