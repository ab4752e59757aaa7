"""The mesh and the sub-meshes of a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from mesh_dialect.passes.annotate.naming import matches
from mesh_dialect.passes.annotate.toml_tables import (
    known_keys,
    listed,
    text_at,
)
from mesh_dialect.sharding.mesh import Mesh

MESH_KEYS = ("name", "shape", "axis_names", "device_ids", "bandwidths", "latencies")


def read_mesh(table: dict[str, Any]) -> Mesh:
    shape = listed(table, "shape", int)
    if shape is None:
        raise ValueError("the plan needs a [mesh] with a `shape`, such as `shape = [2, 4]`")
    return Mesh(
        shape,
        listed(table, "device_ids", int),
        listed(table, "axis_names", str),
        bandwidths=listed(table, "bandwidths", int, float),
        latencies=listed(table, "latencies", int, float),
    )


def stages_along(whole: Mesh, axis: int | str) -> dict[str, Mesh]:
    """A sub-mesh for each index along `axis`, without that axis."""
    number = whole.axis_number(axis)
    stages = {}
    prefix = whole.axis_names[number] if whole.axis_names else "stage"

    def others(entries: Any) -> Any:
        return (entries and [*entries[:number], *entries[number + 1 :]]) or None

    for index in range(whole.static_shape[number]):
        offsets = [0] * whole.rank
        shape = list(whole.static_shape)
        offsets[number], shape[number] = index, 1
        stages[f"{prefix}{index}"] = Mesh(
            others(shape) or [1],
            whole.sub_mesh(offsets, shape).devices,
            others(whole.axis_names),
            bandwidths=others(whole.bandwidths),
            latencies=others(whole.latencies),
        )
    return stages


def read_sub_mesh(table: Any, whole: Mesh | None) -> tuple[str, Mesh]:
    table = known_keys(table, "[[sub_mesh]]", *MESH_KEYS, "offsets")
    name = text_at(table, "name")
    offsets = listed(table, "offsets", int)
    if not name or "shape" not in table or ("device_ids" in table) == (offsets is not None):
        raise ValueError("a [[sub_mesh]] needs a `name`, a `shape`, and `device_ids` or `offsets`")
    if offsets is None:
        return name, read_mesh(table)
    if whole is None:
        raise ValueError("`offsets` count within the [mesh], but the plan has none")
    block = whole.sub_mesh(offsets, read_mesh(table).static_shape)
    inherited = {key: list(own) for key in MESH_KEYS[2:] if (own := getattr(block, key))}
    return name, read_mesh(inherited | table)


def meshes_named(
    table: Mapping[str, Any], sub_meshes: Sequence[str], whole: str | None
) -> tuple[str, ...]:
    """A pattern stands for sub-meshes only, in their order."""
    names = []
    for pattern in listed(table, "mesh", str) or ():
        found = [pattern] if pattern == whole else [n for n in sub_meshes if matches(pattern, [n])]
        if not found:
            raise ValueError(f"{pattern!r} matches none of the sub-meshes {', '.join(sub_meshes)}")
        names += found
    return tuple(names)
