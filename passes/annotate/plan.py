"""Reading a sharding plan from TOML."""

import json
import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mesh_dialect.diagnostics import MeshError, Position, errors_at
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.resharding.planner import check_plannable
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding

SIDES = ("argument", "result")
_TYPE_NAMES = {str: "strings", int: "whole numbers", float: "fractions"}


@dataclass(frozen=True)
class Entry:
    """One `[[argument]]` or `[[result]]`."""

    place: Position
    positions: list[int]
    patterns: list[str]
    sharding: Sharding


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


def _known_keys(table: Any, what: str, *keys: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table for {what}")
    for key in table:
        if key not in keys:
            raise ValueError(f"unknown key {key!r} in {what}; the keys are {', '.join(keys)}")
    return table


def _listed(table: dict[str, Any], key: str, *types: type) -> list[Any] | None:
    """One value counts as a list of one."""
    if key not in table:
        return None
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not all(type(value) in types for value in values):
        raise ValueError(f"`{key}` must hold {' or '.join(map(_TYPE_NAMES.__getitem__, types))}")
    if any(type(value) is int and value.bit_length() > 63 for value in values):
        raise ValueError(f"`{key}` holds a number that does not fit into 64 bits")
    return values


def _text(table: dict[str, Any], key: str) -> str | None:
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


def _sharding(table: dict[str, Any], mesh: Mesh) -> Sharding:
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


def read_entry(table: Any, side: str, mesh: Mesh, place: Position) -> Entry:
    table = _known_keys(table, f"[[{side}]]", "position", "name", "sharding", "partial", "kind")
    positions, patterns = _listed(table, "position", int), _listed(table, "name", str)
    if not positions and not patterns:
        raise ValueError(f"an [[{side}]] needs a `position` or a `name`")
    sharding = _sharding(table, mesh)
    check_plannable(mesh, sharding)
    return Entry(place, positions or [], patterns or [], sharding)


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

    with errors_at(start):
        _known_keys(
            document, "the plan", "function", "mesh", "tie", *SIDES, *(f"{s}_names" for s in SIDES)
        )
        names = {side: _names(document, f"{side}_names", Path(file).parent) for side in SIDES}
        function = _text(document, "function")
    ties, places, tables = [], headers("tie"), document.get("tie", [])
    for table in tables if isinstance(tables, list) else [tables]:
        with errors_at(place := next(places, start)):
            ties.append(_tie(table, place))
    if ties and not document.keys() & {"mesh", *SIDES}:
        document["mesh"] = {"shape": 1}  # Nothing will name it.
    with errors_at(next(headers("mesh"), start)):
        keys = ("name", "shape", "axis_names", "device_ids", "bandwidths", "latencies")
        table = _known_keys(document.get("mesh", {}), "[mesh]", *keys)
        mesh_name, mesh = _text(table, "name") or "mesh", _mesh(table)
    entries: dict[str, list[Entry]] = {side: [] for side in SIDES}
    for side in SIDES:
        places, tables = headers(side), document.get(side, [])
        for table in tables if isinstance(tables, list) else [tables]:
            with errors_at(place := next(places, start)):
                entries[side].append(read_entry(table, side, mesh, place))
    if not any(entries.values()) and not ties:
        raise MeshError("the plan has no [[argument]] and no [[result]]", start)
    return Plan(start, function, mesh_name, mesh, names, entries, tuple(ties))
