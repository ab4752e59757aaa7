"""A tensor's tiles and the devices that hold them, as a small grid of text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product

from mesh_dialect.sharding.mesh import Axes, Mesh, Shape
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding, unused_axes
from mesh_dialect.sharding.tiles import ceil_div

_MOST_ROWS = 16
_MOST_COLUMNS = 8
_MOST_DEVICES = 8
"""In one cell. A picture takes the same time on any number of devices."""


@dataclass(frozen=True)
class Cell:
    devices: str
    """Global ids: `0,1` hold copies, and `0 + 1` the pieces of a partial value."""
    colour: int
    """The position of the first of them."""
    is_empty: bool


@dataclass(frozen=True)
class Picture:
    """The last dimension that is shown runs across, and the others down."""

    corner: str
    """The dimensions that run down."""
    across: str
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    cells: tuple[tuple[Cell, ...], ...]
    note: str


def _count(mesh: Mesh, axes: Axes) -> int:
    return math.prod(mesh.axis_size(axis) or 1 for axis in axes)


def _offset(mesh: Mesh, axes: Axes, index: int) -> int:
    """The position that is `index`-th along `axes` and first along all others."""
    position = 0
    for axis in reversed(axes):
        index, step = divmod(index, _count(mesh, (axis,)))
        position += 0 if axis.is_unsplit else step * mesh.stride(axis)
    return position


def _span(size: int | None, count: int, index: int) -> str:
    if size is None:
        return ":" if count == 1 else f"{index + 1} of {count}"
    length = ceil_div(size, count)
    start = min(index * length, size)
    stop = min((index + 1) * length, size)
    return f"{start}:{stop}" if stop > start else "empty"


def _listed(entries: Iterable[str], count: int, most: int, separator: str) -> str:
    return separator.join([*islice(entries, most), *["…"] * (count > most)])


def _holders(mesh: Mesh, sharding: Sharding, replicas: Axes, first: int) -> str:
    pieces = _count(mesh, sharding.partial)
    copies = _count(mesh, replicas)

    def piece(index: int) -> str:
        start = first + _offset(mesh, sharding.partial, index)
        ids = [mesh.devices[start + _offset(mesh, replicas, k)] for k in range(min(copies, 64))]
        if 3 < copies == len(ids) and ids == list(range(ids[0], ids[0] + copies)):
            return f"{ids[0]}..{ids[-1]}"
        return _listed(map(str, ids), copies, max(2, _MOST_DEVICES // pieces), ",")

    separator = " + " if sharding.kind is Reduction.SUM else f" {sharding.kind} "
    return _listed(map(piece, range(pieces)), pieces, _MOST_DEVICES, separator)


def _name(dimensions: Sequence[int]) -> str:
    return f"dim {', '.join(map(str, dimensions))}" if dimensions else ""


def draw(mesh: Mesh, sharding: Sharding, shape: Shape) -> Picture | None:
    """None on a mesh with `?` axes."""
    if not mesh.is_static:
        return None
    sharding = sharding.normalized(mesh)
    split = [d for d in range(len(shape)) if sharding.split_of(d)]
    if len(shape) <= 2:
        shown = list(range(len(shape)))
    else:
        whole = [d for d in (len(shape) - 1, 0) if d not in split]
        shown = sorted(split + whole[: max(0, 2 - len(split))])
    down = shown[:-1]
    across = shown[-1:]
    counts = {d: _count(mesh, sharding.split_of(d)) for d in shown}
    replicas = tuple(unused_axes(mesh, sharding.axes))

    def strips(dimensions: list[int], most: int) -> list[tuple[str, int]]:
        """The label and the first position of each row or column."""
        found = []
        for tile in islice(product(*(range(min(counts[d], most)) for d in dimensions)), most):
            places = list(zip(dimensions, tile, strict=True))
            label = ", ".join(_span(shape[d], counts[d], index) for d, index in places)
            found.append((label, sum(_offset(mesh, sharding.split_of(d), i) for d, i in places)))
        return found

    rows = strips(down, _MOST_ROWS)
    columns = strips(across, _MOST_COLUMNS)
    cells = tuple(
        tuple(
            Cell(
                _holders(mesh, sharding, replicas, top + left), top + left, "empty" in row + column
            )
            for column, left in columns
        )
        for row, top in rows
    )
    drawn = len(rows) * len(columns)
    tiles = math.prod(counts.values())
    return Picture(
        _name(down),
        _name(across),
        tuple(label for label, _ in rows),
        tuple(label for label, _ in columns),
        cells,
        f"the first {drawn} of {tiles} tiles" if drawn < tiles else "",
    )
