"""Reading a sharding plan from TOML."""

import json
import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mesh_dialect.diagnostics import MeshError, Position, errors_at
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.passes.annotate.layers import NUMBER
from mesh_dialect.passes.annotate.naming import matches
from mesh_dialect.resharding.planner import check_plannable
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding

SIDES = ("argument", "result")
_MESH_KEYS = ("name", "shape", "axis_names", "device_ids", "bandwidths", "latencies")
_SHARDING_KEYS = ("sharding", "partial", "kind")
_TYPE_NAMES = {str: "strings", int: "whole numbers", float: "fractions"}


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

    def sharding_on(self, mesh: Mesh) -> Sharding:
        check_plannable(mesh, sharding := _sharding(self.written, mesh))
        return sharding


@dataclass(frozen=True)
class Tie:
    """One `[[tie]]`: positions or patterns, of arguments and of the results that they become."""

    place: Position
    arguments: list[int | str]
    results: list[int | str]


@dataclass(frozen=True)
class Plan:
    place: Position
    function: str | None
    mesh_name: str
    mesh: Mesh
    names: dict[str, list[str]]
    entries: dict[str, list[Entry]]
    """Both by side."""
    ties: tuple[Tie, ...] = ()
    sub_meshes: Mapping[str, Mesh] = field(default_factory=dict)


def _known_keys(table: Any, what: str, *keys: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table for {what}")
    for key in table:
        if key not in keys:
            raise ValueError(f"unknown key {key!r} in {what}; the keys are {', '.join(keys)}")
    return table


def _listed(table: Mapping[str, Any], key: str, *types: type) -> list[Any] | None:
    """One value counts as a list of one."""
    if key not in table:
        return None
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not all(type(value) in types for value in values):
        raise ValueError(f"`{key}` must hold {' or '.join(map(_TYPE_NAMES.__getitem__, types))}")
    if any(type(value) is int and value.bit_length() > 63 for value in values):
        raise ValueError(f"`{key}` holds a number that does not fit into 64 bits")
    return values


def _text(table: Mapping[str, Any], key: str) -> str | None:
    if not isinstance(table.get(key, ""), str):
        raise ValueError(f"`{key}` must be a string")
    return table.get(key)


def _mesh(table: dict[str, Any]) -> Mesh:
    shape = _listed(table, "shape", int)
    if shape is None:
        raise ValueError("the plan needs a [mesh] with a `shape`, such as `shape = [2, 4]`")
    return Mesh(
        shape,
        _listed(table, "device_ids", int),
        _listed(table, "axis_names", str),
        bandwidths=_listed(table, "bandwidths", int, float),
        latencies=_listed(table, "latencies", int, float),
    )


def _stages(whole: Mesh, axis: int | str) -> dict[str, Mesh]:
    """A sub-mesh for each index along `axis`, without that axis."""
    number, stages = whole.axis_number(axis), {}
    prefix = whole.axis_names[number] if whole.axis_names else "stage"

    def others(entries: Any) -> Any:
        return (entries and [*entries[:number], *entries[number + 1 :]]) or None

    for index in range(whole.static_shape[number]):
        offsets, shape = [0] * whole.rank, list(whole.static_shape)
        offsets[number], shape[number] = index, 1
        stages[f"{prefix}{index}"] = Mesh(
            others(shape) or [1],
            whole.sub_mesh(offsets, shape).devices,
            others(whole.axis_names),
            bandwidths=others(whole.bandwidths),
            latencies=others(whole.latencies),
        )
    return stages


def _sub_mesh(table: Any, whole: Mesh | None) -> tuple[str, Mesh]:
    table = _known_keys(table, "[[sub_mesh]]", *_MESH_KEYS, "offsets")
    name, offsets = _text(table, "name"), _listed(table, "offsets", int)
    if not name or "shape" not in table or ("device_ids" in table) == (offsets is not None):
        raise ValueError("a [[sub_mesh]] needs a `name`, a `shape`, and `device_ids` or `offsets`")
    if offsets is None:
        return name, _mesh(table)
    if whole is None:
        raise ValueError("`offsets` count within the [mesh], but the plan has none")
    block = whole.sub_mesh(offsets, _mesh(table).static_shape)
    inherited = {key: list(own) for key in _MESH_KEYS[2:] if (own := getattr(block, key))}
    return name, _mesh(inherited | table)


def _meshes_named(
    table: Mapping[str, Any], sub_meshes: Sequence[str], whole: str | None
) -> tuple[str, ...]:
    """A pattern stands for sub-meshes only, in their order."""
    names = []
    for pattern in _listed(table, "mesh", str) or ():
        found = [pattern] if pattern == whole else [n for n in sub_meshes if matches(pattern, [n])]
        if not found:
            raise ValueError(f"{pattern!r} matches none of the sub-meshes {', '.join(sub_meshes)}")
        names += found
    return tuple(names)


def _sharding(table: Mapping[str, Any], mesh: Mesh) -> Sharding:
    def axes(key: str, entry: Any) -> list[int]:
        return [mesh.axis_number(axis) for axis in _listed({key: entry}, key, int, str) or ()]

    written, kind = table.get("sharding"), _text(table, "kind") or "sum"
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
    keys = "position", "name", *_SHARDING_KEYS, "mesh", "layers"
    table = _known_keys(table, f"[[{side}]]", *keys)
    positions, patterns = _listed(table, "position", int), _listed(table, "name", str)
    if not positions and not patterns:
        raise ValueError(f"an [[{side}]] needs a `position` or a `name`")
    if "mesh" in table and not sub_meshes:
        raise ValueError(
            "`mesh` needs sub-meshes: a `stage_axis` in [mesh], or [[sub_mesh]] tables"
        )
    meshes, layers = (
        _meshes_named(table, sub_meshes, whole),
        tuple(_listed(table, "layers", int) or ()),
    )
    if len(meshes) > 1 and (positions or any(NUMBER not in each for each in patterns or ())):
        raise ValueError(
            f"to deal layers to several meshes, put `{NUMBER}` for their number in `name`"
        )
    if layers and (len(layers) != len(meshes) or min(layers) < 0):
        raise ValueError(f"`layers` must have a count for each of the entry's {len(meshes)} meshes")
    written = {key: table[key] for key in _SHARDING_KEYS if key in table}
    entry = Entry(place, positions or [], patterns or [], written, meshes, layers)
    if not sub_meshes or not (written or meshes):
        entry.sharding_on(mesh)
    return entry


def _tie(table: Any, place: Position) -> Tie:
    table = _known_keys(table, "[[tie]]", *SIDES)
    arguments, results = (_listed(table, side, int, str) for side in SIDES)
    if not arguments or not results:
        raise ValueError("a [[tie]] needs an `argument` and a `result`")
    return Tie(place, arguments, results)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or 'it is not UTF-8 text'}"
        ) from None


def _too_large(error: Exception) -> str:
    """Python's own message advises changing the interpreter's limits."""
    is_nesting = isinstance(error, RecursionError)
    return "values are nested too deeply" if is_nesting else "a number has too many digits"


def _parse_toml(text: str, file: str) -> dict[str, Any]:
    lines = text.split("\n")

    def overflows_by(line: int) -> bool:
        try:
            tomllib.loads("\n".join(lines[:line]))
        except (ValueError, RecursionError) as error:
            return not isinstance(error, tomllib.TOMLDecodeError)
        return False

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r" \(at line (\d+), column (\d+)\)", str(error))
        place = Position(file, int(at[1]), int(at[2])) if at else Position(file, 1, 1)
        raise MeshError(str(error).removesuffix(at[0] if at else ""), place) from None
    except (ValueError, RecursionError) as error:  # These come without a position.
        line = bisect_left(range(len(lines)), True, key=overflows_by)
        raise MeshError(_too_large(error), Position(file, line, 1)) from None


def _names(table: dict[str, Any], key: str, folder: Path) -> list[str]:
    """A list, or `{file = "names.json", key = "model.names"}` for one in a JSON file."""
    if not isinstance(table.get(key), dict):
        return _listed(table, key, str) or []
    source = _known_keys(table[key], f"`{key}`", "file", "key")
    path = folder / (_text(source, "file") or "")
    text = _read_text(path)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else _too_large(error)
        raise ValueError(f"{path} is not JSON that we can read: {cause}") from None
    for step in filter(None, (_text(source, "key") or "").split(".")):
        if not isinstance(found, dict) or step not in found:
            raise ValueError(f"{path} has no key {step!r}")
        found = found[step]
    return _listed({key: found}, key, str) or []


def read_plan(file: str) -> Plan:
    start = Position(file, 1, 1)
    with errors_at(start):
        text = _read_text(Path(file))
    document = _parse_toml(text, file)

    def headers(name: str) -> Iterator[Position]:
        """tomllib keeps no positions, so a table is found by its header."""
        for number, line in enumerate(text.split("\n"), 1):
            if re.match(rf"\s*\[+\s*{name}\s*\]", line):
                yield Position(file, number, 1)

    def tables(name: str) -> Iterator[tuple[Any, Position]]:
        places, found = headers(name), document.get(name, [])
        return (
            (table, next(places, start))
            for table in (found if isinstance(found, list) else [found])
        )

    with errors_at(start):
        keys = "function", "mesh", "sub_mesh", "tie", *SIDES, *(f"{s}_names" for s in SIDES)
        _known_keys(document, "the plan", *keys)
        names = {side: _names(document, f"{side}_names", Path(file).parent) for side in SIDES}
        function = _text(document, "function")
    ties = []
    for table, place in tables("tie"):
        with errors_at(place):
            ties.append(_tie(table, place))
    has_mesh = "mesh" in document
    if not has_mesh and ("sub_mesh" in document or (ties and not document.keys() & {*SIDES})):
        document["mesh"] = {"shape": 1}  # Nothing will name it.
    with errors_at(next(headers("mesh"), start)):
        table = _known_keys(document.get("mesh", {}), "[mesh]", *_MESH_KEYS, "stage_axis")
        mesh_name, mesh = _text(table, "name") or "mesh", _mesh(table)
        if len(axes := _listed(table, "stage_axis", int, str) or []) > 1:
            raise ValueError("`stage_axis` must be one axis")
        sub_meshes = _stages(mesh, axes[0]) if axes else {}
    for table, place in tables("sub_mesh"):
        with errors_at(place):
            name, own = _sub_mesh(table, mesh if has_mesh else None)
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
    return Plan(start, function, mesh_name, mesh, names, entries, tuple(ties), sub_meshes)
