"""The names by which a plan finds a function, its arguments and its results."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from xdsl.dialects.builtin import ModuleOp, NameLoc, StringAttr, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from mesh_dialect.analysis.calls import defined_functions, is_private
from mesh_dialect.diagnostics import MeshError, Position
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import as_tensor_type

_NAME_ATTRIBUTES = ("jax.arg_info", "jax.result_info", "ml_program.identifier", "torch.name")
_NAMES_SHOWN = 8


def entry_function(module: ModuleOp, name: str | None, at: Operation | Position) -> FuncOp:
    """The one of that name, or else the only public one, or else @main."""
    functions = defined_functions(module)
    public = [name for name, function in functions.items() if not is_private(function)]
    name = name or (public[0] if len(public) == 1 else "main")
    if name not in functions:
        known = ", ".join(f"@{name}" for name in functions) or "none"
        raise MeshError(f"there is no function @{name}; set `function` to one of: {known}", at)
    return functions[name]


def values_on(function: FuncOp, side: str) -> Sequence[SSAValue]:
    return function.args if side == "argument" else terminator_of(function.body).operands


def value_names(function: FuncOp, side: str, given: Sequence[str] = ()) -> list[list[str]]:
    """Every name that each argument or result goes by, the best first."""
    values = values_on(function, side)
    attributes = function.arg_attrs if side == "argument" else function.res_attrs
    if given and len(given) != len(values):
        raise ValueError(
            f"`{side}_names` has {len(given)} names, but the function has {len(values)} {side}s"
        )
    names = []
    for i, value in enumerate(values):
        found = [attributes.data[i].data.get(key) for key in _NAME_ATTRIBUTES] if attributes else []
        if isinstance(value, BlockArgument) and isinstance(value.location, NameLoc):
            found.append(value.location.desc)
        own = [*given[i : i + 1], *(name.data for name in found if isinstance(name, StringAttr))]
        own += filter(None, dict.fromkeys((unannotated(value).name_hint, value.name_hint)))
        names.append([*own, f"{'arg' if side == 'argument' else side}{i}"])
    return names


def matches(pattern: str, names: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _can_be_sharded(value: SSAValue) -> bool:
    return isinstance(as_tensor_type(value.type), TensorType)


def selected(
    wanted: Sequence[int | str], side: str, values: Sequence[SSAValue], names: list[list[str]]
) -> list[int]:
    """The tensors at those positions, or of those names. Raises a ValueError if one has none."""
    matched = []
    for each in wanted:
        if isinstance(each, int):
            if not -len(values) <= each < len(values):
                raise ValueError(f"there is no {side} {each}: the function has {len(values)}")
            if not _can_be_sharded(values[each]):
                raise ValueError(f"{side} {each} is {values[each].type}, not a tensor")
            matched.append(each % len(values))
            continue
        found = [
            i for i, own in enumerate(names) if _can_be_sharded(values[i]) and matches(each, own)
        ]
        if not found:
            shown = ", ".join(own[0] for own in names[:_NAMES_SHOWN])
            shown += ", ..." if len(names) > _NAMES_SHOWN else ""
            raise ValueError(f"the pattern {each!r} matches no {side}; the names are {shown}")
        matched += found
    return matched
