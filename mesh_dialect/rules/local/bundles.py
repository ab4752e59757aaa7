"""Running several collectives of one kind as one, on their operands laid end to end.

Where a collective cuts or joins a dimension, the packed tensor has a row for each device.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import SSAValue

from mesh_dialect.ir.cause import read_cause
from mesh_dialect.ir.collective_base import CollectiveOp, shape_after
from mesh_dialect.ir.collectives import PureCollectiveOp
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape


def bundle_kind(op: CollectiveOp) -> Hashable:
    """Equal for collectives that can run as one. None if `op` runs alone."""
    is_plain = isinstance(op, PureCollectiveOp) and len(op.operands) == 1 and not op.attributes
    if not is_plain or not all((*shape_of(op.input), *shape_of(op.result))):
        return None
    cut = op.cut_dimension
    count = op.group_size()
    if not count or (cut is not None and static_shape(op.input)[cut] % count):
        return None
    fields = {n: a for n, a in op.properties.items() if n not in (op.CUT_FIELD, op.JOIN_FIELD)}
    fields.pop("reduction", None)
    elements = element_of(op.input), element_of(op.result)
    return op.name, op.kind, *elements, frozenset(fields.items())


class Bundled:
    def __init__(self, members: Sequence[CollectiveOp], devices: int) -> None:
        """`devices` is the size of their group."""
        self._members = members
        self._devices = devices
        self._pieces = [self._piece_of(member) for member in members]
        self._starts = [0, *accumulate(map(prod, self._pieces))]

    def _piece_of(self, member: CollectiveOp) -> list[int]:
        """The shape of what one device gets from another."""
        shape = static_shape(member.input)
        if member.cut_dimension is not None:
            shape[member.cut_dimension] //= self._devices
        return shape

    def send(self, build: TensorBuilder, operands: Sequence[SSAValue]) -> SSAValue:
        model = max(self._members, key=lambda member: prod(static_shape(member.input)))
        build.location = model.location
        if cause := read_cause(model):
            reason = f"{cause.reason}; it runs as one with {len(self._members) - 1} more"
            location = replace(cause, reason=reason).location()
        else:
            location = model.location
        rows = [self._as_rows(build, *each) for each in enumerate(operands)]
        packed = build.concat(rows, len(shape_of(rows[0])) - 1)
        fields = filter(None, (model.CUT_FIELD, model.JOIN_FIELD))
        on_rows = dict.fromkeys(fields, IntegerAttr(0, IndexType()))
        cut = 0 if model.CUT_FIELD else None
        joined = 0 if model.JOIN_FIELD else None
        shape = shape_after(shape_of(packed), cut, joined, self._devices)
        result = build.value(
            type(model).create(
                operands=[packed],
                result_types=[with_shape(model.result.type, shape)],
                properties=model.properties | on_rows,
            )
        )
        result.owner.location = location  # pyright: ignore[reportAttributeAccessIssue]
        length = self._starts[-1]
        return build.reshape(result, [self._devices, length] if model.JOIN_FIELD else [length])

    def _as_rows(self, build: TensorBuilder, number: int, operand: SSAValue) -> SSAValue:
        piece = self._pieces[number]
        cut = self._members[number].cut_dimension
        if cut is None:
            return build.reshape(operand, [prod(piece)])
        blocks = build.reshape(operand, [prod(piece[:cut]), self._devices, prod(piece[cut:])])
        return build.reshape(build.transpose(blocks, [1, 0, 2]), [self._devices, prod(piece)])

    def unpack(self, build: TensorBuilder, number: int, packed: SSAValue) -> SSAValue:
        member = self._members[number]
        piece = self._pieces[number]
        build.location = member.location
        own = build.slice(packed, {len(shape_of(packed)) - 1: (self._starts[number], prod(piece))})
        if (joined := member.joined_dimension) is not None:
            blocks = build.reshape(own, [self._devices, prod(piece[:joined]), prod(piece[joined:])])
            own = build.transpose(blocks, [1, 0, 2])
        return build.reshape(own, static_shape(member.result))
