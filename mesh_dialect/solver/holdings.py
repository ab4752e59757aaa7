"""What moves pay for memory: how long each tensor is held, and the price of a byte at each step."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from mesh_dialect.analysis.donation import kept_copies
from mesh_dialect.solver.costs import ShardingId
from mesh_dialect.solver.graph import Assignment, Reader, Value


class Holding(NamedTuple):
    """Bytes that are held from one step to another."""

    size: int
    first: int
    last: int


class Drop(NamedTuple):
    """The option to let go of a gathered copy for a while, and to gather it again."""

    cost: int
    freed: list[Holding]


class Footprint(NamedTuple):
    holdings: list[Holding]
    drops: list[Drop]


_NOTHING = Footprint([], [])


class MemoryPrice:
    """What it costs to hold a byte during each step: the multipliers of the bound on memory."""

    def __init__(self, by_step: Sequence[int] = ()) -> None:
        self._until = [0, *accumulate(by_step)]
        self.of_waiting = cache(self._of_waiting)
        self._of_readers = cache(self._of_footprint_for)
        self._of_sole_reader = cache(self._sent_and_held)

    def __bool__(self) -> bool:
        return self._until[-1] > 0

    def of(self, holdings: Iterable[Holding]) -> int:
        until = self._until
        total = 0
        for size, first, last in holdings:
            if first <= last:
                total += size * (until[last + 1] - until[first])
        return total

    def of_footprint(self, footprint: Footprint) -> int:
        """With each copy dropped wherever that pays."""
        total = self.of(footprint.holdings)
        for cost, freed in footprint.drops:
            total -= max(self.of(freed) - cost, 0)
        return total

    def _of_waiting(self, value: Value, source: ShardingId) -> int:
        return value.count * self.of(_waiting_source(value, source))

    def of_holding(
        self, value: Value, source: ShardingId, target: ShardingId, readers: Sequence[Reader]
    ) -> int:
        """What `readers` add to the waiting source. It asks the planner nothing new."""
        exact = (source, target) in value.tensor.planned
        return self._of_readers(value, source, target, exact, *readers)

    def with_reshard(self, value: Value, source: ShardingId, target: ShardingId) -> int:
        """All that a tensor with one reader costs. It asks the planner nothing new."""
        return self._of_sole_reader(value, source, target, (source, target) in value.tensor.planned)

    def _sent_and_held(
        self, value: Value, source: ShardingId, target: ShardingId, exact: bool
    ) -> int:
        sent = value.count * value.place.trips * value.tensor.guess(source, target)
        held = self._of_footprint_for(value, source, target, exact, *value.readers)
        return sent + held + self.of_waiting(value, source)

    def _of_footprint_for(
        self, value: Value, source: ShardingId, target: ShardingId, exact: bool, *readers: Reader
    ) -> int:
        key = source, target, exact, readers
        if (footprint := value.footprints.get(key)) is None:
            footprint = _footprint_for(value, source, target, readers, exact)
            value.footprints[key] = footprint
        return value.count * self.of_footprint(footprint)


def copy_footprint(
    value: Value,
    source: ShardingId,
    target: ShardingId,
    readers: Sequence[Reader],
    exact: bool = True,
) -> Footprint:
    """Of the copy that serves `readers`. A partial value is reduced at once, others when needed."""
    tensor = value.tensor
    is_partial = value.tensor.costs.shardings[source].partial
    size = tensor.tile_bytes(target)
    last = max([reader.held.last for reader in readers])
    made = min(value.born + 1, readers[0].held.first) if is_partial else readers[0].held.first
    scratch = Holding(tensor.scratch_bytes(source, target) if exact else 0, made, made)
    footprint = Footprint([Holding(size, made, last), scratch], [])
    # Gathering again needs the source, which an argument or an alias has anyway.
    saving = size - tensor.tile_bytes(source) * (not value.is_alias and not value.kept_until)
    if is_partial or size <= tensor.tile_bytes(source):
        return footprint
    each = (tensor.cost if exact else tensor.guess)(source, target)
    reached = readers[0].held.first
    for (first, last), group in groupby(readers, lambda r: (r.held.first, r.held.last)):
        if first > reached + 1:
            freed = Holding(saving, reached + 1, first - 1)
            footprint.drops.append(Drop(each * value.place.trips, [freed]))
        reached = max(reached, last)
        inside = {r.time: r.place.trips for r in group if r.place.loops != value.place.loops}
        if inside:  # It can be gathered in each trip, for each use.
            between = pairwise([first - 1, *inside, last + 2])
            spans = [Holding(saving, before + 1, after - 2) for before, after in between]
            footprint.drops.append(Drop(each * (sum(inside.values()) - value.place.trips), spans))
    return footprint


def source_holding(value: Value, source: ShardingId, last: int) -> list[Holding]:
    size = 0 if value.is_alias else value.tensor.tile_bytes(source)
    holdings = [Holding(size, value.born, max(last, value.kept_until))]
    if not value.born and (copies := kept_copies(value.ssa)):
        last_read = max((reader.held.last for reader in value.readers), default=0)
        holdings.append(Holding(size * copies, 0, last_read))
    if value.in_flight:
        loop = value.place.loops[-1]
        holdings.append(Holding(size * value.in_flight, loop.first, loop.last))
    return holdings


def footprint_of(value: Value, assignment: Assignment) -> Footprint:
    source = value.source(assignment)
    needed_until = value.born
    by_target: dict[ShardingId, list[Reader]] = {}
    for reader in value.readers:
        if (target := assignment[reader.node].ids[reader.port]) != source:
            by_target.setdefault(target, []).append(reader)
        elif reader.held.last > needed_until:
            needed_until = reader.held.last
    if value.is_fused and not by_target and not value.rearranged_by:
        return _NOTHING
    footprint = Footprint([], [])
    for target, readers in by_target.items():
        holdings, drops = copy_footprint(value, source, target, readers)
        footprint.holdings.extend(holdings)
        footprint.drops.extend(drops)
        needed_until = max(needed_until, holdings[0].first)
    for reader in value.rearranged_by:
        size = value.tensor.tile_bytes(assignment[reader.node].ids[reader.port])
        footprint.holdings.append(Holding(size, reader.time, reader.time))
    if by_target or not value.is_fused:
        footprint.holdings.extend(source_holding(value, source, needed_until))
    return footprint


def _waiting_source(value: Value, source: ShardingId) -> list[Holding]:
    """What the source holds whichever shardings are read: it waits for its first reader."""
    waits = value.readers and not value.tensor.costs.shardings[source].partial
    return source_holding(value, source, value.readers[0].held.first if waits else value.born)


def _footprint_for(
    value: Value, source: ShardingId, target: ShardingId, readers: Sequence[Reader], exact: bool
) -> Footprint:
    if source != target:
        footprint = copy_footprint(value, source, target, readers, exact)
    else:
        last = max([reader.held.last for reader in readers])
        held = [] if value.is_fused else source_holding(value, source, last)
        held += [Holding(-size, *span) for size, *span in _waiting_source(value, source)]
        footprint = Footprint(held, [])
    for reader in value.rearranged_by:
        if reader in readers:
            size = value.tensor.tile_bytes(target)
            footprint.holdings.append(Holding(size, reader.time, reader.time))
    return footprint
