"""`convert-shard-to-mesh`: LLVM 22's `shard` dialect becomes our `mesh` dialect."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.passes.atomic import AtomicPass

_SHARDING = "shard.sharding"


@dataclass(frozen=True)
class ShardToMeshPass(AtomicPass):
    """Reads LLVM 22's `shard` dialect, annotated or partitioned, into the `mesh` dialect.

    `update_halo` becomes shifts. Halos and offsets stay on the annotations, and shape the tiles of
    arguments and results. A sharding may be returned, but not passed around as a value.
    """

    name = "convert-shard-to-mesh"

    def applies_to(self, module: ModuleOp) -> bool:
        # A sharding that a function returns stays as it is, since `mesh` has no such value.
        return any(op.name.startswith("shard.") and op.name != _SHARDING for op in module.walk())

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        # Every partitioning asks `applies_to`, and few need the dialect's import.
        from mesh_dialect.passes.shard_to_mesh.convert import shard_to_mesh

        shard_to_mesh(module)
