"""`convert-mesh-to-shard`: writes a program as LLVM 22 reads it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import shard
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.shard import MESH_NAMES, ShardDialect
from mesh_dialect.ir.attributes import ReductionAttr
from mesh_dialect.ir.shard_op import ReshardOp, ShardOp
from mesh_dialect.ir.shardings import SHARDINGS
from mesh_dialect.ir.tasks import refuse_drivers
from mesh_dialect.ir.types import is_buffer
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.passes.buffers import restore_buffers
from mesh_dialect.passes.mesh_to_shard.annotations import write_annotations
from mesh_dialect.passes.mesh_to_shard.linalg import upgrade_linalg
from mesh_dialect.passes.mesh_to_shard.tosa import upgrade_tosa
from mesh_dialect.passes.support.importing import import_annotated_functions, import_reshards
from mesh_dialect.rules.local.lower_permutes import lower_permutes

_SHARD_OPS = {op.name: op for op in ShardDialect.operations}
_SHARD_NAMES = {mesh_name: name for name, mesh_name in MESH_NAMES.items()}


@dataclass(frozen=True)
class MeshToShardPass(AtomicPass):
    """Writes an annotated or a partitioned program in LLVM 22's `shard`, `tosa` and `linalg`.

    Permutes become upstream's collectives, and parts of axes become axes of a finer grid. A
    partial argument or result of an annotated function is refused: partition it first.
    """

    name = "convert-mesh-to-shard"

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        advice = "lower it with convert-mesh-to-mpi"
        refuse_drivers(module, f"the shard dialect cannot move data between them; {advice}")
        import_reshards(module)
        staged = (
            op for op in module.walk() if SHARDINGS in op.attributes or op.name == ReshardOp.name
        )
        if (first := next(staged, None)) is not None:
            raise MeshError("the shard dialect has no reshards; run mesh-localize first", first)
        _move_annotations_to_tensors(module)
        lower_permutes(module)
        upgrade_tosa(ctx, module)
        upgrade_linalg(module)
        write_annotations(module)
        for op in [op for op in module.walk() if op.name.startswith("mesh.")]:
            Rewriter.replace_op(op, _renamed(op))


def _move_annotations_to_tensors(module: ModuleOp) -> None:
    """Upstream cannot annotate a buffer."""
    if any(isinstance(op, ShardOp) and is_buffer(op.src) for op in module.walk()):
        import_annotated_functions(module, {op.name for op in module.walk()})
        restore_buffers(module)


def _renamed(op: Operation) -> Operation:
    name = _SHARD_NAMES.get(op.name, op.name.replace("mesh.", "shard.", 1))
    properties = {_SHARD_NAMES.get(key, key): value for key, value in op.properties.items()}
    if isinstance(kind := properties.get("reduction"), ReductionAttr):
        properties["reduction"] = shard.ReductionKindAttr(shard.ReductionKind(kind.data.value))
    renamed = _SHARD_OPS[name].create(
        operands=op.operands,
        result_types=op.result_types,
        properties=properties,
        attributes=op.attributes,
    )
    renamed.location = op.location
    return renamed
