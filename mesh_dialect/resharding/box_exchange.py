"""The general exchange: each device gets the boxes that it lacks straight from a holder.

All devices run one program, so boxes travel in rounds. A round is one permute of one shape.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from math import gcd, prod
from typing import NamedTuple

from mesh_dialect.resharding.atoms import coarsest_atoms, cut_points, is_chain
from mesh_dialect.resharding.boxes import Box, boxes_between, tile_at
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh
from mesh_dialect.sharding.sharding import Sharding, divides, merge_axes
from mesh_dialect.sharding.tiles import ceil_div

MOST_ROUNDS = 32
MOST_DEVICES = 256
"""Of a group. Planning lists them, and so does the output."""


class BoxRound(NamedTuple):
    """Each device sends at most one box and receives at most one. `shape` is around them all."""

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]

    def widened(self, tile: Sequence[int]) -> Iterator[Box]:
        """Each box with enough of the sender's `tile` around it to have the round's shape.

        The extra elements keep their global place, so they are right wherever they land.
        """
        for box in self.boxes:
            source = tuple(map(min, box.source, map(int.__sub__, tile, self.shape)))
            target = tuple(map(int.__sub__, box.target, map(int.__sub__, box.source, source)))
            yield Box(box.sender, box.receiver, source, target, self.shape)


class BoxExchange(NamedTuple):
    """Devices are numbered by their place in a group over `axes`."""

    axes: Axes
    kept: tuple[BoxRound, ...]
    """Copies within a device."""
    sent: tuple[BoxRound, ...]

    @property
    def elements(self) -> int:
        """That a device sends."""
        return sum(prod(each.shape) for each in self.sent)

    def margins(self, old: Sequence[int], new: Sequence[int]) -> list[tuple[int, int]]:
        """How far widened boxes stick out before and behind the `new` tile."""
        boxes = [box for each in (*self.kept, *self.sent) for box in each.widened(old)]
        return [
            (
                max(0, *(-box.target[d] for box in boxes)),
                max(0, *(box.target[d] + box.shape[d] - size for box in boxes)),
            )
            for d, size in enumerate(new)
        ]


class _Colour:
    """A round that is being filled: one colour of the edges from senders to receivers."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.by_sender: dict[int, Box] = {}
        self.by_receiver: dict[int, Box] = {}

    def growth(self, box: Box) -> int:
        return prod(map(max, self.shape, box.shape)) - prod(self.shape)

    def add(self, box: Box) -> None:
        self.shape = tuple(map(max, self.shape, box.shape))
        self.by_sender[box.sender] = self.by_receiver[box.receiver] = box

    def remove(self, box: Box) -> None:
        del self.by_sender[box.sender], self.by_receiver[box.receiver]


def _make_room(box: Box, first: _Colour, second: _Colour) -> bool:
    """Frees the receiver in `first`, which the sender is free in, if no round grows by that.

    The two rounds trade the boxes on an alternating path, as in the proof of König's theorem.
    """
    path: list[tuple[Box, _Colour, _Colour]] = []
    following = first.by_receiver.get(box.receiver)
    while following is not None:
        old, new = (second, first) if len(path) % 2 else (first, second)
        if new.growth(following):
            return False
        path.append((following, old, new))
        following = (
            second.by_sender.get(following.sender)
            if new is second
            else first.by_receiver.get(following.receiver)
        )
    for moved, old, _ in path:
        old.remove(moved)
    for moved, _, new in path:
        new.add(moved)
    return True


def _colour_for(box: Box, colours: list[_Colour]) -> _Colour | None:
    can_send = [each for each in colours if box.sender not in each.by_sender]
    can_receive = [each for each in colours if box.receiver not in each.by_receiver]
    free = (each for each in can_send if box.receiver not in each.by_receiver)
    best = min(free, key=lambda each: each.growth(box), default=None)
    if best is None or best.growth(box):
        for first, second in product(can_send, can_receive):
            if not first.growth(box) and _make_room(box, first, second):
                return first
    return best if best and best.growth(box) <= prod(box.shape) else None


def _in_rounds(boxes: Iterable[Box]) -> tuple[BoxRound, ...] | None:
    """An edge colouring. Boxes of one shape take as many rounds as the busiest device has boxes."""
    colours: list[_Colour] = []
    for box in sorted(boxes, key=lambda each: -prod(each.shape)):
        if (colour := _colour_for(box, colours)) is None:
            if len(colours) == MOST_ROUNDS:
                return None
            colours.append(colour := _Colour(box.shape))
        colour.add(box)
    return tuple(BoxRound(each.shape, tuple(sorted(each.by_sender.values()))) for each in colours)


def _diced(box: Box, cell: Sequence[int]) -> Iterator[Box]:
    for corner in product(*map(range, [0] * len(cell), box.shape, cell)):
        source, target = (tuple(map(int.__add__, end, corner)) for end in (box.source, box.target))
        shape = tuple(map(min, cell, map(int.__sub__, box.shape, corner)))
        yield Box(box.sender, box.receiver, source, target, shape)


def _scheduled(axes: Axes, boxes: list[Box], cell: Sequence[int], most: int) -> BoxExchange | None:
    if sum(prod(map(ceil_div, box.shape, cell)) for box in boxes) > most:
        return None
    cells = [part for box in boxes for part in _diced(box, cell)]
    kept = _in_rounds(box for box in cells if box.sender == box.receiver)
    sent = _in_rounds(box for box in cells if box.sender != box.receiver)
    return None if kept is None or sent is None else BoxExchange(axes, kept, sent)


def _group(mesh: Mesh, source: Sharding, target: Sharding, shape: Sequence[int]) -> Axes | None:
    """The axes along which boxes travel. Along the others, all groups do the same."""
    apart = list(source.partial)
    moving = []
    for d, size in enumerate(shape):
        old = source.split_of(d)
        new = target.split_of(d)
        shared = len(old) if old == new else 0
        if old != new and divides(mesh, old, size) and divides(mesh, new, size):
            while old[shared : shared + 1] == new[shared : shared + 1]:
                shared += 1
        apart += old[:shared]
        moving += (axis for axis in chain(old[shared:], new[shared:]) if not axis.is_unsplit)
    whole = {a.number for a in moving if not is_chain(cut_points(mesh, a.number, moving))}
    moving = [Axis(axis.number) if axis.number in whole else axis for axis in moving]
    atoms = coarsest_atoms(mesh, tuple(moving))
    axes = merge_axes(mesh, (a for a in atoms if any(map(a.clashes_with, moving))))
    return None if any(a.clashes_with(b) for a in axes for b in apart) else axes


def exchange_between(
    mesh: Mesh, source: Sharding, target: Sharding, shape: Sequence[int]
) -> BoxExchange | None:
    """For two shardings that are partial alike. None if it takes too many devices or rounds."""
    axes = _group(mesh, source, target, shape)
    if not axes or (devices := mesh.group_size(axes) or 1) > MOST_DEVICES:
        return None
    steps = (range(mesh.axis_size(axis) or 1) for axis in axes)
    strides = [mesh.stride(axis) for axis in axes]
    positions = [sum(map(int.__mul__, digits, strides)) for digits in product(*steps)]
    # A tile is listed run by run, and each run is at least one box.
    ends = (source, target)
    most = 2 * MOST_ROUNDS * devices
    if any(prod(a.size for a in chain(*end.split) if a.is_unsplit) > most for end in ends):
        return None
    held, wanted = (
        {k: tile_at(mesh, end, shape, position) for k, position in enumerate(positions)}
        for end in ends
    )
    boxes = list(islice(boxes_between(held, wanted), most + 1))
    choices: list[set[int]] = []
    for d, lengths in enumerate(zip(*(box.shape for box in boxes), strict=True)):
        # Equal cells fill rounds best. Boxes among several runs need them, and cannot be widened.
        if len(held[0][d]) + len(wanted[0][d]) > 2:
            choices.append({gcd(*lengths)})
        elif all(divides(mesh, end.split_of(d), shape[d]) for end in ends):
            choices.append({gcd(*lengths), max(lengths)})
        else:
            choices.append({max(lengths)})
    found = (_scheduled(axes, boxes, cell, most) for cell in product(*map(sorted, choices)))
    return min(filter(None, found), key=lambda each: (each.elements, len(each.sent)), default=None)
