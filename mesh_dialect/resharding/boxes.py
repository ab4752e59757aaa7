"""Which boxes of a tensor each device needs, and who holds them."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from operator import itemgetter
from typing import NamedTuple

from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.sharding.tiles import held_runs

Runs = tuple[range, ...]
"""The global rows of a tile along one dimension. They lie end to end from the tile's start."""
Tile = tuple[Runs, ...]


class Box(NamedTuple):
    """Elements that go from one tile to another. A device may be its own sender."""

    sender: int
    receiver: int
    source: tuple[int, ...]
    """The first corner in the sender's tile."""
    target: tuple[int, ...]
    """The first corner in the receiver's tile."""
    shape: tuple[int, ...]


class Share(NamedTuple):
    """Replicas of one target tile, and the pieces that are sent to one of them for all."""

    replicas: Sequence[int]
    pieces: Sequence[Box]

    def elements_by_replica(self) -> Counter[int]:
        elements: Counter[int] = Counter()
        for piece in self.pieces:
            elements[piece.receiver] += prod(piece.shape)
        return elements


def tile_at(mesh: Mesh, sharding: Sharding, shape: Sequence[int], position: int) -> Tile:
    return tuple(
        held_runs(mesh, sharding.split_of(d), size, position) for d, size in enumerate(shape)
    )


class _Overlap(NamedTuple):
    held: Runs
    source: int
    target: int
    length: int


def _overlaps(held: Runs, wanted: Runs) -> Iterator[_Overlap]:
    i = j = source = target = 0
    while i < len(held) and j < len(wanted):
        old = held[i]
        new = wanted[j]
        first = max(old.start, new.start)
        stop = min(old.stop, new.stop)
        if first < stop:
            yield _Overlap(
                held, source + first - old.start, target + first - new.start, stop - first
            )
        if old.stop <= new.stop:
            i = i + 1
            source = source + len(old)
        else:
            j = j + 1
            target = target + len(new)


def shared_elements(held: Tile, wanted: Tile) -> int:
    sides = map(_overlaps, held, wanted)
    return prod(sum(overlap.length for overlap in side) for side in sides)


class _Rows:
    """The tiles of a sharding along one dimension, sorted so that a look-up skips most of them."""

    def __init__(self, tiles: Iterable[Runs]) -> None:
        self._tiles = list(dict.fromkeys(tiles))
        self._runs = sorted(
            (run.start, run.stop, number)
            for number, runs in enumerate(self._tiles)
            for run in runs
            if run
        )
        self._found: dict[Runs, list[_Overlap]] = {}

    def overlaps(self, wanted: Runs) -> list[_Overlap]:
        if wanted not in self._found:
            numbers = sorted({number for run in wanted for number in self._holders(run)})
            tiles = map(self._tiles.__getitem__, numbers)
            self._found[wanted] = [each for held in tiles for each in _overlaps(held, wanted)]
        return self._found[wanted]

    def count(self, wanted: Runs) -> int:
        """As many as there are `overlaps`, without listing them."""
        return sum(len(self._reached_by(run)) for run in wanted if run)

    def _holders(self, run: range) -> Iterator[int]:
        return (self._runs[i][2] for i in self._reached_by(run))

    def _reached_by(self, run: range) -> range:
        first = bisect_right(self._runs, run.start, key=itemgetter(1))
        return range(first, bisect_left(self._runs, run.stop, key=itemgetter(0)))


def _grid(tiles: Iterable[Tile]) -> list[_Rows]:
    return [_Rows(along) for along in zip(*tiles, strict=True)]


def count_boxes(held: Iterable[Tile], wanted: Iterable[Tile]) -> list[int]:
    """For each wanted tile, how many boxes `boxes_between` fills it with."""
    grid = _grid(held)
    return [prod(map(_Rows.count, grid, tile)) for tile in wanted]


def boxes_between(held: Mapping[int, Tile], wanted: Mapping[int, Tile]) -> Iterator[Box]:
    """Each element of each wanted tile, once. Both map devices to the tiles of a sharding.

    A device takes from its own tile what it can. Devices with equal tiles share the sending.
    """
    holders: dict[Tile, list[int]] = defaultdict(list)
    for device, tile in held.items():
        holders[tile].append(device)
    grid = _grid(holders)
    sent: Counter[int] = Counter()
    for receiver, tile in wanted.items():
        for sides in product(*map(_Rows.overlaps, grid, tile)):
            owner, source, target, shape = zip(*sides, strict=True) if sides else ((),) * 4
            sender = receiver
            if held.get(receiver) != owner:
                sender = min(holders[owner], key=lambda k: (sent[k], abs(k - receiver)))
                sent[sender] += prod(shape)
            yield Box(sender, receiver, source, target, shape)
