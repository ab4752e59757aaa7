"""Erasing the ops whose results nothing uses."""

from xdsl.ir import Operation
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from mesh_dialect.dialects.shortcuts import all_ops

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
