"""MLIR's `inline` and `symbol-dce`, which xDSL lacks."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.calls import callee_of, callees_first, defined_functions, reachable_ops
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.passes.support.inlining import inline_call, may_inline
from mesh_dialect.passes.support.unreached import erase_unreached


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
        if callee_of(call) in finished and may_inline(call):
            inline_call(call)


@dataclass(frozen=True)
class InlinePass(AtomicPass):
    """Replaces calls by their callees' bodies, and erases the private functions left unused.

    A recursive call stays, and so does one with frontend attributes, or to a function with several
    blocks or with `no_inline`, or to the task of a stage.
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
