"""Folds of the mesh ops."""

from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import CollectivePermuteOp, ShiftOp
from mesh_dialect.ir.queries import AxesQueryOp, MeshShapeOp


def moves_nothing(op: CollectiveOp) -> bool:
    """Whether every device gets its own operand back."""
    if op.input.type != op.result.type:
        return False
    if isinstance(op, ShiftOp):
        size = op.find_mesh().shape[op.shift_axis.value.data]
        offset = op.offset.value.data
        return offset == 0 or (op.rotate is not None and size is not None and offset % size == 0)
    if isinstance(op, CollectivePermuteOp) and op.target_axes is not None:
        mesh = op.find_mesh()
        lists = (op.axes, op.target_axes.get_values())
        source, target = ([axis for axis in axes if mesh.shape[axis] != 1] for axes in lists)
        return source == target
    return op.group_size() == 1


class DropIdleCollective(RewritePattern):
    """A collective in which each device is alone -> its operand."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, CollectiveOp) and moves_nothing(op):
            rewriter.replace(op, [], [op.input])


class FoldKnownAxes(RewritePattern):
    """A static axis size, or the coordinate along an axis of size 1 -> a constant."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, AxesQueryOp):
            return
        sizes = [op.find_mesh().shape[axis] for axis in op.asked_axes]
        known = sizes if isinstance(op, MeshShapeOp) else [0 if s == 1 else None for s in sizes]
        unknown = [axis for axis, value in zip(op.asked_axes, known, strict=True) if value is None]
        if len(unknown) == len(known):
            return
        new_ops: list[Operation] = [type(op)(op.mesh_name, unknown)] if unknown else []
        remaining = iter(new_ops[0].results if unknown else ())
        results: list[SSAValue] = []
        for value in known:
            if value is not None:
                new_ops.append(arith.ConstantOp(IntegerAttr(value, IndexType())))
            results.append(next(remaining) if value is None else new_ops[-1].results[0])
        for new_op in new_ops:
            new_op.location = op.location
        rewriter.replace(op, new_ops, results)


PATTERNS = (DropIdleCollective(), FoldKnownAxes())
