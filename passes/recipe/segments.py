"""Recomputation within one block, as in the gradient of unrolled layers.

The forward pass is cut into segments where little passes from one to the next, and that is saved.
Each segment runs again when the backward pass first needs it.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from xdsl.dialects.builtin import BoolAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.descriptions.control import RECOMPUTES, is_loop
from mesh_dialect.dialects.shortcuts import all_ops, ops_of
from mesh_dialect.dialects.stablehlo.ops import make_op
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.ir.shard_op import ShardOp, unannotated
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.recipe.building import ProgramBuilder
from mesh_dialect.passes.recipe.saving import (
    Arithmetic,
    copies_of,
    ops_behind,
    ops_to_repeat,
)


def _held(spans: Iterable[tuple[SSAValue, int, int]], length: int) -> list[int]:
    """Behind each op, the bytes of the values whose span goes on from there."""
    changes = [0] * (length + 1)
    for value, first, stop in spans:
        changes[first] += tensor_bytes(value)
        changes[stop] -= tensor_bytes(value)
    return list(accumulate(changes))[:length]


def _cuts_for(most: float, kept: Sequence[int], passing: Sequence[int]) -> list[int]:
    """Segments that keep about `most` bytes. Each ends where the least passes on.

    `kept` has, for each op, the bytes that are kept for the backward pass up to there.
    """
    cuts: list[int] = []
    start = 0
    before = 0
    while kept[-1] - before > most:
        enough = [t for t in range(start, len(kept)) if kept[t] - before > most / 2]
        window = [t for t in enough if kept[t] <= max(before + most, kept[enough[0]])]
        cut = min(window, key=passing.__getitem__)
        cuts.append(cut)
        start = cut + 1
        before = kept[cut]
    return cuts


def _best_cuts(kept: Sequence[int], passing: Sequence[int], most_segments: int) -> list[int]:
    """For the least memory: all that is saved at the cuts, and the largest segment."""

    def memory(cuts: list[int]) -> int:
        totals = [0, *(kept[cut] for cut in cuts), kept[-1]]
        largest = max(after - before for before, after in pairwise(totals))
        return largest + sum(passing[cut] for cut in cuts)

    counts = (1 << power for power in range(most_segments.bit_length() + 1))
    return min((_cuts_for(kept[-1] / count, kept, passing) for count in counts), key=memory)


class _Passes:
    """The forward pass ends where the most is held that was read once and will be read again."""

    def __init__(self, block: Block, arithmetic: Arithmetic) -> None:
        self.ops = ops_of(block)
        self.born: dict[SSAValue, int] = {}
        self.reads: dict[SSAValue, list[int]] = {}
        self.constants: set[SSAValue] = set()
        self.activations: set[SSAValue] = set()
        """What follows from a product. All else is cheaply made from the arguments."""
        for time, op in enumerate(self.ops):
            if isinstance(op, ShardOp) and unannotated(op.src).owner is block:
                continue  # Like the argument itself, it is held anyway.
            inputs = inputs_of(op)
            for value in filter(self.born.__contains__, inputs):
                self.reads.setdefault(value, []).append(time)
            self.born.update(dict.fromkeys(op.results, time))
            if arithmetic.flops(op) or not self.activations.isdisjoint(inputs):
                self.activations.update(op.results)
            elif self.constants.issuperset(inputs) and arithmetic.repeats_exactly(op):
                self.constants.update(op.results)
        reused = ((own, times[0], times[-1]) for own, times in self._reads_of_activations())
        held = _held(reused, len(self.ops))
        self.turn = held.index(max(held))
        self.wanted = {
            value: None
            for value, times in self.reads.items()
            if self.born[value] <= self.turn < times[-1] and value not in self.constants
        }

    def second_product(self, arithmetic: Arithmetic) -> Operation | None:
        """The first of the backward pass that follows from another. The loss is done by then."""
        derived: set[SSAValue] = set()
        for op in self.ops[self.turn + 1 :]:
            follows = not derived.isdisjoint(inputs_of(op))
            if follows and arithmetic.flops(op):
                return op
            if follows or arithmetic.flops(op):
                derived.update(op.results)
        return None

    def _reads_of_activations(self) -> list[tuple[SSAValue, list[int]]]:
        return [(own, times) for own, times in self.reads.items() if own in self.activations]

    def candidates(self, arithmetic: Arithmetic) -> list[Operation]:
        """The ops that may run again: none that feeds the next segment, and none of the last."""
        length = self.turn + 1
        forward = [
            (value, self.born[value], max(time for time in times if time <= self.turn))
            for value, times in self._reads_of_activations()
            if times[0] <= self.turn
        ]
        spans = ((value, self.born[value], length) for value in self.wanted)
        products = sum(map(bool, map(arithmetic.flops, self.ops[:length])))
        cuts = _best_cuts(_held(spans, length), _held(forward, length), products)
        passed_on = {
            value.owner for value, first, last in forward if any(first <= t < last for t in cuts)
        }
        return [
            op
            for op in self.ops[: max(cuts, default=-1) + 1]
            if op not in passed_on and not is_loop(op) and arithmetic.repeats_exactly(op)
            if op.results and op.results[0] in self.born
        ]


def _tied_to(
    user: Operation, roots: Sequence[SSAValue], anchor: SSAValue | None
) -> dict[SSAValue, SSAValue]:
    """Passes them through a barrier, so that XLA neither merges the copies nor runs them early."""
    operands = [*roots, *filter(None, [anchor])]
    barrier = make_op("stablehlo.optimization_barrier", operands, [own.type for own in operands])
    barrier.attributes[RECOMPUTES] = BoolAttr.from_bool(True)
    barrier.location = user.location
    Rewriter.insert_op(barrier, InsertPoint.before(user))
    return dict(zip(operands, barrier.results, strict=True))


def recompute_within(
    block: Block, build: ProgramBuilder, arithmetic: Arithmetic, is_selective: bool
) -> bool:
    """Returns whether anything runs again."""
    passes = _Passes(block, arithmetic)

    def takes_memory(value: SSAValue) -> bool:
        return value in passes.born and value not in passes.constants

    ops = passes.candidates(arithmetic)
    worth = arithmetic.worth_of_a_byte(passes.ops[: passes.turn + 1], is_selective)
    repeated = ops_to_repeat(ops, passes.wanted, takes_memory, arithmetic, worth)
    copies: dict[SSAValue, SSAValue] = {}
    latest: SSAValue | None = None
    """The newest value of the backward pass."""
    after_loss = passes.second_product(arithmetic) if repeated else None
    for user in passes.ops[passes.turn + 1 :]:
        inputs = inputs_of(user)
        again, roots = ops_behind(
            [own for own in inputs if own.owner in repeated], repeated, copies
        )
        roots = [own for own in roots if is_tensor(own) and own not in passes.constants]
        late = [own for own in inputs if passes.born.get(own, 0) > passes.turn]
        anchor = next((own for own in late if own in passes.activations and is_tensor(own)), latest)
        # XLA would put off the loss until the first copies, and keep the logits for it.
        is_tied = roots or (user is after_loss and anchor in inputs and not copies)
        tied = _tied_to(user, roots, anchor) if is_tied and build.is_stablehlo else {}
        values = copies | tied if again else {}
        Rewriter.insert_op(copies_of(again, values), InsertPoint.before(user))
        copies.update((result, values[result]) for op in again for result in op.results)
        # The user reads the barrier's anchor too, or the barrier would not hold the copies back.
        replaced = {own: copies[own] for own in inputs if own in copies}
        if anchor is not None and anchor in tied:
            replaced[anchor] = tied[anchor]
        for inner in all_ops(user) if replaced else ():
            inner.operands = [replaced.get(own, own) for own in inner.operands]
        newest = (own for own in user.results if own in passes.activations and is_tensor(own))
        latest = next(newest, latest)
    erase_behind(list(copies), block)
    return bool(copies)
