"""`--verify-diagnostics`: holds diagnostics against comments like `expected-error @+1 {{...}}`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mesh_dialect.diagnostics import MeshError, MeshWarning, Position

_DESIGNATOR = re.compile(
    r"expected-(error|warning|note|remark)(-re)? *(?:@([+-][0-9]+|above|below|unknown))? *"
    r"\{\{(.*)\}\}\s*$"
)


class _Expectation(NamedTuple):
    severity: str
    text: str
    pattern: re.Pattern[str]
    line: int | None
    written_at: Position


def _pattern(text: str, is_regex: bool, at: Position) -> re.Pattern[str]:
    """In the `-re` form, what stands in inner double braces is a regular expression."""
    pieces = re.split(r"\{\{(.*?\}*)\}\}", text) if is_regex else [text]
    try:
        return re.compile(
            "".join(f"(?:{piece})" if i % 2 else re.escape(piece) for i, piece in enumerate(pieces))
        )
    except re.error as error:
        raise MeshError(f"invalid regular expression: {error}", at) from None


def _expectations(text: str, name: str, first_line: int) -> list[_Expectation]:
    rows = enumerate(text.split("\n"), first_line)
    found = {line: match for line, row in rows if (match := _DESIGNATOR.search(row))}
    expectations = []
    for line, match in found.items():
        severity, is_regex, where, message = match.groups()
        target = None if where == "unknown" else line
        if where in ("above", "below"):
            while target in found:
                target += 1 if where == "below" else -1
        elif where and where != "unknown":
            target = line + int(where)
        at = Position(name, line, match.start() + 1)
        pattern = _pattern(message, bool(is_regex), at)
        expectations.append(_Expectation(severity, message, pattern, target, at))
    return expectations


def mismatches(
    diagnostics: Iterable[MeshError | MeshWarning], text: str, name: str, first_line: int
) -> list[MeshError]:
    """An error for each diagnostic that was not expected, and each that was but did not come."""
    expectations = _expectations(text, name, first_line)
    unmet, errors = list(expectations), []
    for diagnostic in diagnostics:
        position = diagnostic.position
        line = position.line if position and position.file == name else None
        fitting = [
            expected
            for expected in expectations
            if (expected.severity, expected.line) == (diagnostic.severity, line)
            and expected.pattern.search(diagnostic.message)
        ]
        if not fitting:
            message = f"unexpected {diagnostic.severity}: {diagnostic.message}"
            errors.append(MeshError(message, position))
        elif met := next((expected for expected in fitting if expected in unmet), None):
            unmet.remove(met)
    for expected in unmet:
        message = f'expected {expected.severity} "{expected.text}" was not produced'
        errors.append(MeshError(message, expected.written_at))
    return errors
