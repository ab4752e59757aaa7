"""Inlining the small functions in which JAX wraps a pad, a flip or a roll.

A chain of movements is found within one block, so a call would cut it in two.
"""

from collections.abc import Collection
from functools import cache

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.calls import callee_of, calls_in, is_private
from mesh_dialect.descriptions.arithmetic import Window
from mesh_dialect.descriptions.movement import Movement, Scatter
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.symbols import symbols_used_by
from mesh_dialect.ir.types import shape_of
from mesh_dialect.rules.registry import is_repeatable

_MOST_OPS = 40


def _size_if_moving(function: FuncOp, callers: tuple[FuncOp, ...] = ()) -> int | None:
    """Its ops with those of its callees, if all are movements or work on scalars."""
    if len(function.body.blocks) != 1 or function in callers or len(callers) > 2:
        return None
    count, moves = 0, False
    for op in list(function.body.block.ops)[:-1]:
        if (callee := callee_of(op)) is not None:
            if (size := _size_if_moving(callee, (*callers, function))) is None:
                return None
            count, moves = count + size, True
        elif isinstance(describe(op), Movement):
            count, moves = count + 1, True
        elif op.name.startswith("mesh.") or any(map(shape_of, op.results)) or not is_repeatable(op):
            return None
        if count > _MOST_OPS:
            return None
    return count if moves else None


def inline_movements(functions: Collection[FuncOp]) -> bool:
    """Inlines the calls that stand next to a movement or a window. Returns whether any did."""
    size_of, inlined = cache(_size_if_moving), set[FuncOp]()

    def is_wrapper(op: Operation | Block) -> bool:
        callee = callee_of(op) if isinstance(op, Operation) else None
        if callee is None or "no_inline" in op.attributes:  # pyright: ignore[reportAttributeAccessIssue]
            return False
        return size_of(callee) is not None

    def moves(op: Operation | Block, *kinds: type) -> bool:
        return is_wrapper(op) or (isinstance(op, Operation) and isinstance(describe(op), kinds))

    pending = [op for function in functions for op in calls_in(function) if is_wrapper(op)]
    while pending:
        call = pending.pop()
        users = (use.operation for result in call.results for use in result.uses)
        follows = any(moves(value.owner, Movement) for value in call.operands)
        if (follows or any(moves(user, Movement, Window, Scatter) for user in users)) and (
            callee := callee_of(call)
        ):
            values: dict[SSAValue, SSAValue] = dict(zip(callee.args, call.operands, strict=True))
            *ops, end = callee.body.block.ops
            copies = [op.clone(values) for op in ops]
            Rewriter.replace_op(call, copies, [values[value] for value in end.operands])
            for op in reversed(copies):  # An unused slice would keep its operand out of a chain.
                if not any(result.first_use for result in op.results):
                    Rewriter.erase_op(op)
            pending += (op for op in copies if op.parent and is_wrapper(op))
            inlined.add(callee)
    for module in {callee.parent_op() for callee in inlined}:
        _erase_uncalled(module, inlined)
    return bool(inlined)


def _erase_uncalled(module: Operation | None, functions: set[FuncOp]) -> None:
    block = module.regions[0].block if module else Block()
    while True:
        used = {name for op in block.ops for name in symbols_used_by(op, set())}
        unused = [
            f
            for f in functions
            if f.parent is block and is_private(f) and f.sym_name.data not in used
        ]
        if not unused:
            return
        for function in unused:
            block.erase_op(function)
