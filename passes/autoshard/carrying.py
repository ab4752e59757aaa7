"""Starts for the solver: a solution that is carried over to another mesh, or to another role."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.sharding.mesh import Axes, Axis
from mesh_dialect.solver.choices import Choice, Signature
from mesh_dialect.solver.graph import Assignment
from mesh_dialect.solver.graph_cut import Mover
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.seeding import DimensionClasses
from mesh_dialect.solver.solution import Solution
from mesh_dialect.solver.sweeps import split_move


def carried_over(solution: Solution, problem: Problem, axes_of: dict[int, Axes]) -> Assignment:
    """`problem` is of the same program. Each axis hands its role on to those in `axes_of`."""
    is_same = solution.problem.costs.mesh == problem.costs.mesh and all(
        axes == (Axis(number),) for number, axes in axes_of.items()
    )

    def renamed(axes: Axes) -> Axes:
        return tuple(new for old in axes if old.before == 1 for new in axes_of.get(old.number, ()))

    @cache
    def nearest(old: Choice, signature: Signature) -> Choice:
        shares = old.shares if is_same else tuple(map(renamed, old.shares))
        keeps_parts = is_same or not any(axis.size for axes in old.shares for axis in axes)
        if keeps_parts and (choice := signature.choice(shares, old.kind)):
            return choice
        choice = signature.replicated
        for port, sharding in enumerate(old.shardings):
            for dimension, axes in enumerate(sharding.split):
                choice = choice.extended(port, dimension, renamed(axes))
        return choice

    assignment = dict(problem.propagated)
    for old, node in zip(solution.problem.graph.nodes, problem.graph.nodes, strict=True):
        if node.allows(choice := nearest(solution.assignment[old], node.signature)):
            assignment[node] = choice
    return assignment


def with_new_roles(solution: Solution, problem: Problem) -> Iterator[Assignment]:
    """The last axis goes to another dimension, first to the one that splits most arithmetic."""
    *kept, last = (n for n, size in enumerate(problem.costs.mesh.static_shape) if size > 1)
    without = carried_over(solution, problem, {last: (), **{n: (Axis(n),) for n in kept}})
    for value, dimension in DimensionClasses(problem.graph.nodes).heaviest():
        assert value.producer is not None
        held = without[value.producer].shardings[value.port].split_of(dimension)
        axes = (*(axis for axis in held if axis.number != last), Axis(last))
        yield without | split_move(without, value, dimension, axes, set())


def after_trades(solution: Solution) -> Assignment:
    """Offers each axis each heavy dimension. Where another axis has that, the two trade places.

    The solver's own move would leave the other axis idle there, which costs more than it gains.
    """
    problem = solution.problem
    assignment = dict(solution.assignment)
    mover = Mover(problem, assignment)
    classes = DimensionClasses(problem.graph.nodes)
    factors = {node: classes.factors_in(node) for node in problem.graph.nodes}
    axes = [Axis(n) for n, size in enumerate(problem.costs.mesh.static_shape) if size > 1]
    for dimension, axis in product(classes.heaviest()[: tuning.ROLES], axes):
        offer = {}
        is_trade = False
        for node, old in assignment.items():
            factor = factors[node].get(dimension)
            if factor is None or axis in old.shares[factor]:
                continue
            if (new := old.traded(factor, axis)) and node.allows(new):
                offer[node] = new
                is_trade |= bool(old.shares[factor])
        if is_trade:
            mover.apply(offer)
    return assignment
