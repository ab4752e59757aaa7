"""Rewrites that make native code fast. They come between `convert-mesh-to-mpi` and MLIR."""

from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.backends.llvm.rewrites.fusing import fuse_loop_nests
from mesh_dialect.backends.llvm.rewrites.ghost_rows import keep_grids_in_place
from mesh_dialect.backends.llvm.rewrites.loop_order import order_loops
from mesh_dialect.backends.llvm.rewrites.masked_nests import shrink_masked_nests
from mesh_dialect.backends.llvm.rewrites.matrix_products import call_matrix_products
from mesh_dialect.backends.llvm.rewrites.scalar_code import rewrite_scalar_code
from mesh_dialect.backends.llvm.rewrites.shared_results import separate_results
from mesh_dialect.backends.llvm.rewrites.to_loop_nests import convert_to_loop_nests


def optimize(module: ModuleOp) -> None:
    convert_to_loop_nests(module)
    fuse_loop_nests(module)
    shrink_masked_nests(module)
    keep_grids_in_place(module)
    call_matrix_products(module)
    fuse_loop_nests(module)  # A product's addend joins the ops that follow it.
    order_loops(module)
    rewrite_scalar_code(module)
    separate_results(module)
