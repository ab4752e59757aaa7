"""The initial value of a split reduction, chosen as upstream chooses it: by a branch."""

from xdsl.context import Context
from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.linalg.ops import FillOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind

_SIZE_QUERIES = {
    "mesh.process_multi_index": "mesh.mesh_shape",
    "shard.process_multi_index": "shard.grid_shape",
}


def branch_on_first_device(ctx: Context, root: Operation) -> None:
    """select(position == 0, initial, splat) -> scf.if, which fills a tensor on the others only."""
    for op in [op for op in root.walk() if isinstance(op, arith.SelectOp)]:
        splat = op.rhs.owner
        if not isinstance(splat, Operation) or splat.name != "tensor.splat":
            continue
        constant = splat.operands[0].owner
        position = _compared_position(op.cond)
        if len(splat.operands) > 1 or not isinstance(constant, arith.ConstantOp) or not position:
            continue
        # Upstream asks for the sizes too, even where one axis makes them needless.
        sizes = ctx.get_op(_SIZE_QUERIES[position.name]).create(
            result_types=position.result_types, properties=dict(position.properties)
        )
        Rewriter.insert_op(sizes, InsertPoint.after(position))
        empty = tensor.EmptyOp([], op.result.type)
        neutral = constant.clone()
        fill = FillOp(neutral.results, empty.results, [op.result.type])
        first = Region(Block([scf.YieldOp(op.lhs)]))
        others = Region(Block([empty, neutral, fill, scf.YieldOp(*fill.results)]))
        branch = scf.IfOp(op.cond, [op.result.type], first, others)
        for new in (sizes, *branch.walk()):
            new.location = op.location
        Rewriter.replace_op(op, branch)
        erase_behind(splat.results)


def _compared_position(condition: SSAValue) -> Operation | None:
    comparison = condition.owner
    if isinstance(comparison, arith.CmpiOp):
        query = comparison.lhs.owner
        return query if isinstance(query, Operation) and query.name in _SIZE_QUERIES else None
    return None
