"""Moves that postpone a reduction, by keeping a value partial through the ops that read it."""

from collections.abc import Iterable

from mesh_dialect.sharding.mesh import Axes, Axis
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.graph import Assignment, Node, Value
from mesh_dialect.solver.graph_cut import Mover


def _kinds_to_pass(kind: Reduction) -> tuple[Reduction, ...]:
    """A selection can also join a sum."""
    return (kind, Reduction.SUM) if kind == Reduction.SELECTION else (kind,)


def _passing(node: Node, old: Choice, port: int, axes: Axes, kind: Reduction) -> Choice | None:
    """The choice like `old` that takes its operand at `port` partial along `axes`."""
    for way, linear in enumerate(node.signature.rule.linear):
        if port in linear.operands and kind in linear.kinds:
            choice: Choice | None = old
            for axis in axes:
                choice = choice and choice.passing(way, axis, kind)
            if node.allows(choice):
                return choice
    return None


def carry_partials(assignment: Assignment, proposal: Assignment) -> None:
    """Offers the readers of each result that `proposal` makes partial to keep it so.

    Splitting a table by rows only pays if the sum of its lookups is reduced, and not each lookup.
    """
    pending = [node for node, choice in proposal.items() if choice.makes_partial]
    for node in pending:
        for port, value in node.links:
            source = proposal[node].shardings[port]
            if port < node.signature.operands or not source.partial:
                continue
            for reader in value.readers:
                user = reader.node
                for kind in _kinds_to_pass(source.kind) if user not in proposal else ():
                    choice = _passing(user, assignment[user], reader.port, source.partial, kind)
                    if choice is not None and choice is not assignment[user]:
                        proposal[user] = choice
                        pending.append(user)
                        break


def partial_move(
    assignment: Assignment, starts: Iterable[Value], axis: Axis, kind: Reduction
) -> Assignment:
    """Postpones reductions through every op that is linear in what reaches it."""
    proposal: Assignment = {}
    values = list(starts)
    seen = set(values)
    for value in values:
        for reader in value.readers:
            node = reader.node
            if node in proposal:
                continue
            choice = _passing(node, assignment[node], reader.port, (axis,), kind)
            if choice is not None:
                proposal[node] = choice
                fresh = [v for _, v in node.links if v.producer is node and v not in seen]
                seen.update(fresh)
                values += fresh
    return {node: choice for node, choice in proposal.items() if choice is not assignment[node]}


def postpone_reductions(mover: Mover) -> list[Node]:
    assignment = mover.assignment
    partial: dict[tuple[Axis, Reduction], list[Value]] = {}
    for value in mover.problem.graph.values:
        assert value.producer is not None
        source = assignment[value.producer].shardings[value.port]
        for axis in source.partial:
            for kind in _kinds_to_pass(source.kind):
                partial.setdefault((axis, kind), []).append(value)
    changed = []
    for (axis, kind), starts in partial.items():
        changed += mover.apply(partial_move(assignment, starts, axis, kind))
    return changed
