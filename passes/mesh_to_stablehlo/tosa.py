"""tosa, in both LLVM spellings."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerType, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.dialects.dense import splat_value
from mesh_dialect.dialects.elements import integer_range, is_float
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.stablehlo.attributes import ConvAttr, ScatterAttr
from mesh_dialect.dialects.stablehlo.base import int_array, number_attr, pairs_attr
from mesh_dialect.dialects.stablehlo.dimensions import (
    ConvDimensionNumbers,
    DotDimensionNumbers,
    ScatterDimensionNumbers,
)
from mesh_dialect.dialects.stablehlo.windows import UNIT_WINDOW, Window
from mesh_dialect.dialects.tosa.parameters import clamp_bounds, ignores_nan, int_list, zero_points
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import (
    FULL_PRECISION,
    Builder,
    Sizes,
    hlo_element,
    sizes,
)
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, Values, lowers
from mesh_dialect.passes.mesh_to_stablehlo.scalars import (
    FLOAT_FUNCTIONS,
    Function,
    call,
    ignoring_nan,
)

# fmt: off
_ELEMENTWISE: dict[str, Function] = {
    **{name: FLOAT_FUNCTIONS[name]
       for name in ("ceil", "cos", "erf", "exp", "floor", "log", "rsqrt", "sin", "tanh")},
    **{f"{kind}_{name}": name
       for kind in ("bitwise", "logical") for name in ("and", "not", "or", "xor")},
    "abs": "abs", "add": "add", "sub": "subtract", "int_div": "divide", "intdiv": "divide",
    "pow": "power", "sigmoid": "logistic", "clz": "count_leading_zeros",
    "logical_left_shift": "shift_left", "logical_right_shift": "shift_right_logical",
    "select": Builder.select,
    "identity": lambda b, x: x,
    "reciprocal": lambda b, x: b.apply("divide", 1, x),
    "equal": lambda b, x, y: b.compare("EQ", x, y),
    "greater": lambda b, x, y: b.compare("GT", x, y),
    "greater_equal": lambda b, x, y: b.compare("GE", x, y),
}
# fmt: on


@lowers(*(f"tosa.{name}" for name in _ELEMENTWISE))
def _elementwise(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    return call(b, _ELEMENTWISE[op.name.removeprefix("tosa.")], *_ranked(b, operands))


def _ranked(b: Builder, operands: Values) -> Values:
    rank = max(len(sizes(operand)) for operand in operands)
    return [b.reshape(v, (1,) * (rank - len(sizes(v))) + sizes(v)) for v in operands]


def _is_float(value: SSAValue) -> bool:
    return is_float(element_of(value))


def _bounds(element: Attribute) -> tuple[int | float, int | float]:
    return integer_range(element) if isinstance(element, IntegerType) else (-math.inf, math.inf)


def _extreme(op: Operation, name: str, value: SSAValue) -> Function:
    return ignoring_nan(name) if _is_float(value) and ignores_nan(op) else name


def _centered(b: Builder, value: SSAValue, zero_point: int, element: Attribute) -> SSAValue:
    value = b.convert(value, element)
    return b.apply("subtract", value, zero_point) if zero_point else value


def _saturated(b: Builder, value: SSAValue, element: Attribute) -> SSAValue:
    low, high = _bounds(element)
    return b.convert(b.apply("clamp", low, value, high), element)


@lowers("tosa.maximum", "tosa.minimum")
def _maximum(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    return call(b, _extreme(op, op.name.removeprefix("tosa."), operands[0]), *_ranked(b, operands))


@lowers("tosa.mul")
def _mul(b: Converter, op: Operation, x: SSAValue, y: SSAValue, *shift: SSAValue) -> SSAValue:
    bits = int_list(op, "shift", shift)[0] if shift else integer(op, "shift", 0)
    element = hlo_element(op.results[0])
    product = b.apply(
        "multiply", *_ranked(b, [b.convert(v, i64 if bits else element) for v in (x, y)])
    )
    if bits:
        product = b.apply("shift_right_arithmetic", b.apply("add", product, 1 << bits - 1), bits)
    return b.convert(product, element)


@lowers("tosa.negate")
def _negate(b: Converter, op: Operation, value: SSAValue, *zeros: SSAValue) -> SSAValue:
    if _is_float(value):
        return b.apply("negate", value)
    before, after = zero_points(op, zeros, "input_zp", "output_zp")
    negated = b.apply("subtract", after, _centered(b, value, before, i64))
    return _saturated(b, negated, element_of(value))


@lowers("tosa.arithmetic_right_shift")
def _shift(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    value, bits = _ranked(b, operands)
    shifted = b.apply("shift_right_arithmetic", value, bits)
    if not integer(op, "round", 0):
        return shifted
    last = b.apply("and", b.apply("shift_right_arithmetic", value, b.apply("subtract", bits, 1)), 1)
    return b.apply("add", shifted, b.select(b.compare("GT", bits, 0), last, 0))


@lowers("tosa.clamp")
def _clamp(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    least, most = _bounds(element_of(value))
    low, high = (min(max(splat_value(end), least), most) for end in clamp_bounds(op))
    raised = call(b, _extreme(op, "maximum", value), value, b.constant(low, element_of(value)))
    return b.apply("minimum", raised, high)


@lowers("tosa.cast")
def _cast(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    element = hlo_element(op.results[0])
    if _is_float(value) and isinstance(element, IntegerType) and element != i1:
        value = b.apply("round_nearest_even", value)
    return b.convert(value, element)


def _factors(b: Builder, op: Operation, operands: Values, zeros: Values, *names: str) -> Values:
    """The first two operands, in the result's type and less their zero points."""
    pairs = zip(operands, zero_points(op, zeros, *names), strict=False)
    return [_centered(b, value, zero, hlo_element(op.results[0])) for value, zero in pairs]


@lowers("tosa.matmul")
def _matmul(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    x, y = _factors(b, op, operands, operands[2:], "a_zp", "b_zp")
    return b.dot(x, y, DotDimensionNumbers((0,), (0,), (2,), (1,)))


@lowers("tosa.fully_connected")
def _fully_connected(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    x, weights = _factors(b, op, operands, (), "input_zp", "weight_zp")
    product = b.dot(x, weights, DotDimensionNumbers((), (), (1,), (1,)))
    return b.apply("add", *_ranked(b, [product, operands[2]]))


_REDUCTIONS = {"all": ("and", 1), "any": ("or", 0), "sum": ("add", 0)} | dict.fromkeys(
    ("prod", "product"), ("multiply", 1)
)


def _reduced(b: Converter, op: Operation, value: SSAValue, kind: str) -> SSAValue:
    axis = integer(op, "axis")
    if kind in _REDUCTIONS:
        function, identity = _REDUCTIONS[kind]
    else:
        function = _extreme(op, f"{kind}imum", value)
        identity = (
            _bounds(element_of(value))[kind == "min"] if isinstance(function, str) else math.nan
        )
    reduced = b.reduce(value, [axis], lambda x, y: call(b, function, x, y), identity)
    return b.reshape(reduced, [1 if d == axis else size for d, size in enumerate(sizes(value))])


@lowers(*(f"tosa.reduce_{kind}" for kind in (*_REDUCTIONS, "max", "min")))
def _reduce(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    return _reduced(b, op, value, op.name.removeprefix("tosa.reduce_"))


@lowers("tosa.argmax")
def _argmax(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    axis, largest = integer(op, "axis"), _reduced(b, op, value, "max")
    both_nan = b.apply("and", b.is_nan(value), b.is_nan(largest))
    wins = b.apply("or", b.compare("EQ", value, largest), both_nan)
    length = sizes(value)[axis]
    places = b.select(wins, b.iota(sizes(value), axis, hlo_element(op.results[0])), length)
    return b.reduce(places, [axis], "minimum", length)


@lowers("tosa.reshape")
def _reshape(b: Converter, op: Operation, value: SSAValue, *shape: SSAValue) -> SSAValue:
    wanted = int_list(op, "new_shape", shape)
    rest = math.prod(sizes(value)) // max(math.prod(size for size in wanted if size >= 0), 1)
    return b.reshape(value, [size if size >= 0 else rest for size in wanted])


@lowers("tosa.transpose")
def _transpose(b: Converter, op: Operation, value: SSAValue, *order: SSAValue) -> SSAValue:
    return b.transpose(value, int_list(op, "perms", order))


@lowers("tosa.concat")
def _concat(b: Converter, op: Operation, *pieces: SSAValue) -> SSAValue:
    return b.concatenate(pieces, integer(op, "axis"))


@lowers("tosa.reverse")
def _reverse(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    return b.emit("reverse", [value], dimensions=int_array([integer(op, "axis")]))


@lowers("tosa.slice")
def _slice(b: Converter, op: Operation, value: SSAValue, *lists: SSAValue) -> SSAValue:
    starts = int_list(op, "start", lists)
    parts = zip(starts, int_list(op, "size", lists[1:]), sizes(value), strict=True)
    return b.slice(value, starts, tuple(whole - at if n == -1 else n for at, n, whole in parts))


@lowers("tosa.tile")
def _tile(b: Converter, op: Operation, value: SSAValue, *multiples: SSAValue) -> SSAValue:
    pairs = list(zip(int_list(op, "multiples", multiples), sizes(value), strict=True))
    repeated = b.broadcast(value, sum(pairs, ()), range(1, 2 * len(pairs), 2))
    return b.reshape(repeated, [count * size for count, size in pairs])


@lowers("tosa.pad")
def _pad(b: Converter, op: Operation, value: SSAValue, *rest: SSAValue) -> SSAValue:
    margins, (zero,) = int_list(op, "padding", rest), zero_points(op, (), "input_zp")
    fill = b.reshape(rest[1], ()) if rest[1:] else b.constant(zero, element_of(value))
    return b.pad(value, fill, margins[::2], margins[1::2])


@lowers("tosa.gather")
def _gather(b: Converter, op: Operation, table: SSAValue, indices: SSAValue) -> SSAValue:
    shape = (*sizes(indices), sizes(table)[2])
    rows = b.broadcast(b.convert(indices, i64), shape, (0, 1))
    return b.lookup(table, [b.iota(shape, 0), rows, b.iota(shape, 2)])


def _windows(op: Operation, shape: Sequence[int]) -> list[Window]:
    margins, ones = ints(op, "pad"), (1,) * len(shape)
    strides, dilations = ints(op, "stride"), ints(op, "dilation", ones)
    return list(map(Window, shape, strides, margins[::2], margins[1::2], ones, dilations))


def _counts(windows: Sequence[Window], shape: Sizes) -> list[int]:
    return [window.count(size) for window, size in zip(windows, shape, strict=True)]


@lowers("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d")
def _convolution(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    image, kernel = _factors(b, op, operands, operands[3:], "input_zp", "weight_zp")
    (batch, *extents, channels), groups = sizes(image), 1
    last, spatial = len(extents) + 1, tuple(range(1, len(extents) + 1))
    if op.name == "tosa.depthwise_conv2d":
        height, width, groups, copies = sizes(kernel)
        kernel = b.transpose(b.reshape(kernel, (height, width, channels * copies, 1)), (2, 0, 1, 3))
    windows = _windows(op, sizes(kernel)[1:-1])
    numbers = ConvDimensionNumbers(0, last, spatial, last, 0, spatial, 0, last, spatial)
    result = b.emit(
        "convolution",
        [image, kernel],
        [batch, *_counts(windows, tuple(extents)), sizes(kernel)[0]],
        dimension_numbers=ConvAttr(numbers),
        window_strides=int_array(window.stride for window in windows),
        rhs_dilation=int_array(window.dilation for window in windows),
        padding=pairs_attr([(window.low, window.high) for window in windows]),
        feature_group_count=number_attr(groups),
        batch_group_count=number_attr(1),
        precision_config=FULL_PRECISION,
    )
    return b.apply("add", *_ranked(b, [result, operands[2]]))


def _pool(b: Converter, op: Operation, image: SSAValue, how: Function, identity: float) -> SSAValue:
    element = element_of(image)
    windows = [UNIT_WINDOW, *_windows(op, ints(op, "kernel")), UNIT_WINDOW]
    return b.emit(
        "reduce_window",
        [image, b.constant(identity, element)],
        _counts(windows, sizes(image)),
        regions=[b.reducer(element, lambda x, y: call(b, how, x, y))],
        window_dimensions=int_array(window.size for window in windows),
        window_strides=int_array(window.stride for window in windows),
        padding=pairs_attr([(window.low, window.high) for window in windows]),
    )


@lowers("tosa.max_pool2d")
def _max_pool(b: Converter, op: Operation, image: SSAValue) -> SSAValue:
    return _pool(b, op, image, _extreme(op, "maximum", image), _bounds(element_of(image))[0])


@lowers("tosa.avg_pool2d")
def _average_pool(b: Converter, op: Operation, image: SSAValue, *zeros: SSAValue) -> SSAValue:
    """Padding does not count. Integers round half away from zero."""
    before, after = zero_points(op, zeros, "input_zp", "output_zp")
    wide = image if _is_float(image) else _centered(b, image, before, i64)
    ones = b.constant(1, element_of(wide), (1, *sizes(image)[1:-1], 1))
    total, count = _pool(b, op, wide, "add", 0), _pool(b, op, ones, "add", 0)
    if _is_float(image):
        return b.apply("divide", total, count)
    half = b.apply("multiply", b.apply("sign", total), b.apply("divide", count, 2))
    mean = b.apply("divide", b.apply("add", total, half), count)
    return _saturated(b, b.apply("add", mean, after), element_of(image))


@lowers("tosa.scatter")
def _scatter(b: Converter, op: Operation, table: SSAValue, *rest: SSAValue) -> SSAValue:
    numbers = ScatterAttr(ScatterDimensionNumbers((2,), (1,), (0,), (0,), (1,), 2))
    replace = b.reducer(element_of(table), lambda old, new: new)
    return b.emit("scatter", [table, *rest], regions=[replace], scatter_dimension_numbers=numbers)
