"""Erasing the ops whose results nothing uses."""

from collections.abc import Iterable

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.rules.registry import is_repeatable

_PURE_DIALECTS = ("arith.", "linalg.", "math.", "tensor.")


def _has_no_effect(op: Operation) -> bool:
    """xDSL does not mark linalg ops or arith's divisions as free of effects."""
    known = all(inner.name.startswith(_PURE_DIALECTS) for inner in op.walk())
    return known or is_trivially_dead(op)


def erase_dead_ops(root: Operation) -> None:
    """One walk from the end suffices, since an op stands before its users."""
    for op in reversed(all_ops(root)):
        for result in op.results:
            if result.first_use is not None:
                break
        else:
            if op.results and op.parent is not None and _has_no_effect(op):
                op.parent.erase_op(op)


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
