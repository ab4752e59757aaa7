"""Improving a solution. Each move offers one axis a new role across many ops at once.

Changing a single op rarely pays, since it adds a resharding on every side. So a move spreads as
far as the rules carry it, and a minimum cut decides where it should stop.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache

from mesh_dialect.sharding.mesh import Axes, Axis
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding, merge_axes
from mesh_dialect.solver import tuning
from mesh_dialect.solver.choice_moves import try_every_choice
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import COLLECTIVE, ShardingId, Tensor
from mesh_dialect.solver.graph import Assignment, Node, Value
from mesh_dialect.solver.graph_cut import Mover


def _gains_from_splits(mover: Mover, value: Value) -> bool:
    """Whether smaller tiles of `value` would cost less, in time or at the mover's prices."""
    assert value.producer is not None
    node, prices = value.producer, mover.prices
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
    # A matmul may be reached by two dimensions, as in attention. Deciding it last, and following
    # its choice through at once, keeps what comes after it consistent.
    heavy: deque[tuple[Node, Choice]] = deque()

    def take(node: Node, choice: Choice) -> None:
        proposal[node] = choice
        for port, d, axes in choice.splits_since(assignment[node]):
            for own, value in node.links:
                if own == port and (value, d) not in seen:
                    queue.append((value, d, axes))

    while queue or heavy:
        if not queue:
            node, choice = heavy.popleft()
            if node not in proposal:
                take(node, choice)
            continue
        value, dimension, axes = queue.popleft()
        if (value, dimension) in seen:
            continue
        seen.add((value, dimension))
        for node, port in value.ends:
            if node not in proposal:
                choice = assignment[node].forced(port, dimension, axes)
                if choice is not None and node.allows(choice):
                    tried.add((node, choice))
                    if node.signature.rule.heavy:
                        heavy.append((node, choice))
                    else:
                        take(node, choice)
    return proposal


def _release_side_inputs(assignment: Assignment, proposal: Assignment, axis: Axis) -> None:
    """An input that the new split does not reach, like a mask, may be cheaper to repeat."""
    layer = list(proposal)
    for _ in range(tuning.SIDE_INPUT_DEPTH):
        previous, layer = layer, []
        for node in previous:
            for port, value in node.links:
                if (producer := value.producer) is None or producer in proposal:
                    continue
                choice = assignment[producer].without(axis)
                wanted = proposal[node].ids[port]
                if (
                    choice is not None
                    and choice.ids[value.port] == wanted
                    and producer.allows(choice)
                ):
                    proposal[producer] = choice
                    layer.append(producer)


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


def _partial_move(
    assignment: Assignment, starts: Iterable[Value], axis: Axis, kind: Reduction
) -> Assignment:
    """Postpones reductions through every op that is linear in what reaches it."""
    proposal: Assignment = {}
    values = list(starts)
    seen = set(values)
    for value in values:
        for node, port, *_ in value.readers:
            for way, linear in enumerate(node.signature.rule.linear):
                if node in proposal or port not in linear.operands or kind not in linear.kinds:
                    continue
                choice = assignment[node].passing(way, axis, kind)
                if choice is None or not node.allows(choice):
                    continue
                proposal[node] = choice
                fresh = [v for _, v in node.links if v.producer is node and v not in seen]
                seen.update(fresh)
                values += fresh
    return {node: choice for node, choice in proposal.items() if choice is not assignment[node]}


def _postpone_reductions(mover: Mover, values: list[Value]) -> list[Node]:
    assignment = mover.assignment
    partial: dict[tuple[Axis, Reduction], list[Value]] = {}
    for value in values:
        assert value.producer is not None
        source = assignment[value.producer].shardings[value.port]
        for axis in source.partial:
            partial.setdefault((axis, source.kind), []).append(value)
            if source.kind == Reduction.SELECTION:  # It can also join a sum.
                partial.setdefault((axis, Reduction.SUM), []).append(value)
    return [
        node
        for key, starts in partial.items()
        for node in mover.apply(_partial_move(assignment, starts, *key))
    ]


def sweep(mover: Mover) -> list[Node]:
    assignment, values = mover.assignment, mover.problem.graph.values
    # First, since a reduction that can simply be merged with another is no reason to move a split.
    changed = _postpone_reductions(mover, values)
    by_axis: dict[Axis, list[Value]] = {}
    tried: set[tuple[Node, Choice]] = set()
    for value in values:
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
                _release_side_inputs(assignment, proposal, axes[-1])
                changed += mover.apply(proposal)
        for axis in moving:
            by_axis.setdefault(axis, []).append(value)
    for axis, starts in by_axis.items():
        changed += mover.apply(_replicate_move(assignment, starts, axis))
    return changed


def improve(mover: Mover, sweeps: int = tuning.SWEEPS) -> None:
    """Each sweep offers an op each choice once. The wider moves wait until the others are stuck."""
    for _ in range(sweeps):
        if not sweep(mover) and not try_every_choice(mover):
            break
