"""A cheap branch over the tensors of several stages, such as one that skips an update."""

from xdsl.ir import Block, Operation, Region
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.descriptions.arithmetic import Reduce
from mesh_dialect.descriptions.control import is_branch
from mesh_dialect.descriptions.movement import Broadcast, Reshape, Transpose
from mesh_dialect.descriptions.registry import describe, scalar_function
from mesh_dialect.dialects.elements import is_float
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import element_of, is_dynamic
from mesh_dialect.passes.pipeline.loops import end_of
from mesh_dialect.rules.registry import is_repeatable


def _cannot_fail(op: Operation) -> bool:
    """StableHLO defines a result for every input. Elsewhere an index or a divisor may trap.

    A loop might never end on the values that its branch keeps from it.
    """
    if is_branch(op):
        blocks = (block for region in op.regions for block in region.blocks)
        return all(_cannot_fail(inner) for block in blocks for inner in list(block.ops)[:-1])
    if not is_repeatable(op) or any(inner.name == "stablehlo.while" for inner in op.walk()):
        return False
    if op.name.startswith(("stablehlo.", "chlo.")) or isinstance(op, ShardOp) or not op.operands:
        return True
    if scalar := scalar_function(op):
        takes_any_integer = scalar.function.nonzero is None and not scalar.function.domains
        return takes_any_integer or is_float(element_of(op.operands[0]))
    if is_dynamic((*op.operands, *op.results)):
        return False
    if op.name == "tensor.extract":
        return len(op.operands) == 1
    is_copy = isinstance(describe(op), Broadcast | Reshape | Transpose)
    is_float_reduction = isinstance(describe(op), Reduce) and is_float(element_of(op.operands[0]))
    return is_copy or is_float_reduction or op.name in ("tensor.from_elements", "tensor.splat")


def split_branch(branch: Operation) -> list[Operation] | None:
    """Computes all arms ahead, and leaves a branch that only picks for each result.

    Returns the ops that replace it, or None if that is not safe.
    """
    arms = [region.first_block for region in branch.regions]
    if any(arm is None or arm.args or arm.next_block for arm in arms):
        return None
    ends = [end_of(region.block) for region in branch.regions]
    ops = [op for region in branch.regions for op in region.ops if op not in ends]
    if not all(map(_cannot_fail, ops)) or (not ops and len(branch.results) < 2):
        return None
    for op in ops:
        op.detach()
    Rewriter.insert_op(ops, InsertPoint.before(branch))
    picks = [
        type(branch).create(
            operands=branch.operands,
            result_types=[result.type],
            properties=dict(branch.properties),
            regions=[Region(Block([type(end).create(operands=[end.operands[i]])])) for end in ends],
            location=branch.location,
        )
        for i, result in enumerate(branch.results)
    ]
    Rewriter.replace_op(branch, picks, [pick.results[0] for pick in picks])
    return [*ops, *picks]
