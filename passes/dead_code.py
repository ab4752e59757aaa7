"""Erasing the ops whose results nothing uses."""

from xdsl.ir import Operation
from xdsl.transforms.dead_code_elimination import is_trivially_dead


def erase_dead_ops(root: Operation) -> None:
    """One walk from the end suffices, since an op stands before its users."""
    for op in list(root.walk(reverse=True)):
        unused = op.results and all(result.first_use is None for result in op.results)
        if unused and op.parent is not None and is_trivially_dead(op):
            op.parent.erase_op(op)
