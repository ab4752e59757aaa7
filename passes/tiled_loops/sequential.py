"""`scf.forall` and `affine.for` as `scf.for`, the one counted loop that later steps know."""

from collections.abc import Sequence

from xdsl.dialects import affine, scf, tensor
from xdsl.dialects.builtin import AffineMapAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.dialects.affine_bounds import MaxOp, MinOp
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.forall import ForallOp
from mesh_dialect.dialects.shortcuts import all_ops, ops_of
from mesh_dialect.rules.local.scalars import INDEX, Index, ScalarBuilder


def make_loops_sequential(root: Operation) -> None:
    for op in all_ops(root):
        if isinstance(op, ForallOp | affine.ForOp):
            build = ScalarBuilder(Block())
            build.location = op.location
            loop = _from_forall(build, op) if isinstance(op, ForallOp) else _from_affine(build, op)
            loop.attributes.update(op.attributes)
            Rewriter.inline_block(build.block, InsertPoint.before(op))
            Rewriter.replace_op(op, [], loop.results)


def _bound(
    build: ScalarBuilder,
    extreme: type[Operation],
    map_: AffineMapAttr,
    operands: Sequence[SSAValue],
) -> SSAValue:
    if len(map_.data.results) == 1 and not operands:
        return build.index(map_.data.eval([], [])[0])
    bound = extreme.create(operands=operands, result_types=[INDEX], properties={"map": map_})
    return build.value(bound)


def _from_affine(build: ScalarBuilder, op: affine.ForOp) -> Operation:
    lower = _bound(build, MaxOp, op.lowerBoundMap, op.lowerBoundOperands)
    upper = _bound(build, MinOp, op.upperBoundMap, op.upperBoundOperands)
    end = terminator_of(op.body)
    Rewriter.replace_op(end, scf.YieldOp(*end.operands))
    step = build.index(op.step.value.data)
    return build.add(scf.ForOp(lower, upper, step, op.inits, op.detach_region(op.body)))


def _from_forall(build: ScalarBuilder, op: ForallOp) -> Operation:
    """The trips may run in any order, so also one after another, in a loop for each counter."""
    bounds: list[Sequence[Index]] = [*zip(*op.bounds, strict=True)]
    limits = [[*map(build.index, own)] for own in bounds]
    loops: list[scf.ForOp] = []
    counters = []
    carried: Sequence[SSAValue] = op.outputs
    block = build.block
    for lower, upper, step in limits:
        body = Block(arg_types=[INDEX, *op.outputs.types])
        with build.inside(block):
            loops.append(build.add(scf.ForOp(lower, upper, step, carried, body)))
            if len(loops) > 1:
                build.add(scf.YieldOp(*loops[-1].results))
        counters.append(body.args[0])
        carried = body.args[1:]
        block = body

    end = terminator_of(op.body)
    Rewriter.inline_block(op.body.block, InsertPoint.at_end(block), [*counters, *carried])
    latest = {argument: argument for argument in carried}
    with build.inside(block):
        for insertion in ops_of(end.regions[0].block):
            piece, shared, *indices = insertion.operands
            inserted = tensor.InsertSliceOp.create(
                operands=[piece, latest[shared], *indices],
                result_types=[shared.type],
                properties=dict(insertion.properties),
            )
            latest[shared] = build.value(inserted)
        Rewriter.erase_op(end)
        build.add(scf.YieldOp(*latest.values()))
    return loops[0]
