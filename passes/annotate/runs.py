"""A stack of layers that is dealt to stages becomes a *piece* for each run of its rows."""

from itertools import pairwise
from typing import NamedTuple

from xdsl.dialects.func import FuncOp

CONTINUES = "mesh.continues_stack"
"""On an argument or a result: it has the next rows of the same stack as the one before it."""


class Run(NamedTuple):
    rows: range
    mesh: str


def pieces_of(function: FuncOp) -> list[range]:
    """For each argument and then each result as the user wrote it, where its pieces are."""
    marks = [CONTINUES in own.data for own in function.arg_attrs or ()]
    marks = marks or [False] * len(function.args)
    marks += (CONTINUES in own.data for own in function.res_attrs or ())
    count = len(function.args) + len(function.function_type.outputs)
    firsts = [n for n in range(count) if n >= len(marks) or not marks[n]]
    return [range(*ends) for ends in pairwise([*firsts, count])]
