"""Which boxes of a tensor each device needs, and who holds them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod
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
        old, new = held[i], wanted[j]
        first, stop = max(old.start, new.start), min(old.stop, new.stop)
        if first < stop:
            yield _Overlap(
                held, source + first - old.start, target + first - new.start, stop - first
            )
        if old.stop <= new.stop:
            i, source = i + 1, source + len(old)
        else:
            j, target = j + 1, target + len(new)


def boxes_between(held: Mapping[int, Tile], wanted: Mapping[int, Tile]) -> Iterator[Box]:
    """Each element of each wanted tile, once. Both map devices to the tiles of a sharding.

    A device takes from its own tile what it can. Devices with equal tiles share the sending.
    """
    holders: dict[Tile, list[int]] = defaultdict(list)
    for device, tile in held.items():
        holders[tile].append(device)
    grid = [list(dict.fromkeys(along)) for along in zip(*holders, strict=True)]
    sent: Counter[int] = Counter()

    @cache
    def overlaps(d: int, runs: Runs) -> list[_Overlap]:
        return [overlap for own in grid[d] for overlap in _overlaps(own, runs)]

    for receiver, tile in wanted.items():
        for sides in product(*(overlaps(d, runs) for d, runs in enumerate(tile))):
            owner, source, target, shape = zip(*sides, strict=True) if sides else ((),) * 4
            sender = receiver
            if held.get(receiver) != owner:
                sender = min(holders[owner], key=lambda k: (sent[k], abs(k - receiver)))
                sent[sender] += prod(shape)
            yield Box(sender, receiver, source, target, shape)
