"""Writing a solution as the few annotations from which `mesh-partition` finds it again."""

from dataclasses import dataclass, replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.flops import matrix_flops
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import Interface
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.passes.autoshard.copies import ModuleCopy, Program
from mesh_dialect.passes.autoshard.inputs import split_inputs
from mesh_dialect.passes.autoshard.mesh_sizes import shape_of_mesh
from mesh_dialect.passes.autoshard.trials import Figures, Trial, effort, figures_of
from mesh_dialect.progress import Progress
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.annotations import producer_claim
from mesh_dialect.solver.restating import home_mesh
from mesh_dialect.solver.solving import solve


def _annotate_definition(value: SSAValue, placement: Placement) -> None:
    uses = list(value.uses)
    owner = value.owner
    op = ShardOp(value, placement)
    at = owner.parent_op() if isinstance(owner, Block) else owner
    op.location = at.location if at else op.location
    op.result.name_hint = value.name_hint
    here = InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
    Rewriter.insert_op(op, here)
    for use in uses:
        use.operation.operands[use.index] = op.result


@dataclass(frozen=True)
class Annotations:
    mesh: Mesh
    values: dict[SSAValue, Sharding]
    """Of the user's module: the arguments, then any values inside."""
    results: dict[int, Sharding]

    def write(self, copy: ModuleCopy) -> None:
        """Annotates the values of `copy` that have no annotation yet."""
        name = copy.declare(self.mesh).sym_name.data
        end = terminator_of(copy.function.body)
        for i, sharding in self.results.items():
            if not isinstance(end.operands[i].owner, ShardOp):
                op = ShardOp(end.operands[i], Placement(name, sharding), for_users=True)
                Rewriter.insert_op(op, InsertPoint.before(end))
                op.location = end.location
                end.operands[i] = op.result
        own = {origin: value for value, origin in copy.origins.items()}
        for value, sharding in reversed(self.values.items()):
            if value in own and not producer_claim(value) and not _is_stated(own[value]):
                _annotate_definition(own[value], Placement(name, sharding))
        # The solver works on the mesh that most annotations name, which must be this one.
        if home_mesh(copy.annotations())[1][0] != name:
            copy.move_to(self.mesh)


def _is_stated(value: SSAValue) -> bool:
    return any(isinstance(u.operation, ShardOp) and not u.operation.for_users for u in value.uses)


@dataclass(frozen=True)
class Annotated:
    """The user's module with annotations, and what partitioning it gives."""

    annotations: Annotations
    copy: ModuleCopy
    figures: Figures
    interface: Interface
    placements: dict[SSAValue, Placement]


def _of_interface(function: FuncOp, trial: Trial) -> Annotations:
    arguments: list[SSAValue] = [*function.args]
    values = {v: trial.placements[v].sharding for v in arguments if v in trial.placements}
    results = {i: placement.sharding for i, placement in trial.results.items()}
    if not values and not results:
        raise MeshError(f"@{function.sym_name.data} takes and returns no tensor", function)
    # A scalar has one sharding, and needs it stated only if nothing else names the mesh.
    outputs = function.function_type.outputs.data
    shaped_values = {value: own for value, own in values.items() if shape_of(value)}
    shaped_results = {i: own for i, own in results.items() if shape_of(outputs[i])}
    if shaped_values or shaped_results:
        values = shaped_values
        results = shaped_results
    return Annotations(trial.mesh, values, results)


def _tried(program: Program, annotations: Annotations) -> Annotated:
    annotations.write(copy := program.original.cloned())
    prepared = copy.prepared()
    problems = program.options.problems(prepared.module)
    solution = solve(next(p for p in problems if p.graph.root.function is prepared.function))
    placements = prepared.placements(solution)
    return Annotated(
        annotations, copy, figures_of(solution), solution.outlines.interface, placements
    )


def _importance(value: SSAValue) -> tuple[int, int]:
    """A matmul's result decides much around it, and so does what a loop carries."""
    owner = value.owner
    flops = 1 if isinstance(owner, Block) else matrix_flops(owner, describe(owner))
    return flops, tensor_bytes(value)


def _differing(trial: Trial, annotated: Annotated) -> list[SSAValue]:
    """The user's values that the solver shards otherwise than in the solution, by importance."""
    now = annotated.placements
    values = (
        value
        for value, placement in trial.placements.items()
        if value not in now or now[value].sharding != placement.sharding
        if not producer_claim(value) and value not in annotated.annotations.values
    )
    return sorted(values, key=_importance, reverse=True)


def _rounds(trial: Trial) -> tuning.Rounds:
    each = effort(len(trial.solution.assignment), len(shape_of_mesh(trial.mesh)))
    return tuning.COSTLY_ROUNDS if each >= tuning.COSTLY_EFFORT else tuning.CHEAP_ROUNDS


def annotate(trial: Trial, splits_inputs: bool = False) -> tuple[Annotated, Figures]:
    """The best annotated module, and the figures with only arguments and results annotated."""
    program = trial.program
    Progress.say("partitioning the annotated program")
    interface = _of_interface(program.original.function, trial)
    if splits_inputs:
        interface = replace(interface, values=interface.values | split_inputs(trial))
    best = first = last = _tried(program, interface)
    rounds = _rounds(trial)
    goal = trial.figures.excess_bytes, trial.figures.seconds * rounds.tolerance
    for count in rounds.counts:
        if best.figures.rank <= goal or not (values := _differing(trial, last)):
            break
        more = {value: trial.placements[value].sharding for value in values[:count]}
        last = _tried(program, replace(last.annotations, values=last.annotations.values | more))
        best = min(best, last, key=lambda each: each.figures.rank)
    return best, first.figures
