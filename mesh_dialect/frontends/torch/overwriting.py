"""The ops of a per-device program that can write over an operand, which spares an allocation."""

from collections.abc import Collection

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from mesh_dialect.descriptions.arithmetic import Contraction, Reduce
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import Concat, Gather, Reshape
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.descriptions.routine import Routine
from mesh_dialect.dialects.aten import AtenOp, BeginBackwardOp, Operand, argument
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.ir.collectives import AllReduceOp
from mesh_dialect.runtime.aten_calls import may_alias

_UPDATES = "aten.index_copy", "aten.index_put", "aten.index_add", "aten.scatter", "aten.scatter_add"
"""They write a little of a large tensor, such as a cache."""
_COMMUTATIVE = "aten.add", "aten.mul"
_UNARY = "aten.neg", "aten.relu", "aten.silu", "aten.exp"
_POINTWISE = (*_COMMUTATIVE, *_UNARY, "aten.sub", "aten.div")


def _writes_new_tensor(op: Operation) -> bool:
    """Then it is done with its operands when it returns."""
    description = describe(op)
    if isinstance(description, Concat):
        return True
    is_computed = isinstance(description, Contraction | Elementwise | Reduce | Gather | Routine)
    return is_computed and isinstance(op, AtenOp) and not may_alias(op)


class _Finder:
    def __init__(self, function: FuncOp, replaced: Collection[SSAValue], keeps_saved: bool) -> None:
        self.ops = ops_of(function.body.block)
        self._places = {op: place for place, op in enumerate(self.ops)}
        borders = (place for op, place in self._places.items() if isinstance(op, BeginBackwardOp))
        self._border = next(borders, len(self.ops))
        self._replaced = replaced
        self._keeps_saved = keeps_saved

    def _is_spare(self, value: SSAValue, reader: Operation) -> bool:
        """Whether nothing reads its memory after `reader`."""
        if constant_number(value) is not None:  # It is filled anew for each reader.
            return True
        place = self._places[reader]
        others = (use.operation for use in value.uses if use.operation is not reader)
        if not all(self._places.get(op, place) < place and _writes_new_tensor(op) for op in others):
            return False
        maker = value.owner
        if not isinstance(maker, Operation):
            return value in self._replaced and reader.name in _UPDATES
        if self._keeps_saved and self._places[maker] < self._border < place:
            return False
        if isinstance(describe(maker), Reshape):
            return self._is_spare(maker.operands[0], maker)
        return _writes_new_tensor(maker)

    def operand(self, op: Operation) -> int | None:
        if isinstance(op, AllReduceOp):
            candidates = [0]
        elif op.name in (*_UPDATES, *_POINTWISE) and argument(op, "self") == Operand(0):
            commutes = op.name in _COMMUTATIVE and argument(op, "alpha") in (None, 1)
            candidates = range(len(op.operands) if commutes else 1)
        else:
            return None
        if len(set(op.operands)) < len(op.operands):
            return None
        alike = (i for i in candidates if op.operands[i].type == op.results[0].type)
        return next((i for i in alike if self._is_spare(op.operands[i], op)), None)


def overwritten_operands(
    function: FuncOp, writes: dict[int, int], keeps_saved: bool
) -> dict[Operation, int]:
    """`writes` has the result that replaces each argument which the model changes.

    If it `keeps_saved`, the backward pass can run again on the same saved tensors.
    """
    end = function.body.block.last_op
    assert end is not None
    makers = {number: end.operands[result].owner for number, result in writes.items()}
    replaced: set[SSAValue] = {
        old
        for number, op in makers.items()
        if isinstance(op, Operation) and op.operands
        if isinstance(old := op.operands[0], BlockArgument) and old.index == number
        if old.has_one_use()
    }
    finder = _Finder(function, replaced, keeps_saved)
    found = {op: finder.operand(op) for op in finder.ops}
    return {op: operand for op, operand in found.items() if operand is not None}
