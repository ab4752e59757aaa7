"""Arguments and results whose tiles have halos or begin at given offsets, as upstream's may.

An annotation has this in the attributes below, and so has the argument or result that it describes.
Within a function they mean nothing, since each op fetches the rows that it needs.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, IntegerType
from xdsl.ir import Attribute

from mesh_dialect.sharding.mesh import Mesh, Shape
from mesh_dialect.sharding.sharding import Sharding

HALO_SIZES = "mesh.halo_sizes"
"""A list with an `array<i64: before, after>` for each dimension."""
OFFSETS = "mesh.offsets"
"""A list with an array for each dimension: where each block starts, and then the size."""


class Blocks(NamedTuple):
    """How one dimension is cut. Each tile is as long as the longest, and padded at its end."""

    bounds: tuple[int, ...]
    before: int = 0
    after: int = 0

    @property
    def length(self) -> int:
        return self.before + max(b - a for a, b in pairwise(self.bounds)) + self.after

    def with_halos(self) -> list[range]:
        """The rows of each tile. At the ends, some do not exist."""
        return [range(a - self.before, b + self.after) for a, b in pairwise(self.bounds)]


def lists_in(attributes: Mapping[str, Attribute], name: str) -> dict[int, tuple[int, ...]]:
    """By dimension, without the empty ones. Raises a ValueError."""
    entries = attributes.get(name, ArrayAttr([]))
    if not isinstance(entries, ArrayAttr) or not all(
        isinstance(e, DenseArrayBase) and isinstance(e.elt_type, IntegerType) for e in entries
    ):
        raise ValueError(f"`{name}` must be a list of array<i64: ...>")
    return {d: tuple(entry.get_values()) for d, entry in enumerate(entries) if len(entry)}


def blocks_of(
    attributes: Mapping[str, Attribute], mesh: Mesh, sharding: Sharding, shape: Shape
) -> dict[int, Blocks]:
    """For the dimensions that are not cut as usual. Raises a ValueError."""
    halos = lists_in(attributes, HALO_SIZES)
    offsets = lists_in(attributes, OFFSETS)
    found = {}
    if halos and offsets:
        raise ValueError("a sharding takes halos or offsets, never both")
    for d in sorted({*halos, *offsets}):
        axes = sharding.split_of(d)
        size = shape[d] if d < len(shape) else None
        count = mesh.group_size(axes)
        if size is None or count is None or sharding.partial or sharding.has_unsplit_factor:
            raise ValueError(f"halos and offsets need known sizes, which dimension {d} lacks")
        usual = tuple(min(k * -(-size // count), size) for k in range(count + 1))
        margins = halos.get(d, (0, 0))
        bounds = offsets.get(d, usual)
        if len(margins) != 2 or min(margins) < 0:
            raise ValueError(f"dimension {d} needs two halo sizes, neither of them negative")
        if any(margins) and size % count:
            raise ValueError(f"halos need an even cut, but {count} devices do not divide {size}")
        if (
            len(bounds) != count + 1
            or (bounds[0], bounds[-1]) != (0, size)
            or [*bounds] != sorted(bounds)
        ):
            raise ValueError(
                f"the offsets of dimension {d} must be {count + 1} numbers that rise from 0 to "
                f"{size}, got {list(bounds)}"
            )
        if any(margins) or bounds != usual:
            found[d] = Blocks(bounds, *margins)
    return found


def side_by_side(shape: Shape, blocks: Mapping[int, Blocks]) -> Shape:
    """The shape of all tiles joined, with their halos and padding."""
    sizes = {d: own.length * (len(own.bounds) - 1) for d, own in blocks.items()}
    return tuple(sizes.get(d, size) for d, size in enumerate(shape))
