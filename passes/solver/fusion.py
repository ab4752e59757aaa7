"""Given a new choice for each of some ops, finds which of them should take it."""

from collections.abc import Iterable, Iterator

from mesh_dialect.passes.solver.choices import Choice
from mesh_dialect.passes.solver.costs import COLLECTIVE, ShardingId
from mesh_dialect.passes.solver.graph import Node, Value
from mesh_dialect.passes.solver.min_cut import BinaryProblem

Proposal = dict[Node, Choice]
_FORBIDDEN = 1 << 400


def _values_of(nodes: Iterable[Node]) -> dict[Value, None]:
    return {value: None for node in nodes for _, value in node.values()}


def _add_value(
    problem: BinaryProblem, value: Value, proposal: Proposal, index: dict[Node, int]
) -> None:
    """Each sharding that some reader wants is paid for once."""
    producer, tensor, weight = value.producer, value.tensor, value.weight
    assert producer is not None
    p, old = index.get(producer), value.source
    new = old if p is None else proposal[producer].ids[value.port]
    fixed: set[ShardingId] = set()
    wanting: dict[tuple[ShardingId, bool], list[int]] = {}
    for node, port, _ in value.readers:
        now = node.choice.ids[port]
        then = proposal[node].ids[port] if node in proposal else now
        if now == then:
            fixed.add(now)
        else:
            wanting.setdefault((now, False), []).append(index[node])
            wanting.setdefault((then, True), []).append(index[node])
    if p is not None and fixed and new != old:
        targets = frozenset(fixed)
        problem.unary[p] += weight * (tensor.route(new, targets)[0] - tensor.route(old, targets)[0])
    for (target, switched), readers in wanting.items():
        if target in fixed:
            continue
        before, after = tensor.cost(old, target), tensor.cost(new, target)
        for copy in fixed:
            before, after = (min(c, tensor.cost(copy, target)) for c in (before, after))
        if not before and not after:
            continue
        before, after, q = before * weight, after * weight, readers[0]
        if len(readers) > 1:  # Then q says that any reader has switched, or that all have.
            q = problem.add_variable()
            for reader in readers:
                problem.add_pair(*((reader, q) if switched else (q, reader)), 0, _FORBIDDEN, 0, 0)
        if p is None or before == after:
            problem.unary[q] += before if switched else -before
        elif switched:
            problem.add_pair(p, q, 0, 0, before, after)
        else:
            problem.add_pair(p, q, before, after, 0, 0)


def _islands(nodes: list[Node]) -> Iterator[list[Node]]:
    """Groups that share no tensor, so that each can be judged alone."""
    left = dict.fromkeys(nodes)
    visited: set[Value] = set()
    for first in nodes:
        if first not in left:
            continue
        del left[first]
        island = [first]
        for node in island:
            for _, value in node.values():
                if value not in visited:
                    visited.add(value)
                    for other, _ in value.ends:
                        if other in left:
                            del left[other]
                            island.append(other)
        yield island


def _cost(nodes: Iterable[Node], values: Iterable[Value]) -> int:
    return sum(v.cost() for v in values) + sum(node.cost(node.choice) for node in nodes)


def fuse(proposal: Proposal) -> list[Node]:
    """Applies the part of `proposal` that saves the most, and returns the ops that changed."""
    nodes = list(proposal)
    index = {node: i for i, node in enumerate(nodes)}
    problem = BinaryProblem(len(nodes))
    for i, node in enumerate(nodes):
        problem.unary[i] += node.cost(proposal[node]) - node.cost(node.choice)
    for value in _values_of(nodes):
        _add_value(problem, value, proposal, index)
    changed: list[Node] = []
    for island in _islands([nodes[i] for i in sorted(problem.solve()) if i < len(nodes)]):
        values = _values_of(island)
        before, old = _cost(island, values), [node.choice for node in island]
        for node in island:
            node.choice = proposal[node]
        if _cost(island, values) < before - COLLECTIVE // 2:
            changed += island
        else:  # The cut only estimates what sharing copies saves.
            for node, choice in zip(island, old, strict=True):
                node.choice = choice
    return changed
