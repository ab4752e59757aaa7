"""Emitting the bufferization ops between buffers and tensors."""

from xdsl.dialects import bufferization
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, SSAValue

from mesh_dialect.dialects.memrefs import MaterializeInDestinationOp, ToBufferOp, ToTensorOp
from mesh_dialect.ir.types import as_tensor_type
from mesh_dialect.rules.local.tensors import TensorBuilder


def to_tensor(build: TensorBuilder, buffer: SSAValue, writable: bool) -> SSAValue:
    flags = ("restrict", "writable") if writable else ("restrict",)
    op = ToTensorOp.create(
        operands=[buffer],
        result_types=[as_tensor_type(buffer.type)],
        properties=dict.fromkeys(flags, UnitAttr()),
    )
    return build.value(op)


def materialize(build: TensorBuilder, value: SSAValue, buffer: SSAValue) -> None:
    properties = {"writable": UnitAttr()}
    build.add(MaterializeInDestinationOp.create(operands=[value, buffer], properties=properties))


def to_buffer(
    build: TensorBuilder, value: SSAValue, type_: Attribute, read_only: bool = False
) -> SSAValue:
    properties = {"read_only": UnitAttr()} if read_only else {}
    op = ToBufferOp.create(operands=[value], result_types=[type_], properties=properties)
    return build.value(op)


def copied(build: TensorBuilder, value: SSAValue) -> SSAValue:
    """`value`, in a buffer of its own."""
    return build.value(bufferization.AllocTensorOp(value.type, [], value))
