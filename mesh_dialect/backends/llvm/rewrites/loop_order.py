"""Puts each nest's loops into an order that LLVM vectorizes, and that suits the caches."""

from collections.abc import Sequence
from math import prod

from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, i64
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineExpr
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.backends.llvm.rewrites.index_boxes import unsliced
from mesh_dialect.backends.llvm.rewrites.nest_builder import (
    NestBuilder,
    composed,
    copy_body,
    evaluated,
    extents,
    known_extents,
    loops_in,
    nest_of,
    point_of,
    reduced_loops,
    results_of,
)
from mesh_dialect.dialects.elements import is_float
from mesh_dialect.dialects.linalg.structured import Structured, structured
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.mesh_to_mpi.emitting import emitting_before
from mesh_dialect.passes.mesh_to_mpi.scf_builder import counted_loop
from mesh_dialect.runtime.kernels.folds import fold_of

TILE_SIZES = "mesh.tile_sizes"
"""Asks the pass pipeline to tile a nest. 0 leaves a loop whole."""
_TRANSPOSE_TILE = 16
_STENCIL_TILE_ELEMENTS = 2**17
"""Of one plane. The tiles of all planes that a stencil reads should fit into the last cache."""
_GUESSED_SIZE = 256
_FEWEST_LANES = 4


def _contiguous_loops(indices: Sequence[AffineExpr], sizes: Sequence[int | None]) -> set[int]:
    """The loops that move along an operand's last dimension of over one element."""
    for index in reversed(indices):
        if loops := {loop for loop in index.used_dims() if sizes[loop] != 1}:
            return loops
    return set()


def _reorder(op: Operation, nest: Structured, order: list[int]) -> Operation:
    """`order` lists the old loops, the outermost first."""
    if order == sorted(order):
        return op
    point = point_of(map(order.index, range(len(order))))
    with emitting_before(op) as build:
        new = NestBuilder(build, len(order), nest.outputs)
        inputs = zip(nest.inputs, nest.maps, strict=False)
        arguments = [new.read(value, composed(indexing, point)) for value, indexing in inputs]
        values = new.inline(nest, point, [*arguments, *new.accumulators])
        reordered = new.finish(results_of(nest, values), composed(nest.maps[-1], point))
    Rewriter.replace_op(op, [], reordered.results)
    return reordered


def _tile_sizes(nest: Structured) -> list[int]:
    """For an elementwise nest whose loops are in the order of its output."""
    sizes = known_extents(nest)
    tiles = [0] * len(sizes)
    long = [loop for loop, size in enumerate(sizes) if size != 1]
    if len(long) < 2:
        return tiles
    for indexing in nest.maps[: len(nest.inputs)]:
        along = _contiguous_loops(indexing.results, sizes)
        if long[-1] in indexing.used_dims() - along:
            for loop in (*along, long[-1]):
                tiles[loop] = _TRANSPOSE_TILE
    is_stencil = len(set(map(unsliced, nest.inputs))) < len(set(nest.inputs))
    if len(long) > 2 and is_stencil and not any(tiles):
        row = prod(sizes[loop] or _GUESSED_SIZE for loop in long[2:])
        tiles[long[1]] = max(_STENCIL_TILE_ELEMENTS // row, 4)
    return [
        tile if size is None or tile < size else 0 for tile, size in zip(tiles, sizes, strict=True)
    ]


def _reduce_in_registers(op: Operation, nest: Structured) -> None:
    """LLVM vectorizes a reduction only if it can see that no input overlaps the output."""
    kept = loops_in(nest.maps[-1].results)
    reduced = reduced_loops(nest)
    used = [result for result in op.results if result.uses]
    if not used:
        return
    order = kept + reduced
    point = point_of(map(order.index, range(len(order))))
    written = composed(nest.maps[-1], point)
    float_sums = [
        number
        for number, result in enumerate(op.results)
        if is_float(element_of(result))
        and (fold := fold_of(nest, number))
        and fold.combiner.function.name == "add"
    ]

    def trips(counters: list[SSAValue], carried: Sequence[SSAValue]) -> Sequence[SSAValue]:
        if len(counters) < len(order):

            def body(counter: SSAValue, *carried: SSAValue) -> Sequence[SSAValue]:
                return trips([*counters, counter], carried)

            return counted_loop(new.build, 0, sizes[order[len(counters)]], body, carried)
        own = [counters[order.index(loop)] for loop in range(len(order))]
        arguments = [
            new.build.element(value, [evaluated(new.build, i, own) for i in indexing.results])
            if is_tensor(value)
            else value
            for value, indexing in zip(nest.inputs, nest.maps, strict=False)
        ]
        results = results_of(nest, copy_body(new.build, nest, [*arguments, *carried], own))
        for number in float_sums:
            add = results[number].owner
            assert isinstance(add, Operation)
            add.properties["fastmath"] = arith.FastMathFlagsAttr([FastMathFlag.REASSOC])
        return results

    with emitting_before(op) as build:
        sizes = extents(build, nest)
        outputs = [build.empty(build.sizes(nest.outputs[r.index]), element_of(r)) for r in used]
        new = NestBuilder(build, len(kept), outputs)
        totals = trips(new.counters, [new.read(output, written) for output in nest.outputs])
        results = new.finish([totals[result.index] for result in used], written).results
    for old, result in zip(used, results, strict=True):
        old.replace_all_uses_with(result)
    Rewriter.erase_op(op)


def _order(op: Operation, nest: Structured) -> None:
    kept = loops_in(nest.maps[-1].results)
    reduced = reduced_loops(nest)
    if not reduced:
        op = _reorder(op, nest, kept)
        tiles = _tile_sizes(structured(op))
        if any(tiles):
            op.attributes[TILE_SIZES] = DenseArrayBase.from_list(i64, tiles)
        return
    sizes = known_extents(nest)
    largest = max(nest.maps, key=lambda indexing: len(indexing.used_dims()))
    lanes = [
        loop
        for loop in kept
        if loop in _contiguous_loops(largest.results, sizes)
        and (sizes[loop] or _GUESSED_SIZE) >= _FEWEST_LANES
    ]
    if lanes:
        kept.remove(lanes[-1])
        _reorder(op, nest, [*kept, *reduced, lanes[-1]])
    else:
        _reduce_in_registers(op, nest)


def order_loops(module: ModuleOp) -> None:
    for op in list(module.walk(region_first=True)):
        if nest := nest_of(op):
            _order(op, nest)
    erase_dead_ops(module)
