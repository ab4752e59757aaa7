"""The messages that take a tensor from the devices of one mesh to those of another.

A `Route` is data. The solver and the report price it, and every back end sends its boxes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle, pairwise
from math import gcd, prod
from typing import NamedTuple

from mesh_dialect.machine.machine import Machine
from mesh_dialect.machine.network import Link
from mesh_dialect.resharding.boxes import Box, Tile, boxes_between, tile_at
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
    relay: tuple[Box, ...]
    """Afterwards, between the target tiles of replicas."""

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
        for box in self.relay:
            routes[box.sender].relay.sent.append(box)
            routes[box.receiver].relay.received.append(box)
        return routes

    def bytes_by_device(self, element_bytes: int) -> dict[int, int]:
        """What each device of either mesh sends."""
        return {
            device: element_bytes * sum(prod(b.shape) for b in own.crossing.sent + own.relay.sent)
            for device, own in self.by_device.items()
        }

    def seconds(self, element_bytes: int, machine: Machine | None = None) -> float | None:
        """None without a machine, unless a mesh gives bandwidths; then the slowest is taken."""
        if machine is not None:
            return sum(
                _seconds(boxes, element_bytes, lambda box: _link_between(machine, box))
                for boxes in (self.crossing, self.relay)
            )
        if (between := _slowest_link(self.source, self.target)) is None:
            return None
        within = _slowest_link(self.target) or between
        crossing = _seconds(self.crossing, element_bytes, lambda _: between)
        return crossing + _seconds(self.relay, element_bytes, lambda _: within)


def _slowest_link(*meshes: Mesh) -> Link | None:
    bandwidths = [each for mesh in meshes for each in mesh.bandwidths or ()]
    latencies = [each for mesh in meshes for each in mesh.latencies or ()]
    return Link(min(bandwidths), max(latencies, default=0.0)) if bandwidths else None


def _link_between(machine: Machine, box: Box) -> Link:
    """That of the nearest level which joins the two devices."""
    joining = (
        level
        for level in machine.links
        if not level.devices or box.sender // level.devices == box.receiver // level.devices
    )
    level = next(joining, machine.links[-1])
    return Link(level.bandwidth, machine.kernel_latency + level.latency)


def _seconds(boxes: Iterable[Box], element_bytes: int, link_of: Callable[[Box], Link]) -> float:
    """A device sends and receives at once, but its messages in one direction take turns."""
    sending: dict[int, float] = defaultdict(float)
    receiving: dict[int, float] = defaultdict(float)
    latency = 0.0
    for box in boxes:
        link = link_of(box)
        seconds = prod(box.shape) * element_bytes / link.bandwidth
        sending[box.sender] += seconds
        receiving[box.receiver] += seconds
        latency = max(latency, link.latency)
    return latency + max((*sending.values(), *receiving.values()), default=0.0)


def _tiles(mesh: Mesh, sharding: Sharding, shape: Sequence[int]) -> dict[int, Tile]:
    return {d: tile_at(mesh, sharding, shape, position) for position, d in enumerate(mesh.devices)}


def _replicas(tiles: Mapping[int, Tile]) -> dict[Tile, list[int]]:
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


def _relayed(held: dict[int, Tile], wanted: dict[int, Tile]) -> tuple[list[Box], list[Box]]:
    """Boxes from source tiles, and boxes that the replicas of a target tile pass on."""
    holders, groups = _replicas(held), _replicas(wanted)
    needed: dict[int, list[Box]] = defaultdict(list)
    for box in boxes_between(held, {group[0]: tile for tile, group in groups.items()}):
        needed[box.receiver].append(box)
    first: list[Box] = []
    relay: list[Box] = []
    sent: Counter[int] = Counter()

    def send(box: Box, senders: Sequence[int], receiver: int) -> None:
        sender = min(senders, key=lambda device: (sent[device], abs(device - receiver)))
        sent[sender] += prod(box.shape)
        first.append(box._replace(sender=sender, receiver=receiver))

    for group in groups.values():
        missing = []
        for box in needed[group[0]]:
            owners = [device for device in group if held.get(device) == held[box.sender]]
            if not owners:
                missing.append(box)
                continue
            first += (box._replace(sender=device, receiver=device) for device in owners)
            for device in (device for device in group if device not in owners):
                send(box, owners, device)
        # The fewest pieces that give every replica the same number.
        count, turns = len(group) // gcd(len(missing), len(group)), cycle(group)
        for piece in (piece for box in missing for piece in _pieces(box, count)):
            send(piece, holders[held[piece.sender]], receiver := next(turns))
            passed_on = piece._replace(sender=receiver, source=piece.target)
            relay += (passed_on._replace(receiver=other) for other in group if other != receiver)
    return first, relay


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
    held, wanted = _tiles(source_mesh, source, shape), _tiles(target_mesh, target, shape)
    first, relay = (list(boxes_between(held, wanted)), []) if direct else _relayed(held, wanted)
    kept = tuple(box for box in first if box.sender == box.receiver)
    crossing = tuple(box for box in first if box.sender != box.receiver)
    return Route(source_mesh, target_mesh, kept, crossing, tuple(relay))
