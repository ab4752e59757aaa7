"""`convert-mesh-to-stablehlo`: a per-device program becomes one that XLA compiles."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.passes.atomic import AtomicPass, move_contents
from mesh_dialect.passes.buffers import read_tiles_as_tensors


@dataclass(frozen=True)
class MeshToStableHLOPass(AtomicPass):
    """Each device is a replica, numbered by its position in the function's mesh.

    ```mlir
    %r = mesh.all_gather %x on @m mesh_axes = [0] gather_axis = 1 : ...
    %r = "stablehlo.all_gather"(%x) <{replica_groups = dense<[[0, 2], [1, 3]]> ...
    ```
    """

    name = "convert-mesh-to-stablehlo"

    platform: str | None = None
    """`cpu`, `gpu` or `tpu`. Code for `cpu` works around faults of XLA's CPU compiler, and is right
    on all three. It is the default for a partitioned function, whose values must not change."""

    def __post_init__(self) -> None:
        if self.platform not in (None, "cpu", "gpu", "tpu"):
            raise ValueError(f"platform must be cpu, gpu or tpu, not {self.platform!r}")

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        # Imported here, since the lowerings need NumPy.
        from mesh_dialect.passes.mesh_to_stablehlo.functions import export_module

        read_tiles_as_tensors(module)
        move_contents(export_module(module, self.platform), module)
