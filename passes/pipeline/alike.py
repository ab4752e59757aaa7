"""Solving only once the stages that differ only in their devices."""

from collections.abc import Hashable
from math import inf

from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.solution import Solution
from mesh_dialect.solver.solving import solve


def _likeness(problem: Problem, options: PartitioningPass) -> Hashable:
    """Equal for two stages that differ only in their devices."""
    mesh = problem.costs.mesh
    graph = problem.graph
    machine = options.target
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
    # Stages that keep more microbatches in flight have less room.
    in_flight = tuple(value.in_flight for value in graph.values if problem.memory_limit != inf)
    speeds = mesh.bandwidths, mesh.latencies, links
    return mesh.shape, speeds, problem.memory_limit, in_flight, nodes


class AlikeStages:
    def __init__(self, options: PartitioningPass) -> None:
        self._options = options
        self._known: dict[Hashable, Solution] = {}

    def solve(self, problem: Problem) -> Solution:
        key = _likeness(problem, self._options)
        known = self._known.get(key)
        if known is not None and (assignment := known.assignment_for(problem)):
            return Solution(problem, assignment, known.memory_limit)
        solution = self._known[key] = solve(problem)
        return solution
