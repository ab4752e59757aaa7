"""Verifiers of the elementwise ops, and of those that only move elements."""

from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import TupleType
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.dialects.definitions import compatible, require, total
from mesh_dialect.dialects.elements import bit_width, can_spell, is_quantized, real_part
from mesh_dialect.dialects.properties import data_of, integer, ints
from mesh_dialect.dialects.stablehlo.checks import (
    check_dimensions,
    check_slice_fits,
    expect_kind,
    expect_shape,
    kind_of,
    same_elements,
    same_shapes,
    same_types,
    sized,
)
from mesh_dialect.ir.types import element_of, known_product, shape_of

Check = Callable[[Operation], None]


def elementwise(kinds: str) -> Check:
    def check(op: Operation) -> None:
        result = op.results[0]
        expect_kind(result, kinds, "the result")
        for operand in op.operands:
            if operand.type is not result.type:
                same_shapes(result, operand)
                same_elements(result, operand)

    return check


def to_real(kinds: str) -> Check:
    def check(op: Operation) -> None:
        expect_kind(op.operands[0], kinds)
        convert(op)
        real = real_part(element_of(op.operands[0]))
        require(element_of(op.results[0]) == real, f"the result must hold {real}")

    return check


def predicate(op: Operation) -> None:
    expect_kind(op.operands[0], "f")
    expect_kind(op.results[0], "b", "the result")
    convert(op)


def convert(op: Operation) -> None:
    same_shapes(op.results[0], *op.operands)


def complex_(op: Operation) -> None:
    convert(op)
    same_elements(*op.operands)
    expect_kind(op.results[0], "c", "the result")
    real = real_part(element_of(op.results[0]))
    require(element_of(op.operands[0]) == real, f"the operands must hold {real}")


def bitcast_convert(op: Operation) -> None:
    narrow, wide = sorted((*op.operands, *op.results), key=lambda v: bit_width(element_of(v)))
    ratio, rest = divmod(bit_width(element_of(wide)), bit_width(element_of(narrow)))
    require(not rest, "one element width must divide the other")
    expect_shape(narrow, shape_of(wide) + ((ratio,) if ratio > 1 else ()), "the narrower side")


def compare(op: Operation) -> None:
    convert(op)
    same_elements(*op.operands)
    expect_kind(op.results[0], "b", "the result")


def _scalar_or_like(value: SSAValue, like: SSAValue) -> None:
    if value.type is not like.type and shape_of(value):
        same_shapes(like, value)


def select(op: Operation) -> None:
    condition, *branches = op.operands
    expect_kind(condition, "b", "the condition")
    _scalar_or_like(condition, op.results[0])
    same_shapes(op.results[0], *branches)
    same_elements(op.results[0], *branches)


def clamp(op: Operation) -> None:
    low, operand, high = op.operands
    _scalar_or_like(low, operand)
    _scalar_or_like(high, operand)
    same_shapes(op.results[0], operand)
    same_elements(op.results[0], *op.operands)


def reduce_precision(op: Operation) -> None:
    elementwise("f")(op)
    require(integer(op, "exponent_bits") >= 1, "exponent_bits must be at least 1")
    require(integer(op, "mantissa_bits") >= 0, "mantissa_bits must not be negative")


def constant(op: Operation) -> None:
    type_, result = getattr(op.properties["value"], "type", None), op.results[0].type
    if not can_spell(type_, result):
        raise ValueError(f"the value must have the result's type, {result}")


def quantize(op: Operation) -> None:
    same_shapes(op.operands[0], op.results[0])
    source, result = op.operands[0], op.results[0]
    quantized, other = (result, source) if op.name.endswith("_quantize") else (source, result)
    if not is_quantized(quantized):
        raise ValueError(f"expected a quantized tensor, but got {quantized.type}")
    own: Any = element_of(quantized)
    element: Any = element_of(other)
    if other is source and is_quantized(source):
        element = element.data.expressed
    if element != own.data.expressed:
        raise ValueError(f"{other.type} must express {own.data.expressed}")


def iota(op: Operation) -> None:
    expect_kind(op.results[0], "ifc", "the result")
    rank = len(shape_of(op.results[0]))
    check_dimensions([integer(op, "iota_dimension")], rank, "iota_dimension")


def broadcast_in_dim(op: Operation) -> None:
    source, target = shape_of(op.operands[0]), shape_of(op.results[0])
    same_elements(op.results[0], op.operands[0])
    dimensions = sized(op, "broadcast_dimensions", len(source))
    check_dimensions(dimensions, len(target), "broadcast_dimensions")
    for size, dimension in zip(source, dimensions, strict=True):
        if size != 1 and not compatible((size,), (target[dimension],)):
            raise ValueError(f"cannot broadcast size {size} to {target[dimension]}")


def broadcast(op: Operation) -> None:
    same_elements(op.results[0], op.operands[0])
    expect_shape(op.results[0], ints(op, "broadcast_sizes") + shape_of(op.operands[0]))


def reshape(op: Operation) -> None:
    same_elements(op.results[0], op.operands[0])
    source, target = shape_of(op.operands[0]), shape_of(op.results[0])
    if None not in source and None not in target:
        before, after = known_product(source), known_product(target)
        require(before == after, f"the operand has {before} elements, but the result has {after}")


def transpose(op: Operation) -> None:
    same_elements(op.results[0], op.operands[0])
    shape = shape_of(op.operands[0])
    permutation = sized(op, "permutation", len(shape))
    check_dimensions(permutation, len(shape), "permutation")
    expect_shape(op.results[0], [shape[d] for d in permutation])


def reverse(op: Operation) -> None:
    pass_through(op)
    check_dimensions(ints(op, "dimensions"), len(shape_of(op.operands[0])), "dimensions")


def slice_(op: Operation) -> None:
    same_elements(op.results[0], op.operands[0])
    shape = shape_of(op.operands[0])
    lists = (sized(op, name, len(shape)) for name in ("start_indices", "limit_indices", "strides"))
    sizes = []
    for size, start, limit, stride in zip(shape, *lists, strict=True):
        inside = 0 <= start <= limit and (size is None or limit <= size)
        require(inside, f"{start}:{limit} is no range within a dimension of size {size}")
        require(stride > 0, "strides must be positive")
        sizes.append(-(-(limit - start) // stride))
    expect_shape(op.results[0], sizes)


def concatenate(op: Operation) -> None:
    same_elements(op.results[0], *op.operands)
    shape, dimension = list(shape_of(op.results[0])), integer(op, "dimension")
    check_dimensions([dimension], len(shape), "dimension")
    shape[dimension] = None
    for operand in op.operands:
        expect_shape(operand, shape, "an operand")
    shape[dimension] = total(shape_of(operand)[dimension] for operand in op.operands)
    expect_shape(op.results[0], shape)


def pad(op: Operation) -> None:
    same_elements(op.results[0], *op.operands)
    expect_shape(op.operands[1], (), "the padding value")
    shape = shape_of(op.operands[0])
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    sizes = []
    for size, low, high, gap in zip(shape, *(sized(op, n, len(shape)) for n in names), strict=True):
        require(gap >= 0, "interior_padding must not be negative")
        sizes.append(None if size is None else low + size + max(size - 1, 0) * gap + high)
    expect_shape(op.results[0], sizes)


def _check_window(operand: SSAValue, sizes: tuple[int | None, ...], starts: list[SSAValue]) -> None:
    shape = shape_of(operand)
    require(len(starts) == len(shape), f"{len(starts)} start indices for rank {len(shape)}")
    require(len(sizes) == len(shape), f"the slice has rank {len(sizes)}, not {len(shape)}")
    for start in starts:
        expect_shape(start, (), "a start index")
        expect_kind(start, "i", "a start index")
        same_elements(starts[0], start)
    check_slice_fits(sizes, shape)


def dynamic_slice(op: Operation) -> None:
    operand, *starts = op.operands
    same_elements(op.results[0], operand)
    _check_window(operand, ints(op, "slice_sizes"), starts)
    expect_shape(op.results[0], ints(op, "slice_sizes"))


def dynamic_update_slice(op: Operation) -> None:
    operand, update, *starts = op.operands
    same_elements(op.results[0], operand, update)
    same_shapes(op.results[0], operand)
    _check_window(operand, shape_of(update), starts)


def get_dimension_size(op: Operation) -> None:
    check_dimensions([integer(op, "dimension")], len(shape_of(op.operands[0])), "dimension")
    scalar_integer(op)


def scalar_integer(op: Operation) -> None:
    expect_shape(op.results[0], ())
    expect_kind(op.results[0], "i", "the result")


def pass_through(op: Operation) -> None:
    same_types(op.result_types, op.operand_types, "the results")


def _members(value: SSAValue) -> tuple[Attribute, ...]:
    if not isinstance(value.type, TupleType):
        raise ValueError(f"expected a tuple, not {value.type}")
    return value.type.types.data


def tuple_(op: Operation) -> None:
    same_types(_members(op.results[0]), op.operand_types, "the tuple's members")


def get_tuple_element(op: Operation) -> None:
    members, index = _members(op.operands[0]), integer(op, "index")
    require(0 <= index < len(members), f"the tuple has no member {index}")
    same_types(op.result_types, [members[index]], "the results")


def rng_bit_generator(op: Operation) -> None:
    same_types(op.result_types[:1], op.operand_types, "the states")
    expect_kind(op.results[1], "if", "the output")


def top_k(op: Operation) -> None:
    shape, k = shape_of(op.operands[0]), integer(op, "k")
    require(shape, "the operand must have at least one dimension")
    require(k >= 0 and (shape[-1] is None or k <= shape[-1]), f"cannot take {k} of {shape[-1]}")
    same_elements(op.results[0], op.operands[0])
    expect_kind(op.results[1], "i", "the second result")
    for result in op.results:
        expect_shape(result, (*shape[:-1], k))


def fft(op: Operation) -> None:
    shape, lengths = shape_of(op.operands[0]), ints(op, "fft_length")
    require(1 <= len(lengths) <= min(3, len(shape)), "fft_length must have 1 to 3 dimensions")
    whole = shape[: -len(lengths)] + lengths
    half = (*whole[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0)
    sides = {"RFFT": (("f", whole), ("c", half)), "IRFFT": (("c", half), ("f", whole))}
    expected = sides.get(data_of(op, "fft_type"), (("c", whole), ("c", whole)))
    for value, (kind, sizes) in zip((*op.operands, *op.results), expected, strict=True):
        expect_kind(value, kind, "a side of the transform")
        expect_shape(value, sizes, "a side of the transform")


def _square(value: SSAValue) -> None:
    shape = shape_of(value)
    square = len(shape) >= 2 and compatible(shape[-1:], shape[-2:-1])
    require(square and kind_of(element_of(value)) in "fc", "expected square matrices of floats")


def cholesky(op: Operation) -> None:
    _square(op.operands[0])
    pass_through(op)


def triangular_solve(op: Operation) -> None:
    matrix, other = op.operands
    _square(matrix)
    same_elements(matrix, other)
    *batch, size, _ = shape_of(matrix)
    sizes = (size, None) if integer(op, "left_side") else (None, size)
    expect_shape(other, (*batch, *sizes), "the right-hand side")
    same_types(op.result_types, [other.type], "the results")
