"""The tosa dialect. Where LLVM 19 has an attribute, LLVM 22 often has a further operand."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.dense import to_array
from mesh_dialect.dialects.elements import dtype_of, integer_range
from mesh_dialect.dialects.properties import integer, ints, name_of
from mesh_dialect.dialects.tosa.parameters import clamp_bounds, ignores_nan, int_list, zero_points
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.guards import check_indices, check_size
from mesh_dialect.runtime.kernels.common import constant, padded
from mesh_dialect.runtime.kernels.math import FLOAT_FUNCTIONS, count_leading_zeros, logistic
from mesh_dialect.runtime.kernels.registry import register_functions, register_kernel
from mesh_dialect.runtime.numbers import (
    Function,
    as_unsigned,
    divide_toward_zero,
    in_double,
    is_float,
    maximum,
    minimum,
    saturated,
    widened,
)

_ELEMENTWISE: dict[str, Function] = {
    "abs": np.abs,
    "add": np.add,
    "bitwise_and": np.bitwise_and,
    "bitwise_not": np.invert,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "equal": np.equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "identity": np.asarray,
    "int_div": divide_toward_zero,
    "intdiv": divide_toward_zero,
    "logical_and": np.logical_and,
    "logical_left_shift": np.left_shift,
    "logical_not": np.logical_not,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "select": np.where,
    "sub": np.subtract,
    **{
        name: FLOAT_FUNCTIONS[name]
        for name in ("ceil", "cos", "erf", "exp", "floor", "log", "rsqrt", "sin", "tanh")
    },
    "pow": FLOAT_FUNCTIONS["powf"],
    "reciprocal": in_double(np.reciprocal),
    "sigmoid": logistic,
}

register_functions(_ELEMENTWISE, "tosa.")
register_kernel("tosa.const", "tosa.const_shape")(constant)
register_kernel("tosa.clz")(count_leading_zeros)


def _centered(array: np.ndarray, zero_point: int) -> np.ndarray:
    """`array` less its zero point, in a type that is wide enough to sum in."""
    return widened(array) if is_float(array.dtype) else array.astype(np.int64) - zero_point


def _clipped(op: Operation, value: np.ndarray) -> np.ndarray:
    if is_float(value.dtype):
        return value
    return np.clip(value, *integer_range(element_of(op.results[0])))


@register_kernel("tosa.maximum")
def _maximum(op: Operation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.fmax(left, right) if ignores_nan(op) else maximum(left, right)


@register_kernel("tosa.minimum")
def _minimum(op: Operation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.fmin(left, right) if ignores_nan(op) else minimum(left, right)


@register_kernel("tosa.mul")
def _mul(op: Operation, left: np.ndarray, right: np.ndarray, *shift: np.ndarray) -> np.ndarray:
    if is_float(left.dtype):
        return left * right
    bits = int(shift[0].item()) if shift else integer(op, "shift", 0)
    exact = left.astype(np.int64) * right.astype(np.int64)
    return (exact + (1 << bits >> 1)) >> bits


@register_kernel("tosa.negate")
def _negate(op: Operation, value: np.ndarray, *zeros: np.ndarray) -> np.ndarray:
    if is_float(value.dtype):
        return -value
    before, after = zero_points(op, zeros, "input_zp", "output_zp")
    return _clipped(op, after - _centered(value, before))


@register_kernel("tosa.logical_right_shift")
def _logical_right_shift(op: Operation, value: np.ndarray, bits: np.ndarray) -> np.ndarray:
    return as_unsigned(value) >> as_unsigned(bits)


@register_kernel("tosa.arithmetic_right_shift")
def _arithmetic_right_shift(op: Operation, value: np.ndarray, bits: np.ndarray) -> np.ndarray:
    if not integer(op, "round", 0):
        return value >> bits
    return (value >> bits) + np.where(bits > 0, value >> (bits - 1) & 1, 0)


@register_kernel("tosa.clamp")
def _clamp(op: Operation, value: np.ndarray) -> np.ndarray:
    low, high = map(to_array, clamp_bounds(op))
    if not is_float(value.dtype):
        return np.clip(value.astype(np.int64), low.astype(np.int64), high.astype(np.int64))
    raised = (np.fmax if ignores_nan(op) else np.maximum)(value, low.astype(value.dtype))
    return np.minimum(raised, high.astype(value.dtype))


@register_kernel("tosa.cast")
def _cast(op: Operation, value: np.ndarray) -> np.ndarray:
    element = element_of(op.results[0])
    dtype = dtype_of(element)
    if dtype.kind == "b":
        return value != 0
    if is_float(value.dtype) and not is_float(dtype):
        return saturated(np.rint(widened(value)), *integer_range(element))
    return value


@register_kernel("tosa.matmul")
def _matmul(op: Operation, a: np.ndarray, b: np.ndarray, *zeros: np.ndarray) -> np.ndarray:
    a_zero, b_zero = zero_points(op, zeros, "a_zp", "b_zp")
    return _centered(a, a_zero) @ _centered(b, b_zero)


@register_kernel("tosa.fully_connected")
def _fully_connected(op: Operation, x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    x_zero, w_zero = zero_points(op, (), "input_zp", "weight_zp")
    return _centered(x, x_zero) @ _centered(w, w_zero).T + widened(bias)


_REDUCTIONS = {
    "tosa.reduce_all": np.logical_and,
    "tosa.reduce_any": np.logical_or,
    "tosa.reduce_max": np.maximum,
    "tosa.reduce_min": np.minimum,
    "tosa.reduce_prod": np.multiply,
    "tosa.reduce_product": np.multiply,
    "tosa.reduce_sum": np.add,
}


@register_kernel(*_REDUCTIONS)
def _reduce(op: Operation, value: np.ndarray) -> np.ndarray:
    combine = _REDUCTIONS[name_of(op)]
    if ignores_nan(op):
        combine = np.fmax if combine is np.maximum else np.fmin
    return combine.reduce(widened(value), integer(op, "axis"), keepdims=True)


@register_kernel("tosa.argmax")
def _argmax(op: Operation, value: np.ndarray) -> np.ndarray:
    value = widened(value)
    if ignores_nan(op) and is_float(value.dtype):
        value = np.where(np.isnan(value), -np.inf, value)
    return value.argmax(integer(op, "axis"))


@register_kernel("tosa.reshape")
def _reshape(op: Operation, value: np.ndarray, *shape: np.ndarray) -> np.ndarray:
    return value.reshape([max(size, -1) for size in int_list(op, "new_shape", shape)])


@register_kernel("tosa.transpose")
def _transpose(op: Operation, value: np.ndarray, *order: np.ndarray) -> np.ndarray:
    return value.transpose(int_list(op, "perms", order))


@register_kernel("tosa.concat")
def _concat(op: Operation, *pieces: np.ndarray) -> np.ndarray:
    return np.concatenate(pieces, integer(op, "axis"))


@register_kernel("tosa.reverse")
def _reverse(op: Operation, value: np.ndarray) -> np.ndarray:
    return np.flip(value, integer(op, "axis"))


@register_kernel("tosa.slice")
def _slice(op: Operation, value: np.ndarray, *lists: np.ndarray) -> np.ndarray:
    starts, sizes = int_list(op, "start", lists), int_list(op, "size", lists[1:])
    window = []
    for dimension, (start, size, extent) in enumerate(zip(starts, sizes, value.shape, strict=True)):
        stop = extent if size == -1 else start + size
        if not 0 <= start <= stop <= extent:
            raise ValueError(
                f"the slice of size {size} at {start} is out of range "
                f"for dimension {dimension} of size {extent}"
            )
        window.append(slice(start, stop))
    return value[tuple(window)]


@register_kernel("tosa.tile")
def _tile(op: Operation, value: np.ndarray, *multiples: np.ndarray) -> np.ndarray:
    counts = int_list(op, "multiples", multiples)
    check_size([n * size for n, size in zip(counts, value.shape, strict=True)], value.dtype)
    return np.tile(value, counts)


def _padded(value: np.ndarray, margins: Sequence[int], fill: np.ndarray | float) -> np.ndarray:
    """`margins` has the padding before and after each dimension, in turn."""
    if min(margins, default=0) < 0:
        raise ValueError(f"the padding {min(margins)} is negative")
    edges = [(low, high, 0) for low, high in zip(margins[::2], margins[1::2], strict=True)]
    return padded(value, fill, edges)


@register_kernel("tosa.pad")
def _pad(op: Operation, value: np.ndarray, margins: np.ndarray, *fill: np.ndarray) -> np.ndarray:
    margin = fill[0].reshape(()) if fill else zero_points(op, (), "input_zp")[0]
    return _padded(value, margins.ravel().tolist(), margin)


@register_kernel("tosa.gather")
def _gather(op: Operation, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    check_indices(indices, table.shape[1], 1)
    return table[np.arange(len(table))[:, None], indices]


@register_kernel("tosa.scatter")
def _scatter(op: Operation, table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    check_indices(indices, table.shape[1], 1)
    result = table.copy()
    result[np.arange(len(table))[:, None], indices] = rows
    return result


def _taps(
    op: Operation, image: np.ndarray, window: Sequence[int], fill: float = 0
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each place in the window, with the pixel that it sees from every output pixel."""
    image = _padded(image, [0, 0, *ints(op, "pad"), 0, 0], fill)
    dilations = ints(op, "dilation", (1,) * len(window))
    spatial = list(zip(image.shape[1:-1], window, ints(op, "stride"), dilations, strict=True))
    for tap in product(*map(range, window)):
        slices = [
            slice(k * dilation, max(0, extent - (size - 1 - k) * dilation), stride)
            for k, (extent, size, stride, dilation) in zip(tap, spatial, strict=True)
        ]
        yield tap, image[:, *slices]


@register_kernel("tosa.conv2d", "tosa.conv3d")
def _convolution(
    op: Operation, image: np.ndarray, weights: np.ndarray, bias: np.ndarray, *zeros: np.ndarray
) -> np.ndarray:
    image_zero, weight_zero = zero_points(op, zeros, "input_zp", "weight_zp")
    weights = _centered(weights, weight_zero)
    taps = _taps(op, _centered(image, image_zero), weights.shape[1:-1])
    return sum((pixels @ weights[:, *tap].T for tap, pixels in taps), widened(bias))


@register_kernel("tosa.depthwise_conv2d")
def _depthwise_convolution(
    op: Operation, image: np.ndarray, weights: np.ndarray, bias: np.ndarray, *zeros: np.ndarray
) -> np.ndarray:
    image_zero, weight_zero = zero_points(op, zeros, "input_zp", "weight_zp")
    weights = _centered(weights, weight_zero)
    taps = _taps(op, _centered(image, image_zero), weights.shape[:2])
    total = np.asarray(sum(pixels[..., None] * weights[tap] for tap, pixels in taps))
    return total.reshape(*total.shape[:3], -1) + widened(bias)


@register_kernel("tosa.max_pool2d")
def _max_pool(op: Operation, image: np.ndarray) -> np.ndarray:
    lowest = -np.inf if is_float(image.dtype) else np.iinfo(image.dtype).min
    taps = [pixels for _, pixels in _taps(op, widened(image), ints(op, "kernel"), lowest)]
    return (np.fmax if ignores_nan(op) else np.maximum).reduce(taps)


@register_kernel("tosa.avg_pool2d")
def _average_pool(op: Operation, image: np.ndarray, *zeros: np.ndarray) -> np.ndarray:
    """Padding does not count. Integers round half away from zero."""
    before, after = zero_points(op, zeros, "input_zp", "output_zp")
    image = _centered(image, before)
    total, count = (
        np.asarray(sum(pixels for _, pixels in _taps(op, array, ints(op, "kernel"))))
        for array in (image, np.ones_like(image[:1, ..., :1]))
    )
    if is_float(total.dtype):
        return total / count
    return _clipped(op, np.sign(total) * ((2 * np.abs(total) + count) // (2 * count)) + after)
