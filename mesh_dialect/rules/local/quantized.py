"""tosa's `rescale`, `table` and `resize` as `linalg.generic`, with the bits that MLIR gives."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerType, i8, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from mesh_dialect.descriptions.resampling import Tap
from mesh_dialect.dialects.dense import from_array
from mesh_dialect.dialects.elements import bit_width, is_float
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.tensor import BitcastOp
from mesh_dialect.dialects.tosa.parameters import rescaling_of
from mesh_dialect.ir.types import element_of, shape_of, tensor_type
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import TensorBuilder


def binary(b: TensorBuilder, kind: Any, left: SSAValue, right: SSAValue | float) -> SSAValue:
    """An arith op of the class `kind`. A number takes the type of `left`."""
    other = right if isinstance(right, SSAValue) else b.scalar(right, left.type)
    return b.value(kind(left, other))


def converted(b: TensorBuilder, kind: Any, value: SSAValue, type_: Attribute) -> SSAValue:
    return b.value(kind.create(operands=[value], result_types=[type_]))


def with_width(b: TensorBuilder, value: SSAValue, width: int, unsigned: bool = False) -> SSAValue:
    if bit_width(value.type) == width:
        return value
    extension = arith.ExtUIOp if unsigned else arith.ExtSIOp
    kind = arith.TruncIOp if bit_width(value.type) > width else extension
    return converted(b, kind, value, IntegerType(width))


def same_bits(b: TensorBuilder, value: SSAValue, element: Attribute | None = None) -> SSAValue:
    """A tensor with the sign of another integer type. By default with none, as arith wants it."""
    element = element or IntegerType(bit_width(element_of(value)))
    if element_of(value) == element:
        return value
    return converted(b, BitcastOp, value, tensor_type(shape_of(value), element))


def constant(b: TensorBuilder, values: Any, element: Attribute, shape: Any = None) -> SSAValue:
    import numpy as np

    array = np.reshape(values, shape or -1)
    return b.value(arith.ConstantOp(from_array(array, tensor_type(array.shape, element))))


def along(dimension: int, rank: int) -> AffineMap:
    """Indexes a vector that runs along one dimension."""
    return AffineMap(rank, 0, (AffineExpr.dimension(dimension),))


def scaled(
    b: TensorBuilder, value: SSAValue, multiplier: SSAValue, shift: SSAValue, twice: bool
) -> SSAValue:
    """`value * multiplier / 2**shift`, rounded, as an i32."""
    wide = with_width(b, value, 64)
    given = with_width(b, shift, 64, unsigned=True)
    amount = binary(b, arith.MinUIOp, given, 63)
    half = binary(b, arith.ShRUIOp, binary(b, arith.ShLIOp, b.scalar(1, i64), amount), 1)
    product = binary(b, arith.MuliOp, wide, with_width(b, multiplier, 64))
    total = binary(b, arith.AddiOp, product, half)
    zero = b.scalar(0, i64)
    if twice:
        is_negative = b.compare("slt", wide, zero)
        nudge = b.select(is_negative, b.scalar(-(2**30), i64), b.scalar(2**30, i64))
        is_far = b.compare("ugt", given, b.scalar(31, i64))
        total = binary(b, arith.AddiOp, total, b.select(is_far, nudge, zero))
    result = binary(b, arith.ShRSIOp, total, amount)
    return with_width(b, b.select(b.compare("eq", given, amount), result, zero), 32)


def listed_scales(b: TensorBuilder, op: Operation, length: int = 0) -> list[SSAValue]:
    """The multipliers and shifts of LLVM 19's `rescale`, with zeros up to `length`."""
    lists = ((ints(op, "multiplier"), i32), (ints(op, "shift"), i8))
    return [constant(b, own + (0,) * (length - len(own)), element) for own, element in lists]


def rescale(b: TensorBuilder, op: Operation, value: SSAValue, *given: SSAValue) -> SSAValue:
    """`given` are LLVM 22's operands. For LLVM 19's op they may be its scales."""
    scaling = rescaling_of(op)
    result = element_of(op.results[0])
    rank = len(shape_of(value))
    width = max(bit_width(element_of(value)), 32)
    first = AffineMap(rank, 0, (AffineExpr.constant(0),))
    scales = along(rank - 1, rank) if scaling.per_channel else first
    parameters = [same_bits(b, each) for each in given or listed_scales(b, op)]

    def compute(x: SSAValue, multiplier: SSAValue, shift: SSAValue, *points: SSAValue) -> SSAValue:
        if points:
            before = with_width(b, points[0], width, scaling.reads_unsigned)
            after = with_width(b, points[1], 32, scaling.writes_unsigned)
        else:
            before = integer(op, "input_zp")
            after = integer(op, "output_zp")
        x = binary(b, arith.SubiOp, with_width(b, x, width, scaling.reads_unsigned), before)
        x = binary(b, arith.AddiOp, scaled(b, x, multiplier, shift, scaling.rounds_twice), after)
        x = binary(b, arith.MaxSIOp, x, scaling.bounds[0])
        x = binary(b, arith.MinSIOp, x, scaling.bounds[1])
        return with_width(b, x, bit_width(result))

    maps = {i: scales if i < 3 else first for i in range(1, len(parameters) + 1)}
    bits = b.map([same_bits(b, value), *parameters], compute, IntegerType(bit_width(result)), maps)
    return same_bits(b, bits, result)


def table(b: TensorBuilder, op: Operation, value: SSAValue, entries: SSAValue) -> SSAValue:
    result = element_of(op.results[0])
    entries = same_bits(b, entries)

    def look_up(x: SSAValue) -> SSAValue:
        return b.element(entries, [b.plus(b.index_cast(x), 128)])

    def interpolate(x: SSAValue) -> SSAValue:
        x = binary(b, arith.AddiOp, with_width(b, x, 32), 2**15)
        place = b.index_cast(binary(b, arith.ShRUIOp, x, 7))
        low, high = (with_width(b, b.element(entries, [b.plus(place, i)]), 32) for i in (0, 1))
        slope = binary(b, arith.SubiOp, high, low)
        rise = binary(b, arith.MuliOp, slope, binary(b, arith.AndIOp, x, 127))
        return binary(b, arith.AddiOp, binary(b, arith.ShLIOp, low, 7), rise)

    compute = look_up if bit_width(result) == 8 else interpolate
    bits = b.map([same_bits(b, value)], compute, IntegerType(bit_width(result)))
    return same_bits(b, bits, result)


def resize(
    b: TensorBuilder,
    image: SSAValue,
    taps: Mapping[int, Sequence[Tap]],
    element: Attribute,
    windows: Mapping[int, tuple[Index, int]] = {},
) -> SSAValue:
    """Along some dimensions, only the result's rows in `windows`: a start and a size."""
    for d in (2, 1):
        image = _resampled(b, image, d, taps[d], element, windows.get(d))
    return image


def _resampled(
    b: TensorBuilder,
    image: SSAValue,
    d: int,
    taps: Sequence[Tap],
    element: Attribute,
    window: tuple[Index, int] | None,
) -> SSAValue:
    window = window or (0, len(taps[0].rows))
    lists = [constant(b, tap.rows, INDEX) for tap in taps]
    lists += [constant(b, tap.weights, element) for tap in taps if tap.weights is not None]
    inputs = [(b.slice(own, {0: window}), along(d, 4)) for own in lists]
    multiply = arith.MulfOp if is_float(element) else arith.MuliOp
    add = arith.AddfOp if is_float(element) else arith.AddiOp

    def compute(*entries: SSAValue) -> SSAValue:
        rows, weights = entries[: len(taps)], entries[len(taps) :]
        place = [b.loop_index(loop) for loop in range(4)]
        values = [b.element(image, [*place[:d], row, *place[d + 1 :]]) for row in rows]
        if not weights:
            return values[0]
        wide = (with_width(b, value, bit_width(element)) for value in values)
        terms = [b.value(multiply(*pair)) for pair in zip(wide, weights, strict=True)]
        return reduce(lambda left, right: b.value(add(left, right)), terms)

    return b.generated(b.sizes(image, {d: window[1]}), element, inputs, compute)
