"""Shows the sharding rules, so that FileCheck can test them without a mesh or a solver."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.rules.registry import rule_for
from mesh_dialect.rules.rule import ADDITIVE, ALL_KINDS, Rule
from mesh_dialect.runtime.constants import Evaluator


def _letters(factors: Iterable[int]) -> str:
    return "".join(chr(ord("a") + factor) for factor in sorted(factors))


def _operands(numbers: Iterable[int]) -> str:
    return " ".join(f"%{number}" for number in sorted(numbers))


def _facts(rule: Rule) -> Iterator[str]:
    """Every field that differs from its default. `%1` is operand 1."""
    yield str(rule)
    for name in ("whole", "reduced", "in_blocks", "even", "static"):
        if factors := getattr(rule, name):
            yield f"{name} {_letters(factors)}"
    if rule.sizes:
        yield "sizes " + " ".join(
            f"{_letters([f])}={'?' if n is None else n}" for f, n in rule.sizes
        )
    if rule.reduced and rule.kinds:
        yield "partial " + " ".join(kind or "none" for kind in rule.kinds)
    for operand, result in rule.accumulators:
        part = " in part" * (operand == rule.partly_updated)
        yield f"%{operand} accumulates result {result}{part}"
    for way in rule.linear:
        kinds = {ALL_KINDS: "any", ADDITIVE: "sum"}.get(way.kinds) or " ".join(sorted(way.kinds))
        effect = " divided" * way.divides + " negated" * way.negates
        yield f"passes {kinds} of {_operands(way.operands)}{effect}"
    for operand, kind, reduced_only in rule.masks:
        yield f"masks %{operand} for {kind}{'' if reduced_only else ' everywhere'}"
    yield from map(str, rule.exchanges)
    if rule.unread:
        yield f"unread {_operands(rule.unread)}"
    for name in ("splat", "repeats"):
        if (value := getattr(rule, name)) is not None:
            yield f"{name} {'%' * (name == 'repeats')}{value}"
    yield from (name for name in ("heavy", "static_hook", "localize") if getattr(rule, name))


@dataclass(frozen=True)
class PrintRulesPass(ModulePass):
    """Prints the sharding rule of each op on tensors, as comments ahead of the unchanged module.

    A letter is a factor, `(ab)` is a dimension that is a product of two, and `_` stays whole.
    """

    name = "test-print-sharding-rules"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        constants = Evaluator()
        for inner in op.walk():
            if isinstance(inner, FuncOp):
                print(f"// @{inner.sym_name.data}")
            has_tensors = any(map(is_tensor, (*inner.operands, *inner.results)))
            if has_tensors and (rule := rule_for(inner, constants)) is not None:
                print(f"// {name_of(inner)}: {'; '.join(_facts(rule))}")
