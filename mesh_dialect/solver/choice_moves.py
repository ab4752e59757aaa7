"""Moves that offer an op any of its choices, and its neighbours the choices that suit that one.

They change several axes at once, as no move of one axis can. There are many, so a budget ends them.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from operator import ne

from mesh_dialect.sharding.mesh import Axes
from mesh_dialect.solver import tuning
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import BYTE
from mesh_dialect.solver.graph import Assignment, Node
from mesh_dialect.solver.graph_cut import Mover, Prices
from mesh_dialect.solver.holdings import MemoryPrice
from mesh_dialect.solver.problem import Problem


def _distance(old: Choice, new: Choice) -> int:
    return sum(map(ne, old.shares, new.shares))


def _nearest(node: Node, old: Choice, port: int, split: tuple[Axes, ...]) -> Choice | None:
    """The choice with that split which does the least work, and then changes the least."""
    return next(filter(node.allows, _by_nearness(old, port, split)), None)


@lru_cache(maxsize=1 << 14)
def _by_nearness(old: Choice, port: int, split: tuple[Axes, ...]) -> list[Choice]:
    fitting = old.signature.choices_with(port, split)
    return sorted(fitting, key=lambda choice: (choice.work, _distance(old, choice)))


def _spread(assignment: Assignment, first: Node, choice: Choice) -> Assignment:
    """Each neighbour that can takes the new split, changing as little else as it can."""
    proposal = {first: choice}
    pending = [first]
    for node in pending:
        for port, value in node.links:
            split = proposal[node].shardings[port].split
            for other, other_port in value.ends:
                old = assignment[other]
                if other in proposal or other.fixed or old.shardings[other_port].split == split:
                    continue
                if len(proposal) == tuning.WIDEST_MOVE:
                    return proposal
                if nearest := _nearest(other, old, other_port, split):
                    proposal[other] = nearest
                    pending.append(other)
    return proposal


def is_small(problem: Problem) -> bool:
    """Whether a thorough search is affordable."""
    return len(problem.graph.nodes) <= tuning.MOST_OPS_TO_LIST and problem.has_wide_moves


def can_list_choices(problem: Problem) -> bool:
    mesh = problem.costs.mesh
    axes = mesh.rank - mesh.shape.count(1)
    return is_small(problem) and mesh.is_static and axes <= tuning.MOST_AXES_TO_LIST


def can_pass_messages(problem: Problem, assignment: Assignment) -> bool:
    """Not if the program is large, or sends little."""
    if len(problem.graph.nodes) > tuning.MOST_OPS_FOR_MESSAGES or not can_list_choices(problem):
        return False
    costs = (value.cost(assignment) for value in problem.graph.values)
    return any(cost >= tuning.NOTABLE_BYTES * BYTE for cost in costs)


def offers(problem: Problem, assignment: Assignment) -> Iterator[Assignment]:
    """Matmuls first, then the ops that pay most for communication. The first op is the offer's."""
    if not can_list_choices(problem):
        return
    paying = Counter[Node]()
    for value in problem.graph.values:
        if (cost := value.cost(assignment)) >= tuning.NOTABLE_BYTES * BYTE:
            paying.update({node: cost for node, _ in value.ends})
    for node in sorted(paying, key=lambda node: (not node.signature.rule.heavy, -paying[node])):
        for choice in problem.choices(node):
            if choice is not assignment[node]:
                yield _spread(assignment, node, choice)


def small_offers(problem: Problem, assignment: Assignment) -> Iterator[Assignment]:
    """Each of the `offers`, its first op alone, and that op with each of the next few."""
    for offer in offers(problem, assignment):
        first, *others = offer.items()
        yield dict([first])
        yield from (dict([first, other]) for other in others[: tuning.PAIRS_OF_AN_OFFER])
        if len(others) > 1:
            yield offer


def guessed_rise(assignment: Assignment, offer: Assignment) -> int:
    """Of the cost, if all of `offer` is taken."""
    changed = assignment | offer
    rise = 0
    for node, new in offer.items():
        old = assignment[node]
        rise += (new.cost - old.cost) * node.trips + node.compute(new) - node.compute(old)
    for value in {value for node in offer for _, value in node.links}:
        rise += value.guess(changed) - value.guess(assignment)
    return rise


def repairs(
    problem: Problem, assignment: Assignment, held: list[int], limit: float
) -> list[Assignment]:
    """The changes of one op that should take the fullest step below the limit, cheapest first."""
    fullest = held.index(max(held))
    at_fullest = MemoryPrice([int(step == fullest) for step in range(len(held))])
    changed = dict(assignment)
    bytes_held = Mover(problem, changed, Prices(memory=at_fullest)).of_memory
    found = []
    for node in problem.graph.nodes:
        values = {value for _, value in node.links}
        allowed = sum(map(bytes_held, values)) - (held[fullest] - limit)
        for choice in problem.choices(node) if allowed >= 0 else ():
            changed[node] = choice
            if sum(map(bytes_held, values)) <= allowed:
                found.append({node: choice})
        changed[node] = assignment[node]
    return sorted(found, key=lambda repair: guessed_rise(assignment, repair))


def try_every_choice(mover: Mover) -> bool:
    """Returns whether anything changed."""
    budget = tuning.CHOICE_BUDGET
    changed = False
    for proposal in offers(mover.problem, mover.assignment):
        changed |= bool(mover.apply(proposal))
        if (budget := budget - len(proposal)) < 0:
            break
    return changed
