"""How long the messages of a route take.

A device sends and receives at once, but its messages in one direction take turns.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from mesh_dialect.machine.machine import Machine
from mesh_dialect.machine.network import Link
from mesh_dialect.resharding.boxes import Box, Share
from mesh_dialect.sharding.mesh import Mesh


class _Level(NamedTuple):
    devices: int | None
    """So many consecutive ids make a domain. None takes in all."""
    link: Link

    def domain(self, device: int) -> int:
        return device // self.devices if self.devices else 0


def _levels_of(machine: Machine) -> list[_Level]:
    """From the nearest devices outwards. The last joins all."""
    return [
        _Level(
            None if level is machine.links[-1] else level.devices,
            Link(level.bandwidth * level.send_share, machine.kernel_latency + level.latency),
        )
        for level in machine.links
    ]


def link_between(machine: Machine, sender: int, receiver: int) -> Link:
    """The nearest level that joins the two devices."""
    levels = _levels_of(machine)
    return next(own.link for own in levels if own.domain(sender) == own.domain(receiver))


def _slowest_link(*meshes: Mesh) -> list[_Level]:
    bandwidths = [each for mesh in meshes for each in mesh.bandwidths or ()]
    latency = max((each for mesh in meshes for each in mesh.latencies or ()), default=0.0)
    return [_Level(None, Link(min(bandwidths), latency))] if bandwidths else []


class _Traffic:
    """For how long each device sends and receives, in messages that all start together."""

    def __init__(self, element_bytes: int) -> None:
        self._element_bytes = element_bytes
        self._latency = 0.0
        self._sending: dict[int, float] = defaultdict(float)
        self._receiving: dict[int, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        return self._latency + max((*self._sending.values(), *self._receiving.values()), default=0)

    def _add(self, device: int, sent: int, received: int, link: Link) -> None:
        self._sending[device] += sent * self._element_bytes / link.bandwidth
        self._receiving[device] += received * self._element_bytes / link.bandwidth
        if received:
            self._latency = max(self._latency, link.latency)

    def add_box(self, box: Box, levels: Sequence[_Level]) -> None:
        link = next(o.link for o in levels if o.domain(box.sender) == o.domain(box.receiver))
        self._add(box.sender, prod(box.shape), 0, link)
        self._add(box.receiver, 0, prod(box.shape), link)

    def add_share(self, share: Share, levels: Sequence[_Level]) -> None:
        """Its messages, from sums over each level's domains."""
        elements = share.elements_by_replica()
        # For each replica, how many replicas the nearer levels reach, and how many elements.
        reached = {device: (1, elements[device]) for device in share.replicas}
        for level in levels:
            members = Counter(map(level.domain, share.replicas))
            held: Counter[int] = Counter()
            for device, count in elements.items():
                held[level.domain(device)] += count
            for device, (near_members, near_elements) in reached.items():
                domain = level.domain(device)
                sent = elements[device] * (members[domain] - near_members)
                self._add(device, sent, held[domain] - near_elements, level.link)
                reached[device] = members[domain], held[domain]


def seconds_of(
    crossing: Sequence[Box],
    relay: Sequence[Share],
    meshes: tuple[Mesh, Mesh],
    element_bytes: int,
    machine: Machine | None,
) -> float | None:
    """From the first mesh to the second. The relay starts when all has crossed."""
    between = _levels_of(machine) if machine else _slowest_link(*meshes)
    if not between:
        return None
    within = between if machine else _slowest_link(meshes[1]) or between
    first = _Traffic(element_bytes)
    second = _Traffic(element_bytes)
    for box in crossing:
        first.add_box(box, between)
    for share in relay:
        second.add_share(share, within)
    return first.seconds + second.seconds
