"""Writes a device's share of each `stencil.apply` as a `stencil.apply` again.

%l = tensor.extract_slice %halo[0] [17]       %in = stencil.external_load to_buffer(%halo)
%r = tensor.extract_slice %halo[2] [17]       %out = stencil.external_load memref.alloc()
%v = linalg.generic ins(%l, %r)               stencil.apply(%in) outs(%out) { access [0], [2] }

Every field starts at 0. With a negative bound, xDSL's lowering makes views that LLVM 22 refuses.
"""

from collections.abc import Sequence

from xdsl.dialects import memref, stencil
from xdsl.dialects.builtin import IntegerAttr, MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, indexing_maps, projection
from mesh_dialect.dialects.properties import integer
from mesh_dialect.dialects.shortcuts import all_ops, ops_of
from mesh_dialect.dialects.slices import static_slice_lists
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.buffers.boundary import to_buffer, to_tensor
from mesh_dialect.passes.stencil import FROM_APPLY
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape
from mesh_dialect.rules.unlike_bounds import UNLIKE_BOUNDS


def write_local_applies(function: FuncOp) -> None:
    for op in all_ops(function):
        op.attributes.pop(UNLIKE_BOUNDS, None)
        if op.attributes.pop(FROM_APPLY, None) is not None and _is_pointwise(op):
            _write_apply(op)


def _is_pointwise(op: Operation) -> bool:
    if op.name != "linalg.generic" or len(op.results) != 1:
        return False
    shape = shape_of(op.results[0])
    identity = projection(len(shape), tuple(range(len(shape))))
    has_inner_loops = any(inner.name in STRUCTURED_OPS for inner in op.regions[0].walk())
    return all(shape) and set(indexing_maps(op)) == {identity} and not has_inner_loops


def _source_of(window: SSAValue) -> tuple[SSAValue, Sequence[int]]:
    """The tensor that `window` is cut from, and where it starts in that."""
    rank = len(shape_of(window))
    cut = window.owner
    if isinstance(cut, Operation) and cut.name == "tensor.extract_slice" and len(cut.operands) == 1:
        starts, _, strides = static_slice_lists(cut)
        if strides == (1,) * rank and None not in shape_of(cut.operands[0]):
            return cut.operands[0], [start or 0 for start in starts]
    return window, [0] * rank


def _bounds(tensor: SSAValue) -> stencil.StencilBoundsAttr:
    return stencil.StencilBoundsAttr.from_bounds((0, size) for size in static_shape(tensor))


def _buffer_type(tensor: SSAValue) -> MemRefType:
    return MemRefType(element_of(tensor), static_shape(tensor))


def _field(build: TensorBuilder, buffer: SSAValue, like: SSAValue) -> SSAValue:
    type_ = stencil.FieldType(_bounds(like), element_of(like))
    return build.value(stencil.ExternalLoadOp.create(operands=[buffer], result_types=[type_]))


def _write_apply(generic: Operation) -> None:
    result = generic.results[0]
    build = TensorBuilder(Block())
    build.location = generic.location
    body = Block()
    operands: list[SSAValue] = []

    def passed_in(value: SSAValue) -> SSAValue:
        operands.append(value)
        return body.insert_arg(value.type, len(body.args))

    fields: dict[SSAValue, SSAValue] = {}
    values: dict[SSAValue, SSAValue] = {}
    for window, element in zip(generic.operands, generic.regions[0].block.args, strict=True):
        if element.first_use is None:
            continue
        source, offset = _source_of(window)
        if source not in fields:
            buffer = to_buffer(build, source, _buffer_type(source), read_only=True)
            fields[source] = passed_in(_field(build, buffer, source))
        with build.inside(body):
            values[element] = build.value(stencil.AccessOp(fields[source], offset))
        values[element].name_hint = element.name_hint
    for value in (operand for op in generic.regions[0].walk() for operand in op.operands):
        if value not in values and not generic.is_ancestor(value.owner):
            values[value] = passed_in(value)

    *ops, end = ops_of(generic.regions[0].block)
    body.add_ops([op.clone(values) for op in ops])
    with build.inside(body):
        build.add(stencil.ReturnOp([values[end.operands[0]]]))
    for op in [op for op in body.walk() if op.name == "linalg.index"]:
        Rewriter.replace_op(op, _index(integer(op, "dim"), len(shape_of(result))))

    output = build.value(memref.AllocOp([], [], _buffer_type(result)))
    apply = stencil.ApplyOp.build(
        operands=[operands, [_field(build, output, result)]],
        result_types=[[]],
        properties={"bounds": _bounds(result)},
        regions=[Region(body)],
    )
    build.add(apply)
    computed = to_tensor(build, output, writable=True)
    windows = list(generic.operands)
    Rewriter.inline_block(build.block, InsertPoint.before(generic))
    Rewriter.replace_op(generic, [], [computed])
    erase_behind(windows)


def _index(dimension: int, rank: int) -> Operation:
    properties = {
        "dim": IntegerAttr(dimension, INDEX),
        "offset": stencil.IndexAttr.from_indices(*[0] * rank),
    }
    return stencil.IndexOp.create(result_types=[INDEX], properties=properties)
