"""The rule table: a rule for each description, and for the ops that fit none, by name."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from xdsl.ir import Operation, SSAValue
from xdsl.traits import is_side_effect_free

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.registry import decoder_of, describe
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.dialects.stablehlo.pallas import kernel_name
from mesh_dialect.rules.rule import NoRule, Rule
from mesh_dialect.rules.unlike_bounds import with_unlike_bounds

if TYPE_CHECKING:
    from numpy import ndarray


class Constants(Protocol):
    """Evaluation at compile time, which lets a rule see that a lookup's indices are 0, 1, 2..."""

    def of(self, value: SSAValue) -> "ndarray | None":
        """The contents of `value`, if they follow from constants alone."""
        ...

    def if_sparse(self, value: SSAValue) -> "ndarray | None":
        """The same, unless a glance shows that they are no pattern of mostly zeros."""
        ...

    def in_each_trip(self, value: SSAValue) -> "Iterator[ndarray | None]":
        """All that `value` holds, if that follows from constants and one loop's counters."""
        ...

    def run(self, op: Operation, operands: "Sequence[ndarray]") -> "list[ndarray] | None": ...


_Answer = Rule | NoRule | None
_Make = TypeVar("_Make", bound=Callable[..., _Answer])


class _Entry(NamedTuple):
    make: Callable[..., _Answer]
    takes_constants: bool

    def __call__(self, constants: Constants, *arguments: Any) -> _Answer:
        return self.make(*arguments, constants) if self.takes_constants else self.make(*arguments)


_RULES: dict[str | type, _Entry] = {}
_USERS_RULES: set[str] = set()
_MODULES = """contractions dynamic_reshape elementwise fft indexing manual pool_gradients
    quantized ragged reductions shapes slicing stablehlo tensor top_k windows"""


@cache
def _load(with_linalg: bool) -> None:
    """The rules for linalg load xDSL's dialect, which takes as long as all the others."""
    for module in (*_MODULES.split(), *["linalg"] * with_linalg):
        import_module(f"{__package__}.{module}")


def is_repeatable(op: Operation) -> bool:
    """Whether running an op that has a rule twice, or never, changes nothing."""
    return decoder_of(op.name) is not None or is_side_effect_free(op)


def rule_of(*keys: str | type, takes_constants: bool = False) -> Callable[[_Make], _Make]:
    """Our own rules: `rule(op)` for a name, and `rule(op, description)` for a description's type.

    They yield to those of `register_rule`, whichever is loaded first.
    """

    def register(make: _Make) -> _Make:
        for key in keys:
            _RULES.setdefault(key, _Entry(make, takes_constants))
        return make

    return register


def register_rule(*names: str, takes_constants: bool = False) -> Callable[[_Make], _Make]:
    """Makes `rule(op) -> Rule | None` say how the ops called `names` shard, in place of ours.

    `@name` stands for the custom calls with that target, and for the Pallas kernel of that name.
    """

    def register(make: _Make) -> _Make:
        _RULES.update(dict.fromkeys(names, _Entry(make, takes_constants)))
        _USERS_RULES.update(names)
        return make

    return register


def _users_name(op: Operation) -> str:
    """A rule for one kernel wins over one for all custom calls."""
    name = name_of(op)
    if _USERS_RULES and name == "stablehlo.custom_call":
        kernel = f"@{kernel_name(op)}"
        return kernel if kernel in _USERS_RULES else name
    return name


def has_users_rule(op: Operation) -> bool:
    return _users_name(op) in _USERS_RULES


def _only_rule(answer: _Answer) -> Rule | None:
    return None if isinstance(answer, NoRule) else answer


def _users_rule(op: Operation, constants: Constants) -> Rule | None:
    name = _users_name(op)
    with errors_at(op, f"in the rule for {name}: "):
        return _only_rule(_RULES[name](constants, op))


def _fitted_rule(op: Operation, constants: Constants) -> Rule | None:
    from mesh_dialect.rules.fitting import fitted

    if (rule := _users_rule(op, constants)) is None or rule.notation is None:
        return rule
    with errors_at(op, f"the rule `{rule}` does not fit this {name_of(op)}: "):
        return fitted(rule.notation, op)


class _NoConstants:
    def of(self, value: SSAValue) -> None: ...

    def if_sparse(self, value: SSAValue) -> None: ...

    def in_each_trip(self, value: SSAValue) -> Iterator[None]:
        yield None

    def run(self, op: Operation, operands: "Sequence[ndarray]") -> None: ...


def stated_flops(op: Operation) -> tuple[int, int] | None:
    """Those for matrix units and the others, if an embedder's rule has `flops`."""
    rule = _users_rule(op, _NoConstants()) if has_users_rule(op) else None
    if rule is None or rule.notation is None or (flops := rule.notation.flops) is None:
        return None
    return (int(flops), 0) if rule.notation.heavy and op.operands else (0, int(flops))


def described_rule(op: Operation, description: Any, constants: Constants) -> _Answer:
    _load(isinstance(description, LoopNest))
    return _RULES[type(description)](constants, op, description)


def _answer_for(op: Operation, constants: Constants) -> _Answer:
    _load(name_of(op).startswith("linalg."))
    if has_users_rule(op):
        return _fitted_rule(op, constants)
    if (entry := _RULES.get(name_of(op))) is not None:
        return entry(constants, op)
    if (description := describe(op)) is None:
        return None
    if description.encode is None:
        return NoRule("its sizes are no constants")
    return described_rule(op, description, constants)


def rule_for(op: Operation, constants: Constants) -> Rule | None:
    """None if the op must run replicated."""
    rule = _only_rule(_answer_for(op, constants))
    return rule and with_unlike_bounds(rule, op, 0)


def why_no_rule(op: Operation, constants: Constants) -> str | None:
    """The cause, if other forms of the op have a rule."""
    answer = _answer_for(op, constants)
    return answer.cause if isinstance(answer, NoRule) else None


def all_rules() -> dict[str | type, Callable[..., _Answer]]:
    _load(True)
    return {key: entry.make for key, entry in _RULES.items()}
