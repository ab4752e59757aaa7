"""Which elements of a tensor each device holds."""

from collections.abc import Sequence

from mesh_dialect.sharding.mesh import Axes, Mesh, Shape
from mesh_dialect.sharding.sharding import Sharding


def ceil_div(size: int, parts: int) -> int:
    return -(-size // parts)


def local_size(mesh: Mesh, axes: Axes, size: int | None) -> int | None:
    parts = mesh.group_size(axes)
    if not size:
        return size
    return None if parts is None else ceil_div(size, parts)


def local_shape(mesh: Mesh, sharding: Sharding, shape: Shape) -> Shape:
    """The shape of every device's tile, padding included."""
    return tuple(local_size(mesh, sharding.split_of(d), size) for d, size in enumerate(shape))


def is_padded(mesh: Mesh, axes: Axes, size: int | None) -> bool:
    parts = mesh.group_size(axes)
    return size is not None and parts is not None and size % parts != 0


def held_runs(mesh: Mesh, axes: Axes, size: int, position: int) -> tuple[range, ...]:
    """The global indices along one dimension that the device at `position` holds, in order.

    They fill the start of its tile; what is left of the tile is padding. There is one run, unless
    `axes` have an unsplit factor.
    """
    if not any(axis.is_unsplit for axis in axes):
        length = ceil_div(size, mesh.group_size(axes) or 1)
        start = mesh.index_along(axes, position) * length
        return (range(min(start, size), min(start + length, size)),)
    starts = [0]
    length = size
    for axis in axes:
        length //= mesh.axis_size(axis) or 1
        steps = range(axis.size) if axis.is_unsplit else [mesh.index_along([axis], position)]
        starts = [start + step * length for start in starts for step in steps]
    return tuple(range(start, start + length) for start in starts)


def held_indices(mesh: Mesh, axes: Axes, size: int, position: int) -> Sequence[int]:
    """`held_runs`, end to end."""
    runs = held_runs(mesh, axes, size, position)
    return runs[0] if len(runs) == 1 else [index for run in runs for index in run]


def tile_indices(
    mesh: Mesh, sharding: Sharding, shape: Sequence[int], position: int
) -> tuple[Sequence[int], ...]:
    """`held_indices` for every dimension."""
    return tuple(
        held_indices(mesh, sharding.split_of(d), size, position) for d, size in enumerate(shape)
    )
