"""The ops that were written for one op, to be copied for the next that is like it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.dialects.forms import form_of
from mesh_dialect.dialects.shortcuts import append, op_like
from mesh_dialect.ir.types import is_tensor


class _Step(NamedTuple):
    op: Operation
    operands: list[int]
    carries_cause: bool


class Recording(NamedTuple):
    """Values are numbered: the inputs, then the results of each step."""

    steps: list[_Step]
    results: list[int]

    def replay(
        self,
        block: Block,
        inputs: Sequence[Any],
        location: LocationAttr,
        cause: LocationAttr | None = None,
    ) -> list[SSAValue]:
        values = [*inputs]
        for model, operands, carries_cause in self.steps:
            own = cause if cause is not None and carries_cause else location
            append(block, op := op_like(model, [values[i] for i in operands], own))
            values += op.results
        return [values[i] for i in self.results]


def record(
    ops: Iterable[Operation],
    inputs: Sequence[Any],
    results: Sequence[SSAValue],
    cause: LocationAttr | None = None,
) -> Recording | None:
    """None unless `ops` use only `inputs` and each other's tensors.

    Scalars are left out since a builder shares them within a block.
    """
    numbers = {value: i for i, value in enumerate(inputs)}
    steps = []
    count = len(inputs)
    for op in ops:
        is_closed = form_of(op) is not None and numbers.keys() >= set(op.operands)
        if not is_closed or not all(map(is_tensor, op.results)):
            return None
        steps.append(_Step(op, [numbers[value] for value in op.operands], op.location is cause))
        for result in op.results:
            numbers[result], count = count, count + 1
    return Recording(steps, [numbers[r] for r in results]) if numbers.keys() >= {*results} else None
