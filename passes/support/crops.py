"""A crop before a reduction, as of a padded vocabulary, becomes a mask.

A cropped tensor would have tiles of its own, to which its rows must travel. So the ops between the
crop and the reductions run on all rows, and each reduction skips those that were cropped.
"""

from collections.abc import Collection

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mesh_dialect.descriptions.movement import Pad, Slice
from mesh_dialect.descriptions.registry import kind_of
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.passes.support.call_sites import ops_in_each_call
from mesh_dialect.passes.support.crop_reach import Search
from mesh_dialect.passes.support.inlining import inline_calls


def _crops_or_pads(op: Operation) -> bool:
    return kind_of(op) in (Slice, Pad)


def mask_crops(functions: Collection[FuncOp]) -> bool:
    """Returns whether any was."""
    search = Search(enters_calls=True)
    ops = ops_in_each_call(functions, _crops_or_pads)
    found = [reach for op, calls in ops for reach in search.reaches(op, calls)]
    if not found:
        return False
    from mesh_dialect.passes.support.uncropping import uncrop

    inline_calls({call: None for reach in found for call in reach.crossed})
    remaining = (function for function in functions if function.parent)
    pending = [op for function in remaining for op in all_ops(function) if _crops_or_pads(op)]
    pending.reverse()
    search = Search(enters_calls=False)
    while pending:
        op = pending.pop()
        if op.parent and (reach := next(search.reaches(op, ()), None)):
            pending += filter(_crops_or_pads, uncrop(reach, search.constants))
            search = Search(enters_calls=False)
    return True
