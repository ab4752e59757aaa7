"""Graph-cut moves: given a new choice for each of some ops, finds which of them should take it.

These are the fusion moves of Lempitsky et al., "Fusion Moves for Markov Random Field
Optimization": each op either keeps its choice or switches, and a minimum cut decides for all.

Planning every reshard that a cut might choose would take most of the time. So a cut starts from
optimistic guesses, and is repeated until all that it chooses is planned.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

from mesh_dialect.solver import tuning
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import COLLECTIVE, ShardingId
from mesh_dialect.solver.graph import Assignment, Node, NodeRole, Reader, Value
from mesh_dialect.solver.holdings import MemoryPrice, footprint_of
from mesh_dialect.solver.min_cut import BinaryProblem
from mesh_dialect.solver.problem import Problem


def _values_of(nodes: Iterable[Node]) -> dict[Value, None]:
    return {value: None for node in nodes for _, value in node.links}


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
            for _, value in node.links:
                if value not in visited:
                    visited.add(value)
                    for other, _ in value.ends:
                        if other in left:
                            del left[other]
                            island.append(other)
        yield island


def _time_of_use(node: Node) -> int:
    """An argument belongs with its first reader."""
    if node.role is not NodeRole.ARGUMENT:
        return node.time
    return min((reader.time for _, value in node.links for reader in value.readers), default=0)


class Prices(NamedTuple):
    """What a unit of work and of memory costs, on top of the problem's own cost."""

    work: int = 0
    memory: MemoryPrice = MemoryPrice()


@dataclass(frozen=True)
class Mover:
    """Changes `assignment` wherever that lowers its cost, at `prices`."""

    problem: Problem
    assignment: Assignment
    prices: Prices = field(default_factory=Prices)
    approves: Callable[[], bool] = lambda: True
    """Has the last word on the assignment as a move has left it."""
    pinned: Node | None = None
    _fruitless: set[tuple[tuple[Node, ...], tuple[Choice, ...]]] = field(default_factory=set)
    """The proposals that have failed since the last change."""

    def apply(self, proposal: Assignment) -> list[Node]:
        """Takes the part of `proposal` that saves the most, and returns the ops that changed."""
        if self.pinned in proposal:
            proposal = {node: own for node, own in proposal.items() if node is not self.pinned}
        if not proposal or (key := (tuple(proposal), tuple(proposal.values()))) in self._fruitless:
            return []
        islands = self._saving_islands(proposal)
        changed = [node for island in islands for node in self._take(island, proposal)]
        if not changed:
            self._fruitless.add(key)
        return changed

    @cached_property
    def _least_gain(self) -> float:
        if self.problem.has_wide_moves:
            return 0
        return self.problem.summed_cost(self.assignment) * tuning.ROUGH_LEAST_GAIN

    def _saving_islands(self, proposal: Assignment) -> list[list[Node]]:
        costs = self.problem.costs
        while True:
            guesses_raised = costs.guesses_raised
            chosen, promised = self._cut(proposal)
            if promised <= self._least_gain:
                return []
            plans_made = costs.plans_made
            # The cut only estimates what sharing copies saves.
            savings = [(self._saving(island, proposal), island) for island in _islands(chosen)]
            savings = [own for own in savings if own[0] > COLLECTIVE // 2]
            saved = sum(saving for saving, _ in savings)
            is_enough = not self.problem.has_wide_moves and saved > promised * tuning.ROUGH_ENOUGH
            # A plan also tells how much memory its reshard takes.
            has_news = self.prices.memory or costs.guesses_raised != guesses_raised
            if is_enough or costs.plans_made == plans_made or not has_news:
                return [island for _, island in savings]

    def _saving(self, island: list[Node], proposal: Assignment) -> int:
        values = _values_of(island)
        old = {node: self.assignment[node] for node in island}
        before = self.cost(island, values)
        self.assignment.update({node: proposal[node] for node in island})
        after = self.cost(island, values)
        self.assignment.update(old)
        return before - after

    def _take(self, island: list[Node], proposal: Assignment) -> list[Node]:
        """If the whole is not approved, its earlier or its later half may be."""
        old = {node: self.assignment[node] for node in island}
        self.assignment.update((node, proposal[node]) for node in island)
        if self.approves():
            self._fruitless.clear()
            vars(self).pop("_least_gain", None)  # It follows the cost.
            return island
        self.assignment.update(old)
        half = len(island) // 2
        by_time = sorted(island, key=_time_of_use)
        parts = (by_time[:half], by_time[half:]) if half else ()
        return [node for part in parts for node in self.apply({n: proposal[n] for n in part})]

    def of_op(self, node: Node, choice: Choice) -> int:
        cost = choice.cost + node.kernel_cost(choice) if node.kernel_cost else choice.cost
        cost *= node.trips
        return cost + self.prices.work * node.work(choice) if self.prices.work else cost

    def of_memory(self, value: Value) -> int:
        price = self.prices.memory
        return (
            value.count * price.of_footprint(footprint_of(value, self.assignment)) if price else 0
        )

    def cost(self, nodes: Iterable[Node], values: Collection[Value]) -> int:
        assignment = self.assignment
        total = sum([self.of_op(node, assignment[node]) for node in nodes])
        if not self.prices.memory:
            return total + sum([value.cost(assignment) for value in values])
        return total + sum([value.cost(assignment) + self.of_memory(value) for value in values])

    def _cut(self, proposal: Assignment) -> tuple[list[Node], int]:
        """The ops that should take their offer, and what that saves by the guesses."""
        nodes = list(proposal)
        assignment = self.assignment
        index = dict(zip(nodes, count()))
        cut = BinaryProblem(len(nodes))
        work_price = self.prices.work
        for i, (node, choice) in enumerate(proposal.items()):
            old = assignment[node]
            if choice.cost or old.cost or node.kernel_cost or work_price:
                cut.add_cost(i, self.of_op(node, choice) - self.of_op(node, old))
        memory = self.prices.memory or None
        for value in _values_of(nodes):
            producer = value.producer
            assert producer is not None
            p = index.get(producer)
            old = assignment[producer].ids[value.port]
            new = old if p is None else proposal[producer].ids[value.port]
            if len(value.readers) != 1:
                self._add_shared(cut, value, p, (old, new), proposal, index, memory)
                continue
            reader = value.readers[0]
            q = index.get(reader.node)
            now = assignment[reader.node].ids[reader.port]
            then = now if q is None else proposal[reader.node].ids[reader.port]
            if old == new and now == then:
                continue
            if old != now:
                value.tensor.cost(old, now)  # What is paid today is never guessed.
            if memory is None:
                price = value.tensor.guess
                weight = value.count * value.place.trips
            else:
                price = partial(memory.with_reshard, value)
                weight = 1
            neither = price(old, now)
            if p is not None and now == then:
                cut.add_cost(p, weight * (price(new, now) - neither))
            elif q is not None and old == new:
                cut.add_cost(q, weight * (price(old, then) - neither))
            elif p is not None and q is not None:
                only_p = weight * (price(new, now) - neither)
                only_q = weight * (price(old, then) - neither)
                cut.add_pair(p, q, only_p, only_q, weight * (price(new, then) - neither))
        chosen = [nodes[i] for i in sorted(cut.solve()) if i < len(nodes)]
        return chosen, cut.saving()

    def _add_shared(
        self,
        cut: BinaryProblem,
        value: Value,
        p: int | None,
        sources: tuple[ShardingId, ShardingId],
        proposal: Assignment,
        index: dict[Node, int],
        memory: MemoryPrice | None,
    ) -> None:
        """A tensor with several readers. Each sharding that some want is paid for once."""
        tensor = value.tensor
        assignment = self.assignment
        (old, new) = sources
        staying: dict[ShardingId, list[Reader]] = {}
        wanting: dict[tuple[ShardingId, bool], list[Reader]] = {}
        for reader in value.readers:
            node = reader.node
            now = assignment[node].ids[reader.port]
            then = proposal[node].ids[reader.port] if node in proposal else now
            if now != old:
                tensor.cost(old, now)
            if now == then:
                staying.setdefault(now, []).append(reader)
            else:
                wanting.setdefault((now, False), []).append(reader)
                wanting.setdefault((then, True), []).append(reader)
        weight = value.place.trips * value.count
        if p is not None and new != old:
            rise = 0
            if staying:
                targets = frozenset(staying)
                rise = tensor.guess_route(new, targets) - tensor.guess_route(old, targets)
                rise *= weight
            if memory is not None:
                rise += memory.of_waiting(value, new) - memory.of_waiting(value, old)
                for target, readers in staying.items():
                    rise += memory.of_holding(value, new, target, readers)
                    rise -= memory.of_holding(value, old, target, readers)
            cut.add_cost(p, rise)
        guess = tensor.guess
        for (target, switched), readers in wanting.items():
            if target in staying:
                continue
            before = guess(old, target)
            after = guess(new, target)
            for copy in staying:
                near = guess(copy, target)
                before = near if near < before else before
                after = near if near < after else after
            before *= weight
            after *= weight
            if memory is not None:
                before += memory.of_holding(value, old, target, readers)
                after += memory.of_holding(value, new, target, readers)
            if not before and not after:
                continue
            q = index[readers[0].node]
            if len(readers) > 1:  # Then q says that any reader has switched, or that all have.
                q = cut.add_variable()
                for reader in readers:
                    if switched:
                        cut.forbid(index[reader.node], q)
                    else:
                        cut.forbid(q, index[reader.node])
            if p is None or before == after:
                cut.add_cost(q, before if switched else -before)
            elif switched:
                cut.add_pair(p, q, 0, before, after)
            else:
                cut.add_pair(p, q, after - before, -before, -before)
