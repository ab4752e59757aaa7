"""Replaces a nest of loops over tiles by the ops on whole tensors that it computes.

scf.for %i = 0 to 256 step 16 iter_args(%out = %c) {
  %rows = tensor.extract_slice %a[%i, 0] [16, 128]
  %old = tensor.extract_slice %out[%i, 0] [16, 64]         linalg.matmul ins(%a, %b) outs(%c)
  %new = linalg.matmul ins(%rows, %b) outs(%old)
  scf.yield tensor.insert_slice %new into %out[%i, 0] [16, 64]
}
"""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind, erase_unused, is_removable
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.dialects.shortcuts import all_ops, ops_of
from mesh_dialect.passes.tiled_loops.following import Tracer
from mesh_dialect.passes.tiled_loops.nests import merge_of
from mesh_dialect.passes.tiled_loops.sequential import make_loops_sequential
from mesh_dialect.passes.tiled_loops.tiling_marks import WAS_PARALLEL
from mesh_dialect.passes.tiled_loops.trip_tables import NotTiled, expect

# A loop that avoids a tensor this large, and this much larger than its own, saves memory.
_NOTABLE_BYTES = 1 << 28
_NOTABLE_GROWTH = 4


def _saves_memory(loop: scf.ForOp, given: Sequence[SSAValue], tracer: Tracer) -> bool:
    """Whether the loop avoids a tensor that dwarfs those that it reads and writes."""
    ends = [*loop.results, *(value for value in given if tracer.filler_of(value) is None)]
    bound = max(_NOTABLE_BYTES, _NOTABLE_GROWTH * sum(map(tensor_bytes, ends)))
    return any(tensor_bytes(op.results[0]) > bound for op in tracer.computed)


def _replace_nest(loop: scf.ForOp, uses_lanes: bool, single_ops_only: bool) -> bool:
    used = dict.fromkeys(operand for op in all_ops(loop) for operand in op.operands)
    given = [value for value in used if not loop.is_ancestor(value.owner)]
    last = (merge_of(loop) if uses_lanes else None) or loop
    tracer = Tracer(loop, uses_lanes)
    block = tracer.build.block
    try:
        tracer.visit_nest(loop, 0)
        wholes = [tracer.whole_of(tracer.tile(result)) for result in last.results]
        expect(not _saves_memory(loop, given, tracer))
        expect(len(tracer.computed) <= 1 or not single_ops_only)
    except NotTiled:
        for op in reversed(ops_of(block)):
            block.erase_op(op)
        return False
    results = list(map(tracer.build.cast, wholes, last.result_types))
    new_ops = ops_of(block)
    Rewriter.inline_block(block, InsertPoint.before(last))
    Rewriter.replace_op(last, [], results)
    if last is not loop:
        Rewriter.erase_op(loop)
    erase_unused(new_ops, is_removable)
    erase_behind(given)
    return True


def _untile_loop(loop: scf.ForOp, single_ops_only: bool) -> bool:
    names = {op.name for op in all_ops(loop)}
    if "tensor.extract_slice" not in names:
        return False
    if _replace_nest(loop, uses_lanes=False, single_ops_only=single_ops_only):
        return True
    may_have_lanes = "linalg.reduce" in names or merge_of(loop) is not None
    return may_have_lanes and _replace_nest(loop, uses_lanes=True, single_ops_only=single_ops_only)


def untile(root: Operation, single_ops_only: bool = False) -> bool:
    """Returns whether it replaced a loop.

    `single_ops_only` spares loops over several ops, which may be over microbatches.
    """
    has_replaced = False
    for loop in all_ops(root):
        if isinstance(loop, scf.ForOp) and root.is_ancestor(loop):
            has_replaced |= _untile_loop(loop, single_ops_only)
            loop.attributes.pop(WAS_PARALLEL, None)
    return has_replaced


def untile_own_trips(loops: Sequence[Operation]) -> None:
    """Undoes `retile`, which wrote `loops`."""
    for loop in loops:
        follower = loop.next_op
        make_loops_sequential(loop)
        if follower and isinstance(follower.prev_op, scf.ForOp):
            _untile_loop(follower.prev_op, single_ops_only=True)
