"""Control flow: which values must lie alike because one flows into another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.ir.types import is_tensor

Use = tuple[Operation, int]


class Link(NamedTuple):
    """The operands at `sources` become the block arguments and results in `targets`."""

    sources: Sequence[Use]
    targets: Sequence[SSAValue]


def _for(op: Operation) -> list[Link]:
    first, arguments = len(op.operands) - len(op.results), op.regions[0].block.args[1:]
    return [
        Link([(op, first + i), (terminator_of(op.regions[0]), i)], pair)
        for i, pair in enumerate(zip(arguments, op.results, strict=True))
    ]


def _scf_while(op: Operation) -> list[Link]:
    before, after = (region.block.args for region in op.regions)
    entering = [
        Link([(op, i), (terminator_of(op.regions[1]), i)], [arg]) for i, arg in enumerate(before)
    ]
    leaving = [
        Link([(terminator_of(op.regions[0]), i + 1)], pair)
        for i, pair in enumerate(zip(after, op.results, strict=True))
    ]
    return entering + leaving


def _stablehlo_while(op: Operation) -> list[Link]:
    carried = zip(*(region.block.args for region in op.regions), op.results, strict=True)
    return [
        Link([(op, i), (terminator_of(op.regions[1]), i)], values)
        for i, values in enumerate(carried)
    ]


def _branches(op: Operation) -> list[Link]:
    return [
        Link([(terminator_of(op.regions[r]), i) for r in range(len(op.regions))], [result])
        for i, result in enumerate(op.results)
    ]


def _barrier(op: Operation) -> list[Link]:
    return [Link([(op, i)], [result]) for i, result in enumerate(op.results)]


LOOPS: dict[str, Callable[[Operation], list[Link]]] = {
    "scf.for": _for,
    "scf.while": _scf_while,
    "stablehlo.while": _stablehlo_while,
}
BRANCHES = ("scf.if", "scf.index_switch", "scf.execute_region", "stablehlo.case", "stablehlo.if")
CONTROL_FLOW = {
    **LOOPS,
    **dict.fromkeys(BRANCHES, _branches),
    "stablehlo.optimization_barrier": _barrier,
}


def links_of(op: Operation) -> list[Link] | None:
    """The links between tensors, or None if `op` is no control flow that we know."""
    if op.name not in CONTROL_FLOW or any(len(region.blocks) > 1 for region in op.regions):
        return None
    return [link for link in CONTROL_FLOW[op.name](op) if is_tensor(link.targets[0])]
