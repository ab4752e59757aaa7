"""Gives a function the buffers back that `signature` took, with the shapes that they now have.

func.func @f(%a: memref<4xf32>) {
  %0 = bufferization.to_tensor %a restrict writable
  ...
  bufferization.materialize_in_destination %1 in writable %a
"""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects.builtin import IntegerAttr, MemRefType, StridedLayoutAttr, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.analysis.donation import ALIASED
from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, inputs_and_outputs
from mesh_dialect.ir.buffer_marks import BUFFER, CONTENTS_OF, written_buffers
from mesh_dialect.ir.interface import read_interface, write_interface
from mesh_dialect.ir.tasks import is_driver
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.buffers.boundary import copied, materialize, to_buffer, to_tensor
from mesh_dialect.passes.buffers.signature import entries_of, set_signature
from mesh_dialect.rules.local.tensors import TensorBuilder


def _buffer_type(old: Attribute, tile: Attribute) -> MemRefType:
    """The strides and the offset of the whole buffer say nothing about those of a tile."""
    if not isinstance(old, MemRefType) or not isinstance(tile, TensorType):
        raise MeshError(f"`{BUFFER}` must be a memref type, on a tensor")
    layout = old.layout
    if isinstance(layout, StridedLayoutAttr) and old.shape != tile.shape:
        *outer, last = layout.get_strides()
        layout = StridedLayoutAttr([None] * len(outer) + [1 if last == 1 else None], None)
    return MemRefType(tile.element_type, tile.shape, layout, old.memory_space)


def _storage_sources(value: SSAValue) -> Iterator[SSAValue]:
    """The values whose buffer bufferization may reuse for `value`."""
    if isinstance(value, BlockArgument):
        return
    assert isinstance(value, OpResult)
    op = value.op
    if op.name in STRUCTURED_OPS:
        yield inputs_and_outputs(op)[1][value.index]
    elif op.name in ("tensor.insert", "tensor.insert_slice"):
        yield op.operands[1]
    else:
        yield from (operand for inner in op.walk() for operand in inner.operands)


def _arguments_under(value: SSAValue, block: Block) -> set[int]:
    """The arguments of `block` in whose buffers `value` may lie."""
    reached = {value}
    pending = [value]
    while pending:
        sources = set(filter(is_tensor, _storage_sources(pending.pop()))) - reached
        reached |= sources
        pending += sources
    return {v.index for v in reached if isinstance(v, BlockArgument) and v.block is block}


def restore_signature(function: FuncOp) -> None:
    if is_driver(function):
        form = "it takes tensors, and returns those that it writes to after its own results"
        warn(f"@{function.sym_name.data} is on several meshes, so {form}", function)
        return
    block = function.body.block
    end = terminator_of(function.body)
    arguments = entries_of(function.arg_attrs, len(block.args))
    results = entries_of(function.res_attrs, len(end.operands))
    interface = read_interface(function)
    written = written_buffers(function)
    buffers = {number for number, entry in enumerate(arguments) if BUFFER in entry}

    holders: dict[int, int] = {}
    for number, entry in enumerate(results):
        if isinstance(mark := entry.pop(CONTENTS_OF, None), IntegerAttr):
            holder = mark.value.data
            if not interface or interface.results[number] == interface.arguments[holder]:
                holders[number] = holder
            elif number in written:
                sides = f"{interface.arguments[holder]}, but gets {interface.results[number]}"
                raise MeshError(f"the buffer of argument {holder} is {sides}", function)

    # Bufferization does not see that a store into one buffer changes a tensor that lies in it.
    last = TensorBuilder(Block())
    last.location = end.location
    old_values = list(end.operands)
    values = list(old_values)
    for number, value in enumerate(old_values):
        if is_tensor(value) and (number in written or number not in holders):
            at_risk = buffers if BUFFER in results[number] else set(written.values())
            if (at_risk - {written.get(number)}) & _arguments_under(value, block):
                values[number] = copied(last, value)

    first = TensorBuilder(Block())
    first.location = function.location
    tensors: dict[SSAValue, SSAValue] = {}
    for number in sorted(buffers):
        old = block.args[number]
        arguments[number].pop(ALIASED, None)
        new = block.insert_arg(_buffer_type(arguments[number].pop(BUFFER), old.type), number)
        new.name_hint = old.name_hint
        new.location = old.location
        tensors[old] = to_tensor(first, new, writable=number in written.values())
        old.replace_all_uses_with(tensors[old])
        block.erase_arg(old)
    values = [tensors.get(value, value) for value in values]

    for number, holder in written.items():
        materialize(last, values[number], block.args[holder])
    count = len(values) - len(written)
    for number, entry in enumerate(results[:count]):
        if (type_ := entry.pop(BUFFER, None)) is not None:
            type_ = _buffer_type(type_, values[number].type)
            if number in holders:
                values[number] = block.args[holders[number]]
            else:
                values[number] = to_buffer(last, values[number], type_)
    Rewriter.inline_block(first.block, InsertPoint.at_start(block))
    Rewriter.inline_block(last.block, InsertPoint.before(end))
    end.operands = values[:count]
    erase_behind(tensors.get(value, value) for value in old_values)
    for value in tensors.values():
        if value.first_use is None:
            Rewriter.erase_op(value.owner)  # pyright: ignore
    set_signature(function, arguments, results[:count])
    if interface:
        write_interface(function, replace(interface, results=interface.results[:count]))
