"""Which ops without a rule cost communication."""

from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.passes.solver import Solution
from mesh_dialect.passes.solver.costs import COLLECTIVE
from mesh_dialect.passes.solver.graph import Role


def costly_fallbacks(solution: Solution) -> list[MeshWarning]:
    """One for each op without a rule for which something is gathered or reduced."""
    whole, values = solution.prices.replicated, solution.graph.values
    payers = [
        node
        for value in values
        for node, port, _ in value.readers
        if node.choice.ids[port] == whole
        and value.tensor.cost(value.source, whole) >= COLLECTIVE
        and (node.role is Role.FALLBACK or solution.prices.shardings[value.source].split)
    ]
    # The solver may gather earlier, such as ahead of a loop, for the sake of an op further down.
    reached = dict.fromkeys(payers)
    for node in payers:
        if node.role in (Role.COMPUTE, Role.LINK) and not node.choice.axes:
            readers = (r.node for _, v in node.values() if v.producer is node for r in v.readers)
            fresh = [reader for reader in dict.fromkeys(readers) if reader not in reached]
            reached.update(dict.fromkeys(fresh))
            payers += fresh
    ops = {n.op: None for n in solution.graph.nodes if n.role is Role.FALLBACK and n in reached}
    cost = "has no sharding rule here, so it runs replicated, which costs communication"
    return [MeshWarning(f"{name_of(op)} {cost}", op) for op in ops]
