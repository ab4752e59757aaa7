"""Lookups and slices that take each row in its place come to say so, and their rows can split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects import tensor
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.movement import Slice
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.types import is_dynamic, shape_of, with_shape
from mesh_dialect.passes.expand.builder import Expander, expansion
from mesh_dialect.passes.expand.equal_sizes import ONE, ZERO, Sizes, argument_dimension
from mesh_dialect.passes.expand.stencil_sizes import SliceSizes
from mesh_dialect.runtime.constants import Evaluator


def _as_operand(op: GenericOp, lookup: tensor.ExtractOp, sizes: Sizes) -> GenericOp:
    """`table[i, j]` in the body, for loops i and j, becomes an input with that indexing map."""
    table = lookup.tensor
    indices = []
    assumed = []
    for d, index in enumerate(lookup.indices):
        size = sizes.dimension(table, d)
        counter = sizes.counter(index)
        if counter is None:
            if size != ONE or sizes.index(index) != ZERO:
                return op
            indices.append(AffineExpr.constant(0))
            continue
        if size != counter.extent:
            assumed.append([argument_dimension(size), argument_dimension(counter.extent)])
            if None in assumed[-1]:
                return op
        indices.append(AffineExpr.dimension(counter.loop))

    def emit(b: Expander, *_: Any) -> Any:
        for pair in assumed:
            same = b.compare("eq", *(b.size(*dimension) for dimension in pair))
            b.require(same, "dynamic dimensions that are looked up in step must be equal")
        body = op.body.detach_block(0)
        maps = [each.data for each in op.indexing_maps]
        Rewriter.replace_op(lookup, [], [body.insert_arg(lookup.result.type, 0)])
        maps.insert(0, AffineMap(maps[0].num_dims, 0, tuple(indices)))
        loops = [str(kind.data) for kind in op.iterator_types]
        made.append(b.generic([table, *op.inputs], op.outputs, maps, loops, body))
        made[0].attributes.update(op.attributes)
        return made[0].results

    made: list[GenericOp] = []
    expansion(emit)(op)
    return made[0]


def align_dynamic(function: FuncOp) -> None:
    sizes = Sizes()
    slices = SliceSizes()
    for op in list(function.walk()):
        slices.visit(op)
    for op in [op for op in function.walk() if not isinstance(op.parent_op(), GenericOp)]:
        sizes.visit(op)
        if isinstance(op, GenericOp) and isinstance(describe(op), LoopNest) and op.results:
            for lookup in [each for each in op.body.ops if isinstance(each, tensor.ExtractOp)]:
                if is_dynamic([lookup.tensor]) and not op.is_ancestor(lookup.tensor.owner):
                    op = _as_operand(op, lookup, sizes)
                    sizes.visit(op)
        elif isinstance(op, tensor.ExtractSliceOp) and isinstance(rows := describe(op), Slice):
            for d, (_, size, _) in enumerate(rows.ranges):
                if isinstance(size, FromOperand) and (
                    sizes.number(op, size) == sizes.dimension(op.source, d)
                ):
                    b = Expander(Block())
                    op.operands[size.operand] = b.index(b.size(op.source, d))
                    Rewriter.inline_block(b.block, InsertPoint.before(op))


def _counting_dimension(piece: SSAValue, size: int | None, constants: Evaluator) -> int | None:
    """The dimension of that `size` along which `piece` is 0, 1, 2..., whatever the others are."""
    import numpy as np

    if size is None or size < 2 or (known := constants.of(piece)) is None:
        return None
    places = (d for d, length in enumerate(known.shape) if length == size)
    return next((d for d in places if (np.moveaxis(known, d, -1) == np.arange(size)).all()), None)


def _batch_gather(op: Operation, constants: Evaluator) -> None:
    """`x[arange(n), labels]`: the first index becomes a batching dimension."""
    (table, indices), n = op.operands, data_of(op, "dimension_numbers")
    join = indices.owner
    if not isinstance(join, Operation) or join.name != "stablehlo.concatenate" or n is None:
        return
    if integer(join, "dimension") != n.index_vector_dim or len(join.operands) < 2:
        return
    if any(shape_of(piece)[n.index_vector_dim] != 1 for piece in join.operands):
        return
    for k, (piece, d) in enumerate(zip(join.operands, n.start_index_map, strict=True)):
        place = _counting_dimension(piece, shape_of(table)[d], constants)
        if d in n.collapsed_slice_dims and place is not None and not n.operand_batching_dims:
            shape = list(shape_of(indices))
            shape[n.index_vector_dim] = len(join.operands) - 1
            rest = join.create(
                operands=[*join.operands[:k], *join.operands[k + 1 :]],
                result_types=[with_shape(indices.type, tuple(shape))],
                properties=join.properties,
                attributes={key: a for key, a in op.attributes.items() if key == MANUAL},
                location=join.location,
            )
            Rewriter.insert_op(rest, InsertPoint.before(op))
            numbers = replace(
                n,
                collapsed_slice_dims=tuple(other for other in n.collapsed_slice_dims if other != d),
                start_index_map=tuple(other for other in n.start_index_map if other != d),
                operand_batching_dims=(d,),
                start_indices_batching_dims=(place,),
            )
            op.operands[1] = rest.results[0]
            op.properties["dimension_numbers"] = type(op.properties["dimension_numbers"])(numbers)  # pyright: ignore[reportCallIssue]
            op.properties.pop("indices_are_sorted", None)
            return


def batch_gathers(gathers: Sequence[Operation]) -> None:
    constants = Evaluator()
    for op in gathers:
        _batch_gather(op, constants)
