"""Erasing the work behind values that have lost their users."""

from collections.abc import Iterable

from xdsl.ir import Block, Operation, OpResult, SSAValue

from mesh_dialect.rules.registry import is_repeatable


def is_removable(op: Operation) -> bool:
    """An annotation stays, and so does the tensor that it speaks of."""
    return bool(op.results) and not op.name.startswith("mesh.") and is_repeatable(op)


def erase_behind(values: Iterable[SSAValue], within: Block | None = None) -> None:
    pending = list(values)
    while pending:
        op = value.op if isinstance(value := pending.pop(), OpResult) else None
        if op is None or op.parent is None or within not in (None, op.parent) or op.regions[1:]:
            continue
        if is_removable(op) and not any(result.first_use for result in op.results):
            pending += (operand for inner in op.walk() for operand in inner.operands)
            op.parent.erase_op(op)
