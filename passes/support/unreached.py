"""Erasing the symbols that nothing leads to."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import symbols_used_by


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
