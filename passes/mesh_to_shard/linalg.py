"""The named linalg ops that LLVM 22 no longer has become the `linalg.generic` they stand for.

So does a device's `stencil.apply`. `tensor.pack` and `unpack` move to linalg.
"""

from xdsl.dialects.builtin import AffineMapAttr, ModuleOp
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, Region
from xdsl.rewriter import Rewriter

from mesh_dialect.dialects.linalg.dialect import Linalg
from mesh_dialect.dialects.linalg.structured import copy_body, scalar_of, structured
from mesh_dialect.passes.buffers import read_applies_as_linalg

_REMOVED = (
    "linalg.batch_matmul_transpose_a",
    "linalg.batch_matmul_transpose_b",
    "linalg.elemwise_binary",
    "linalg.elemwise_unary",
    "linalg.matmul_transpose_a",
    "linalg.matmul_transpose_b",
)


def _is_converting_fill(op: Operation) -> bool:
    return op.name == "linalg.fill" and len(set(map(scalar_of, op.operands))) > 1


def upgrade_linalg(module: ModuleOp) -> None:
    read_applies_as_linalg(module)
    for op in list(module.walk()):
        if op.name == "linalg.map":
            # Its body has gained an argument for the output.
            body = Region(copy_body(op.regions[0].block, op.operands))
            op.regions[0].detach_block(0).drop_all_references()
            body.move_blocks(op.regions[0])
        elif op.name in ("tensor.pack", "tensor.unpack"):
            name = op.name.replace("tensor", "linalg")
            moved = next(kind for kind in Linalg.operations if kind.name == name).create(
                operands=op.operands,
                result_types=op.result_types,
                properties=op.properties,
                attributes=op.attributes,
            )
            moved.location = op.location
            Rewriter.replace_op(op, moved)
        elif op.name in _REMOVED or _is_converting_fill(op):
            nest = structured(op)
            generic = GenericOp(
                nest.inputs,
                nest.outputs,
                Region(copy_body(nest.body, op.operands)),
                [AffineMapAttr(indexing) for indexing in nest.maps],
                [IteratorTypeAttr(IteratorType(kind)) for kind in nest.iterators],
                op.result_types,
            )
            generic.location = op.location
            Rewriter.replace_op(op, generic)
