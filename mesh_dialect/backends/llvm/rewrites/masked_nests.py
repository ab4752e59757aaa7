"""In a loop, a nest that keeps a border of known width runs on the inside alone.

Partitioning computes a whole tile, and then selects by the indices. That takes padded operands, and
costs more than a small stencil does:

    nest(select(1 <= j < 47, new, old))    becomes    insert_slice(nest(new), old[:, 1:47])
"""

from collections.abc import Iterator
from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops, has_no_effect
from mesh_dialect.backends.llvm.rewrites.aliasing import BufferWrites
from mesh_dialect.backends.llvm.rewrites.index_boxes import box_of, sliced, starts_of
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    NestBuilder,
    is_projection,
    map_of,
    results_of,
)
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.descriptions.registry import operands_of
from mesh_dialect.dialects.linalg.structured import Structured
from mesh_dialect.dialects.properties import constant_number, integer
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before

_UNSIGNED_LESS = arith.CMPI_COMPARISON_OPERATIONS.index("ult")


def _conditions(mask: SSAValue) -> Iterator[SSAValue]:
    if parts := operands_of(mask, "and"):
        for part in parts:
            yield from _conditions(part)
    else:
        yield mask


def _rows_of(condition: SSAValue) -> tuple[int, range] | None:
    """A loop and its trips, for `index - start < count` without sign."""
    op = condition.owner
    if not isinstance(op, arith.CmpiOp) or integer(op, "predicate") != _UNSIGNED_LESS:
        return None
    index, offset = op.lhs, 0
    if terms := operands_of(index, "add"):
        index, offset = terms[0], constant_number(terms[1])
    count = constant_number(op.rhs)
    if not isinstance(index.owner, linalg.IndexOp) or offset is None or count is None or count < 0:
        return None
    return integer(index.owner, "dim"), range(-offset, count - offset)


def _shrink(op: Operation, nest: Structured, writes: BufferWrites) -> None:
    selected = operands_of(results_of(nest, {})[0], "select")
    if not selected or selected[2] not in nest.body.args:
        return
    kept = nest.body.args.index(selected[2])
    whole = box_of(op.results[0])
    box = list(whole)
    met = []
    for condition in _conditions(selected[0]):
        if found := _rows_of(condition):
            loop, rows = found
            box[loop] = range(max(box[loop].start, rows.start), min(box[loop].stop, rows.stop))
            met.append(condition)
    if nest.maps[kept] != nest.maps[-1] or not met or not all(box):
        return
    may_skip = partial(writes.may_move, place=op)
    with emitting_before(op) as build:
        output = build.empty(list(map(len, box)), element_of(op.results[0]))
        new = NestBuilder(build, len(box), [output])
        arguments: list[SSAValue | None] = []
        for value, indexing, argument in zip(op.operands, nest.maps, nest.body.args, strict=True):
            if is_tensor(value):
                pairs = zip(indexing.results, box_of(value), strict=True)
                own = (box[i.position] if isinstance(i, AffineDimExpr) else r for i, r in pairs)
                value = sliced(build, value, tuple(own), may_skip)
            arguments.append(new.read(value, indexing.results) if argument.uses else None)
        starts = dict(enumerate(starts_of(tuple(box))))
        point = tuple(AffineExpr.dimension(loop) + start for loop, start in starts.items())
        true = new.build.scalar(1, i1)
        values = new.inline(nest, point, arguments)
        for condition in met:
            values[condition].replace_all_uses_with(true)
        piece = new.finish(results_of(nest, values), nest.maps[-1].results).results[0]
        background = sliced(build, op.operands[kept], whole, may_skip)
        result = build.insert(piece, background, starts)
    Rewriter.replace_op(op, [], [result])


def shrink_masked_nests(module: ModuleOp) -> None:
    writes = BufferWrites(module)
    loops = filter(is_loop, module.walk())
    for op in [op for loop in loops for region in loop.regions for op in region.ops]:
        nest = map_of(op)
        if nest is None or is_dynamic(op.operands) or not has_no_effect(op):
            continue
        if all(is_projection(indexing.results) for indexing in nest.maps):
            _shrink(op, nest, writes)
    erase_dead_ops(module)
