"""Reading a sharding plan, from TOML or from a dict."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mesh_dialect.diagnostics import MeshError, Position, errors_at
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.passes.annotate.layer_dealing import NUMBER
from mesh_dialect.passes.annotate.plan_meshes import (
    MESH_KEYS,
    meshes_named,
    read_mesh,
    read_sub_mesh,
    stages_along,
)
from mesh_dialect.passes.annotate.toml_tables import (
    as_toml,
    known_keys,
    listed,
    read_text,
    text_at,
)
from mesh_dialect.resharding.planner import check_plannable
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.toml_text import parse_toml, too_large

SIDES = ("argument", "result")
_SHARDING_KEYS = ("sharding", "partial", "kind")


@dataclass(frozen=True)
class Entry:
    """One `[[argument]]` or `[[result]]`."""

    place: Position
    positions: list[int]
    patterns: list[str]
    written: Mapping[str, Any]
    """Its keys that give a sharding, if any do. Names of axes wait for the value's mesh."""
    meshes: tuple[str, ...] = ()
    """Several share the layers among them."""
    layers: tuple[int, ...] = ()
    """How many each of those gets, unless all get the same."""
    is_stacked: bool = False
    """The layers are the rows of each value, and not values with numbers in their names."""

    def sharding_on(self, mesh: Mesh) -> Sharding:
        check_plannable(mesh, sharding := sharding_in(self.written, mesh))
        return sharding


@dataclass(frozen=True)
class Tie:
    """One `[[tie]]`: positions or patterns, of arguments and of the results that they become."""

    place: Position
    arguments: list[int | str]
    results: list[int | str]


@dataclass(frozen=True)
class PlanFile:
    place: Position
    function: str | None
    mesh_name: str
    mesh: Mesh
    names: dict[str, list[str]]
    entries: dict[str, list[Entry]]
    """Both by side."""
    ties: tuple[Tie, ...] = ()
    sub_meshes: Mapping[str, Mesh] = field(default_factory=dict)


def sharding_in(table: Mapping[str, Any], mesh: Mesh) -> Sharding:
    def axes(key: str, entry: Any) -> list[int]:
        return [mesh.axis_number(axis) for axis in listed({key: entry}, key, int, str) or ()]

    written = table.get("sharding")
    kind = text_at(table, "kind") or "sum"
    if kind not in tuple(Reduction):
        raise ValueError(f"unknown kind {kind!r}; the kinds are {', '.join(Reduction)}")
    if isinstance(written, str) and "partial" not in table:
        return Placement.parse(f"<@mesh, {written}>").sharding
    if not isinstance(written, list):
        raise ValueError(
            'expected a `sharding` with the axes of each dimension, such as [[], "model"]'
        )
    split = [axes("sharding", entry) for entry in written]
    return Sharding(split, axes("partial", table.get("partial", [])), kind)


def read_entry(
    table: Any,
    side: str,
    mesh: Mesh,
    place: Position,
    sub_meshes: Sequence[str] = (),
    whole: str | None = None,
) -> Entry:
    """`whole` is the name of `mesh`, for an entry that may choose between it and `sub_meshes`."""
    keys = "position", "name", *_SHARDING_KEYS, "mesh", "layers", "stacked"
    table = known_keys(table, f"[[{side}]]", *keys)
    positions = listed(table, "position", int)
    patterns = listed(table, "name", str)
    if not positions and not patterns:
        raise ValueError(f"an [[{side}]] needs a `position` or a `name`")
    if "mesh" in table and not sub_meshes:
        raise ValueError(
            "`mesh` needs sub-meshes: a `stage_axis` in [mesh], or [[sub_mesh]] tables"
        )
    meshes = meshes_named(table, sub_meshes, whole)
    layers = tuple(listed(table, "layers", int) or ())
    is_stacked = table.get("stacked", False)
    if not isinstance(is_stacked, bool) or (is_stacked and not meshes):
        raise ValueError("`stacked` must be true or false, and needs a `mesh`")
    is_numbered = not positions and all(NUMBER in each for each in patterns or ())
    if len(meshes) > 1 and not is_numbered and not is_stacked:
        raise ValueError(
            f"to deal layers to several meshes, put `{NUMBER}` for their number in `name`, "
            "or say `stacked = true`"
        )
    if layers and (len(layers) != len(meshes) or min(layers) < 0):
        raise ValueError(f"`layers` must have a count for each of the entry's {len(meshes)} meshes")
    written = {key: table[key] for key in _SHARDING_KEYS if key in table}
    entry = Entry(place, positions or [], patterns or [], written, meshes, layers, is_stacked)
    if not sub_meshes or not (written or meshes):
        entry.sharding_on(mesh)
    return entry


def _tie(table: Any, place: Position) -> Tie:
    table = known_keys(table, "[[tie]]", *SIDES)
    arguments, results = (listed(table, side, int, str) for side in SIDES)
    if not arguments or not results:
        raise ValueError("a [[tie]] needs an `argument` and a `result`")
    return Tie(place, arguments, results)


def _names(table: dict[str, Any], key: str, folder: Path) -> list[str]:
    """A list, or `{file = "names.json", key = "model.names"}` for one in a JSON file."""
    if not isinstance(table.get(key), dict):
        return listed(table, key, str) or []
    source = known_keys(table[key], f"`{key}`", "file", "key")
    path = folder / (text_at(source, "file") or "")
    text = read_text(path)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else too_large(error)
        raise ValueError(f"{path} is not JSON that we can read: {cause}") from None
    for step in filter(None, (text_at(source, "key") or "").split(".")):
        if not isinstance(found, dict) or step not in found:
            raise ValueError(f"{path} has no key {step!r}")
        found = found[step]
    return listed({key: found}, key, str) or []


def read_plan(file: str) -> PlanFile:
    start = Position(file, 1, 1)
    with errors_at(start):
        text = read_text(Path(file))

    def headers(name: str) -> Iterator[Position]:
        """tomllib keeps no positions, so a table is found by its header."""
        for number, line in enumerate(text.split("\n"), 1):
            if re.match(rf"\s*\[+\s*{name}\s*\]", line):
                yield Position(file, number, 1)

    return _plan(parse_toml(text, file), start, headers, Path(file).parent)


def plan_from(document: dict[str, Any]) -> PlanFile:
    """An error names its table, as `plan['argument'][2]`, in place of a file."""
    document = as_toml(document)

    def headers(name: str) -> Iterator[Position]:
        tables = document.get(name)
        indices = map("[{}]".format, range(len(tables))) if isinstance(tables, list) else [""]
        return (Position(f"plan[{name!r}]{index}", 1, 1) for index in indices)

    return _plan(document, Position("plan", 1, 1), headers, Path())


def _plan(
    document: dict[str, Any],
    start: Position,
    headers: Callable[[str], Iterator[Position]],
    folder: Path,
) -> PlanFile:
    """`headers` gives the places of the tables of one name."""

    def tables(name: str) -> Iterator[tuple[Any, Position]]:
        places = headers(name)
        found = document.get(name, [])
        return (
            (table, next(places, start))
            for table in (found if isinstance(found, list) else [found])
        )

    with errors_at(start):
        keys = "function", "mesh", "sub_mesh", "tie", *SIDES, *(f"{s}_names" for s in SIDES)
        known_keys(document, "the plan", *keys)
        names = {side: _names(document, f"{side}_names", folder) for side in SIDES}
        function = text_at(document, "function")
    ties = []
    for table, place in tables("tie"):
        with errors_at(place):
            ties.append(_tie(table, place))
    has_mesh = "mesh" in document
    if not has_mesh and ("sub_mesh" in document or (ties and not document.keys() & {*SIDES})):
        document["mesh"] = {"shape": 1}  # Nothing will name it.
    with errors_at(next(headers("mesh"), start)):
        table = known_keys(document.get("mesh", {}), "[mesh]", *MESH_KEYS, "stage_axis")
        mesh_name = text_at(table, "name") or "mesh"
        mesh = read_mesh(table)
        if len(axes := listed(table, "stage_axis", int, str) or []) > 1:
            raise ValueError("`stage_axis` must be one axis")
        sub_meshes = stages_along(mesh, axes[0]) if axes else {}
    for table, place in tables("sub_mesh"):
        with errors_at(place):
            name, own = read_sub_mesh(table, mesh if has_mesh else None)
            if name in (mesh_name, *sub_meshes):
                raise ValueError(f"two meshes have the name {name!r}")
            sub_meshes[name] = own
    known = list(sub_meshes), mesh_name if has_mesh else None
    entries: dict[str, list[Entry]] = {side: [] for side in SIDES}
    for side in SIDES:
        for table, place in tables(side):
            with errors_at(place):
                entries[side].append(read_entry(table, side, mesh, place, *known))
    if not any(entries.values()) and not ties:
        raise MeshError("the plan has no [[argument]] and no [[result]]", start)
    return PlanFile(start, function, mesh_name, mesh, names, entries, tuple(ties), sub_meshes)
