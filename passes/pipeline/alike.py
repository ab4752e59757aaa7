"""Solving only once the stages that differ only in their devices."""

from collections.abc import Hashable
from dataclasses import replace

from mesh_dialect.passes.stage import StagePass
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.search import Solution, solve


def _likeness(problem: Problem, options: StagePass) -> Hashable:
    """Equal for two stages that differ only in their devices."""
    mesh, graph, machine = problem.costs.mesh, problem.graph, options.target
    links = tuple(machine.link(mesh, [axis]) for axis in range(mesh.rank)) if machine else ()
    numbers = {value: number for number, value in enumerate(graph.values)}
    nodes = tuple(
        (
            node.role,
            node.op.name,
            node.trips,
            node.fixed is None,
            node.signature.factors,
            tuple(node.signature.dimensions),
            tuple((port.shape, port.element_bytes) for port in node.signature.ports),
            tuple((port, numbers[value]) for port, value in node.links),
            tuple(problem.propagated[node].shardings),
        )
        for node in graph.nodes
    )
    return mesh.shape, mesh.bandwidths, mesh.latencies, links, problem.memory_limit, nodes


def _carried_over(known: Solution, problem: Problem) -> Solution | None:
    assignment = {}
    for old, node in zip(known.problem.graph.nodes, problem.graph.nodes, strict=True):
        model = known.assignment[old]
        is_alike = len(model.shares) == len(problem.propagated[node].shares)
        choice = node.signature.choice(model.shares, model.kind) if is_alike else None
        if choice is None or not (choice is problem.propagated[node] or node.allows(choice)):
            return None
        assignment[node] = choice
    return replace(known, problem=problem, assignment=assignment)


class AlikeStages:
    def __init__(self, options: StagePass) -> None:
        self._options = options
        self._known: dict[Hashable, Solution] = {}

    def solve(self, problem: Problem) -> Solution:
        known = self._known.get(key := _likeness(problem, self._options))
        solution = self._known[key] = (known and _carried_over(known, problem)) or solve(problem)
        return solution
