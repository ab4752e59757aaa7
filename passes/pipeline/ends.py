"""The shardings at the two ends of each crossing, which are solved at different times."""

from functools import partial

from xdsl.dialects.builtin import (
    DenseArrayBase,
    ModuleOp,
    i64,
)
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block

from mesh_dialect.analysis.pipeline_marks import mark_far_end
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.pipeline.loops import builder_at
from mesh_dialect.passes.pipeline.outlining import annotated_like, private_function
from mesh_dialect.passes.pipeline.projection import (
    Crossing,
    Part,
    Projection,
    step_of,
)
from mesh_dialect.sharding.mesh import Axis, Mesh
from mesh_dialect.sharding.sharding import REPLICATED, Sharding
from mesh_dialect.solver.annotations import extends
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.solution import Solution


def _translated(sharding: Sharding, source: Mesh, target: Mesh) -> Sharding:
    """The split on another mesh, whose axes correspond by name, or else by number."""
    if source.shape == target.shape and source.axis_names == target.axis_names:
        return Sharding(sharding.split)
    names = source.axis_names, target.axis_names
    if names[0] and names[1] and set(names[0]) & set(names[1]):
        numbers = {i: names[1].index(name) for i, name in enumerate(names[0]) if name in names[1]}
    else:
        numbers = {i: i for i in range(target.rank)}

    def is_whole(axis: Axis) -> bool:
        return axis == Axis(axis.number) and axis.number in numbers

    return Sharding([numbers[a.number] for a in axes if is_whole(a)] for axes in sharding.split)


def _is_as_fine(least: Sharding, dimensions: range, choice: Choice) -> bool:
    return extends(choice.shardings[0], least, dimensions)


class Ends:
    def __init__(self, projection: Projection) -> None:
        self.crossings = projection.crossings
        self.stages = projection.stages
        self._solved: dict[int, Placement] = {}
        """By step, how the stages that are solved already send and receive."""

    def _far_end(self, crossing: Crossing, is_sender: bool) -> Placement | None:
        """None while neither a solution nor an annotation has decided it."""
        if not is_sender:
            return self._solved.get(crossing.step)
        reader = crossing.reader.op
        wanted = reader.placement if isinstance(reader, ShardOp) else None
        return self._solved.get(crossing.step + 1, wanted)

    def _hint(self, crossing: Crossing, is_sender: bool, body: Block) -> ShardOp:
        """How a value should leave or arrive, so that the two ends agree where they can."""
        reader = crossing.reader.op
        value = body.args[0]
        if isinstance(reader, ShardOp) and not is_sender:
            return annotated_like(reader, value, False)
        name = self.stages.names[crossing.sender if is_sender else crossing.receiver]
        other = self._far_end(crossing, is_sender)
        mesh = self.stages.meshes[name]
        sharding = REPLICATED
        is_closed = False
        if other is not None:
            sharding = _translated(other.sharding, self.stages.meshes[other.mesh], mesh)
            is_closed = is_sender and self.stages.meshes[other.mesh].shape == mesh.shape
        op = ShardOp(value, Placement(name, sharding))
        # A receiver can take any finer tiles at no cost.
        if not is_closed and (rank := len(shape_of(value))):
            op.attributes["open_dims"] = DenseArrayBase.from_list(i64, list(range(rank)))
        return op

    def add_stubs(self, part: Part, module: ModuleOp) -> None:
        block = module.body.block
        calls = {step_of(op): op for op in part.function.walk()}
        for crossing in self.crossings:
            if part.stage in (crossing.sender, crossing.receiver):
                is_sender = part.stage == crossing.sender
                body = Block(arg_types=[crossing.value.type])
                build = builder_at(crossing.reader.location, body)
                value = build.value(self._hint(crossing, is_sender, body))
                build.add(ReturnOp() if is_sender else ReturnOp(value))
                send, receive = crossing.stubs
                name = send if is_sender else receive
                block.add_op(private_function(name, body, crossing.reader.location))
                other = self.stages.names[crossing.receiver if is_sender else crossing.sender]
                far_end = self._far_end(crossing, is_sender) or Placement(other, REPLICATED)
                mark_far_end(calls[crossing.step if is_sender else crossing.step + 1], far_end)

    def keep_arrivals_split(self, problem: Problem) -> None:
        """To the solver a replica arrives for free, but its devices must relay it among themselves.

        So a value whose sender is not solved yet arrives as plain propagation splits it, or finer.
        """
        frame = problem.graph.root
        unknown = {c.step + 1 for c in self.crossings if c.step not in self._solved}
        for call in (call for call in frame.callees if step_of(call) in unknown):
            (node,) = frame.callees[call].nodes.values()
            least = problem.propagated[node].shardings[0]
            dimensions = range(len(shape_of(call.results[0])))
            node.constrain(partial(_is_as_fine, least, dimensions))

    def record(self, part: Part, solution: Solution) -> None:
        sending = {crossing.step for crossing in self.crossings}
        frame = solution.problem.graph.root
        for op in part.function.walk():
            step = step_of(op)
            if step is not None and not sending.isdisjoint((step, step - 1)):
                value = frame.values[op.operands[0] if step in sending else op.results[0]]
                assert value.producer is not None
                self._solved[step] = solution.placement(value.producer, value.port)
