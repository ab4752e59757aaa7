"""Other counted loops as `scf.for`, the only one that later steps know."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.dialects import affine, scf, tensor
from xdsl.dialects.builtin import AffineMapAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.dialects.affine_bounds import MaxOp, MinOp
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.forall import ForallOp
from mesh_dialect.dialects.shortcuts import all_ops, ops_of
from mesh_dialect.passes.tiled_loops.tiling_marks import WAS_PARALLEL
from mesh_dialect.rules.local.scalars import INDEX, Index, ScalarBuilder


def make_loops_sequential(root: Operation, tiles_only: bool = False) -> None:
    """`tiles_only` spares an `scf.parallel` over elements, which would only lose by it."""
    converters: dict[str, Callable[[ScalarBuilder, Any], Operation]] = {
        "affine.for": _from_affine,
        "scf.forall": _from_forall,
        "scf.parallel": _from_parallel,
    }
    for op in all_ops(root):
        convert = converters.get(op.name)
        if convert and not (tiles_only and _is_parallel_over_elements(op)):
            build = ScalarBuilder(Block())
            build.location = op.location
            loop = convert(build, op)
            loop.attributes.update(op.attributes)
            Rewriter.inline_block(build.block, InsertPoint.before(op))
            Rewriter.replace_op(op, [], loop.results)


def _is_parallel_over_elements(op: Operation) -> bool:
    accesses = ("memref.load", "memref.store")
    return op.name == "scf.parallel" and any(inner.name in accesses for inner in all_ops(op))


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


def _nest(
    build: ScalarBuilder, bounds: Iterable[Sequence[Index]], initial: Sequence[SSAValue]
) -> tuple[scf.ForOp, Block, list[SSAValue]]:
    """Trips that may run in any order may run one after another, in a loop for each counter.

    Returns the outermost loop, the innermost body, which is empty, and the counters.
    """
    limits = [[*map(build.index, own)] for own in bounds]
    loops: list[scf.ForOp] = []
    counters: list[SSAValue] = []
    carried = initial
    block = build.block
    for lower, upper, step in limits:
        body = Block(arg_types=[INDEX, *(value.type for value in initial)])
        with build.inside(block):
            loops.append(build.add(scf.ForOp(lower, upper, step, carried, body)))
            loops[-1].attributes[WAS_PARALLEL] = UnitAttr()
            if len(loops) > 1:
                build.add(scf.YieldOp(*loops[-1].results))
        counters.append(body.args[0])
        carried = body.args[1:]
        block = body
    return loops[0], block, counters


def _from_parallel(build: ScalarBuilder, op: scf.ParallelOp) -> Operation:
    bounds = zip(op.lowerBound, op.upperBound, op.step, strict=True)
    loop, block, counters = _nest(build, bounds, op.initVals)
    end = terminator_of(op.body)
    Rewriter.inline_block(op.body.block, InsertPoint.at_end(block), counters)
    totals = []
    for region, total, term in zip(end.regions, block.args[1:], end.operands, strict=True):
        returned = terminator_of(region)
        Rewriter.inline_block(region.block, InsertPoint.before(end), [total, term])
        totals.append(returned.operands[0])
        Rewriter.erase_op(returned)
    Rewriter.replace_op(end, scf.YieldOp(*totals))
    return loop


def _from_forall(build: ScalarBuilder, op: ForallOp) -> Operation:
    loop, block, counters = _nest(build, zip(*op.bounds, strict=True), op.outputs)
    carried = block.args[1:]
    end = terminator_of(op.body)
    Rewriter.inline_block(op.body.block, InsertPoint.at_end(block), [*counters, *carried])
    latest: dict[SSAValue, SSAValue] = {argument: argument for argument in carried}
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
    return loop
