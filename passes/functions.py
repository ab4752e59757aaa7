"""MLIR's `inline` and `symbol-dce`, which xDSL lacks."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import callee_of, callees_first, defined_functions, reachable_ops
from mesh_dialect.ir.symbols import modules_in, symbols_used_by
from mesh_dialect.ir.tasks import STAGE, TASK
from mesh_dialect.passes.base import AtomicPass


def erase_unreached(module: ModuleOp, may_go: Callable[[Operation], bool]) -> None:
    """Erases the symbols that `may_go`, unless one that stays leads to them."""
    unreached = {
        name.data: op
        for op in module.ops
        if isinstance(name := op.properties.get("sym_name"), StringAttr) and may_go(op)
    }
    candidates = set(unreached.values())
    pending = [op for op in module.ops if op not in candidates]
    while pending:
        pending += map(unreached.pop, symbols_used_by(pending.pop()) & unreached.keys())
    for op in unreached.values():
        Rewriter.erase_op(op)


def _is_private(op: Operation) -> bool:
    return op.properties.get("sym_visibility") == StringAttr("private")


@dataclass(frozen=True)
class SymbolDCEPass(AtomicPass):
    """Erases the private functions and globals that nothing public leads to."""

    name = "symbol-dce"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        for inner in modules_in(module):
            erase_unreached(inner, _is_private)


def _inline_into(function: FuncOp, finished: set[FuncOp]) -> None:
    for call in list(function.walk()):
        callee = callee_of(call)
        if callee is None or callee not in finished or len(callee.body.blocks) > 1:
            continue
        if TASK in callee.attributes or STAGE in call.attributes:
            continue
        if any(op.get_attr_or_prop("no_inline") is not None for op in (call, callee)):
            continue
        body = callee.body.clone().block
        end = body.last_op
        assert end is not None
        Rewriter.inline_block(body, InsertPoint.before(call), call.operands)
        Rewriter.replace_op(call, [], end.operands)
        Rewriter.erase_op(end)


@dataclass(frozen=True)
class InlinePass(AtomicPass):
    """Replaces calls by their callees' bodies, and erases the private functions left unused.

    A recursive call stays, and so does one to a function with several blocks or with `no_inline`,
    or to the task of a stage.
    """

    name = "inline"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        for inner in modules_in(module):
            finished: set[FuncOp] = set()
            for root in defined_functions(inner).values():
                if root not in finished:
                    reachable_ops(root)  # Refuses calls that multiply beyond the limit.
                for function in callees_first(root, finished):
                    _inline_into(function, finished)
                    finished.add(function)
            erase_unreached(inner, lambda op: isinstance(op, FuncOp) and _is_private(op))
