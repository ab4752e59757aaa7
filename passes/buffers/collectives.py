"""Upstream's collectives on buffers, as the same on what the buffers hold."""

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.ir.types import as_tensor_type, is_buffer
from mesh_dialect.passes.buffers.boundary import copied, materialize, to_buffer, to_tensor
from mesh_dialect.rules.local.tensors import TensorBuilder


def on_contents(op: Operation) -> Operation:
    """Returns the op on tensors that takes the place of `op`.

    As upstream, `update_halo` works in its operand, and `all_reduce` in a copy of it.
    """
    build = TensorBuilder(Block())
    build.location = op.location
    source, *others = op.operands
    result = op.results[0]
    is_in_place = op.name == "shard.update_halo"
    contents = to_tensor(build, source, is_in_place) if is_buffer(source) else source
    new = type(op).create(
        operands=[contents, *others],
        result_types=[as_tensor_type(result.type)],
        properties=op.properties,
        attributes=op.attributes,
    )
    value = build.value(new)
    if is_in_place:
        materialize(build, value, source)
        value = source
    elif is_buffer(result):
        value = to_buffer(build, copied(build, value), result.type)
    Rewriter.inline_block(build.block, InsertPoint.before(op))
    Rewriter.replace_op(op, [], [value])
    return new
