"""Improving a solution. Each move offers one axis a new role across many ops at once.

Changing a single op rarely pays, since it adds a resharding on every side. So a move spreads as
far as the rules carry it, and a minimum cut decides where it should stop.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache

from mesh_dialect.sharding.mesh import Axes, Axis
from mesh_dialect.sharding.sharding import Sharding, merge_axes
from mesh_dialect.solver import tuning
from mesh_dialect.solver.choice_moves import is_small, try_every_choice
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import COLLECTIVE, ShardingId, Tensor
from mesh_dialect.solver.graph import Assignment, Node, Value
from mesh_dialect.solver.graph_cut import Mover
from mesh_dialect.solver.partial_moves import carry_partials, postpone_reductions
from mesh_dialect.solver.problem import Problem


def _gains_from_splits(mover: Mover, value: Value) -> bool:
    """Whether smaller tiles of `value` would cost less, in time or at the mover's prices."""
    assert value.producer is not None
    node = value.producer
    prices = mover.prices
    choice = mover.assignment[node]
    return bool(node.compute(choice) or prices.work * node.work(choice) or mover.of_memory(value))


def _moving_axes(shardings: list[Sharding]) -> list[Axis]:
    """The axes that do not have the same role in all of `shardings`."""

    def role(sharding: Sharding, axis: Axis) -> object:
        places = ((d, a[: a.index(axis)]) for d, a in enumerate(sharding.split) if axis in a)
        return next(places, axis in sharding.partial)

    axes = dict.fromkeys(axis for sharding in shardings for axis in sharding.axes)
    return [axis for axis in axes if len({role(sharding, axis) for sharding in shardings}) > 1]


def _idle_axes(tensor: Tensor, shardings: list[Sharding]) -> list[Axis]:
    """Those along which one of `shardings` holds it whole."""
    axes = [Axis(number) for number, size in enumerate(tensor.costs.mesh.shape) if size != 1]
    return [a for a in axes if any(not any(map(a.clashes_with, s.axes)) for s in shardings)]


def _splits_to_try(
    tensor: Tensor, shardings: list[Sharding], moving: list[Axis]
) -> Iterator[tuple[int, Axes]]:
    mesh = tensor.costs.mesh
    for d, size in enumerate(tensor.shape):
        for sharding in shardings:
            axes = sharding.split_of(d)
            if axes:
                yield d, axes
            for axis in moving:
                # Only the user knows what divides a `?`.
                parts = mesh.group_size((*axes, axis))
                if size and parts and parts < 2 * size and not any(map(axis.clashes_with, axes)):
                    yield d, merge_axes(mesh, (*axes, axis))


@lru_cache(maxsize=4096)
def _starts(
    tensor: Tensor, ends: tuple[ShardingId, ...], exchanged: Axes, gains: bool
) -> tuple[list[Axis], list[tuple[int, Axes]]]:
    """For a tensor with these shardings at its ends: the axes that move, and the splits to try."""
    shardings = [tensor.costs.shardings[end] for end in ends]
    moving = _moving_axes(shardings) or list(exchanged)
    idle = _idle_axes(tensor, shardings) if gains else []
    return moving, list(dict.fromkeys(_splits_to_try(tensor, shardings, moving + idle)))


def split_move(
    assignment: Assignment,
    value: Value,
    dimension: int,
    axes: Axes,
    tried: set[tuple[Node, Choice]],
) -> Assignment:
    """Puts `axes` on the dimension, and on all that rules tie to it."""
    proposal: Assignment = {}
    for node, port in value.ends:
        choice = assignment[node].forced(port, dimension, axes)
        if choice is not None and (node, choice) not in tried and node.allows(choice):
            break
    else:
        return proposal
    queue = deque([(value, dimension, axes)])
    seen: set[tuple[Value, int]] = set()
    while queue:
        value, dimension, axes = queue.popleft()
        if (value, dimension) in seen:
            continue
        seen.add((value, dimension))
        for node, port in value.ends:
            if node in proposal:
                continue
            old = assignment[node]
            choice = old.forced(port, dimension, axes)
            if choice is None or not node.allows(choice):
                continue
            tried.add((node, choice))
            proposal[node] = choice
            for changed, d, own in choice.splits_since(old):
                for linked, neighbour in node.links:
                    if linked == changed and (neighbour, d) not in seen:
                        queue.append((neighbour, d, own))
    return proposal


def _replicate_move(assignment: Assignment, starts: Iterable[Value], axis: Axis) -> Assignment:
    proposal: Assignment = {}
    values = list(starts)
    seen = set(values)
    for value in values:
        for node, _ in value.ends:
            if (
                node not in proposal
                and (choice := assignment[node].without(axis))
                and node.allows(choice)
            ):
                proposal[node] = choice
                fresh = [v for _, v in node.links if v not in seen]
                seen.update(fresh)
                values += fresh
    return proposal


def _gather_ahead_of_loops(assignment: Assignment, proposal: Assignment) -> None:
    """Where an op in a loop would gather an operand, offers its producers to do without that split.

    A stack of weights is then gathered once, for the forward and the backward loop together.
    """
    pending = [node for node in proposal if node.trips > 1]
    for node in pending:
        for port, value in node.links:
            producer = value.producer
            if producer is node or producer in proposal or producer is None:
                continue
            kept = proposal[node].shardings[port].axes
            before = assignment[node].shardings[port]
            choice = old = assignment[producer]
            for axis in (axis for axes in before.split for axis in axes if axis not in kept):
                choice = choice.without(axis) or choice
            if choice is not old and not producer.signature.rule.heavy and producer.allows(choice):
                proposal[producer] = choice
                pending.append(producer)


def values_at(problem: Problem, nodes: Iterable[Node]) -> list[Value]:
    """In program order."""
    touched = {value for node in nodes for _, value in node.links}
    return [value for value in problem.graph.values if value in touched]


def sweep(mover: Mover, values: Iterable[Value] | None = None) -> list[Node]:
    """Starts moves at `values`, or else at all. Returns the ops that changed."""
    assignment = mover.assignment
    # First, since a reduction that can simply be merged with another is no reason to move a split.
    changed = postpone_reductions(mover)
    by_axis: dict[Axis, list[Value]] = {}
    tried: set[tuple[Node, Choice]] = set()
    for value in mover.problem.graph.values if values is None else values:
        exchanging = [assignment[node] for node, _ in value.ends if assignment[node].cost]
        gains = _gains_from_splits(mover, value)
        if not (
            exchanging
            or gains
            or value.cost(assignment) >= COLLECTIVE * value.place.trips * value.count
        ):
            continue
        ends = {assignment[node].ids[port]: None for node, port in value.ends}
        exchanged = tuple(axis for choice in exchanging for axis in choice.axes)
        moving, splits = _starts(value.tensor, tuple(ends), exchanged, gains)
        for dimension, axes in splits:
            if proposal := split_move(assignment, value, dimension, axes, tried):
                carry_partials(assignment, proposal)
                _gather_ahead_of_loops(assignment, proposal)
                changed += mover.apply(proposal)
        for axis in moving:
            by_axis.setdefault(axis, []).append(value)
    for axis, starts in by_axis.items():
        changed += mover.apply(_replicate_move(assignment, starts, axis))
    return changed


def _split_lone_ops(mover: Mover) -> None:
    """Returning a constant touches no tensor of the graph, so no other move reaches it."""
    mesh = mover.problem.costs.mesh
    for node in mover.problem.graph.nodes:
        if node.links or node.kernel_cost is None:
            continue
        for number in range(mesh.rank):
            old = mover.assignment[node]
            for d in range(len(node.signature.ports[0].shape)):
                choice = old.extended(0, d, (*old.shardings[0].split_of(d), Axis(number)))
                if mesh.shape[number] != 1 and node.allows(choice):
                    mover.apply({node: choice})


def improve(mover: Mover, sweeps: int = tuning.SWEEPS) -> None:
    """Each sweep offers an op each choice once. The wider moves wait until the others are stuck."""
    _split_lone_ops(mover)
    values = None
    for _ in range(sweeps):
        changed = sweep(mover, values)
        if not changed and not try_every_choice(mover):
            break
        if not is_small(mover.problem):  # Elsewhere the moves have just failed.
            values = values_at(mover.problem, changed)
