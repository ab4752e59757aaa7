"""Staying within a memory limit by gathering a tensor again rather than keeping it."""

from itertools import pairwise
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue, Use

from mesh_dialect.analysis.memory import is_control_flow, live_bytes
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.ir.collective_base import REGATHERED
from mesh_dialect.ir.collectives import AllGatherOp, PureCollectiveOp
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.support.dead_code import erase_dead_ops
from mesh_dialect.rules.registry import is_repeatable

_LONGEST_CHAIN = 12


class _Gap(NamedTuple):
    """Between the ops at `start` and `stop`, nothing reads a value that `chain` can make again."""

    start: int
    stop: int
    saving: int
    root: SSAValue
    chain: list[Operation]
    later_uses: list[Use]


def _is_data(value: SSAValue) -> bool:
    """Not a constant or an empty tensor."""
    owner = value.owner
    return is_tensor(value) and (
        isinstance(owner, Block) or any(map(is_tensor, owner.operands)) or not is_repeatable(owner)
    )


def _chain_to(value: SSAValue) -> tuple[SSAValue, list[Operation]] | None:
    """The smallest tensor from which gathers and ops of one input make `value`, and those ops."""
    chain: list[Operation] = []
    best, size, block = None, tensor_bytes(value), value.owner.parent
    while isinstance(value, OpResult) and value.op.parent is block and len(chain) < _LONGEST_CHAIN:
        op = value.op
        inputs = set(filter(_is_data, op.operands))
        moves = isinstance(op, PureCollectiveOp) and op.kind is None
        if (
            len(inputs) != 1
            or len(op.results) != 1
            or not (moves or is_repeatable(op))
            or is_control_flow(op)
        ):
            break
        chain.insert(0, op)
        value = inputs.pop()
        if isinstance(op, AllGatherOp) and tensor_bytes(value) < size:
            best, size = (value, list(chain)), tensor_bytes(value)
        elif best and (moves or tensor_bytes(value) <= size):
            best = (value, list(chain)) if isinstance(op, PureCollectiveOp) else best
    return best


def _gaps(ops: list[Operation]) -> list[_Gap]:
    place = {inner: i for i, op in enumerate(ops) for inner in op.walk()}
    gaps = []
    for op in ops:
        if len(op.results) != 1 or (found := _chain_to(op.results[0])) is None:
            continue
        root, chain = found
        uses = sorted(op.results[0].uses, key=lambda use: place[use.operation])
        root_end = max(place.get(use.operation, len(ops)) for use in root.uses)
        for start, stop in pairwise([place[op], *(place[use.operation] for use in uses)]):
            saving = tensor_bytes(op.results[0]) - (root_end < stop) * tensor_bytes(root)
            if stop - start > 1 and saving > 0:
                later = [use for use in uses if place[use.operation] >= stop]
                gaps.append(_Gap(start, stop, saving, root, chain, later))
    return gaps


def _choose(gaps: list[_Gap], live: list[int], limit: int) -> list[_Gap]:
    """The longest gaps over the peak, until it is low enough."""
    import numpy as np

    held, chosen = np.array(live, dtype=float), []
    first_peak = int(held.argmax())
    gaps = sorted(gaps, key=lambda gap: (gap.start - gap.stop) * gap.saving)
    while held.max() > limit:
        # Even where the new peak is out of reach, what spans the old one is not worth keeping.
        peaks = [peak for peak in (int(held.argmax()), first_peak) if held[peak] > limit]
        gap = next((g for peak in peaks for g in gaps if g.start < peak < g.stop), None)
        if gap is None:
            break
        held[gap.start + 1 : gap.stop] -= gap.saving
        chosen.append(gap)
        gaps = [other for other in gaps if other is not gap]
    return sorted(chosen, key=lambda gap: gap.stop)


def _behind_barrier(root: SSAValue, user: Operation, wanted: SSAValue) -> SSAValue:
    """XLA would merge the gathers, or run this one early, unless it waits for another input."""
    from mesh_dialect.dialects.stablehlo.ops import make_op

    others = [
        i for i, value in enumerate(user.operands) if value is not wanted and _is_data(value)
    ][:1]
    operands = [root, *(user.operands[i] for i in others)]
    barrier = make_op("stablehlo.optimization_barrier", operands, [v.type for v in operands])
    barrier.location = user.location
    assert user.parent is not None
    user.parent.insert_op_before(barrier, user)
    for i in others:
        user.operands[i] = barrier.results[1]
    return barrier.results[0]


def _repeat(gap: _Gap, user: Operation, number: int, is_stablehlo: bool) -> None:
    assert user.parent is not None
    current = gap.later_uses[0].operation.operands[gap.later_uses[0].index]
    value = _behind_barrier(gap.root, user, current) if is_stablehlo else gap.root
    for op in gap.chain:
        copy = op.clone(dict.fromkeys(filter(_is_data, op.operands), value))
        if isinstance(op, PureCollectiveOp):
            copy.attributes[REGATHERED] = IntegerAttr(number, i64)
        user.parent.insert_op_before(copy, user)
        value = copy.results[0]
    for use in gap.later_uses:
        use.operation.operands[use.index] = value


def regather(function: FuncOp, limit: int) -> None:
    is_stablehlo = any(op.name.startswith("stablehlo.") for op in function.walk())
    inner = [
        r.block
        for op in function.walk()
        if is_control_flow(op)
        for r in op.regions
        if len(r.blocks) == 1
    ]
    repeated = 0
    for block in (function.body.block, *inner):
        ops = list(block.ops)
        if gaps := _gaps(ops):
            live = live_bytes(function)
            for gap in _choose(gaps, [live[op] for op in ops], limit):
                _repeat(gap, ops[gap.stop], repeated, is_stablehlo)
                repeated += 1
    erase_dead_ops(function)
