"""The rule table: one rule for each op name."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from xdsl.ir import Operation, SSAValue
from xdsl.traits import is_side_effect_free

from mesh_dialect.dialects.properties import name_of
from mesh_dialect.rules.rule import Rule

if TYPE_CHECKING:
    from numpy import ndarray


class Constants(Protocol):
    """Evaluation at compile time, which lets a rule see that a lookup's indices are 0, 1, 2..."""

    def of(self, value: SSAValue) -> "ndarray | None":
        """The contents of `value`, if they follow from constants alone."""
        ...

    def run(self, op: Operation, operands: "Sequence[ndarray]") -> "list[ndarray] | None": ...


_Make = TypeVar("_Make", bound=Callable[..., Rule | None])


class _Entry(NamedTuple):
    make: Callable[..., Rule | None]
    takes_constants: bool


_MAY_DIFFER = ("stablehlo.custom_call", "stablehlo.rng")
_RULES: dict[str, _Entry] = {}
_MODULES = {
    "arith": "arith",
    "chlo": "stablehlo",
    "linalg": "linalg",
    "math": "arith",
    "stablehlo": "stablehlo",
    "tensor": "tensor",
    "tosa": "tosa",
}


def is_repeatable(op: Operation) -> bool:
    """Whether running an op that has a rule twice, or never, changes nothing."""
    is_ours = op.name.partition(".")[0] in _MODULES and op.name not in _MAY_DIFFER
    return is_ours or is_side_effect_free(op)


def _load_rules_of(name: str) -> None:
    if module := _MODULES.get(name.partition(".")[0]):
        import_module(f"{__package__}.{module}")


def register_rule(*names: str, takes_constants: bool = False) -> Callable[[_Make], _Make]:
    """Makes `rule(op) -> Rule | None` say how the ops called `names` shard, in place of ours."""

    def register(make: _Make) -> _Make:
        for name in names:
            _load_rules_of(name)
            _RULES[name] = _Entry(make, takes_constants)
        return make

    return register


def rule_for(op: Operation, constants: Constants) -> Rule | None:
    """None if the op must run replicated."""
    name = name_of(op)
    if name not in _RULES:
        _load_rules_of(name)
    if (entry := _RULES.get(name)) is None:
        return None
    return entry.make(op, constants) if entry.takes_constants else entry.make(op)


def all_rules() -> dict[str, Any]:
    """Each op name with the function that makes its rule, but for the passes' own ops."""
    for dialect in _MODULES:
        _load_rules_of(dialect)
    return {name: entry.make for name, entry in sorted(_RULES.items()) if name[0] != "_"}
