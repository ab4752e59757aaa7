"""What a pass and its options do, from their docstrings."""

import ast
import dataclasses
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

_WIDTH = 100


class Option(NamedTuple):
    name: str
    default: str
    meaning: str


def options_of(definition: type) -> list[Option]:
    """A field's meaning is the string that follows it in the source."""
    docs = {}
    for base in definition.__mro__:
        if base.__module__.startswith("mesh_dialect"):
            (parsed,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for field, after in pairwise(getattr(parsed, "body", ())):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    docs[ast.unparse(field.target)] = ast.literal_eval(after.value)
    return [
        Option(
            field.name.replace("_", "-"),
            "required" if field.default is dataclasses.MISSING else str(field.default).lower(),
            " ".join(docs[field.name].split()),
        )
        for field in dataclasses.fields(definition)
    ]


def _wrapped(text: str, first: int, later: int) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=" " * first, subsequent_indent=" " * later)


def _describe_options(options: Iterable[Option]) -> Iterator[str]:
    return (_wrapped(f"{name} ({default}): {meaning}", 8, 10) for name, default, meaning in options)


def describe_passes(passes: Mapping[str, Callable[[], type]]) -> Iterator[str]:
    """Options that several passes have are described once, at the end."""
    options = {name: options_of(passes[name]()) for name in sorted(passes)}
    owners: dict[Option, list[str]] = defaultdict(list)
    for name, own in options.items():
        for option in own:
            owners[option].append(name)
    for name, own in options.items():
        summary = inspect.cleandoc(passes[name]().__doc__ or "").partition("\n\n")[0]
        yield f"  --{name}\n{_wrapped(summary, 6, 6)}"
        yield from _describe_options(option for option in own if len(owners[option]) == 1)
        if any(len(owners[option]) > 1 for option in own):
            yield _wrapped("Takes the shared options below.", 8, 10)
    shared: dict[str, list[Option]] = defaultdict(list)
    for option, names in owners.items():
        if len(names) > 1:
            shared[", ".join(names)].append(option)
    for names, listed in shared.items():
        title = f"shared options of {names}:"
        yield "\n" + textwrap.fill(title, _WIDTH, break_on_hyphens=False)
        yield from _describe_options(listed)
