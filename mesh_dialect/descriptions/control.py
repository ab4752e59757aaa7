"""Control flow: loops, branches, and the values that flow into one another through them."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.ir.types import is_tensor

Use = tuple[Operation, int]


class Link(NamedTuple):
    """The operands at `sources` become the block arguments and results in `targets`."""

    sources: Sequence[Use]
    targets: Sequence[SSAValue]


class Loop(NamedTuple):
    """Its last operands start the carried values, and its last region yields their successors."""

    is_counted: bool = False
    """It begins with a start, a bound and a step, and its body's arguments with the counter.
    Otherwise the first region yields the condition."""
    forwards: bool = False
    """The body and the results get what follows the condition, and not the carried values."""


LOOPS = {
    "scf.for": Loop(is_counted=True),
    "scf.while": Loop(forwards=True),
    "stablehlo.while": Loop(),
}
_BRANCHES = ("scf.if", "scf.index_switch", "scf.execute_region", "stablehlo.case", "stablehlo.if")
CONTROL_FLOW = (*LOOPS, *_BRANCHES, "stablehlo.optimization_barrier")
RECOMPUTES = "mesh.recomputes"
"""On a loop with ops that run again, or on a barrier that holds such ops back.

The last of a barrier's several operands says how long."""


def loop_of(op: Operation) -> Loop | None:
    return LOOPS.get(op.name)


def is_loop(op: Operation) -> bool:
    return op.name in LOOPS


def is_branch(op: Operation) -> bool:
    """Whether at most one of the op's regions runs, and once."""
    return op.name in _BRANCHES or op.name == "tosa.cond_if"


def is_control_flow(op: Operation) -> bool:
    """Whether the op's regions are programs on tensors, and not the scalar body of a kernel."""
    return bool(op.regions) and (
        is_loop(op) or is_branch(op) or op.name.startswith(("scf.", "affine."))
    )


def _loop_links(op: Operation, loop: Loop) -> list[Link]:
    arguments = [region.block.args[loop.is_counted :] for region in op.regions]
    first, last = len(op.operands) - len(arguments[0]), terminator_of(op.regions[-1])
    entering = [[(op, first + i), (last, i)] for i in range(len(arguments[0]))]
    if not loop.forwards:
        return list(map(Link, entering, zip(*arguments, op.results, strict=True)))
    leaving = [[(terminator_of(op.regions[0]), i + 1)] for i in range(len(op.results))]
    targets = *zip(arguments[0]), *zip(arguments[1], op.results, strict=True)
    return list(map(Link, entering + leaving, targets))


def all_links_of(op: Operation) -> list[Link] | None:
    """None if `op` is no control flow that we know."""
    if op.name not in CONTROL_FLOW or any(len(region.blocks) > 1 for region in op.regions):
        return None
    if (loop := loop_of(op)) is not None:
        return _loop_links(op, loop)
    ends = [terminator_of(region) for region in op.regions if op.results] or [op]
    return [Link([(end, i) for end in ends], [result]) for i, result in enumerate(op.results)]


def links_of(op: Operation) -> list[Link] | None:
    """Only those between tensors."""
    links = all_links_of(op)
    return links and [link for link in links if is_tensor(link.targets[0])]
