"""Warnings of waste: ops without a rule that cost communication, and work that devices repeat."""

from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.sharding.mesh import Axis
from mesh_dialect.solver import tuning
from mesh_dialect.solver.costs import COLLECTIVE
from mesh_dialect.solver.graph import Role
from mesh_dialect.solver.solution import Solution


def waste_in(solution: Solution) -> list[MeshWarning]:
    return [*_costly_fallbacks(solution), *_repeated_work(solution)]


def _repeated_work(solution: Solution) -> list[MeshWarning]:
    """One warning, at the op that wastes most, if a device's work could be far less."""
    costs = solution.problem.costs
    devices = costs.parts(tuple(map(Axis, range(costs.mesh.rank))))
    work, repeated = 0, {}
    for node, choice in solution.assignment.items():
        heavy = choice.work * node.trips if node.signature.rule.heavy else 0
        own = node.work(choice) + heavy // tuning.MULTIPLY_ADDS_PER_OPERATION
        repeats = devices // costs.parts(choice.axes)
        work += own
        repeated[node] = own - own // repeats, repeats
    wasted = sum(amount for amount, _ in repeated.values())
    if wasted < tuning.NOTABLE_WORK or 2 * wasted < work:
        return []
    worst = max(repeated, key=lambda node: repeated[node][0])
    message = (
        f"{wasted / work:.0%} of each device's work is repeated on others; most of all this "
        f"{name_of(worst.op)}, which {repeated[worst][1]} devices compute alike"
    )
    advice = "" if costs.machine else "; annotate more tensors, or name a `machine`"
    return [MeshWarning(message + advice, worst.op)]


def _costly_fallbacks(solution: Solution) -> list[MeshWarning]:
    """One for each op without a rule for which something is gathered or reduced."""
    graph, costs, assignment = solution.problem.graph, solution.problem.costs, solution.assignment
    whole = costs.replicated
    payers = [
        node
        for value in graph.values
        for node, port, *_ in value.readers
        if assignment[node].ids[port] == whole
        and value.tensor.cost(source := value.source(assignment), whole) >= COLLECTIVE
        and (node.role is Role.FALLBACK or costs.shardings[source].split)
    ]
    # The solver may gather earlier, such as ahead of a loop, for the sake of an op further down.
    reached = dict.fromkeys(payers)
    for node in payers:
        if node.role in (Role.COMPUTE, Role.LINK) and not assignment[node].axes:
            splittable = (v for v in node.results() if len(v.tensor.manual) < costs.mesh.rank)
            readers = (r.node for value in splittable for r in value.readers)
            fresh = [reader for reader in dict.fromkeys(readers) if reader not in reached]
            reached.update(dict.fromkeys(fresh))
            payers += fresh
    ops = {n.op: None for n in graph.nodes if n.role is Role.FALLBACK and n in reached}
    cost = "has no sharding rule here, so it runs replicated, which costs communication"
    return [MeshWarning(f"{name_of(op)} {cost}", op) for op in ops]
