"""xDSL's `stencil` dialect, read into the ops that we partition.

A field becomes a memref, which `buffers` then reads as a tensor. A `stencil.apply` becomes slices,
a `linalg.generic` and an `insert_slice`, which the solver plans as one chain with one halo.
In per-device code, `local_applies` writes that generic as an apply again.
"""

from collections.abc import Iterable

from xdsl.dialects.func import FuncOp

from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.types import STENCIL_TYPES
from mesh_dialect.rules.unlike_bounds import UNLIKE_BOUNDS

FROM_APPLY = "mesh.stencil"
"""Marks a `linalg.generic` that was a `stencil.apply`."""
MARKS = frozenset((FROM_APPLY, UNLIKE_BOUNDS))


def has_stencils(functions: Iterable[FuncOp]) -> bool:
    return any(
        any(argument.type.name in STENCIL_TYPES for argument in function.args)
        or any(op.name.startswith("stencil.") for op in all_ops(function))
        for function in functions
    )
