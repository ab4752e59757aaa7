"""The messages that take a tensor from the devices of one mesh to those of another.

A `Route` is data. The solver and the report price it, and every back end sends its boxes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from heapq import heapreplace
from itertools import cycle, pairwise, product
from math import gcd, prod
from typing import NamedTuple

from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.boxes import Box, Share, Tile, boxes_between, tile_at
from mesh_dialect.resharding.traffic import seconds_of
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding


class Messages(NamedTuple):
    """One device's ends of some boxes. A sender and a receiver list theirs in the same order."""

    sent: list[Box]
    received: list[Box]


class DeviceRoute(NamedTuple):
    kept: list[Box]
    crossing: Messages
    relay: Messages


@dataclass(frozen=True, eq=False)
class Route:
    """Together, the boxes fill each target tile once. Devices go by their global ids."""

    source: Mesh
    target: Mesh
    kept: tuple[Box, ...]
    """What a device copies from its own source tile."""
    crossing: tuple[Box, ...]
    """From source tiles to target tiles."""
    relay: tuple[Share, ...]
    """Afterwards, between the target tiles of replicas."""

    @cached_property
    def relay_boxes(self) -> tuple[Box, ...]:
        """As many as the square of the replicas, so no price needs them."""
        return tuple(
            Box(piece.receiver, other, piece.target, piece.target, piece.shape)
            for replicas, pieces in self.relay
            for piece in pieces
            for other in replicas
            if other != piece.receiver
        )

    @cached_property
    def messages(self) -> int:
        relayed = (len(pieces) * (len(replicas) - 1) for replicas, pieces in self.relay)
        return len(self.crossing) + sum(relayed)

    @cached_property
    def by_device(self) -> dict[int, DeviceRoute]:
        routes = {
            device: DeviceRoute([], Messages([], []), Messages([], []))
            for device in (*self.source.devices, *self.target.devices)
        }
        for box in self.kept:
            routes[box.receiver].kept.append(box)
        for box in self.crossing:
            routes[box.sender].crossing.sent.append(box)
            routes[box.receiver].crossing.received.append(box)
        for box in self.relay_boxes:
            routes[box.sender].relay.sent.append(box)
            routes[box.receiver].relay.received.append(box)
        return routes

    def bytes_by_device(self, element_bytes: int) -> dict[int, int]:
        """What each device of either mesh sends."""
        sent = dict.fromkeys((*self.source.devices, *self.target.devices), 0)
        for box in self.crossing:
            sent[box.sender] += prod(box.shape) * element_bytes
        for share in self.relay:
            for device, elements in share.elements_by_replica().items():
                sent[device] += elements * element_bytes * (len(share.replicas) - 1)
        return sent

    def seconds(self, element_bytes: int, machine: Machine | None = None) -> float | None:
        """None without a machine, unless a mesh gives bandwidths; then the slowest is taken."""
        meshes = self.source, self.target
        return seconds_of(self.crossing, self.relay, meshes, element_bytes, machine)


def tiles_by_device(mesh: Mesh, sharding: Sharding, shape: Sequence[int]) -> dict[int, Tile]:
    return {d: tile_at(mesh, sharding, shape, position) for position, d in enumerate(mesh.devices)}


def replicas_by_tile(tiles: Mapping[int, Tile]) -> dict[Tile, list[int]]:
    groups: dict[Tile, list[int]] = defaultdict(list)
    for device, tile in tiles.items():
        groups[tile].append(device)
    return groups


def _pieces(box: Box, count: int) -> Iterator[Box]:
    """At most `count`, cut along the most major dimension that will do, to stay contiguous."""
    if count == 1 or not box.shape:
        yield box
        return
    even = (d for d, size in enumerate(box.shape) if size % count == 0)
    d = next(even, box.shape.index(max(box.shape)))

    def changed(entries: tuple[int, ...], by: int) -> tuple[int, ...]:
        return (*entries[:d], entries[d] + by, *entries[d + 1 :])

    for start, stop in pairwise(sorted({box.shape[d] * k // count for k in range(count + 1)})):
        yield box._replace(
            source=changed(box.source, start),
            target=changed(box.target, start),
            shape=changed(box.shape, stop - start - box.shape[d]),
        )


class _Senders:
    """Devices with equal tiles. The one that has sent the least takes the next box."""

    def __init__(self, devices: Iterable[int]) -> None:
        self._loads = sorted((0, device) for device in devices)

    def send(self, box: Box, receiver: int) -> Box:
        load, sender = self._loads[0]
        heapreplace(self._loads, (load + prod(box.shape), sender))
        return box._replace(sender=sender, receiver=receiver)


def _relayed(held: dict[int, Tile], wanted: dict[int, Tile]) -> tuple[list[Box], list[Share]]:
    """Boxes from source tiles, and those of them that replicas pass on."""
    holders = replicas_by_tile(held)
    groups = replicas_by_tile(wanted)
    # The first holder of a source tile stands for all, and so does the first of some replicas.
    first_holder = {device: devices[0] for devices in holders.values() for device in devices}
    senders = {devices[0]: _Senders(devices) for devices in holders.values()}
    needed: dict[int, list[Box]] = defaultdict(list)
    leaders = {group[0]: tile for tile, group in groups.items()}
    for box in boxes_between({device: held[device] for device in senders}, leaders):
        needed[box.receiver].append(box)
    boxes: list[Box] = []
    shares: list[Share] = []

    def spread(wanted: list[Box], senders: Mapping[int, _Senders], replicas: list[int]) -> None:
        # The fewest pieces that give every replica the same number.
        count = len(replicas) // gcd(len(wanted), len(replicas))
        turns = cycle(replicas)
        pieces = (piece for box in wanted for piece in _pieces(box, count))
        boxes.extend(sent := [senders[p.sender].send(p, next(turns)) for p in pieces])
        if sent and len(replicas) > 1:
            shares.append(Share(replicas, sent))

    for group in groups.values():
        sources = {box.sender for box in needed[group[0]]}
        owners: dict[int, list[int]] = defaultdict(list)
        others = []
        for device in group:
            source = first_holder.get(device, -1)
            (owners[source] if source in sources else others).append(device)
        near = {source: _Senders(devices) for source, devices in owners.items()}
        at_hand = [box for box in needed[group[0]] if box.sender in owners]
        for box, (source, devices) in product(at_hand, owners.items()):
            if source == box.sender:
                boxes += (box._replace(sender=device, receiver=device) for device in devices)
            else:
                boxes += (near[box.sender].send(box, device) for device in devices)
        if others:
            spread(at_hand, near, others)
        spread([box for box in needed[group[0]] if box.sender not in owners], senders, group)
    return boxes, shares


@lru_cache(maxsize=1024)
def plan_route(
    source_mesh: Mesh,
    source: Sharding,
    target_mesh: Mesh,
    target: Sharding,
    shape: tuple[int, ...],
    direct: bool = False,
) -> Route:
    """Between shardings that are not partial.

    An element crosses to one replica of its target tile, which relays it to the others, and it does
    not cross at all if one of them holds it. With `direct`, each replica is sent its own copy.
    """
    held = tiles_by_device(source_mesh, source, shape)
    wanted = tiles_by_device(target_mesh, target, shape)
    first, shares = (list(boxes_between(held, wanted)), []) if direct else _relayed(held, wanted)
    kept = tuple(box for box in first if box.sender == box.receiver)
    crossing = tuple(box for box in first if box.sender != box.receiver)
    return Route(source_mesh, target_mesh, kept, crossing, tuple(shares))
