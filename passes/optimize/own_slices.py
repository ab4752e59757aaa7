"""Proving that an op takes each device's own slice of a tensor."""

from xdsl.dialects import cf
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.properties import integer
from mesh_dialect.dialects.slices import slice_lists
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import AllSliceOp
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.optimize.indices import Indices, Polynomial, constant, multiply, number_of


def own_slice_dimension(user: Operation, producer: CollectiveOp) -> int | None:
    """The dimension along which `user` takes this device's piece in the group of `producer`."""
    if isinstance(user, AllSliceOp):
        same_group = (user.mesh_name, user.axes) == (producer.mesh_name, producer.axes)
        return user.cut_dimension if same_group else None
    rank = len(shape_of(producer.result))
    if user.name != "tensor.extract_slice" or len(shape_of(user.results[0])) != rank:
        return None
    indices = Indices(producer.mesh_name, producer.find_mesh())
    offsets, sizes, strides = slice_lists(user, user.operands[1:])

    def equals(value: SSAValue | int, wanted: Polynomial) -> bool:
        if indices.polynomial(value) == wanted:
            return True
        number = number_of(wanted)
        numbers = (
            None if isinstance(value, int) or number is None else indices.on_every_device(value)
        )
        return numbers is not None and bool((numbers == number).all())

    extents = [indices.dimension(producer.result, d) for d in range(rank)]
    cut = [
        d
        for d in range(rank)
        if not (equals(sizes[d], extents[d]) and equals(offsets[d], constant(0)))
    ]
    if len(cut) != 1 or not all(equals(stride, constant(1)) for stride in strides):
        return None
    (d,) = cut
    count = indices.group_size(producer.axes)
    length, rest = (indices.divided(extents[d], count, remainder) for remainder in (False, True))
    if not equals(sizes[d], length) or (
        rest and not _is_asserted_zero(indices, rest, user, producer)
    ):
        return None
    offset = offsets[d]
    if indices.polynomial(offset) == multiply(indices.position(producer.axes), length):
        return d
    step = number_of(length)
    numbers = None if isinstance(offset, int) or step is None else indices.on_every_device(offset)
    return (
        d
        if numbers is not None and (numbers == indices.places(producer.axes) * step).all()
        else None
    )


def _is_asserted_zero(
    indices: Indices, rest: Polynomial, user: Operation, producer: Operation
) -> bool:
    """A slice may drop a remainder, which reduce_scatter cannot."""
    for op in user.parent.ops if user.parent is producer.parent and user.parent else ():
        compare = op.arg.owner if isinstance(op, cf.AssertOp) else None
        if isinstance(compare, Operation) and compare.name == "arith.cmpi":
            sides = set(map(indices.polynomial, compare.operands))
            if integer(compare, "predicate") == 0 and sides == {rest, constant(0)}:
                return True
    return False
