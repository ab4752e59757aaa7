"""The entries of a gather's or a scatter's index vectors that follow from constants."""

from typing import TYPE_CHECKING

from xdsl.ir import OpResult, SSAValue

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.movement import Concat, Reshape, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.stablehlo.dimensions import GatherDimensionNumbers
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.types import is_dynamic, known_product, shape_of
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.registry import Constants

if TYPE_CHECKING:
    from numpy import ndarray


_MOST_VECTORS = 1 << 24


def _entries(indices: SSAValue, vector: int, constants: Constants) -> "list[ndarray | None]":
    indices = unannotated(indices)
    shape = shape_of(indices)
    count = shape[vector] or 0 if vector < len(shape) else 1
    if (known := constants.of(indices)) is not None:
        ahead = (slice(None),) * vector
        return [known[(*ahead, slice(i, i + 1))] for i in range(count)] if count > 1 else [known]
    if not isinstance(indices, OpResult) or vector >= len(shape):
        return [None] * count
    op = indices.op
    if is_dynamic(op.operands) or known_product(shape) > _MOST_VECTORS * count:
        return [None] * count
    one_entry = (*static_shape(indices)[:vector], 1, *static_shape(indices)[vector + 1 :])
    match describe(op):
        case LoopNest() as loops:
            from mesh_dialect.rules.linalg.body import known_result

            places = ({vector: entry} for entry in range(count))
            return [known_result(loops, indices.index, constants, at) for at in places]
        case Reshape() if shape_of(op.operands[0])[-1:] == shape[vector:]:
            inner = _entries(op.operands[0], len(shape_of(op.operands[0])) - 1, constants)
            return [None if own is None else own.reshape(one_entry) for own in inner]
        case Concat(dimension=d) if d == vector:
            return [own for piece in op.operands for own in _entries(piece, vector, constants)]
        case Update(piece=piece, into=into, ranges=ranges):
            start = ranges[vector].start
            is_one_entry = shape_of(op.operands[piece]) == one_entry
            if is_one_entry and count > 1 and isinstance(start, int) and 0 <= start < count:
                entries = _entries(op.operands[into], vector, constants)
                (entries[start],) = _entries(op.operands[piece], vector, constants)
                return entries
    return [None] * count


def known_entries(
    numbers: GatherDimensionNumbers, indices: SSAValue, constants: Constants
) -> "dict[int, ndarray]":
    """By the table's dimension. Each has the rank of `indices`."""
    if not all(shape_of(indices)):
        return {}
    entries = _entries(indices, numbers.index_vector_dim, constants)
    pairs = zip(numbers.start_index_map, entries, strict=False)
    return {d: entry for d, entry in pairs if entry is not None}
