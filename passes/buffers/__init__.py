"""Buffers are partitioned as tensors: `signature` reads them so, `restoring` gives them back."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.ir.buffer_marks import BUFFER
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.ir.types import STENCIL_TYPES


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


def read_tiles_as_tensors(module: ModuleOp) -> None:
    """In the partitioned functions that take or return buffers."""
    for inner in modules_in(module):
        functions = [
            function
            for function in defined_functions(inner).values()
            if is_partitioned(function) and _has_buffer_in_signature(function)
        ]
        if functions:
            from mesh_dialect.passes.buffers.signature import promote_buffers

            promote_buffers(inner, functions, quiet=True)


def restore_buffers(module: ModuleOp) -> None:
    """Gives the functions that had buffers their signatures back."""
    for function in _functions_in(module):
        entries = (*(function.arg_attrs or ()), *(function.res_attrs or ()))
        if any(BUFFER in entry.data for entry in entries):
            from mesh_dialect.passes.buffers.restoring import restore_signature

            restore_signature(function)
