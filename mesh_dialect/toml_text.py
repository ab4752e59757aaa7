"""Parsing the TOML of plans and machines, with errors that have a position."""

import re
import tomllib
import unicodedata
from bisect import bisect_left
from typing import Any

from mesh_dialect.diagnostics import MeshError, Position


def too_large(error: Exception) -> str:
    """Python's own message advises changing the interpreter's limits."""
    is_nesting = isinstance(error, RecursionError)
    return "values are nested too deeply" if is_nesting else "a number has too many digits"


def _syntax_error(error: tomllib.TOMLDecodeError, text: str, file: str, prefix: str) -> MeshError:
    cause, _, place = str(error).rpartition(" (at ")
    line, column = map(int, re.findall(r"\d+", place) or (text.rstrip().count("\n") + 1, 1))
    # A no-break space or a curly quote, as pasted from a page, looks like the right character.
    character = text.split("\n")[line - 1][column - 1 : column]
    if not character.isascii():
        cause += f" at U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    return MeshError(prefix + cause, Position(file, line, column))


def parse_toml(text: str, file: str, prefix: str = "") -> dict[str, Any]:
    """`prefix` stands before the message of a syntax error."""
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
        raise _syntax_error(error, text, file, prefix) from None
    except (ValueError, RecursionError) as error:  # These come without a position.
        line = bisect_left(range(len(lines)), True, key=overflows_by)
        raise MeshError(too_large(error), Position(file, line, 1)) from None
