"""A tensor from a `to_tensor writable` lies in that buffer, so two ops on it reach the buffer.

%t = bufferization.to_tensor %b writable
materialize_in_destination %x in %t         also writes %x to %b
%u = bufferization.to_buffer %t             is %b
"""

from typing import NamedTuple

from xdsl.dialects import memref, tensor
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.passes.buffers.boundary import materialize, to_tensor
from mesh_dialect.passes.buffers.escapes import MATERIALIZE
from mesh_dialect.rules.local.tensors import TensorBuilder

_TO_BUFFER = ("bufferization.to_buffer", "bufferization.to_memref")


class _Home(NamedTuple):
    buffer: SSAValue
    slices: list[Operation]
    """Those that lead from all of the buffer to the tensor."""


def _home_of(value: SSAValue) -> _Home | None:
    slices: list[Operation] = []
    while isinstance(value := unannotated(value), OpResult):
        op = value.op
        if op.name == "bufferization.to_tensor" and "writable" in op.properties:
            return _Home(op.operands[0], slices)
        if isinstance(op, tensor.ExtractSliceOp):
            slices.insert(0, op)
        elif op.name not in (MATERIALIZE, "tensor.cast"):
            break
        value = op.operands[1 if op.name == MATERIALIZE else 0]
    return None


def _with_piece(
    build: TensorBuilder, whole: SSAValue, slices: list[Operation], piece: SSAValue
) -> SSAValue:
    if not slices:
        return build.cast(piece, whole.type)
    window, *inner = slices
    old = build.value(window.clone({window.operands[0]: whole}))
    return build.put_back(_with_piece(build, old, inner, piece), whole, window)


def reach_buffers_directly(function: FuncOp) -> None:
    for op in all_ops(function):
        home = _home_of(op.operands[-1]) if op.name in (MATERIALIZE, *_TO_BUFFER) else None
        if home is None:
            continue
        build = TensorBuilder(Block())
        build.location = op.location
        if op.name == MATERIALIZE:
            old = to_tensor(build, home.buffer, writable=False)
            materialize(build, _with_piece(build, old, home.slices, op.operands[0]), home.buffer)
            Rewriter.inline_block(build.block, InsertPoint.before(op))
        elif not home.slices:
            alias = build.value(
                memref.CastOp.create(operands=[home.buffer], result_types=op.result_types)
            )
            Rewriter.inline_block(build.block, InsertPoint.before(op))
            Rewriter.replace_op(op, [], [alias])
        elif "read_only" not in op.properties:
            raise MeshError(
                f"cannot follow this {op.name} of a slice into its buffer; "
                "mark it `read_only`, or take a memref.subview",
                op,
            )
