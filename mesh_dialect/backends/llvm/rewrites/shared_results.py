"""Gives each tensor that a loop carries, or a function returns, a buffer of its own.

MLIR's bufferization assumes that they have one. If a loop yields a tensor and a slice of it, then
the next trip may update the tensor in place, and the slice changes with it.
"""

from xdsl.dialects import arith, func, scf, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from mesh_dialect.backends.llvm.rewrites.grid_slots import copy_of
from mesh_dialect.backends.llvm.rewrites.nest_builder import emitting_before
from mesh_dialect.descriptions.control import LOOPS
from mesh_dialect.descriptions.movement import Reshape, Slice
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.types import is_tensor


def _origins(value: SSAValue) -> set[SSAValue]:
    """`value`, and the tensors that it may be a view of."""
    sources = []
    if isinstance(value, OpResult):
        op = value.op
        if isinstance(op, scf.IfOp | scf.IndexSwitchOp):
            ends = filter(None, (region.block.last_op for region in op.regions))
            sources = [end.operands[value.index] for end in ends]
        elif isinstance(op, arith.SelectOp):
            sources = op.operands[1:]
        elif isinstance(op, tensor.CastOp | tensor.ReshapeOp) or isinstance(
            describe(op), Slice | Reshape
        ):
            sources = op.operands[:1]
    return {value}.union(*map(_origins, sources))


def _separate(end: Operation) -> None:
    origins = {n: _origins(value) for n, value in enumerate(end.operands) if is_tensor(value)}
    taken: set[SSAValue] = set()
    for n in sorted(origins, key=lambda n: len(origins[n])):  # A slice is cheaper to copy.
        if taken.isdisjoint(origins[n]):
            taken |= origins[n]
        else:
            with emitting_before(end) as build:
                end.operands[n] = copy_of(build, end.operands[n])


def separate_results(module: ModuleOp) -> None:
    for op in [op for op in module.walk() if op.name in LOOPS or isinstance(op, func.FuncOp)]:
        for block in (block for region in op.regions for block in region.blocks):
            assert block.last_op is not None
            _separate(block.last_op)
