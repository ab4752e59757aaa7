"""What the solver pays: integers in which bytes come first, then collectives, then any change."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import permutations

from mesh_dialect.resharding.cost import seconds_taken
from mesh_dialect.resharding.planner import ESTIMATE_BUDGET, plan
from mesh_dialect.resharding.space import Request
from mesh_dialect.sharding.mesh import Axes, Mesh, Shape
from mesh_dialect.sharding.sharding import REPLICATED, Sharding

LOCAL_STEP = 1
COLLECTIVE = 1 << 12
BYTE = 1 << 28
HELD_BYTE = BYTE >> 10
"""For each byte by which an op's tile outgrows the first solution's.

It keeps sequence parallelism from turning into all_reduces that send just as much.
"""
_MOST_TARGETS_TO_ORDER = 3

ShardingId = int
Route = tuple[tuple[ShardingId, ShardingId], ...]
"""(from, to) for each copy of a value, in an order in which they can be made."""


class Prices:
    """Numbers the shardings on one mesh, and prices traffic on it."""

    def __init__(self, mesh: Mesh, portable: bool) -> None:
        self.mesh, self.portable = mesh, portable
        self.shardings: list[Sharding] = []
        self._ids: dict[Sharding, ShardingId] = {}
        self._tensors: dict[tuple[Shape, int], Tensor] = {}
        self.replicated = self.id_of(REPLICATED)

    def id_of(self, sharding: Sharding) -> ShardingId:
        if sharding not in self._ids:
            self._ids[sharding] = len(self.shardings)
            self.shardings.append(sharding)
        return self._ids[sharding]

    def tensor(self, shape: Shape, element_bytes: int) -> "Tensor":
        key = shape, element_bytes
        if key not in self._tensors:
            self._tensors[key] = Tensor(self, shape, element_bytes)
        return self._tensors[key]

    def of(self, sent: Fraction, collectives: int, seconds: float | None) -> int:
        """Time counts as the bytes that the fastest axis would carry in it."""
        amount = sent if seconds is None else seconds * max(self.mesh.bandwidths or ())
        return round(amount * BYTE) + collectives * COLLECTIVE

    def of_collective(self, sent: Fraction, axes: Axes) -> int:
        seconds = seconds_taken(self.mesh, (axis.number for axis in axes), sent)
        return self.of(sent, int(sent > 0), seconds)


class Tensor:
    """A shape and an element size, with the cost of resharding it."""

    def __init__(self, prices: Prices, shape: Shape, element_bytes: int) -> None:
        self.prices, self.shape, self.element_bytes = prices, shape, element_bytes
        self._costs: dict[tuple[ShardingId, ShardingId], int] = {}
        self._routes: dict[tuple[ShardingId, frozenset[ShardingId]], tuple[int, Route]] = {}

    def request(self, source: ShardingId, target: ShardingId, bounded: bool = False) -> Request:
        prices = self.prices
        ends = prices.shardings[source], prices.shardings[target]
        return Request(prices.mesh, *ends, self.shape, self.element_bytes, prices.portable, bounded)

    def cost(self, source: ShardingId, target: ShardingId) -> int:
        if source == target:
            return 0
        if (cost := self._costs.get((source, target))) is None:
            found = plan(self.request(source, target), ESTIMATE_BUDGET)
            cost = self.prices.of(found.bytes_sent, found.collectives, found.seconds) + LOCAL_STEP
            self._costs[source, target] = cost
        return cost

    def route(self, source: ShardingId, targets: frozenset[ShardingId]) -> tuple[int, Route]:
        """Each target is made once, from whichever copy so far is nearest."""
        if (known := self._routes.get((source, targets))) is None:
            others = sorted(targets - {source}, key=lambda t: (-self.cost(source, t), t))
            orders = permutations(others) if len(others) <= _MOST_TARGETS_TO_ORDER else [others]
            known = min((self._in_order(source, order) for order in orders), key=lambda r: r[0])
            self._routes[source, targets] = known
        return known

    def _in_order(self, source: ShardingId, order: Sequence[ShardingId]) -> tuple[int, Route]:
        copies, route = [source], []
        for target in order:
            route.append((min(copies, key=lambda copy: self.cost(copy, target)), target))
            copies.append(target)
        return sum(self.cost(*step) for step in route), tuple(route)
