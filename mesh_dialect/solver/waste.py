"""Warnings of waste: splits that we undo for want of a rule, and work that devices repeat."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation

from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.rules.registry import why_no_rule
from mesh_dialect.rules.rule import UNKNOWN_SIZE
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.mesh import Axes, Axis
from mesh_dialect.solver import tuning
from mesh_dialect.solver.graph import Assignment, Node, NodeRole
from mesh_dialect.solver.solution import Solution


def waste_in(solution: Solution) -> list[MeshWarning]:
    return [*_undone_splits(solution), *_repeated_work(solution)]


def _repeated_work(solution: Solution) -> list[MeshWarning]:
    """One warning, at the op that wastes most, if a device's work could be far less."""
    costs = solution.problem.costs
    devices = costs.parts(tuple(map(Axis, range(costs.mesh.rank))))
    work = 0
    repeated = {}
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


class _Loss(NamedTuple):
    """A dimension was split along `axes`, but is not where `node` reads it."""

    node: Node
    port: int
    dimension: int
    axes: Axes


def _undone_splits(solution: Solution) -> list[MeshWarning]:
    """One for each op that costs communication because we lack a rule, a size or a pattern."""
    messages: dict[Operation, str] = {}
    for loss in (*_losses(solution), *_splits_at_gaps(solution)):
        node, port, dimension, _ = loss
        if node.op in messages:
            continue
        if node.role is NodeRole.FALLBACK:
            messages[node.op] = _without_rule(node.op)
        elif node.role is NodeRole.COMPUTE and (cause := _cause(loss, solution.assignment)):
            messages[node.op] = (
                f"{name_of(node.op)} cannot keep dimension {dimension} of operand {port} on its "
                f"devices, which costs communication: {cause}"
            )
    for node in _fallbacks_on_partial_values(solution):
        messages.setdefault(node.op, _without_rule(node.op))
    ops = dict.fromkeys(node.op for node in solution.problem.graph.nodes) if messages else ()
    return [MeshWarning(messages[op], op) for op in ops if op in messages]


def _without_rule(op: Operation) -> str:
    cost = "has no sharding rule here, so it runs replicated, which costs communication"
    cause = why_no_rule(op, Evaluator())
    return f"{name_of(op)} {cost}" + (f": {cause}" if cause else "")


def _cause(loss: _Loss, assignment: Assignment) -> str | None:
    """None if the op could have kept the split, or cannot by its nature."""
    node, port, dimension, axes = loss
    signature = node.signature
    for gap in signature.rule.gaps:
        if (gap.operand, gap.dimension) == (port, dimension):
            return gap.cause
    factors = signature.dimensions[port][dimension]
    if factors and signature.dimensions[port].count(factors) > 1:
        return "it reads a diagonal"
    if signature.whole.issuperset(factors) or not _lacking(axes, assignment[node].axes):
        return None
    kept = signature.replicated.forced(port, dimension, axes)
    if kept and not _lacking(axes, kept.shardings[port].split_of(dimension)):
        return None
    if (devices := signature.mesh.group_size(axes)) is None:
        return "the size of the mesh axis is `?`"
    size = signature.ports[port].shape[dimension]
    if size is None:
        return UNKNOWN_SIZE
    if size % devices:
        return f"it splits only evenly, and {devices} devices do not divide {size}"
    return f"it cuts that dimension into parts that {devices} devices do not divide"


def _lacking(axes: Axes, kept: Axes) -> Axes:
    return tuple(a for a in axes if not a.is_unsplit and not any(map(a.clashes_with, kept)))


def _losses(solution: Solution) -> list[_Loss]:
    """The solver may gather early, such as ahead of a loop, so a loss is followed downstream."""
    assignment = solution.assignment
    costs = solution.problem.costs
    losses = []
    for value in solution.problem.graph.values:
        source = value.source(assignment)
        for reader in value.readers:
            target = assignment[reader.node].ids[reader.port]
            if not value.tensor.sends(source, target):
                continue
            for d, axes in enumerate(costs.shardings[source].split):
                if lost := _lacking(axes, costs.shardings[target].split_of(d)):
                    losses.append(_Loss(reader.node, reader.port, d, lost))
    seen = set(losses)
    for loss in losses:
        for later in _passed_on(loss, assignment):
            if later not in seen:
                seen.add(later)
                losses.append(later)
    return losses


def _passed_on(loss: _Loss, assignment: Assignment) -> Iterator[_Loss]:
    """To the readers of that dimension, unless the node has a use of its own for the axes."""
    node = loss.node
    choice = assignment[loss.node]
    if node.role not in (NodeRole.COMPUTE, NodeRole.LINK):
        return
    signature = node.signature
    # An elementwise op gains nothing when an axis moves to another dimension of its operand.
    moved = () if signature.rule.heavy else choice.shardings[loss.port].axes
    if not _lacking(loss.axes, _lacking(choice.axes, moved)):
        return
    factors = set(signature.dimensions[loss.port][loss.dimension]) - signature.whole
    for value in node.results():
        for d, own in enumerate(signature.dimensions[value.port]):
            for reader in value.readers if factors.intersection(own) else ():
                wanted = assignment[reader.node].shardings[reader.port]
                if lost := _lacking(loss.axes, wanted.split_of(d)):
                    yield _Loss(reader.node, reader.port, d, lost)


def _splits_at_gaps(solution: Solution) -> Iterator[_Loss]:
    """Some gaps let a dimension stay split, and then its rows are sent a few at a time."""
    for node, choice in solution.assignment.items():
        for port, d, _ in node.signature.rule.gaps:
            value = node.ports[port]
            is_held = value is not None and value.producer is not None
            if is_held and (axes := choice.shardings[port].split_of(d)):
                yield _Loss(node, port, d, axes)


def _fallbacks_on_partial_values(solution: Solution) -> Iterator[Node]:
    assignment = solution.assignment
    costs = solution.problem.costs
    for node in solution.problem.graph.nodes:
        if node.role is NodeRole.FALLBACK:
            operands = (value for port, value in node.links if port < node.signature.operands)
            if any(costs.shardings[value.source(assignment)].partial for value in operands):
                yield node
