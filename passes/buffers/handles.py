"""What a memref value points to, and reading and writing through it on tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.slices import slice_lists
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import as_tensor_type
from mesh_dialect.rules.local.tensors import TensorBuilder, dynamic_part, index_list

_TENSOR_VIEWS = {
    "memref.collapse_shape": tensor.CollapseShapeOp,
    "memref.expand_shape": tensor.ExpandShapeOp,
    "memref.subview": tensor.ExtractSliceOp,
}
_MAY_ALIAS = "this may be a buffer that an enclosing op writes to under another name"


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that shares no element with any other `Buffer`."""


class View(NamedTuple):
    source: "Handle"
    op: Operation


class Either(NamedTuple):
    condition: SSAValue
    chosen: "Handle"
    other: "Handle"


Handle = Buffer | View | Either


def whole(handle: Handle) -> Handle:
    """`handle` without the views that keep each element in its place."""
    while isinstance(handle, View) and handle.op.name not in _TENSOR_VIEWS:
        handle = handle.source
    return handle


def buffers_of(handle: Handle) -> set[Buffer]:
    if isinstance(handle, Either):
        return buffers_of(handle.chosen) | buffers_of(handle.other)
    return buffers_of(handle.source) if isinstance(handle, View) else {handle}


def are_same(first: Handle, second: Handle) -> bool:
    first = whole(first)
    second = whole(second)
    if not isinstance(first, View) or not isinstance(second, View):
        return first == second
    forms = [(op.name, op.properties, tuple(op.operands[1:])) for op in (first.op, second.op)]
    return forms[0] == forms[1] and are_same(first.source, second.source)


def _are_apart(first: Operation, second: Operation) -> bool:
    """Of two subviews of one memref."""
    windows = (zip(*slice_lists(op, op.operands[1:]), strict=True) for op in (first, second))
    for pair in zip(*windows, strict=True):
        if all(isinstance(number, int) for window in pair for number in window):
            rows = [range(at, at + size * step, step) for at, size, step in pair]  # pyright: ignore
            if set(rows[0]).isdisjoint(rows[1]):
                return True
    return False


def may_overlap(first: Handle, second: Handle) -> bool:
    first = whole(first)
    second = whole(second)
    if isinstance(first, View) and isinstance(second, View):
        are_subviews = first.op.name == second.op.name == "memref.subview"
        if are_subviews and are_same(first.source, second.source):
            return not _are_apart(first.op, second.op)
        if not may_overlap(first.source, second.source):
            return False
    if isinstance(first, View):
        return may_overlap(first.source, second)
    if isinstance(second, View):
        return may_overlap(first, second.source)
    match first, second:
        case Either(), Either() if first.condition is second.condition:
            return any(map(may_overlap, first[1:], second[1:]))
    return not buffers_of(first).isdisjoint(buffers_of(second))


def is_placed(annotation: View) -> bool:
    """Whether it says where a whole buffer lies, rather than how its users want it."""
    op = annotation.op
    return isinstance(op, ShardOp) and not op.for_users and isinstance(whole(annotation), Buffer)


def annotation_like(model: ShardOp, value: SSAValue, for_users: bool) -> ShardOp:
    op = ShardOp(value, model.placement, for_users)
    op.shard = model.shard
    op.attributes.update(model.attributes)
    return op


class Memory:
    """The contents of each buffer at one point of the program."""

    def __init__(self, build: TensorBuilder) -> None:
        self.build = build
        self.contents: dict[Buffer, SSAValue] = {}

    def allocate(self, contents: SSAValue) -> Buffer:
        buffer = Buffer()
        self.contents[buffer] = contents
        return buffer

    def read(self, handle: Handle) -> SSAValue:
        if isinstance(handle, Buffer):
            if handle not in self.contents:
                raise ValueError(_MAY_ALIAS)
            return self.contents[handle]
        if isinstance(handle, Either):
            values = self.read(handle.chosen), self.read(handle.other)
            return self.build.select(handle.condition, *values)
        op = handle.op
        source = self.read(handle.source)
        type_ = as_tensor_type(op.results[0].type)
        if isinstance(op, ShardOp) and not is_placed(handle):
            return self.build.value(annotation_like(op, source, for_users=True))
        if op.name not in _TENSOR_VIEWS:
            return self.build.cast(source, type_)
        view = _TENSOR_VIEWS[op.name].create(
            operands=[source, *op.operands[1:]],
            result_types=[type_],
            properties=dict(op.properties),
        )
        return self.build.value(view)

    def write(self, handle: Handle, value: SSAValue) -> None:
        if isinstance(handle, Buffer):
            self.contents[handle] = self.build.cast(value, self.read(handle).type)
        elif isinstance(handle, Either):
            condition, chosen, other = handle
            kept = self.read(chosen)
            value = self.build.cast(value, kept.type)
            self.write(chosen, self.build.select(condition, value, kept))
            self.write(other, self.build.select(condition, self.read(other), value))
        else:
            value = self.build.cast(value, as_tensor_type(handle.op.results[0].type))
            # A part lies where the rest does. An annotation for each would hide a loop's tiling.
            is_part = handle.op.name == "memref.subview"
            source = whole(handle.source) if is_part else handle.source
            self.write(source, self._put_back(handle, value))

    def _put_back(self, view: View, value: SSAValue) -> SSAValue:
        """The contents of the view's source, once the view holds `value`."""
        op = view.op
        if isinstance(op, ShardOp):
            return self.build.value(annotation_like(op, value, for_users=True))
        if op.name not in _TENSOR_VIEWS:
            return value
        old = self.read(view.source)
        if op.name == "memref.subview":
            return self.build.put_back(value, old, op)
        properties = dict(op.properties)
        if op.name == "memref.collapse_shape":
            sizes = self.build.sizes(old)
            properties["static_output_shape"] = index_list(sizes)
            inverse = tensor.ExpandShapeOp
            operands = [value, *dynamic_part(sizes)]
        else:
            del properties["static_output_shape"]
            inverse = tensor.CollapseShapeOp
            operands = [value]
        return self.build.value(
            inverse.create(operands=operands, result_types=[old.type], properties=properties)
        )
