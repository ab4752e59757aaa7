"""Between tensors, whose sizes may be `?`, and the flat buffers that MPI reads and writes.

MPI wants the pieces of a group one after another. They already are so if all dimensions before
the one that is cut or joined have size 1. Only otherwise are they transposed, which copies.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

from xdsl.dialects import bufferization, memref, tensor
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, MemRefType, UnitAttr, i64
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.ir.affine import AffineMap

from mesh_dialect.ir.types import element_of, known_product, shape_of, tensor_type, to_sentinels
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import TensorBuilder, dynamic_part, index_list, static_part

ALIGNMENT = IntegerAttr(64, i64)


def _merging(rank: int, run: range) -> ArrayAttr[ArrayAttr[IntegerAttr]]:
    """The reassociation that makes one dimension of those in `run`."""
    groups: list[Iterable[int]] = [[d] for d in range(rank)]
    groups[run.start : run.stop] = [run]
    return ArrayAttr(ArrayAttr(IntegerAttr(d, i64) for d in group) for group in groups)


def count_of(build: TensorBuilder, sizes: Iterable[Index]) -> Index:
    return reduce(build.times, sizes, 1)


def merge(build: TensorBuilder, value: SSAValue, run: range) -> SSAValue:
    shape = list(shape_of(value))
    sizes = shape[run.start : run.stop]
    shape[run.start : run.stop] = [None if None in sizes else known_product(sizes)]
    type_ = tensor_type(tuple(shape), element_of(value))
    properties = {"reassociation": _merging(len(shape_of(value)), run)}
    collapse = tensor.CollapseShapeOp.create
    return build.value(collapse(operands=[value], result_types=[type_], properties=properties))


def split(build: TensorBuilder, value: SSAValue, dimension: int, count: int) -> SSAValue:
    """`dimension` becomes two, of which the first has size `count`."""
    sizes = build.sizes(value)
    sizes[dimension : dimension + 1] = [count, build.divide_evenly(sizes[dimension], count)]
    groups = _merging(len(sizes), range(dimension, dimension + 2))
    type_ = tensor_type(static_part(sizes), element_of(value))
    return build.value(
        tensor.ExpandShapeOp(value, dynamic_part(sizes), groups, index_list(sizes), type_)
    )


def flatten(build: TensorBuilder, value: SSAValue) -> SSAValue:
    rank = len(shape_of(value))
    if rank == 0:
        return build.reshape(value, [1])
    return value if rank == 1 else merge(build, value, range(rank))


def unflatten(build: TensorBuilder, flat: SSAValue, sizes: Sequence[Index]) -> SSAValue:
    if not dynamic_part(sizes):
        return build.reshape(flat, to_sentinels(static_part(sizes)))
    shape = tensor.FromElementsOp(
        *map(build.index, sizes), result_type=tensor_type((len(sizes),), INDEX)
    )
    type_ = tensor_type(static_part(sizes), element_of(flat))
    return build.value(tensor.ReshapeOp(flat, build.value(shape), type_))


def _move_dimension(build: TensorBuilder, value: SSAValue, source: int, target: int) -> SSAValue:
    sizes, element = build.sizes(value), element_of(value)
    order = [d for d in range(len(sizes)) if d != source]
    order.insert(target, source)
    output = build.empty([sizes[d] for d in order], element)
    with build.inside(body := Block(arg_types=[element, element])):
        build.add(linalg.YieldOp(body.args[0]))
    loops = AffineMap.identity(len(order))
    maps = [loops, AffineMap(len(order), 0, tuple(loops.results[d] for d in order))]
    return build.generic([value], [output], maps, ["parallel"] * len(order), body).results[0]


def is_outermost(sizes: Sequence[Index | None], dimension: int) -> bool:
    return all(size == 1 for size in sizes[:dimension])


def stack_pieces(build: TensorBuilder, value: SSAValue, dimension: int, count: int) -> SSAValue:
    """A tensor in whose memory the `count` pieces along `dimension` follow each other."""
    if is_outermost(shape_of(value), dimension):
        return value
    return _move_dimension(build, split(build, value, dimension, count), dimension, 0)


def join_pieces(build: TensorBuilder, pieces: SSAValue, dimension: int) -> SSAValue:
    """The first index of `pieces` picks one. They are joined along their `dimension`."""
    moved = _move_dimension(build, pieces, 0, dimension)
    return merge(build, moved, range(dimension, dimension + 2))


def _flat_buffer(element: Attribute) -> MemRefType:
    return MemRefType(element, to_sentinels([None]))


def flat_tensor(build: TensorBuilder, value: SSAValue) -> SSAValue:
    """Of `?` size, for MPI. Bufferization copies `value` only if it is a view into a tensor."""
    return build.cast(flatten(build, value), tensor_type((None,), element_of(value)))


def copy_into(build: TensorBuilder, value: SSAValue, buffer: SSAValue) -> None:
    copy, flat = bufferization.MaterializeInDestinationOp.create, flat_tensor(build, value)
    build.add(copy(operands=[flat, buffer], properties={"writable": UnitAttr()}))


def buffer_of(build: TensorBuilder, flat: SSAValue) -> SSAValue:
    """For MPI to read."""
    to_buffer, type_ = bufferization.ToBufferOp.create, _flat_buffer(element_of(flat))
    return build.value(
        to_buffer(operands=[flat], result_types=[type_], properties={"read_only": UnitAttr()})
    )


def new_buffer(build: TensorBuilder, count: Index, element: Attribute) -> SSAValue:
    """For MPI to write. MLIR's buffer deallocation frees it like any other."""
    return build.value(memref.AllocOp([build.index(count)], [], _flat_buffer(element), ALIGNMENT))


def address_of(build: TensorBuilder, buffer: SSAValue) -> SSAValue:
    return build.value(memref.ExtractAlignedPointerAsIndexOp.get(buffer))


def copy_buffer(build: TensorBuilder, source: SSAValue, target: SSAValue) -> None:
    build.add(memref.CopyOp(source, target))


def shaped(build: TensorBuilder, flat: SSAValue, sizes: Sequence[Index]) -> SSAValue:
    """`flat` has a `?` size."""
    if not dynamic_part(sizes):
        flat = build.cast(
            flat, tensor_type(static_part([count_of(build, sizes)]), element_of(flat))
        )
    return unflatten(build, flat, sizes)


def tensor_of(build: TensorBuilder, buffer: SSAValue, sizes: Sequence[Index]) -> SSAValue:
    flat = build.value(bufferization.ToTensorOp(buffer, restrict=True, writable=True))
    return shaped(build, flat, sizes)
