"""Pass pipelines, as mlir-opt and as xdsl-opt spell them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, get_args, get_type_hints

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, ParameterType

from mesh_dialect.dialects.context import multiverse
from mesh_dialect.passes.registry import MLIR_NAMES, MLIR_PASSES, PASSES

# MLIR's options that steer how it searches, and their values. Our passes always run to the end.
_IDLE_OPTIONS = {
    "canonicalize": {
        "max_iterations": r"-?\d+",
        "max_num_rewrites": r"-?\d+",
        "region_simplify": "disabled|normal|aggressive|true|false",
        "test_convergence": "|true|false|0|1",
        "top_down": "|true|false|0|1",
    },
    "sharding-propagation": {"traversal": "forward|backward|forward-backward|backward-forward"},
    "test-constant-fold": {"max_iterations": r"-?\d+"},
}

_QUOTED = r""""[^"]*+"|'[^']*+'"""
_STEP = re.compile(
    rf"\s*+(?P<name>[\w.-]++)\s*+"
    rf"(?:(?P<opens>\()|\{{(?P<options>(?:{_QUOTED}|\{{[^{{}}]*+\}}|[^{{}}])*+)\}})?"
    r"|\s*+(?P<closes>\))|\s*+,"
)
_OPTION = re.compile(rf"\s*+([\w-]++)(?:=((?:{_QUOTED}|\S)*+))?(?:\s++|\Z)")
_VALUE = re.compile(rf"(?:{_QUOTED}|[^,])++")


@cache
def available_passes() -> Mapping[str, Callable[[], type[ModulePass]]]:
    passes = {**MLIR_PASSES, **multiverse().all_passes, **PASSES}
    return passes | {alias: passes[name] for alias, name in MLIR_NAMES.items()}


def parse_pass_pipeline(text: str) -> Iterator[ModulePass]:
    """Reads `a,b{x=1}` and `builtin.module(func.func(a,b{x=1}))`.

    Every pass of xDSL runs on the whole module, so the nesting has no effect.
    """
    text, position, depth = text.strip(), 0, 0
    while position < len(text):
        step = _STEP.match(text, position)
        if step is None or (step["closes"] and not depth):
            raise ValueError(f"cannot read the pass pipeline from here on: {text[position:]}")
        if step["opens"] and step["name"] not in ("builtin.module", "func.func", "any"):
            raise ValueError(f"passes run on builtin.module or func.func, not on {step['name']}")
        depth += bool(step["opens"]) - bool(step["closes"])
        if step["name"] and not step["opens"]:
            yield make_pass(step["name"], step["options"] or "")
        position = step.end()
    if depth:
        raise ValueError(f"the pass pipeline lacks a closing parenthesis: {text}")


def check_pass_name(name: str) -> str:
    if name not in available_passes():
        close = get_close_matches(name, available_passes(), 1)
        advice = f"did you mean {close[0]}?" if close else "see --list-passes"
        raise ValueError(f"there is no pass named {name}; {advice}")
    return MLIR_NAMES.get(name, name)


def make_pass(name: str, options: str) -> ModulePass:
    """`options` is like `portable=true plan=a/b.toml sizes=1,2`."""
    pass_class = available_passes()[check_pass_name(name)]()
    types = {key: hint for key, hint in get_type_hints(pass_class).items() if key != "name"}
    values: dict[str, tuple[ParameterType, ...]] = {}
    options, position = options.strip(), 0
    while position < len(options):
        if not (option := _OPTION.match(options, position)):
            raise ValueError(f"cannot read the options of {name}: {options[position:]}")
        key = option[1].replace("-", "_")
        position = option.end()
        if key not in types and (allowed := _IDLE_OPTIONS.get(pass_class.name, {}).get(key)):
            if not re.fullmatch(allowed, _unquoted(option[2] or "")):
                raise ValueError(f"{option[1]} of {name} must match {allowed}, got {option[2]}")
            continue
        if key not in types:
            known = ", ".join(key.replace("_", "-") for key in types) or "none"
            raise ValueError(f"{name} has no option {option[1]}; it has {known}")
        if str in _kinds(types[key]) and (path := _path_with_spaces(option)):
            values[key] = (path,)
            position = len(options) - len(options[option.start(2) + len(path) :].lstrip())
            continue
        values[key] = _option_values(option[2], types[key])
        if name in PASSES and values[key] == ("",):
            raise ValueError(f"{option[1]} of {name} is empty")
        if _kinds(types[key]) == {int} and not all(type(v) is int for v in values[key]):
            raise ValueError(f"{option[1]} of {name} takes a whole number, got {option[2]}")
    try:
        return pass_class.from_spec(ArgSpec(pass_class.name, values))
    except ValueError as error:
        raise ValueError(f"bad options for {name}: {error}") from None


def _path_with_spaces(option: re.Match[str]) -> str | None:
    """The value together with the words after it, if that names a file."""
    if not option[2]:
        return None
    rest = option.string[option.start(2) :]
    ends = [word.end() for word in re.finditer(r"\S+", rest)][1:]
    return next((rest[:end] for end in ends if os.path.isfile(rest[:end])), None)


def _kinds(hint: Any) -> set[Any]:
    return set(get_args(hint) or (hint,)) - {type(None)}


def _option_values(text: str | None, hint: Any) -> tuple[ParameterType, ...]:
    kinds = _kinds(hint)
    if kinds == {bool} and text in (None, "0", "1"):
        return (text != "0",)
    if text is None:
        return ()
    if str in kinds and not kinds & {int, ...}:
        return (_unquoted(text),)
    return tuple(map(_plain_value, _VALUE.findall(text.removeprefix("{").removesuffix("}"))))


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _plain_value(text: str) -> ParameterType:
    if text in ("true", "false"):
        return text == "true"
    if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*([eE][-+]?[0-9]+)?)?", text):
        return float(text) if "." in text else int(text)
    return _unquoted(text)
