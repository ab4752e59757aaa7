"""Machines from TOML: the presets, and users' own files. docs/machines.md has the format."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mesh_dialect.diagnostics import MeshError, Position
from mesh_dialect.limits import MAX_DEVICES, MAX_LINK_FIGURE, MAX_MATRIX_TRAFFIC, MAX_MESH_RANK
from mesh_dialect.machine.network import SMALL_SHARE, Level
from mesh_dialect.toml_text import parse_toml
from mesh_dialect.units import parse_bandwidth, parse_bytes, parse_flop_rate, parse_seconds

Fields = dict[str, Any]
"""Those of a `Machine`."""

_PRESETS = Path(__file__).parent / "presets"
_REQUIRED: Any = object()
_DEVICE_KINDS = {
    r"cpu": "cpu",
    r"NVIDIA A100.*80GB.*": "a100-80gb",
    r"NVIDIA H100 (80GB HBM3|SXM.*)": "h100-80gb",
    r"NVIDIA H200( SXM.*)?": "h200",
    r"NVIDIA B200": "b200",
    r"TPU v4": "tpu-v4",
    r"TPU v5( lite|e)": "tpu-v5e",
    r"TPU v5p?": "tpu-v5p",
    r"TPU v6( lite|e)": "tpu-v6e",
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def preset_for(device_kind: str) -> str | None:
    """The preset for a JAX device's `device_kind`, if there is one."""
    found = (name for kind, name in _DEVICE_KINDS.items() if re.fullmatch(kind, device_kind))
    return next(found, None)


def _positive(parse: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        # Costs multiply and divide these figures, and must stay finite.
        if not 1 <= (number := parse(text)) <= MAX_LINK_FIGURE:
            raise ValueError(f"it must lie within 1 and {MAX_LINK_FIGURE:g}, got {text}")
        return number

    return checked


def _seconds(text: str) -> float:
    if (seconds := parse_seconds(text)) > MAX_LINK_FIGURE:
        raise ValueError(f"it must be at most {MAX_LINK_FIGURE:g} seconds, got {text}")
    return seconds


def _within(low: float, high: float, kind: type = float) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        pattern, what = (r"\d+", "an integer") if kind is int else (r"\d+(\.\d+)?", "a number")
        if not re.fullmatch(pattern, text) or not low <= kind(text) <= high:
            raise ValueError(f"expected {what} from {low} to {high}, got {text}")
        return kind(text)

    return checked


_BANDWIDTH = _positive(parse_bandwidth)
_FLOP_RATE = _positive(parse_flop_rate)
_EFFICIENCY = _within(0.001, 1)
_COUNT = _within(1, MAX_DEVICES, int)
_ELEMENTS = _within(0, 10**9, int)
_ELEMENT_NAME = re.compile(
    r"bf16|tf32|f(16|32|64)|f32_high(est)?|f[468](E\w+)?|[us]?i(1|2|4|8|16|32|64)|complex<f(32|64)>"
)


@dataclass
class _Table:
    """A TOML table that knows where it stands, which `tomllib` does not record."""

    entries: dict[str, Any]
    file: str
    lines: list[str]
    start: int = 0

    def _lines_of(self, key: str) -> Iterator[int]:
        pattern = re.compile(rf"(^|[\[{{,.])\s*[\"']?{re.escape(key)}[\"']?\s*[=\].]")
        numbers = range(self.start, len(self.lines))
        return (n for n in numbers if pattern.search(self.lines[n].partition("#")[0]))

    def error(self, message: str, key: str | None = None) -> MeshError:
        line = next(self._lines_of(key), self.start) if key else self.start
        return MeshError(message, Position(self.file, line + 1, 1))

    def allow(self, *keys: str) -> None:
        for key in self.entries:
            if key not in keys:
                raise self.error(f"unknown key `{key}`; the keys here are {', '.join(keys)}", key)

    def get(self, key: str, parse: Callable[[str], Any], default: Any = _REQUIRED) -> Any:
        if key not in self.entries:
            if default is _REQUIRED:
                raise self.error(f"`{key}` is missing")
            return default
        try:
            return parse(str(self.entries[key]))
        except ValueError as error:
            raise self.error(f"bad `{key}`: {error}", key) from None

    def tables(self, key: str, header: str) -> list["_Table"]:
        """Those under `header`, which is `[key]` for one and `[[key]]` for a list."""
        found: Any = self.entries.get(key)
        listed = found if header.startswith("[[") else [found]
        if not listed or not isinstance(listed, list) or any(type(t) is not dict for t in listed):
            raise self.error(f"expected a table {header}", key)
        starts = list(self._lines_of(key)) or [self.start]
        return [
            _Table(entries, self.file, self.lines, starts[min(i, len(starts) - 1)])
            for i, entries in enumerate(listed)
        ]


def _levels(tables: list[_Table]) -> Iterator[Level]:
    inner = 1
    for table in tables:
        table.allow(
            *("devices", "bandwidth", "efficiency", "latency", "startup", "torus", "wraps"),
            *("bulk_startup", "bulk_latency", "small_share", "send_share", "switch_share"),
        )
        is_last = table is tables[-1]
        if is_last and "devices" in table.entries:
            message = "the last [[links]] joins all devices, so it takes no `devices`"
            raise table.error(message, "devices")
        devices = None if is_last else table.get("devices", _COUNT)
        if devices is not None and (devices == inner or devices % inner):
            message = f"`devices` must be a larger multiple of {inner}, the level before"
            raise table.error(message, "devices")
        inner = devices or inner
        yield Level(
            table.get("bandwidth", _BANDWIDTH) * table.get("efficiency", _EFFICIENCY, 1),
            table.get("latency", _seconds, 0.0),
            devices,
            table.get("torus", _within(1, MAX_MESH_RANK, int), 0),
            table.get("wraps", _COUNT, 1),
            table.get("startup", _seconds, 0.0),
            table.get("bulk_startup", _seconds, 0.0),
            table.get("bulk_latency", _seconds, 0.0),
            table.get("small_share", _EFFICIENCY, SMALL_SHARE),
            table.get("send_share", _EFFICIENCY, 1.0),
            table.get("switch_share", _within(0, 1), 0.0),
        )


def _fields(name: str, top: _Table) -> Fields:
    top.allow(
        *("memory", "memory_bandwidth", "memory_efficiency", "matrix_flops", "matrix_efficiency"),
        *("vector_flops", "kernel_latency", "overlap", "matrix_overlap", "links"),
        *("matrix_tile", "matrix_tail", "matrix_prologue", "fused_efficiency", "dispatch"),
        *("memory_reserved", "matrix_traffic"),
    )
    (rates,) = top.tables("matrix_flops", "[matrix_flops]")
    for key in rates.entries:
        if not _ELEMENT_NAME.fullmatch(key):
            raise rates.error(f"`{key}` is no element type, such as bf16, f32 or i8", key)
    f32 = rates.get("f32", _FLOP_RATE)
    share = top.get("matrix_efficiency", _EFFICIENCY, 1)
    memory_share = top.get("memory_efficiency", _EFFICIENCY, 1)
    memory = top.get("memory", _positive(parse_bytes))
    reserved = top.get("memory_reserved", parse_bytes, 0)
    if reserved >= memory:
        raise top.error("`memory_reserved` must be less than `memory`", "memory_reserved")
    return {
        "name": name,
        "memory_bytes": memory,
        "reserved_bytes": reserved,
        "memory_bandwidth": top.get("memory_bandwidth", _BANDWIDTH) * memory_share,
        "matrix_flops": tuple((key, rates.get(key, _FLOP_RATE) * share) for key in rates.entries),
        "vector_flops": top.get("vector_flops", _FLOP_RATE, f32),
        "links": tuple(_levels(top.tables("links", "[[links]]"))),
        "kernel_latency": top.get("kernel_latency", _seconds, 0.0),
        "overlap": top.get("overlap", _within(0, 1), 0.0),
        "matrix_overlap": top.get("matrix_overlap", _within(0, 1), 0.0),
        "matrix_traffic": top.get("matrix_traffic", _within(1, MAX_MATRIX_TRAFFIC), 1.0),
        "matrix_efficiency": share,
        "matrix_tile": top.get("matrix_tile", _COUNT, 1),
        "matrix_tail": top.get("matrix_tail", _ELEMENTS, 0),
        "matrix_prologue": top.get("matrix_prologue", _ELEMENTS, 0),
        "fused_efficiency": top.get("fused_efficiency", _EFFICIENCY, 1.0),
        "dispatch": top.get("dispatch", _seconds, 0.0),
    }


def _read(path: Path) -> Fields:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MeshError(f"cannot read the machine file {path}: {cause}") from None
    entries = parse_toml(text, str(path), "this is not TOML: ")
    return _fields(path.stem, _Table(entries, str(path), text.split("\n")))


@cache
def _preset(name: str) -> Fields:
    return _read(_PRESETS / f"{name}.toml")


def read_machine(source: str) -> Fields:
    """A preset's name, in either case, comes before a file of that name."""
    if source.lower() in preset_names():
        return _preset(source.lower())
    if source.lower().endswith(".toml") or os.sep in source or os.path.isfile(source):
        return _read(Path(source))
    known = ", ".join(preset_names())
    raise MeshError(f"unknown machine {source!r}; give a .toml file or one of {known}")
