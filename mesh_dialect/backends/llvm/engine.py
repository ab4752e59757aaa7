"""An `Engine` that compiles a function into a shared library, and calls that on arrays."""

import ctypes
import json
import math
import os
import weakref
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import cf, func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Block, Region

from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.backends.llvm import toolchain
from mesh_dialect.backends.llvm.llvm_tools import find_c_compiler, run_tool
from mesh_dialect.backends.mpi.installation import find_mpicc, start_mpi
from mesh_dialect.diagnostics import MeshError, Position, position_of
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, tensor_type
from mesh_dialect.passes.mesh_to_mpi import MeshToMPIPass
from mesh_dialect.passes.mesh_to_mpi.abi import ADAPTER
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.runtime.numbers import Arrays, converter_to
from mesh_dialect.runtime.runnable import Program

LIBRARY = "program.so"
# MLIR's `_mlir_NAME` takes the address of each argument, and last that of the results. A failed
# cf.assert calls puts and then abort; the linker sends the first here.
_CALLER = """
#include <setjmp.h>
void _mlir_entry(void **arguments);
static jmp_buf escape;
static const char *failure;
int __wrap_puts(const char *message) { failure = message; longjmp(escape, 1); }
const char *call_entry(void **arguments) {
  failure = 0;
  if (!setjmp(escape)) _mlir_entry(arguments);
  return failure;
}
"""


def _add_entry(module: ModuleOp, name: str) -> None:
    """@entry calls `name`, with tensors for scalars. The rest is renamed, to clash with no libc."""
    functions = defined_functions(module)
    for op in module.walk():
        if isinstance(op, func.CallOp) and op.callee.string_value() in functions:
            op.callee = SymbolRefAttr(f"user.{op.callee.string_value()}")
    for old, function in functions.items():
        function.sym_name = StringAttr(f"user.{old}")
        function.sym_visibility = StringAttr("private")
    inputs, outputs = functions[name].args, functions[name].function_type.outputs.data
    boxed = [tensor_type(shape_of(value), element_of(value)) for value in inputs]
    build = TensorBuilder(block := Block(arg_types=boxed))
    arguments = [
        given if is_tensor(wanted) else build.element(given)
        for given, wanted in zip(block.args, inputs, strict=True)
    ]
    results = build.add(func.CallOp(f"user.{name}", arguments, outputs)).results
    tensors = [result if is_tensor(result) else build.full([], result) for result in results]
    returned = build.add(func.ReturnOp(*tensors))
    module.body.block.add_op(func.FuncOp("entry", (boxed, returned.operand_types), Region(block)))


def _find_blas(name: str | None) -> tuple[str | None, list[Path]]:
    """The prefix of its functions, and its library."""
    if name is None and (wheel := find_spec("scipy_openblas32")):
        return "scipy_cblas_", [Path(wheel.origin or "").with_name("lib") / "libscipy_openblas.so"]
    if name in (None, "none"):
        return None, []
    path = Path(name).absolute()
    try:
        has_cblas = hasattr(ctypes.CDLL(str(path)), "cblas_sgemm")
    except OSError as error:
        raise MeshError(f"cannot load the BLAS: {error}") from None
    if not has_cblas:
        raise MeshError(f"{name} has no cblas_sgemm; give a BLAS with the C interface")
    return "cblas_", [path]


def build(
    module: ModuleOp,
    entry: str,
    folder: Path,
    pipeline: str | None = None,
    blas: str | None = None,
    blocking: bool = False,
) -> None:
    """The options are `mesh-run`'s flags `--llvm-pipeline`, `--blas` and `--blocking`."""
    compiler = find_c_compiler()
    blas_prefix, libraries = _find_blas(blas)
    for op in module.walk():
        if isinstance(op, func.CallOp) and toolchain.is_mpi_function(op.callee.string_value()):
            advice = "run the file from before convert-mesh-to-mpi, which still has its mesh"
            raise MeshError(f"this program calls MPI itself; {advice}", op)
    _add_entry(module := module.clone(), entry)
    MeshToMPIPass(adapter=True, blocking=blocking).rewrite(make_context(), module)
    for op in module.walk():
        if isinstance(op, cf.AssertOp):
            op.properties["msg"] = StringAttr(json.dumps([op.msg.data, position_of(op)]))
    (compiled := folder / "program.o").write_bytes(
        toolchain.compile_object(module, pipeline, blas_prefix)
    )
    # LLVM's JIT emits absolute addresses, which the loader must be allowed to patch.
    flags = ["-shared", "-fPIC", "-Wl,--wrap=puts,-z,notext", "-o", folder / LIBRARY]
    libraries += toolchain.runtime_libraries()
    flags += (flag for path in libraries for flag in ("-Xlinker", f"-rpath={path.parent}"))
    (caller := folder / "caller.c").write_text(_CALLER)
    command = [find_mpicc(), *flags, compiled, caller, ADAPTER, *libraries, "-lm"]
    # An mpicc may name the compiler of the machine that built it.
    run_tool(command, TMPDIR=folder, OMPI_CC=compiler, MPICH_CC=compiler)


def descriptor(array: np.ndarray) -> list[int]:
    """A memref: the allocation, the data, an offset, the sizes, and the strides in elements."""
    strides = [math.prod(array.shape[d + 1 :]) for d in range(array.ndim)]
    return [array.ctypes.data, array.ctypes.data, 0, *array.shape, *strides]


def load(program: Program, folder: Path) -> Callable[[Arrays], Arrays]:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Or each rank's BLAS would take every core.
    library = ctypes.CDLL(str(folder / LIBRARY))
    library.call_entry.restype = ctypes.c_char_p
    return partial(_call, library, program)


class _Allocation:
    """Goes back to the library's pool with the last array that is in it."""

    def __init__(self, library: ctypes.CDLL, address: int) -> None:
        weakref.finalize(self, library.mesh_release, ctypes.c_void_p(address))

    def array(self, data: int, shape: list[int], dtype: np.dtype) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, dtype)
        memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(data)
        memory.owner = self
        return np.frombuffer(memory, dtype).reshape(shape)


def _call(library: ctypes.CDLL, program: Program, arguments: Arrays) -> Arrays:
    arrays = [np.require(array, requirements=["C", "A"]) for array in arguments]
    device = start_mpi().rank if program.schedule else 0  # Only a driver's devices differ.
    for number, argument in enumerate(program.arguments):
        if not program.holds(number, device):  # It is never read, but its rank counts.
            arrays[number] = np.zeros([1] * len(shape_of(argument)), arrays[number].dtype)
    inputs = np.array([word for array in arrays for word in descriptor(array)], np.int64)
    lengths = [3 + 2 * len(shape_of(type_)) for type_ in program.result_types]
    outputs = np.empty(sum(lengths), np.int64)
    addresses = np.append(inputs.ctypes.data + 8 * np.arange(inputs.size), outputs.ctypes.data)
    if failure := library.call_entry(addresses.ctypes):
        message, position = json.loads(failure)
        raise MeshError(f"cf.assert: failed: {message}", position and Position(*position))
    results = []
    allocations: dict[int, _Allocation] = {}
    words = iter(outputs.tolist())
    for number, (type_, length) in enumerate(zip(program.result_types, lengths, strict=True)):
        allocation, data, _, *sizes = islice(words, length)
        shape = sizes[: len(sizes) // 2] if program.holds(len(arrays) + number, device) else [0]
        if allocation not in allocations:  # Two results may share one.
            allocations[allocation] = _Allocation(library, allocation)
        array = allocations[allocation].array(data, shape, dtype_of(element_of(type_)))
        results.append(converter_to(type_)(array))  # LLVM leaves the top bytes of an i48 undefined.
    return results
