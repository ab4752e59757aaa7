"""Erasing the work that nobody uses, which would otherwise get tasks and transfers."""

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import callee_of, reachable_ops
from mesh_dialect.analysis.dead_code import erase_dead_ops, has_no_effect
from mesh_dialect.descriptions.control import is_control_flow
from mesh_dialect.dialects.shortcuts import all_ops


def _only_computes(outer: Operation) -> bool:
    ops = all_ops(outer)
    for callee in dict.fromkeys(filter(None, map(callee_of, ops))):
        ops += reachable_ops(callee)
    leaves = (op for op in ops if not (is_control_flow(op) or callee_of(op)))
    plain = (op for op in leaves if op.next_op is not None and not isinstance(op, FuncOp))
    return all(op.results and has_no_effect(op) for op in plain)


def erase_dead_work(function: FuncOp) -> None:
    """Also the loops and branches that have no results left, or that call other functions."""
    erase_dead_ops(function)
    has_changed = False
    for op in reversed(all_ops(function)):
        is_unused = all(result.first_use is None for result in op.results)
        if is_unused and (is_control_flow(op) or callee_of(op)) and _only_computes(op):
            Rewriter.erase_op(op)
            has_changed = True
    if has_changed:
        erase_dead_work(function)
