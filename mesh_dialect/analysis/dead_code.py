"""Erasing the ops whose results nothing uses."""

from collections.abc import Callable, Iterable

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.traits import is_side_effect_free
from xdsl.transforms.dead_code_elimination import would_be_trivially_dead

from mesh_dialect.dialects.shortcuts import all_ops, operands_in

_PURE = ("affine.max", "affine.min", "arith.", "linalg.", "math.", "tensor.")


def has_no_effect(op: Operation) -> bool:
    """xDSL does not mark linalg ops, `affine.min` or arith's divisions as free of effects."""
    others = (inner for inner in all_ops(op) if not inner.name.startswith(_PURE))
    return all(map(is_side_effect_free, others)) or would_be_trivially_dead(op)


def is_removable(op: Operation) -> bool:
    """Before partitioning. An annotation stays, and so does the tensor that it speaks of."""
    return bool(op.results) and not op.name.startswith("mesh.") and has_no_effect(op)


def erase_unused(ops: Iterable[Operation], may_go: Callable[[Operation], bool]) -> None:
    """Those of `ops` that `may_go` and have no users, and then those that only they used."""
    pending = list(ops)
    while pending:
        op = pending.pop()
        for result in op.results:
            if result.first_use is not None:
                break
        else:
            if op.results and op.parent is not None and may_go(op):
                pending += _producers(own for inner in all_ops(op) for own in operands_in(inner))
                op.parent.erase_op(op)


def _producers(values: Iterable[SSAValue]) -> list[Operation]:
    return [value.op for value in values if isinstance(value, OpResult)]


def erase_dead_ops(root: Operation) -> None:
    erase_unused(all_ops(root), has_no_effect)


def erase_behind(values: Iterable[SSAValue], within: Block | None = None) -> None:
    """The work for `values`, which have lost users. Loops and branches may hold annotations."""

    def may_go(op: Operation) -> bool:
        return within in (None, op.parent) and len(op.regions) < 2 and is_removable(op)

    erase_unused(_producers(values), may_go)
