"""Reading TOML, and checked values from its tables."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding

_TYPE_NAMES = {str: "strings", int: "whole numbers", float: "fractions"}


def as_toml(value: Any) -> Any:
    """A copy of `value` in TOML's types, with meshes and shardings as a plan writes them."""
    if isinstance(value, Sharding):
        return str(value)
    if isinstance(value, Mesh):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: as_toml(entry) for key, entry in value.items() if entry is not None}
    return list(map(as_toml, value)) if isinstance(value, list | tuple | range) else value


def known_keys(table: Any, what: str, *keys: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table for {what}")
    for key in table:
        if key not in keys:
            raise ValueError(f"unknown key {key!r} in {what}; the keys are {', '.join(keys)}")
    return table


def listed(table: Mapping[str, Any], key: str, *types: type) -> list[Any] | None:
    """One value counts as a list of one."""
    if key not in table:
        return None
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not all(type(value) in types for value in values):
        raise ValueError(f"`{key}` must hold {' or '.join(map(_TYPE_NAMES.__getitem__, types))}")
    if any(type(value) is int and value.bit_length() > 63 for value in values):
        raise ValueError(f"`{key}` holds a number that does not fit into 64 bits")
    return values


def text_at(table: Mapping[str, Any], key: str) -> str | None:
    if not isinstance(table.get(key, ""), str):
        raise ValueError(f"`{key}` must be a string")
    return table.get(key)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or 'it is not UTF-8 text'}"
        ) from None
