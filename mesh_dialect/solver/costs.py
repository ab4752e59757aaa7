"""What the solver pays: integers in which bytes come first, then collectives, then any change."""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from itertools import takewhile
from math import prod
from operator import eq
from typing import NamedTuple

from mesh_dialect.cost.buffers import collective_scratch
from mesh_dialect.cost.links import seconds_taken
from mesh_dialect.cost.listing import Extent
from mesh_dialect.ir.manual import free_mesh
from mesh_dialect.ir.types import known_product
from mesh_dialect.machine.network import NOMINAL_AXIS
from mesh_dialect.resharding.planner import ESTIMATE_BUDGET, plan
from mesh_dialect.resharding.space import Request
from mesh_dialect.resharding.terrain import NOMINAL_DIMENSION
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh, Shape
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import REPLICATED, Sharding, merge_axes
from mesh_dialect.sharding.tiles import ceil_div, local_shape
from mesh_dialect.solver.options import Options

LOCAL_STEP = 1
COLLECTIVE = 1 << 12
BYTE = 1 << 28

ShardingId = int
Route = tuple[tuple[ShardingId, ShardingId], ...]
"""(from, to) for each copy of a value, in an order in which they can be made."""


class _Change(NamedTuple):
    """What any reshard between two shardings has to do."""

    terms: int
    """The partial sums that meet in each element."""
    axes: Axes
    """Those along which data moves."""
    is_disjoint: bool
    """Some device holds nothing of its new tile."""


class CostModel:
    """Numbers the shardings on one mesh, and prices traffic on it."""

    def __init__(self, mesh: Mesh, options: Options) -> None:
        self.mesh = mesh
        self.options = options
        self.machine = options.machine
        self.portable = options.portable
        self.budget = 0 if options.is_rough else ESTIMATE_BUDGET
        self.shardings: list[Sharding] = []
        self._ids: dict[Sharding, ShardingId] = {}
        self._tensors: dict[tuple[Shape, int, tuple[int, ...]], Tensor] = {}
        self.replicated = self.id_of(REPLICATED)
        self.plans_made = 0
        """How often the planner was asked. Each time, a guess may have become exact."""
        self.guesses_raised = 0
        """How often its answer was not the guess."""
        self.parts = cache(self._parts)
        self.change = cache(self._change)
        self.sharding = cache(self._sharding)

    def _sharding(self, split: tuple[Axes, ...], partial: Axes, kind: Reduction) -> Sharding:
        return Sharding(split, merge_axes(self.mesh, sorted(partial)), kind)

    def id_of(self, sharding: Sharding) -> ShardingId:
        if (number := self._ids.get(sharding)) is None:
            number = self._ids[sharding] = len(self.shardings)
            self.shardings.append(sharding)
        return number

    def tensor(self, shape: Shape, element_bytes: int, manual: tuple[int, ...] = ()) -> "Tensor":
        key = shape, element_bytes, manual
        if key not in self._tensors:
            self._tensors[key] = Tensor(self, *key)
        return self._tensors[key]

    def _parts(self, axes: Axes) -> int:
        return prod(self.mesh.axis_size(a) or NOMINAL_AXIS for a in axes if not a.is_unsplit)

    def _change(self, source: ShardingId, target: ShardingId) -> _Change:
        old = self.shardings[source]
        new = self.shardings[target]
        reduced = tuple(a for a in old.partial if not any(map(a.clashes_with, new.partial)))
        leaving = []
        is_disjoint = False
        for d, axes in enumerate(old.split):
            kept = sum(takewhile(bool, map(eq, axes, new.split_of(d))))
            leaving += (a for a in axes[kept:] if not any(map(a.clashes_with, new.partial)))
            ends = axes[kept : kept + 1] + new.split_of(d)[kept : kept + 1]
            is_disjoint |= len({axis.number for axis in ends if not axis.is_unsplit}) == 2
        return _Change(self.parts(reduced), tuple(sorted((*reduced, *leaving))), is_disjoint)

    def of(self, sent: Fraction | float, collectives: int, seconds: float | None) -> int:
        amount = round(sent * BYTE) if seconds is None else self.of_seconds(seconds)
        return amount + collectives * COLLECTIVE

    def of_seconds(self, seconds: float) -> int:
        """Time counts as the bytes that the memory, or else the fastest axis, would carry in it."""
        speeds = [self.machine.memory_bandwidth] if self.machine else self.mesh.bandwidths
        return round(seconds * max(speeds or ()) * BYTE)

    def of_collective(self, sent: Fraction | float, axes: Axes, name: str = "all_reduce") -> int:
        seconds = seconds_taken(self.mesh, axes, sent, self.machine, name)
        return self.of(sent, int(sent > 0), seconds)


class Tensor:
    """A shape and an element size, with the cost of resharding it."""

    def __init__(
        self, costs: CostModel, shape: Shape, element_bytes: int, manual: tuple[int, ...]
    ) -> None:
        self.costs = costs
        self.shape = shape
        self.element_bytes = element_bytes
        self.manual = manual
        """The mesh axes along which devices hold unrelated values, so that nothing may use them."""
        self.planned: dict[tuple[ShardingId, ShardingId], int] = {}
        """The costs for which the planner has been asked."""
        self._sending: set[tuple[ShardingId, ShardingId]] = set()
        self.tile = cache(self._tile)
        self.tile_bytes = cache(self._tile_bytes)
        self.extent = cache(self._extent)
        self.cost = cache(self._cost)
        self.route = cache(self._route)
        self.scratch_bytes = cache(self._scratch_bytes)
        self.guess = cache(self._guess)
        self.guess_route = cache(self._guess_route)
        self._least_costs: dict[tuple[ShardingId, ShardingId], int] = {}

    def _tile(self, sharding: ShardingId) -> tuple[int, ...]:
        """With nominal sizes for any `?`."""
        tile = [NOMINAL_DIMENSION if size is None else size for size in self.shape]
        for d, axes in enumerate(self.costs.shardings[sharding].split[: len(tile)]):
            tile[d] = ceil_div(tile[d], self.costs.parts(axes))
        return tuple(tile)

    def _tile_bytes(self, sharding: ShardingId) -> int:
        return prod(self.tile(sharding)) * self.element_bytes

    def _extent(self, sharding: ShardingId) -> Extent:
        """As the report counts a tile, with 1 for any `?`."""
        tile = local_shape(self.costs.mesh, self.costs.shardings[sharding], self.shape)
        return Extent(known_product(tile) * self.element_bytes, not tile)

    def request(self, source: ShardingId, target: ShardingId) -> Request:
        costs = self.costs
        return Request(
            free_mesh(costs.mesh, self.manual),
            costs.shardings[source],
            costs.shardings[target],
            self.shape,
            self.element_bytes,
            costs.portable,
            costs.options.bound_memory,
            costs.machine,
            costs.options.exchange,
        )

    def sends(self, source: ShardingId, target: ShardingId) -> bool:
        """Whether that reshard takes a collective."""
        self.cost(source, target)
        return (source, target) in self._sending

    def _cost(self, source: ShardingId, target: ShardingId) -> int:
        if source == target:
            return 0
        found = plan(self.request(source, target), self.costs.budget)
        cost = self.costs.of(found.bytes_sent, found.collectives, found.seconds) + LOCAL_STEP
        if found.collectives:
            self._sending.add((source, target))
        else:
            cost += self._copying_cost(target)
        self.costs.plans_made += 1
        self.planned[source, target] = cost
        if self._least_costs.get((source, target), cost) != cost:
            self.costs.guesses_raised += 1
            self.guess.cache_clear()
            self.guess_route.cache_clear()
        return cost

    def _copying_cost(self, target: ShardingId) -> int:
        """On a machine, cutting a tile out reads and writes it."""
        return 2 * self.tile_bytes(target) * BYTE if self.costs.machine else 0

    def _guess(self, source: ShardingId, target: ShardingId) -> int:
        """`cost` if that is known, or else an optimistic figure that spares asking the planner."""
        if source == target:
            return 0
        ends = source, target
        if ends not in self.planned and ends not in self._least_costs:
            self._least_costs[ends] = self._least_cost(source, target) + LOCAL_STEP
        return self.planned.get(ends) or self._least_costs[ends]

    def _least_cost(self, source: ShardingId, target: ShardingId) -> int:
        """Of one collective that moves only what devices lack, over the links of all its axes."""
        costs = self.costs
        tile = self.tile_bytes(target)
        terms, axes, is_disjoint = costs.change(source, target)
        if costs.shardings[target].partial:
            return 0
        if not axes:
            return self._copying_cost(target)
        if terms > 1:  # An element's terms must meet, and then reach each device that wants it.
            devices = costs.parts(tuple(map(Axis, range(costs.mesh.rank))))
            sent = tile + (terms - 2) * self.tile_bytes(costs.replicated) / devices
        else:
            held = prod(map(min, self.tile(source), self.tile(target))) * self.element_bytes
            sent = tile if is_disjoint else tile - held
        return costs.of_collective(sent, axes)

    def _scratch_bytes(self, source: ShardingId, target: ShardingId) -> int:
        """What a reshard holds at its fullest, beyond its operand and its result."""
        most = 0
        held = 0
        operand = self.tile_bytes(source)
        for step in plan(self.request(source, target), self.costs.budget).steps:
            if step.collectives:
                result = known_product(step.tile) * self.element_bytes
                dimension = max((d for d, _ in (*step.cuts, *step.joins)), default=0)
                copied = collective_scratch(step.name, dimension, operand, result)
                most = max(most, held + result + copied)
                held = result
            operand = known_product(step.tile) * self.element_bytes
        return max(most - self.tile_bytes(target), 0)

    def _route(self, source: ShardingId, targets: frozenset[ShardingId]) -> tuple[int, Route]:
        """Each target is made once, from whichever copy so far is nearest."""
        return _cheapest_route(source, targets, self.cost)

    def _guess_route(self, source: ShardingId, targets: frozenset[ShardingId]) -> int:
        return _cheapest_route(source, targets, self.guess)[0]


def _cheapest_route(
    source: ShardingId,
    targets: frozenset[ShardingId],
    cost: Callable[[ShardingId, ShardingId], int],
) -> tuple[int, Route]:
    """The costliest copy comes first, since others can often be cut from it."""
    if len(targets) == 1 and source not in targets:
        (target,) = targets
        return cost(source, target), ((source, target),)
    copies = [source]
    route = []
    for target in sorted(targets - {source}, key=lambda own: (-cost(source, own), own)):
        route.append((min(copies, key=lambda copy: cost(copy, target)), target))
        copies.append(target)
    return sum(cost(*step) for step in route), tuple(route)
