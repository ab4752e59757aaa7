"""The C files that become part of each object: the pool of buffers, and the matrix products."""

from collections.abc import Collection
from pathlib import Path

from mesh_dialect.backends.llvm.llvm_tools import find_c_compiler, run_tool
from mesh_dialect.backends.llvm.rewrites.matrix_products import PRODUCT
from mesh_dialect.passes.mesh_to_mpi.messages import POLL

PRODUCTS = {
    PRODUCT.format("f32"): ("float", "sgemm"),
    PRODUCT.format("f64"): ("double", "dgemm"),
    PRODUCT.format("i32"): ("uint32_t", None),
    PRODUCT.format("i64"): ("uint64_t", None),
}
"""Each one's element type, which wraps around if it is an integer, and its function in a BLAS."""
_FLAGS = ["-c", "-O2", "-fPIC", "-march=native"]
# By default, GCC fuses no multiply-add in a running sum on AMD's processors.
_FLAGS += ["-ffp-contract=fast", "--param=avoid-fma-max-bits=0"]


def _compile(source: str, output: Path, *flags: str) -> Path:
    path = Path(__file__).with_name(source)
    run_tool([find_c_compiler(), *_FLAGS, *flags, path, "-o", output], TMPDIR=output.parent)
    return output


def joined_with(program: Path, functions: Collection[str], blas: str | None) -> Path:
    """One object, of `program` and what its `functions` need."""
    folder = program.parent
    renamed = "--redefine-sym=malloc=mesh_allocate", "--redefine-sym=free=mesh_release"
    run_tool(["objcopy", *renamed, program])
    parts = [program, _compile("pool.c", folder / "pool.o")]
    for name, (element, gemm) in PRODUCTS.items():
        if name in functions:
            flags = [f"-DPRODUCT={name}", f"-DELEMENT={element}"]
            if POLL in functions:
                flags.append(f"-DPOLL={POLL}")
            if blas and gemm:
                flags.append(f"-DGEMM={blas}{gemm}")
            parts.append(_compile("product.c", folder / f"{name}.o", *flags))
    joined = folder / "joined.o"
    run_tool([find_c_compiler(), "-r", "-nostdlib", *parts, "-o", joined], TMPDIR=folder)
    return joined
