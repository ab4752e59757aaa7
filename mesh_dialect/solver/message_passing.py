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
from mesh_dialect.solver.choice_moves import can_list_choices
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.costs import BYTE, ShardingId, Tensor
from mesh_dialect.solver.graph import Assignment, Node, Reader, Value
from mesh_dialect.solver.graph_cut import Mover

_Ids = tuple[ShardingId, ...]
_Tables = Callable[[_Ids, _Ids], np.ndarray]
"""Gives a cost for each source and each target."""


def _tables(cost: Callable[[ShardingId, ShardingId], int]) -> _Tables:
    """Each is made once. Many choices agree on a port, so each pair is asked for once too."""

    @cache
    def table(sources: _Ids, targets: _Ids) -> np.ndarray:
        rows, row_numbers = np.unique(sources, return_inverse=True)
        columns, column_numbers = np.unique(targets, return_inverse=True)
        distinct_targets = columns.tolist()
        costs = [[cost(source, target) for target in distinct_targets] for source in rows.tolist()]
        return np.array(costs, float)[np.ix_(row_numbers, column_numbers)]

    return table


class _Junction:
    """A tensor between its ends: its producer, and then its readers."""

    def __init__(self, mover: Mover, value: Value, choices: dict[Node, list[Choice]]) -> None:
        assert value.producer is not None
        by_end: dict[tuple[Node, int], list[Reader]] = defaultdict(list)
        for reader in value.readers:
            by_end[reader.node, reader.port].append(reader)
        self.value = value
        self.ends = [(value.producer, value.port), *by_end]
        self._ids = [tuple(own.ids[port] for own in choices[node]) for node, port in self.ends]
        self.heard = [np.zeros(len(ids)) for ids in self._ids]
        """From each end: what each of its choices costs, apart from this tensor."""
        self._waiting = 0.0
        self._held: list[_Tables] = []
        """The price of a copy's memory, for all readers and then for each end that reads."""
        if mover.prices.memory:
            self._waiting = np.array(
                [[mover.of_waiting(value, own)] for own in self._ids[0]], float
            )
            for readers in (value.readers, *by_end.values()):
                self._held.append(_tables(partial(mover.of_holding, value, readers=readers)))

    def read_costs(self, reshards: _Tables) -> None:
        """Several readers may share one copy, the hub. Each starts from that or from the source."""

        def copies(sources: _Ids, targets: _Ids, end: int) -> np.ndarray:
            sent = self.value.count * self.value.place.trips * reshards(sources, targets)
            return sent + self._held[end](sources, targets) if self._held else sent

        sources, *wanted = self._ids
        hubs = wanted[0] if len(wanted) == 1 else tuple(sorted(set().union(*wanted)))
        self._to_hub = copies(sources, hubs, 0) + self._waiting
        self._nearest = []
        """For each of several readers: by source, hub and target."""
        for end, targets in enumerate(wanted, 1) if len(wanted) > 1 else ():
            from_hub = copies(hubs, targets, end) * np.not_equal.outer(hubs, targets)
            # What fusion saves is a negative cost, and the hub has taken it already.
            from_source = copies(sources, targets, end).clip(0)
            self._nearest.append(np.minimum(from_source[:, None], from_hub))

    def message(self, end: int) -> np.ndarray:
        """For each choice of that end: the least that this tensor and its other ends cost."""
        of_source, *of_readers = self.heard
        total = self._to_hub + of_source[:, None] if end else self._to_hub
        if not self._nearest:  # The one reader's copy is the hub.
            return total.min(0) if end else (total + of_readers[0]).min(1)
        for reader, (nearest, heard) in enumerate(zip(self._nearest, of_readers, strict=True), 1):
            if reader != end:
                total = total + (nearest + heard).min(2)
        return (total[:, :, None] + self._nearest[end - 1]).min((0, 1)) if end else total.min(1)


class _Network:
    """The ops and their junctions. An op's first choice is its present one."""

    def __init__(self, mover: Mover) -> None:
        problem = mover.problem
        self._choices = {
            node: list(dict.fromkeys((mover.assignment[node], *problem.choices(node))))
            for node in problem.graph.nodes
        }
        self._own_costs = {
            node: np.array([mover.of_op(node, choice) for choice in choices], float)
            for node, choices in self._choices.items()
        }
        self._open = [node for node, choices in self._choices.items() if len(choices) > 1]
        values = [value for value in problem.graph.values if value.readers]
        self._junctions = [_Junction(mover, value, self._choices) for value in values]
        self._links: dict[Node, list[tuple[_Junction, int]]] = defaultdict(list)
        for junction in self._junctions:
            for end, (node, _) in enumerate(junction.ends):
                self._links[node].append((junction, end))
        self._read_costs({value.tensor for value in values})

    def _read_costs(self, tensors: Iterable[Tensor]) -> None:
        reshards = {tensor: _tables(tensor.guess) for tensor in tensors}
        for junction in self._junctions:
            if junction.value.tensor in reshards:
                junction.read_costs(reshards[junction.value.tensor])

    def _messages(self, node: Node) -> list[np.ndarray]:
        return [junction.message(end) for junction, end in self._links[node]]

    def pass_messages(self) -> None:
        """Forwards and back. Each op tells each of its tensors what the others have told it."""
        for node in (*self._open, *reversed(self._open)):
            messages = self._messages(node)
            belief = sum(messages, self._own_costs[node])
            for (junction, end), message in zip(self._links[node], messages, strict=True):
                from_others = belief - message
                junction.heard[end] = from_others - from_others.min()

    def proposal(self) -> Assignment:
        """Each op takes what is best, given what the earlier ones took."""
        heard = [junction.heard.copy() for junction in self._junctions]
        assignment = {node: choices[0] for node, choices in self._choices.items()}
        for node in self._open:
            belief = sum(self._messages(node), self._own_costs[node])
            best = int(belief.argmin())
            assignment[node] = self._choices[node][best]
            only_that = np.where(np.arange(len(belief)) == best, 0, np.inf)
            for junction, end in self._links[node]:
                junction.heard[end] = only_that
        for junction, own in zip(self._junctions, heard, strict=True):
            junction.heard = own
        return assignment

    def plan(self, proposal: Assignment) -> bool:
        """Replaces the guesses for its reshards by exact costs. Returns whether there were any."""
        planned = set()
        for value in (junction.value for junction in self._junctions):
            plans_made = value.tensor.costs.plans_made
            value.cost(proposal)
            if value.tensor.costs.plans_made != plans_made:
                planned.add(value.tensor)
        self._read_costs(planned)
        return bool(planned)


def by_messages(mover: Mover) -> Assignment | None:
    """The best proposal at the mover's prices. None if the program is large, or sends little."""
    problem = mover.problem
    values = problem.graph.values
    if len(problem.graph.nodes) > tuning.MOST_OPS_FOR_MESSAGES or not can_list_choices(problem):
        return None
    if all(value.cost(mover.assignment) < tuning.NOTABLE_BYTES * BYTE for value in values):
        return None
    network = _Network(mover)
    proposals: list[Assignment] = []
    for _ in range(tuning.MESSAGE_ROUNDS):
        network.pass_messages()
        proposal = network.proposal()
        if not network.plan(proposal) and proposal in proposals:
            break
        proposals.append(proposal)
    return min(proposals, key=lambda own: replace(mover, assignment=own).cost(own, values))
