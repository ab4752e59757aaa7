"""How a loop's tiling waits, as attributes, while its op is partitioned."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

WAS_PARALLEL = "mesh.was_parallel"
"""On an `scf.for` that stands for a counter of an `scf.forall` or `scf.parallel`."""
TILING = "mesh.tiling"
"""On a linalg op: the loops that were around it, as in "forall d0:16, for d2:4"."""
HAS_TILING = "mesh.has_tiling"
"""On a function that reaches such an op. It spares all others the search."""
OWN_TRIPS = "mesh.own_trips"
"""On the outermost loop that is written for a device."""


class Level(NamedTuple):
    """A loop around an op, which walks one of the op's own loops."""

    loop: int
    step: int
    is_parallel: bool


def write_levels(op: Operation, levels: Sequence[Level]) -> None:
    texts = (f"{'forall' if own.is_parallel else 'for'} d{own.loop}:{own.step}" for own in levels)
    op.attributes[TILING] = StringAttr(", ".join(texts))


def pop_levels(op: Operation) -> list[Level]:
    mark = op.attributes.pop(TILING, None)
    if not isinstance(mark, StringAttr):
        return []
    found = re.findall(r"(forall|for) d(\d+):([1-9]\d*)", mark.data)
    return [Level(int(loop), int(step), kind == "forall") for kind, loop, step in found]
