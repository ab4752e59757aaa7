"""Microbatches are a mesh axis that runs in time. This finds the batch, and splits it along that.

A sum over the batch is then a partial value, and its total is known only after the last microbatch.
"""

from collections.abc import Iterable
from math import gcd, inf

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.reaching import reached
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.types import is_dynamic
from mesh_dialect.rules.registry import is_repeatable
from mesh_dialect.sharding.mesh import Axis
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.solver.call_graph import CallGraph
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.graph import Assignment, Node, NodeRole, Value
from mesh_dialect.solver.graph_cut import Mover
from mesh_dialect.solver.options import Options
from mesh_dialect.solver.partial_moves import partial_move, postpone_reductions
from mesh_dialect.solver.problem import Problem, build_problem
from mesh_dialect.solver.seeding import DimensionClasses, spread_split
from mesh_dialect.solver.solution import Solution

_TIME = Axis(0)
_LEAST_SHARE_OF_WORK = 0.5


class NoCut(MeshError):
    """The function cannot run in microbatches."""

    def __init__(self, cause: str, place: object) -> None:
        super().__init__(f"cannot cut the step into microbatches: {cause}", place)  # pyright: ignore[reportArgumentType]


def _is_even(choice: Choice) -> bool:
    sizes = zip(choice.signature.sizes, choice.shares, strict=False)
    is_whole_axis = all(axis == _TIME for axes in choice.shares for axis in axes)
    return is_whole_axis and all((size or 0) % choice.parts(axes) == 0 for size, axes in sizes)


def problem_in_time(function: FuncOp, time: MeshOp) -> Problem:
    """The function has no annotations. Its arguments and results stay whole."""
    module = function.parent_op()
    assert isinstance(module, ModuleOp)
    options = Options(memory_limit=inf, mesh=time)  # pyright: ignore[reportArgumentType]
    problem = build_problem(CallGraph(module), function, options)
    for node in problem.graph.nodes:
        if node.role in (NodeRole.ARGUMENT, NodeRole.RESULT):
            node.fixed = node.signature.replicated
        elif node.role is NodeRole.FALLBACK and not is_repeatable(node.op):
            raise NoCut(f"{name_of(node.op)} may have an effect", node.op)
        elif is_dynamic(node.op.results):
            raise NoCut("a size is `?`", node.op)
        node.constrain(_is_even)
    return problem


def batch_of(problem: Problem) -> list[tuple[Value, int]]:
    """Its places in the arguments: the outermost dimension that runs through most arithmetic."""
    graph = problem.graph
    classes = DimensionClasses(graph.nodes)
    heavy = (node for node in graph.nodes if node.signature.rule.heavy)
    work = sum(node.signature.replicated.work * node.trips for node in heavy)
    places: dict[object, list[tuple[Value, int]]] = {}
    for value in filter(None, map(graph.root.values.get, graph.root.function.args)):
        for dimension, size in enumerate(value.tensor.shape):
            if size != 1 and classes.weight((value, dimension)) > work * _LEAST_SHARE_OF_WORK:
                places.setdefault(classes.of((value, dimension)), []).append((value, dimension))
    if not places:
        cause = "no dimension of an argument runs through most of its matmuls and convolutions"
        raise NoCut(cause, graph.root.function)
    return min(places.values(), key=lambda own: max(dimension for _, dimension in own))


def size_of(batch: Iterable[tuple[Value, int]]) -> int:
    return gcd(*(value.tensor.shape[dimension] or 1 for value, dimension in batch))


def _is_nested(value: Value) -> bool:
    return bool(value.place.loops or value.place.branches)


def _carry_sums_out_of_loops(problem: Problem, assignment: Assignment) -> None:
    """A layer's gradient stays partial until its loop has ended, whatever that costs."""
    starts: dict[Reduction, list[Value]] = {}
    for value in filter(_is_nested, problem.graph.values):
        source = problem.costs.shardings[value.source(assignment)]
        if source.partial:
            starts.setdefault(source.kind, []).append(value)
    for kind, values in starts.items():
        for node, choice in partial_move(assignment, values, _TIME, kind).items():
            if any(_is_nested(value) for _, value in node.links):
                assignment[node] = choice


def _producers(node: Node) -> Iterable[Node]:
    operands = node.ports[: node.signature.operands]
    is_given = node.role is NodeRole.ARGUMENT  # A donated one also reads its result.
    return () if is_given else (own.producer for own in operands if own and own.producer)


def _readers(node: Node) -> Iterable[Node]:
    readers = (reader.node for value in node.results() for reader in value.readers)
    return (reader for reader in readers if reader.role is not NodeRole.ARGUMENT)


def _untangle(value: Value, assignment: Assignment) -> bool:
    """No microbatch can wait for a total. Returns whether the assignment had to change for that.

    The cheap side runs on the whole batch: a count of valid tokens is taken ahead of the loop.
    """
    assert value.producer is not None
    source = value.source(assignment)
    waiting = [
        reader.node
        for reader in value.readers
        if reader.node.role is not NodeRole.ARGUMENT
        and value.tensor.sends(source, assignment[reader.node].ids[reader.port])
    ]
    later = [node for node in reached(waiting, _readers) if assignment[node].axes]
    if not later:
        return False
    earlier = [node for node in reached([value.producer], _producers) if assignment[node].axes]
    for side in (earlier, later):
        if not any(node.signature.rule.heavy for node in side):
            assignment.update((node, node.signature.replicated) for node in side)
            return True
    raise NoCut("each would need this value for the whole batch", value.producer.op)


def split_in_time(problem: Problem) -> Solution:
    batch = batch_of(problem)
    (count,) = problem.costs.mesh.static_shape
    function = problem.graph.root.function
    if size_of(batch) % count:
        raise NoCut(f"{count} does not divide the batch of {size_of(batch)}", function)
    assignment = dict(problem.propagated)
    seen = set()
    for value, dimension in batch:
        spread_split(assignment, (value, dimension, (_TIME,)), seen)
    _carry_sums_out_of_loops(problem, assignment)
    postpone_reductions(Mover(problem, assignment))
    values = problem.graph.values
    while any(_untangle(value, assignment) for value in values if value.cost(assignment)):
        pass
    if not any(node.signature.rule.heavy and own.axes for node, own in assignment.items()):
        raise NoCut(f"its batch cannot be split in {count}", function)
    return Solution(problem, assignment)
