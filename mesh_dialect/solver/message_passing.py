"""Weighs every choice of every op at once, to get out of a minimum that no move leaves.

This is min-sum belief propagation. Each tensor tells each of its ops what that op's choices would
cost the rest of the program. That is exact where the ops form a tree, and a good guess elsewhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from mesh_dialect.solver import tuning
from mesh_dialect.solver.costs import COLLECTIVE, ShardingId, Tensor
from mesh_dialect.solver.graph import Assignment, Node, Reader, Value
from mesh_dialect.solver.graph_cut import Mover, Prices
from mesh_dialect.solver.problem import Problem

_Ids = tuple[ShardingId, ...]
_Tables = Callable[[_Ids, _Ids], np.ndarray]
"""Gives a cost for each source and each target."""


def _tables(cost: Callable[[ShardingId, ShardingId], int]) -> _Tables:
    @cache
    def table(sources: _Ids, targets: _Ids) -> np.ndarray:
        return np.array([[cost(source, target) for target in targets] for source in sources], float)

    return table


class _Port:
    """Many choices of an op agree on the sharding of one port, and a tensor sees only that."""

    def __init__(self, by_choice: _Ids) -> None:
        self.ids = tuple(sorted(set(by_choice)))
        self.numbers = np.searchsorted(self.ids, by_choice)
        """For each choice, the place of its sharding in `ids`."""
        self._order = self.numbers.argsort()
        self._starts = np.searchsorted(self.numbers[self._order], range(len(self.ids)))

    def least(self, by_choice: np.ndarray) -> np.ndarray:
        """For each sharding, the cost of the cheapest choice that has it."""
        return np.minimum.reduceat(by_choice[self._order], self._starts)


class _Junction:
    """A tensor between its ends: its producer, and then its readers."""

    def __init__(self, value: Value, port_of: Callable[[Node, int], _Port]) -> None:
        assert value.producer is not None
        self._by_end: dict[tuple[Node, int], list[Reader]] = defaultdict(list)
        for reader in value.readers:
            self._by_end[reader.node, reader.port].append(reader)
        self.value = value
        self.ends = [(value.producer, value.port), *self._by_end]
        self._ports = [port_of(*end) for end in self.ends]

    def set_prices(self, mover: Mover) -> None:
        self._waiting = 0.0
        self._held: list[_Tables] = []
        """The price of a copy's memory, for all readers and then for each end that reads."""
        if price := mover.prices.memory:
            sources = self._ports[0].ids
            self._waiting = np.array([[price.of_waiting(self.value, s)] for s in sources], float)
            for readers in (self.value.readers, *self._by_end.values()):
                self._held.append(_tables(partial(price.of_holding, self.value, readers=readers)))
        self._heard = [np.zeros(len(port.ids)) for port in self._ports]
        """From each end: what each of its shardings costs, apart from this tensor."""

    def read_costs(self, reshards: _Tables) -> None:
        """Several readers may share one copy, the hub. Each starts from that or from the source."""

        def copies(sources: _Ids, targets: _Ids, end: int) -> np.ndarray:
            sent = self.value.count * self.value.place.trips * reshards(sources, targets)
            return sent + self._held[end](sources, targets) if self._held else sent

        sources, *wanted = (port.ids for port in self._ports)
        hubs = tuple(sorted(set().union(*wanted)))
        self._to_hub = copies(sources, hubs, 0) + self._waiting
        self._nearest: dict[int, np.ndarray] = {}
        """For each of several readers: by source, hub and target."""
        for end, targets in enumerate(wanted, 1) if len(wanted) > 1 else ():
            from_hub = copies(hubs, targets, end) * np.not_equal.outer(hubs, targets)
            # What fusion saves is a negative cost, and the hub has taken it already.
            from_source = copies(sources, targets, end).clip(0)
            # Readers that want one sharding share a copy, so a second one must not win a tie.
            from_source += COLLECTIVE * np.not_equal.outer(sources, targets)
            self._nearest[end] = np.minimum(from_source[:, None], from_hub)
        self._served: dict[int, np.ndarray] = {}
        """The least that such a reader costs, by source and hub."""
        self._messages: dict[int, np.ndarray] = {}

    def hear(self, end: int, by_choice: np.ndarray) -> None:
        self._heard[end] = self._ports[end].least(by_choice)
        self._served.pop(end, None)
        self._messages = {end: self._messages[end]} if end in self._messages else {}

    def message(self, end: int) -> np.ndarray:
        """For each choice of that end: the least that this tensor and its other ends cost."""
        if end not in self._messages:
            self._messages[end] = self._by_sharding(end)[self._ports[end].numbers]
        return self._messages[end]

    def _by_sharding(self, end: int) -> np.ndarray:
        total = self._to_hub + self._heard[0][:, None] if end else self._to_hub
        if not self._nearest:  # The one reader's copy is the hub.
            return total.min(0) if end else (total + self._heard[1]).min(1)
        for reader, nearest in self._nearest.items():
            if reader == end:
                continue
            if reader not in self._served:
                self._served[reader] = (nearest + self._heard[reader]).min(2)
            total = total + self._served[reader]
        return (total[:, :, None] + self._nearest[end]).min((0, 1)) if end else total.min(1)


class Network:
    """The ops and their junctions. An op's first choice is the one that it has in `start`."""

    def __init__(self, problem: Problem, start: Assignment) -> None:
        self._problem = problem
        self._choices = {
            node: list(dict.fromkeys((start[node], *problem.choices(node))))
            for node in problem.graph.nodes
        }
        self._open = [node for node, choices in self._choices.items() if len(choices) > 1]
        ports = cache(_Port)

        def port_of(node: Node, port: int) -> _Port:
            return ports(tuple([choice.ids[port] for choice in self._choices[node]]))

        values = [value for value in problem.graph.values if value.readers]
        self._junctions = [_Junction(value, port_of) for value in values]
        self._links: dict[Node, list[tuple[_Junction, int]]] = defaultdict(list)
        for junction in self._junctions:
            for end, (node, _) in enumerate(junction.ends):
                self._links[node].append((junction, end))
        self._reshards = {value.tensor: _tables(value.tensor.guess) for value in values}

    def best_at(self, prices: Prices) -> Assignment:
        mover = Mover(self._problem, {}, prices)
        self._own_costs = {
            node: np.array([mover.of_op(node, choice) for choice in self._choices[node]], float)
            for node in self._open
        }
        for junction in self._junctions:
            junction.set_prices(mover)
            junction.read_costs(self._reshards[junction.value.tensor])
        proposals: list[Assignment] = []
        for _ in range(tuning.MESSAGE_ROUNDS):
            self._pass_messages()
            proposal = self._proposal()
            planned = self._plan(proposal)
            if not planned and proposal in proposals:
                break
            self._read_costs(planned)
            proposals.append(proposal)
        values = self._problem.graph.values
        return min(proposals, key=lambda own: replace(mover, assignment=own).cost(own, values))

    def _messages(self, node: Node) -> list[np.ndarray]:
        return [junction.message(end) for junction, end in self._links[node]]

    def _pass_messages(self) -> None:
        """Forwards and back. Each op tells each of its tensors what the others have told it."""
        self._told: dict[tuple[_Junction, int], np.ndarray] = {}
        for node in (*self._open, *reversed(self._open)):
            messages = self._messages(node)
            belief = sum(messages, self._own_costs[node])
            for (junction, end), message in zip(self._links[node], messages, strict=True):
                from_others = belief - message
                from_others -= from_others.min()
                junction.hear(end, from_others)
                self._told[junction, end] = from_others

    def _proposal(self) -> Assignment:
        """Each op takes what is best, given what the earlier ones took."""
        assignment = {node: choices[0] for node, choices in self._choices.items()}
        for node in self._open:
            belief = sum(self._messages(node), self._own_costs[node])
            best = int(belief.argmin())
            assignment[node] = self._choices[node][best]
            only_that = np.full(len(belief), np.inf)
            only_that[best] = 0
            for junction, end in self._links[node]:
                junction.hear(end, only_that)
        for (junction, end), by_choice in self._told.items():
            junction.hear(end, by_choice)
        return assignment

    def _plan(self, proposal: Assignment) -> set[Tensor]:
        """Replaces the guesses for its reshards by exact costs. Returns the tensors with any."""
        planned = set()
        for value in (junction.value for junction in self._junctions):
            plans_made = value.tensor.costs.plans_made
            value.cost(proposal)
            if value.tensor.costs.plans_made != plans_made:
                planned.add(value.tensor)
        return planned

    def _read_costs(self, tensors: Iterable[Tensor]) -> None:
        fresh = {tensor: _tables(tensor.guess) for tensor in tensors}
        self._reshards.update(fresh)
        for junction in self._junctions:
            if junction.value.tensor in fresh:
                junction.read_costs(fresh[junction.value.tensor])
