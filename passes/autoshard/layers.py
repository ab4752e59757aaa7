"""A step as a chain of *layers*, and where to cut that chain for a pipeline.

A layer is a matmul, convolution or lookup that is the first to apply some weights to the batch, or
one trip of a scan over stacked weights.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.descriptions.movement import Gather
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.passes.pipeline.layer_stacks import LayerStacks, expose_stacks, stacks_of
from mesh_dialect.passes.recipe.building import inline_where
from mesh_dialect.passes.recipe.rows import is_scan
from mesh_dialect.passes.recipe.saving import Arithmetic

_POWER = 8
"""A sum of such powers is near the maximum, and also evens out the runs below it."""


@dataclass(frozen=True)
class Weights:
    """By their positions among the function's arguments and results."""

    arguments: tuple[int, ...]
    results: tuple[int, ...] = ()
    is_stacked: bool = False
    """Then they include all that shares the rows, such as an optimizer's state."""
    is_reversed: bool = False
    """The forward pass begins with the last row."""


class Layer(NamedTuple):
    weights: Weights
    """The trips of a scan share theirs."""
    flops: float
    """Of the forward pass, up to the next layer."""
    entering_bytes: int
    """What crosses if a stage begins with it."""


@dataclass
class _Start:
    place: int
    weights: Weights
    trips: int = 1
    carried: Sequence[SSAValue] = ()


class _Reader:
    def __init__(self, function: FuncOp, batch: Collection[int]) -> None:
        self.function = function
        self.arithmetic = Arithmetic()
        block = function.body.block
        inline_where(block, lambda call: bool(self.arithmetic.flops(call)))
        scans = (op for op in ops_of(block) if is_scan(op) and self.arithmetic.flops(op))
        depths = dict.fromkeys(trip_count(op) or 0 for op in scans)
        for depth in depths:
            expose_stacks(function, depth)
        self.stacks = [LayerStacks(function, depth) for depth in depths]
        self.ops = ops_of(block)[:-1]
        self.activations: set[SSAValue] = {function.args[number] for number in batch}
        self.weights_in: dict[SSAValue, frozenset[int]] = {
            argument: frozenset([argument.index]) for argument in function.args
        }
        self.applied: set[int] = set()

    def _scan_at(self, place: int) -> _Start | None:
        loop = self.ops[place]
        stacks = next((own for own in self.stacks if loop in own.scans), None)
        if stacks is None or not self.arithmetic.flops(loop):
            return None
        scan = stacks.scans[loop]
        tied = stacks.tied_to(stacks_of(loop, scan))
        arguments = [own for own in self.function.args if own in tied]
        numbers = tuple(own.index for own in arguments)
        if not numbers or not self.applied.isdisjoint(numbers):
            return None
        types = {own.type for own in arguments}
        returned = enumerate(terminator_of(self.function.body).operands)
        results = tuple(n for n, value in returned if value in tied and value.type in types)
        carried = [own for own in loop.results if own.index not in scan.carries]
        weights = Weights(numbers, results, is_stacked=True, is_reversed=scan.is_reversed)
        return _Start(place, weights, stacks.layers, carried)

    def _start_at(self, place: int, weights: frozenset[int]) -> _Start | None:
        op = self.ops[place]
        fresh = weights - self.applied
        if not fresh or not (self.arithmetic.flops(op) or isinstance(describe(op), Gather)):
            return None
        return self._scan_at(place) or _Start(place, Weights(tuple(sorted(fresh))))

    def starts(self) -> list[_Start]:
        found = []
        for place, op in enumerate(self.ops):
            inputs = inputs_of(op)
            given = (self.weights_in[own] for own in inputs if own not in self.activations)
            weights = frozenset[int]().union(*given)
            if self.activations.isdisjoint(inputs):
                self.weights_in.update(dict.fromkeys(op.results, weights))
                continue
            self.activations.update(op.results)
            if start := self._start_at(place, weights):
                found.append(start)
                self.applied.update(weights, start.weights.arguments)
        return found

    def live_bytes(self, end: int) -> list[int]:
        """Ahead of each op: of the activations that the ops from there to `end` read."""
        forward: dict[Operation, int] = {op: place for place, op in enumerate(self.ops[: end + 1])}
        last_read = {value: place for op, place in forward.items() for value in inputs_of(op)}
        changes = [0] * (end + 2)
        for value, place in last_read.items():
            if value in self.activations and isinstance(value.owner, Operation):
                changes[forward[value.owner] + 1] += tensor_bytes(value)
                changes[place + 1] -= tensor_bytes(value)
        return list(accumulate(changes))


def layers_of(function: FuncOp, batch: Collection[int]) -> list[Layer]:
    """Along the forward pass. `batch` are positions of arguments. It changes the function."""
    reader = _Reader(function, batch)
    starts = reader.starts()
    if not starts:
        return []
    live = reader.live_bytes(starts[-1].place)
    places = [-1, *(start.place for start in starts), starts[-1].place + 1]
    layers = []
    for start, previous, following in zip(starts, places, places[2:], strict=False):
        flops = sum(map(reader.arithmetic.flops, reader.ops[start.place : following]))
        entering = min(live[previous + 1 : start.place + 1])
        carried = sum(map(tensor_bytes, start.carried))
        layers.append(Layer(start.weights, flops / start.trips, entering))
        layers += [Layer(start.weights, flops / start.trips, carried)] * (start.trips - 1)
    return layers


def balanced_cuts(work: Sequence[float], entering: Sequence[float], runs: int) -> list[int]:
    """Where each run of layers starts, and where the last ends, so that they take equally long.

    A run takes its layers' `work`, and the time for what enters it and the next one.
    """
    done = np.array([0, *accumulate(work)])
    crossing = np.array([0, *entering[1:], 0])
    seconds = done[None, :] - done[:, None] + crossing[None, :] + crossing[:, None]
    costs = (seconds / seconds.max()) ** _POWER
    costs[np.tril_indices(len(done))] = np.inf
    least = costs[0]
    best_starts = []
    for _ in range(runs - 1):
        totals = least[:, None] + costs
        best_starts.append(totals.argmin(0))
        least = totals.min(0)
    cuts = [len(work)]
    for starts in reversed(best_starts):
        cuts.append(int(starts[cuts[-1]]))
    return [0, *reversed(cuts)]
