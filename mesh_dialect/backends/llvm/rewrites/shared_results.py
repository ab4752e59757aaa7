"""Gives each tensor that a loop carries, or a function returns, a buffer of its own.

MLIR's bufferization assumes that they have one. If a loop yields a tensor and a slice of it, then
the next trip may update the tensor in place, and the slice changes with it.
"""

from collections.abc import Callable, Hashable

from xdsl.dialects import bufferization, func, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.backends.llvm.rewrites.aliasing import origins_of
from mesh_dialect.backends.llvm.rewrites.grid_slots import copy_of
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before


def _is_borrowed(value: SSAValue) -> bool:
    """Whether its memory may be read-only, or hold another tensor too."""
    origins = origins_of(value)
    is_used_again = not all(origin.has_one_use() for origin in origins)
    for origin in origins:
        op = origin.owner
        if constant_attr(origin) is not None:
            return True
        if isinstance(op, bufferization.ToTensorOp) and not op.writable:
            return True
        # It has no contents to keep, so bufferization lets any other op compute in it.
        if isinstance(op, tensor.EmptyOp) and is_used_again:
            return True
    return False


def _separate(end: Operation, memory_of: Callable[[SSAValue], set[Hashable]]) -> None:
    """Two tensors are distinct if `memory_of` gives them nothing in common."""
    memory = {n: memory_of(value) for n, value in enumerate(end.operands) if is_tensor(value)}
    taken: set[Hashable] = set()
    for n in sorted(memory, key=lambda n: len(memory[n])):  # A slice is cheaper to copy.
        if taken.isdisjoint(memory[n]) and not _is_borrowed(end.operands[n]):
            taken |= memory[n]
        else:
            with emitting_before(end) as build:
                end.operands[n] = copy_of(build, end.operands[n])


def _ends(module: ModuleOp) -> list[Operation]:
    """The terminators of loops and functions."""
    ends = []
    for op in module.walk():
        if is_loop(op) or op.name == "tosa.while_loop" or isinstance(op, func.FuncOp):
            ends += [block.last_op for region in op.regions for block in region.blocks]
    return list(filter(None, ends))


def separate_results(module: ModuleOp) -> None:
    """For a module that is bufferized as it is."""
    for end in _ends(module):
        _separate(end, lambda value: {*origins_of(value)})


def separate_results_for_any_passes(module: ModuleOp) -> None:
    """Folds and CSE may make any two tensors one, unless their element types differ."""
    for end in _ends(module):
        _separate(end, lambda value: {element_of(value)})
