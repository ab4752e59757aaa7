"""A function runs on one mesh. Shardings on others over the same devices are restated on it."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from xdsl.ir import Operation

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import find_mesh, find_mesh_op
from mesh_dialect.resharding.atoms import atoms_in, coarsest_atoms, prime_atoms
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh, positions_in, same_devices
from mesh_dialect.sharding.sharding import Sharding

_MOST_IDS_SHOWN = 16


def _describe(name: str, mesh: Mesh) -> str:
    if not mesh.is_static:
        return f"@{name} (whose devices are not known)"
    ids = ", ".join(map(str, mesh.devices[:_MOST_IDS_SHOWN]))
    return f"@{name} (devices {ids}{', ...' * (mesh.size > _MOST_IDS_SHOWN)})"


def check_same_devices(op: Operation, first: str, second: str) -> None:
    here = find_mesh(op, first)
    there = find_mesh(op, second)
    if first != second and not same_devices(here, there):
        raise MeshError(
            f"cannot move data between {_describe(first, here)} and {_describe(second, there)}: "
            "a function on several meshes needs to know the devices of each",
            op,
        )


def home_mesh(annotations: Sequence[ShardOp]) -> tuple[MeshOp, tuple[str, ...]]:
    """The mesh that most annotations name, and all the names with that one first."""
    counts = Counter(op.placement.mesh for op in annotations)
    first = annotations[0].placement.mesh
    for name in counts:
        check_same_devices(next(op for op in annotations if op.placement.mesh == name), first, name)
    names = tuple(name for name, _ in counts.most_common())
    return find_mesh_op(annotations[0], names[0]), names


def _parts_at(home: Mesh, stride: int, size: int) -> list[Axis] | None:
    """The parts of `home` that together count `position // stride % size`."""
    parts = []
    for number, length in enumerate(home.static_shape):
        inner = home.stride(Axis(number))
        low = max(inner, stride)
        high = min(inner * length, stride * size)
        if low < high:
            if (
                low % inner
                or low % stride
                or high % low
                or inner * length % high
                or stride * size % high
            ):
                return None
            parts.append(home.part(number, inner * length // high, high // low))
    return parts


def _exactly(home: Mesh, other: Mesh, axis: Axis) -> list[Axis] | None:
    if axis.is_unsplit:
        return [axis]
    size = other.axis_size(axis) or 1
    if home.device_ids == other.device_ids:
        return _parts_at(home, other.stride(axis), size)
    position_of = positions_in(other)
    parts: list[Axis] = []
    for atom in prime_atoms(other, (axis,)):
        digits = [other.index_along([atom], position_of[device]) for device in home.devices]
        stride = next(p for p, digit in enumerate(digits) if digit)
        size = other.axis_size(atom) or 1
        regular = stride and all(digit == p // stride % size for p, digit in enumerate(digits))
        if not regular or (found := _parts_at(home, stride, size)) is None:
            return None
        parts += found
    return parts


def restate_on_mesh(
    home: Mesh, other: Mesh, sharding: Sharding
) -> tuple[Sharding, list[int] | None]:
    """A sharding on `home` with the same tiles, and where they belong if not on the same devices.

    The list has, for each position of `home`, the position that holds its tile under `sharding`.
    """
    sharding = sharding.normalized(other)
    if other is home:
        return sharding, None

    def translated(table: dict[Axis, list[Axis] | None]) -> Sharding:
        def each(axes: Axes) -> Axes:
            return tuple(chain(*(table.get(axis) or [axis] for axis in axes)))

        return Sharding(map(each, sharding.split), each(sharding.partial), sharding.kind)

    exact = {axis: _exactly(home, other, axis) for axis in sharding.axes}
    if all(exact.values()):
        return translated(exact).normalized(home), None
    theirs = prime_atoms(other, coarsest_atoms(other, sharding.axes))
    spare = list(prime_atoms(home, coarsest_atoms(home, ())))
    ours = []
    for atom in theirs:
        ours.append(next(a for a in spare if home.axis_size(a) == other.axis_size(atom)))
        spare.remove(ours[-1])
    table = {axis: [ours[i] for i in atoms_in([axis], theirs)] or None for axis in sharding.axes}
    position_of = positions_in(home)
    holders = [position_of[other.devices[home.index_along(ours, p)]] for p in range(home.size)]
    return translated(table).normalized(home), holders
