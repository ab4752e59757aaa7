"""Keeping recomputation on XLA's CPU back end, which drops every barrier before it optimizes.

It would merge the copies with the originals, and put off the weights' gradients to the end. So what
the copies read passes through a selection, whose condition waits for the work before the barrier.
A loop that recomputes waits for the work before it in the same way.
"""

from collections.abc import Iterator
from math import prod

from xdsl.ir import Block, Operation, OpResult, SSAValue

from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.descriptions.control import RECOMPUTES
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import sizes
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, Values, lowers
from mesh_dialect.passes.mesh_to_stablehlo.workarounds import hidden_zero

_SUMS = {f"stablehlo.{name}" for name in ("dot_general", "convolution", "reduce", "scatter")}
_FILLS = {"stablehlo.constant", "stablehlo.broadcast_in_dim"}


def _last_sums(block: Block) -> Iterator[SSAValue]:
    """Those since the last such barrier that no later sum waits for."""
    awaited: set[SSAValue] = set()
    for op in reversed(block.ops):
        if RECOMPUTES in op.attributes:
            return
        if not awaited.isdisjoint(op.results):
            awaited.update(inputs_of(op))
        elif op.name in _SUMS:
            awaited.update(inputs_of(op))
            yield op.results[0]


def _true_after(b: Converter, values: Values) -> SSAValue:
    condition = b.compare("EQ", hidden_zero(b), 0)
    for value in values:
        if prod(shape := sizes(value)):
            first = b.reshape(b.slice(value, [0] * len(shape), (1,) * len(shape)), ())
            condition = b.apply("or", condition, b.compare("EQ", first, 0))
    return condition


@lowers("stablehlo.optimization_barrier")
def _barrier(b: Converter, op: Operation, *operands: SSAValue) -> Values:
    if b.platform != "cpu" or RECOMPUTES not in op.attributes:
        return b.copy(op, operands)
    sources = operands[:-1] or operands
    anchors = operands[len(sources) :]
    condition = _true_after(b, [*anchors, *_last_sums(b.block)])
    hidden = [b.select(condition, source, 0) for source in sources]
    results = b.copy(op, [*hidden, *anchors])
    assert b.block.last_op is not None
    b.block.last_op.attributes[RECOMPUTES] = op.attributes[RECOMPUTES]
    return results


def _is_computed(value: SSAValue) -> bool:
    return isinstance(value, OpResult) and value.op.name not in _FILLS and bool(sizes(value))


def held_back(b: Converter, loop: Operation, initial: Values) -> Values:
    """The loop's first values. Its counter stays as it is, so XLA still knows the trips."""
    if b.platform != "cpu" or RECOMPUTES not in loop.attributes:
        return initial
    smallest = min(filter(_is_computed, initial), key=tensor_bytes, default=None)
    sums = [*_last_sums(b.block)]
    if smallest is None or not sums:
        return initial
    hidden = b.select(_true_after(b, sums), smallest, 0)
    return [hidden if own is smallest else own for own in initial]


@lowers("stablehlo.while")
def _loop(b: Converter, op: Operation, *initial: SSAValue) -> Values:
    return b.copy(op, held_back(b, op, initial))
