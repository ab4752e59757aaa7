"""Evaluating, at compile time, the few values that follow from constants alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.regions import captured_values
from mesh_dialect.rules.registry import is_repeatable

if TYPE_CHECKING:
    from numpy import ndarray

_MOST_OPS = 200
_MOST_BYTES = 1 << 26


class Evaluator:
    def __init__(self) -> None:
        self._known: dict[SSAValue, ndarray] = {}
        self._unknown: set[SSAValue] = set()

    def run(self, op: Operation, operands: "Sequence[ndarray]") -> "list[ndarray] | None":
        from mesh_dialect.runtime.kernels.evaluation import evaluate_op

        try:
            return evaluate_op(op, operands, self._known)
        except (MeshError, ValueError):
            return None

    def of(self, value: SSAValue) -> "ndarray | None":
        order: dict[Operation, None] = {}
        if value in self._unknown or not self._collect(value, order, [_MOST_OPS]):
            self._unknown.add(value)
            return None
        for op in order:
            results = self.run(op, [self._known[operand] for operand in op.operands])
            if results is None:
                return None
            self._known.update(zip(op.results, results, strict=True))
        return self._known[value]

    def _collect(self, value: SSAValue, order: dict[Operation, None], budget: list[int]) -> bool:
        """Lists the ops behind `value`, operands first."""
        if value in self._known or value.owner in order:
            return True
        budget[0] -= 1
        if value in self._unknown:
            return False
        if not isinstance(value, OpResult) or budget[0] < 0 or tensor_bytes(value) > _MOST_BYTES:
            return False
        op = value.op
        inputs = (*op.operands, *captured_values(op))
        if not is_repeatable(op) or not all(self._collect(v, order, budget) for v in inputs):
            return False
        order[op] = None
        return True
