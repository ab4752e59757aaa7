"""What a transfer does, and its price in a time that is linear in the devices.

From rows to columns, the boxes are as many as the product of the two meshes' sizes. A back end
must list them all, but a price needs only what each device sends and receives.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import lcm, prod
from typing import NamedTuple

from mesh_dialect.resharding.boxes import Box, Share, Tile, count_boxes, shared_elements
from mesh_dialect.resharding.route import Route, plan_route, replicas_by_tile, tiles_by_device
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding

_MOST_PRICED_BOXES = 1 << 14
_MOST_PRICED_BOXES_PER_DEVICE = 4


class Move(NamedTuple):
    """Between shardings that are not partial."""

    source_mesh: Mesh
    source: Sharding
    target_mesh: Mesh
    target: Sharding
    shape: tuple[int, ...]
    is_direct: bool

    @property
    def route(self) -> Route:
        return plan_route(*self)

    @property
    def priced_route(self) -> Route:
        """`route`, or else a stand-in with the same loads and fewer boxes, which cannot be run."""
        return _priced(self).route

    @property
    def messages(self) -> int:
        """An upper bound, if they are too many to list."""
        return _priced(self).messages


class _Priced(NamedTuple):
    route: Route
    messages: int


def _elements(tile: Tile) -> int:
    return prod(sum(map(len, runs)) for runs in tile)


def _spread(total: int, devices: Sequence[int]) -> dict[int, int]:
    each, rest = divmod(total, len(devices))
    return {device: each + (number < rest) for number, device in enumerate(devices)}


def _flat_box(sender: int, receiver: int, elements: int) -> Box:
    return Box(sender, receiver, (0,), (0,), (elements,))


def _paired(sent: dict[int, int], received: dict[int, int]) -> Iterator[Box]:
    """Few boxes with these totals. Partners lie far apart, as most of the real ones do."""
    waiting = sorted(received.items())
    middle = len(waiting) // 2
    receivers = iter(waiting[middle:] + waiting[:middle])
    receiver = room = 0
    for sender, left in sorted(sent.items()):
        while left:
            while not room:
                receiver, room = next(receivers)
            elements = min(left, room)
            yield _flat_box(sender, receiver, elements)
            left -= elements
            room -= elements


def _stand_in(move: Move, held: dict[int, Tile], wanted: dict[int, Tile]) -> Route:
    groups = replicas_by_tile(wanted)
    teams = [[device] for device in wanted] if move.is_direct else list(groups.values())
    # Each element goes to one member of every team that wants it, unless a member holds it.
    received: dict[int, int] = {}
    kept: Counter[Tile] = Counter()
    relay = []
    for team in teams:
        tile = wanted[team[0]]
        own_tiles = {held[device] for device in team if device in held}
        at_hand = {own: shared_elements(own, tile) for own in own_tiles}
        kept.update(at_hand)
        crossing = _elements(tile) - sum(at_hand.values())
        received |= _spread(crossing, team)
        lacking = len(team) * _elements(tile) - sum(at_hand[held[d]] for d in team if d in held)
        if lacking > crossing:
            parts = _spread((lacking - crossing) // (len(team) - 1), team).items()
            relay.append(Share(team, [_flat_box(device, device, n) for device, n in parts if n]))
    copies = min(map(len, groups.values())) if move.is_direct else 1
    sent: dict[int, int] = {}
    for tile, holders in replicas_by_tile(held).items():
        sent |= _spread(_elements(tile) * copies - kept[tile], holders)
    boxes = tuple(_paired(sent, received))
    return Route(move.source_mesh, move.target_mesh, (), boxes, tuple(relay))


@lru_cache(maxsize=1024)
def _priced(move: Move) -> _Priced:
    held = tiles_by_device(move.source_mesh, move.source, move.shape)
    wanted = tiles_by_device(move.target_mesh, move.target, move.shape)
    groups = replicas_by_tile(wanted)
    boxes = relayed = 0
    for replicas, count in zip(groups.values(), count_boxes(held.values(), groups), strict=True):
        if move.is_direct:
            boxes += count * len(replicas)
            continue
        # As `plan_route` cuts them. A replica that holds a box sends it to the others itself.
        pieces = lcm(count, len(replicas))
        holding = sum(device in held for device in replicas)
        boxes += max(pieces, min(count, holding) * holding)
        relayed += pieces * (len(replicas) - 1)
    if boxes > max(_MOST_PRICED_BOXES, _MOST_PRICED_BOXES_PER_DEVICE * (len(held) + len(wanted))):
        return _Priced(_stand_in(move, held, wanted), boxes + relayed)
    return _Priced(move.route, move.route.messages)
