"""Buffers are partitioned as tensors: `signature` reads them so, `restoring` gives them back."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.buffer_marks import BUFFER
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.ir.types import STENCIL_TYPES
from mesh_dialect.passes.stencil import MARKS, has_stencils
from mesh_dialect.passes.tiled_loops.tiling_marks import HAS_TILING, OWN_TRIPS


def _functions_in(module: ModuleOp) -> list[FuncOp]:
    return [f for inner in modules_in(module) for f in defined_functions(inner).values()]


def _has_buffer_in_signature(function: FuncOp) -> bool:
    signature = function.function_type
    types = (*signature.inputs, *signature.outputs)
    return any(type_.name in ("memref", *STENCIL_TYPES) for type_ in types)


def has_buffers(module: ModuleOp, op_names: Iterable[str]) -> bool:
    """`op_names` are those of the module's ops."""
    if any(name.startswith(("memref.", "bufferization.", "stencil.")) for name in op_names):
        return True
    return any(map(_has_buffer_in_signature, _functions_in(module)))


def _partitioned_on_buffers(module: ModuleOp) -> list[FuncOp]:
    functions = defined_functions(module).values()
    return [f for f in functions if is_partitioned(f) and _has_buffer_in_signature(f)]


def read_tiles_as_tensors(module: ModuleOp) -> None:
    """Undoes `restore_buffers` in partitioned functions."""
    for inner in modules_in(module):
        if functions := _partitioned_on_buffers(inner):
            from mesh_dialect.passes.buffers.signature import promote_buffers

            promote_buffers(inner, functions, quiet=True)
    if loops := [op for op in all_ops(module) if OWN_TRIPS in op.attributes]:
        from mesh_dialect.passes.tiled_loops.untiling import untile_own_trips

        untile_own_trips(loops)


def read_applies_as_linalg(module: ModuleOp) -> None:
    """In partitioned functions, which keep their buffers. LLVM has no stencil dialect."""
    for inner in modules_in(module):
        if functions := [f for f in _partitioned_on_buffers(inner) if has_stencils([f])]:
            from mesh_dialect.passes.buffers.restoring import restore_signature
            from mesh_dialect.passes.buffers.signature import promote_buffers

            promote_buffers(inner, functions, quiet=True)
            for function in functions:
                restore_signature(function)
                for op in all_ops(function):
                    for name in MARKS:
                        op.attributes.pop(name, None)


def restore_buffers(module: ModuleOp) -> None:
    """Gives functions their buffers back, and per-device code its stencils and tiled loops."""
    for function in _functions_in(module):
        entries = (*(function.arg_attrs or ()), *(function.res_attrs or ()))
        if any(BUFFER in entry.data for entry in entries):
            from mesh_dialect.passes.buffers.restoring import restore_signature

            restore_signature(function)
        if HAS_TILING in function.attributes and is_partitioned(function):
            from mesh_dialect.passes.tiled_loops.retiling import retile

            retile(function)
    for function in (f for inner in modules_in(module) for f in _partitioned_on_buffers(inner)):
        if any(op.attributes.keys() & MARKS for op in all_ops(function)):
            from mesh_dialect.passes.stencil.local_applies import write_local_applies

            write_local_applies(function)
