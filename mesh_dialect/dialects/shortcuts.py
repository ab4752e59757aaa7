"""Walking and copying IR several times faster than xDSL does, through its private fields.

tests/unit/dialects/test_shortcuts.py holds each function against xDSL's own.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue, SSAValues, Use

_Op = TypeVar("_Op", bound=Operation)

operands_in: Callable[[Operation], Iterable[SSAValue]] = attrgetter("_operands")
"""`op.operands`, to iterate over."""


def ops_of(block: Block) -> list[Operation]:
    """`list(block.ops)`."""
    ops, op = [], block.first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def all_ops(root: Operation) -> list[Operation]:
    """`list(root.walk())`."""
    _add_inner_ops(root, ops := [root])
    return ops


def _add_inner_ops(outer: Operation, ops: list[Operation]) -> None:
    for region in outer.regions:
        block = region.first_block
        while block is not None:
            op = block.first_op
            while op is not None:
                ops.append(op)
                if op.regions:
                    _add_inner_ops(op, ops)
                op = op._next_op
            block = block.next_block


def users_of(op: Operation) -> list[Operation]:
    """One for each use of a result."""
    users = []
    for result in op.results:
        use = result.first_use
        while use is not None:
            users.append(use._operation)
            use = use._next_use
    return users


def append(block: Block, op: Operation) -> None:
    """`block.add_op(op)`, for an op that is new."""
    if (last := block._last_op) is None:
        block._first_op = op
    else:
        last._next_op, op._prev_op = op, last
    op.parent, block._last_op = block, op


def copy_name(source: SSAValue, target: SSAValue) -> None:
    if (name := source._name) is not None and name[-1:].isdigit():
        target.name_hint = name  # It may lose a suffix.
    else:
        target._name = name


def op_like(model: _Op, operands: Sequence[SSAValue], location: LocationAttr) -> _Op:
    """A copy on other operands. `model` has no successors, and its regions capture nothing."""
    op = _without_regions(model, operands, location)
    if model.regions:
        _Cloner({}).copy_regions(model, op)
    return op


def _without_regions(model: _Op, operands: Sequence[SSAValue], location: LocationAttr) -> _Op:
    op, uses, results = object.__new__(type(model)), [], []
    for index, operand in enumerate(operands):
        operand.first_use = use = Use(op, index, None, first := operand.first_use)
        if first is not None:
            first._prev_use = use
        uses.append(use)
    for result in model.results:
        results.append(OpResult(result._type, op, result.index))
    op._operands, op._operand_uses, op.results = SSAValues(operands), (*uses,), SSAValues(results)
    op.properties, op.attributes = model.properties.copy(), model.attributes.copy()
    op.location = location
    return op


def clone(op: _Op, values: dict[SSAValue, SSAValue] | None = None) -> _Op:
    """`op.clone(values)`."""
    cloner = _Cloner({} if values is None else values)
    copy = cloner.copy(op)
    for user, index in cloner.unknown:  # Some are defined further down.
        if (later := cloner.values.get(user.operands[index])) is not None:
            user.operands[index] = later
    return copy


class _Cloner:
    def __init__(self, values: dict[SSAValue, SSAValue]) -> None:
        self.values, self.blocks = values, dict[Block, Block]()
        self.unknown: list[tuple[Operation, int]] = []

    def copy(self, model: _Op) -> _Op:
        values, old = self.values, model._operands
        operands = [*map(values.get, old, old)]
        op = _without_regions(model, operands, model.location)
        for index, operand in enumerate(old):
            if operand is operands[index]:
                self.unknown.append((op, index))
        for result, new in zip(model.results, op.results, strict=True):
            values[result] = new
            copy_name(result, new)
        if model._successors:
            op.successors = [self.blocks.get(block, block) for block in model._successors]
        if model.regions:
            self.copy_regions(model, op)
        return op

    def copy_regions(self, model: Operation, op: Operation) -> None:
        for region in model.regions:
            blocks = {block: Block(arg_types=block.arg_types) for block in region.blocks}
            self.blocks.update(blocks)
            for block, new in blocks.items():
                for argument, copy in zip(block.args, new.args, strict=True):
                    self.values[argument], copy.location = copy, argument.location
                    copy_name(argument, copy)
                for inner in ops_of(block):
                    append(new, self.copy(inner))
            op.add_region(Region(blocks.values()))
