"""Moves that offer an op any of its choices, and its neighbours the choices that suit that one.

They change several axes at once, as no move of one axis can. There are many, so a budget ends them.
"""

from collections import Counter
from collections.abc import Iterator

from mesh_dialect.passes.solver import tuning
from mesh_dialect.passes.solver.choices import Choice
from mesh_dialect.passes.solver.costs import BYTE
from mesh_dialect.passes.solver.graph import Assignment, Node
from mesh_dialect.passes.solver.graph_cut import Mover
from mesh_dialect.passes.solver.problem import Problem


def _distance(old: Choice, new: Choice) -> int:
    return sum(a != b for a, b in zip(old.shares, new.shares, strict=True))


def _spread(assignment: Assignment, first: Node, choice: Choice) -> Assignment:
    """Each neighbour that can takes the new split, changing as little else as it can."""
    proposal, pending = {first: choice}, [first]
    for node in pending:
        for port, value in node.links:
            split = proposal[node].shardings[port].split
            for other, other_port in value.ends:
                old = assignment[other]
                if other in proposal or other.fixed or old.shardings[other_port].split == split:
                    continue
                fitting = filter(other.allows, other.signature.choices_with(other_port, split))
                ranked = ((c.work, _distance(old, c), i, c) for i, c in enumerate(fitting))
                if (best := min(ranked, default=None)) and len(proposal) < tuning.WIDEST_MOVE:
                    proposal[other] = best[-1]
                    pending.append(other)
    return proposal


def is_small(problem: Problem) -> bool:
    """Whether a thorough search is affordable."""
    return len(problem.graph.nodes) <= tuning.MOST_OPS_TO_LIST and problem.has_wide_moves


def offers(problem: Problem, assignment: Assignment) -> Iterator[Assignment]:
    """Matmuls first, then the ops that pay most for communication. The first op is the offer's."""
    mesh, paying = problem.costs.mesh, Counter[Node]()
    axes = mesh.rank - mesh.shape.count(1)
    if not (is_small(problem) and mesh.is_static and axes <= tuning.MOST_AXES_TO_LIST):
        return
    for value in problem.graph.values:
        if (cost := value.cost(assignment)) >= tuning.NOTABLE_BYTES * BYTE:
            paying.update({node: cost for node, _ in value.ends})
    for node in sorted(paying, key=lambda node: (not node.signature.rule.heavy, -paying[node])):
        for choice in problem.choices(node):
            if choice is not assignment[node]:
                yield _spread(assignment, node, choice)


def try_every_choice(mover: Mover) -> bool:
    """Returns whether anything changed."""
    budget, changed = tuning.CHOICE_BUDGET, False
    for proposal in offers(mover.problem, mover.assignment):
        changed |= bool(mover.apply(proposal))
        if (budget := budget - len(proposal)) < 0:
            break
    return changed
