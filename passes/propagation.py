"""`sharding-propagation`: the solver's choice, written as annotations."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.base import AtomicPass
from mesh_dialect.passes.solver import solve
from mesh_dialect.passes.solver.functions import CallGraph
from mesh_dialect.passes.solver.graph import Frame, Node, Role
from mesh_dialect.passes.solver.rebuilding import FunctionWriter, Specializations, install
from mesh_dialect.passes.support.importing import import_annotations, is_annotated


class _Annotator(FunctionWriter):
    def for_callee(self, frame: Frame) -> FunctionWriter:
        return _Annotator(self.solution, frame, self.callees)

    def type_of(self, value: SSAValue) -> Attribute:
        return value.type

    def _placement(self, node: Node, port: int) -> Placement:
        return Placement(self.solution.meshes[0], node.choice.shardings[port])

    def _annotate(
        self, value: SSAValue, placement: Placement, for_users: bool, block: Block
    ) -> SSAValue:
        owner = value.owner
        if isinstance(owner, ShardOp) and (owner.placement, owner.for_users) == (
            placement,
            for_users,
        ):
            return value
        block.add_op(op := ShardOp(value, placement, for_users))
        op.location = getattr(value, "location", None) or getattr(owner, "location", op.location)
        return op.result

    def define(self, old: SSAValue, new: SSAValue) -> None:
        value, owner = self.frame.values[old], old.owner
        producer = value.producer
        if producer is not None and not (producer.role is Role.ARGUMENT and producer.pinned):
            block = self.blocks[owner] if isinstance(owner, Block) else self.block_of(owner)
            new = self._annotate(new, self._placement(producer, value.port), False, block)
        elif producer is not None and isinstance(claim := producer.op, ShardOp):
            new = self._annotate(
                new, claim.placement, False, self.blocks[self.frame.function.body.block]
            )
        self.scalars[old] = new

    def use(self, value: SSAValue, node: Node, port: int, user: Operation) -> SSAValue:
        own = node.role is Role.RESULT and isinstance(value.owner, ShardOp) and node.pinned
        placement = (
            value.owner.placement
            if own and isinstance(value.owner, ShardOp)
            else self._placement(node, port)
        )
        return self._annotate(self.scalars[value], placement, True, self.block_of(user))

    def write_annotation(self, op: ShardOp, node: Node) -> None:
        placement = op.placement if node.pinned else self._placement(node, 0)
        source = self.scalars[op.src]
        result = self.scalars[op.result] = self._annotate(
            source, placement, op.for_users, self.block_of(op)
        )
        if isinstance(new := result.owner, ShardOp):
            new.location, result.name_hint = op.location, op.result.name_hint
            new.attributes.update((k, v) for k, v in op.attributes.items() if k != "open_dims")
            if node.pinned:
                new.shard = op.shard

    def write_op(self, op: Operation, node: Node | None) -> None:
        recipe = self.solution.graph.recipes[op]
        assert recipe is not None
        inputs = [
            self.use(value, node, port, op) if node and is_tensor(value) else self.scalars[value]
            for port, value in enumerate(recipe.inputs)
        ]
        values = {value: self.scalars[value] for value in recipe.captured}
        values.update(zip(recipe.inputs, inputs, strict=True))
        self.block_of(op).add_op(new := op.clone(values))
        new.operands = inputs[: len(op.operands)]
        for old, result in zip(op.results, new.results, strict=True):
            self.bind(old, result)


@dataclass(frozen=True)
class PropagationPass(AtomicPass):
    """Annotates every tensor of every annotated function with the sharding that the solver chose.

    The user's annotations stay. A constant has no annotation of its own, since each user gets it
    in the sharding that it wants. A callee that is used in two ways is written twice.
    """

    name = "sharding-propagation"

    def applies_to(self, module: ModuleOp) -> bool:
        return is_annotated(module)

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        import_annotations(ctx, module)
        for inner in modules_in(module):
            calls, written = CallGraph(inner), {}
            for root in calls.roots():
                solution, callees = solve(calls, root), Specializations()
                written[root] = _Annotator(solution, solution.graph.root, callees).write(), callees
            install(inner, written)


def value_shardings(ctx: Context, module: ModuleOp) -> dict[SSAValue, Placement]:
    """How each tensor of `module` is produced. A callee's are those of its first call."""
    copies: dict[SSAValue, SSAValue] = {}
    copy = module.clone(copies)
    import_annotations(ctx, copy)
    found: dict[SSAValue, Placement] = {}
    calls = CallGraph(copy)
    for root in calls.roots():
        solution = solve(calls, root)
        frames = [solution.graph.root]
        for frame in frames:
            frames += frame.callees.values()
            for ssa, value in frame.values.items():
                sharding = solution.prices.shardings[value.source if value.producer else 0]
                found.setdefault(ssa, Placement(solution.meshes[0], sharding))
    return {value: found[new] for value, new in copies.items() if new in found}
