"""Recognizing annotations in any dialect that we read."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.passes.sdy_to_mesh import SdyToMeshPass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass

_IMPORTS = (ShardToMeshPass(), SdyToMeshPass())


def is_annotated(module: ModuleOp) -> bool:
    has_ours = any(op.name == "mesh.shard" for op in module.walk())
    return has_ours or any(importer.applies_to(module) for importer in _IMPORTS)


def import_annotations(ctx: Context, module: ModuleOp) -> None:
    for importer in _IMPORTS:
        if importer.applies_to(module):
            importer.rewrite(ctx, module)
