"""Keeping recomputation on XLA's CPU back end, which drops every barrier before it optimizes.

It would merge the copies with the originals, and put off the weights' gradients to the end. So what
the copies read passes through a selection, whose condition waits for the work before the barrier.
"""

from collections.abc import Iterator
from math import prod

from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.descriptions.control import RECOMPUTES
from mesh_dialect.ir.regions import inputs_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import sizes
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, Values, lowers
from mesh_dialect.passes.mesh_to_stablehlo.workarounds import hidden_zero

_SUMS = {f"stablehlo.{name}" for name in ("dot_general", "convolution", "reduce", "scatter")}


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
