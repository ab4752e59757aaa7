"""Rewrites that make native code fast. They come between `convert-mesh-to-mpi` and MLIR.

Nothing may fold between `optimize` and bufferization. The rewrites update grids in place, and leave
out copies, by what `aliasing.py` says of the ops as they stand. A fold can turn a copy into its
source, and each of MLIR's greedy drivers and dialect conversions folds, also ops of other dialects.
So whatever needs such a pass is lowered first, and MLIR's pipeline starts with bufferization.
"""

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
    # First: the others read only linalg, and only this one runs MLIR's passes.
    convert_to_loop_nests(module)
    # A mask, and a step that may overwrite its grid, are recognized within one nest.
    fuse_loop_nests(module)
    # It makes the updates of an interior that the next one keeps in place.
    shrink_masked_nests(module)
    keep_grids_in_place(module)
    # After fusion, which brings a term's conversion into the product.
    call_matrix_products(module)
    # A product's addend joins the ops that follow it.
    fuse_loop_nests(module)
    # After all that looks for nests: it turns reductions into scf loops, and marks nests to tile.
    order_loops(module)
    # After all that recognizes arithmetic: it turns that into calls and operations on bits.
    rewrite_scalar_code(module)
    # Last, and needed for correctness: any other rewrite may make two results one.
    separate_results(module)
