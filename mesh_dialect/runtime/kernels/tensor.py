"""The tensor dialect."""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Operation

from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.slices import kept_dimensions, mixed, pad_lists, slice_lists
from mesh_dialect.ir.types import shape_of
from mesh_dialect.runtime.guards import check_indices, check_size
from mesh_dialect.runtime.kernels.common import bitcast, result_dtype
from mesh_dialect.runtime.kernels.evaluation import evaluate_block
from mesh_dialect.runtime.kernels.registry import register_kernel
from mesh_dialect.runtime.poison import poison


def _numbers(operands: Sequence[np.ndarray]) -> list[int]:
    return [int(operand) for operand in operands]


def _result_shape(op: Operation, sizes: Sequence[np.ndarray]) -> list[int]:
    shape = mixed(shape_of(op.results[0]), _numbers(sizes))
    check_size(shape, result_dtype(op))
    return shape


def _generated(op: Operation, shape: Sequence[int]) -> np.ndarray:
    """What the op's region yields at every index of `shape`."""
    (value,) = evaluate_block(op.regions[0].block, np.indices(shape, sparse=True))
    return np.broadcast_to(value, shape)


@register_kernel("tensor.empty")
def _empty(op: Operation, *sizes: np.ndarray) -> np.ndarray:
    return poison(_result_shape(op, sizes), result_dtype(op))


@register_kernel("tensor.splat")
def _splat(op: Operation, value: np.ndarray, *sizes: np.ndarray) -> np.ndarray:
    return np.broadcast_to(value, _result_shape(op, sizes))


@register_kernel("tensor.generate")
def _generate(op: Operation, *sizes: np.ndarray) -> np.ndarray:
    return _generated(op, _result_shape(op, sizes))


@register_kernel("tensor.from_elements")
def _from_elements(op: Operation, *elements: np.ndarray) -> np.ndarray:
    return np.array(elements).reshape(_result_shape(op, ()))


@register_kernel("tensor.cast")
def _cast(op: Operation, value: np.ndarray) -> np.ndarray:
    """The interpreter holds every result against its type."""
    return value


register_kernel("tensor.bitcast")(bitcast)


@register_kernel("tensor.dim")
def _dim(op: Operation, value: np.ndarray, dimension: np.ndarray) -> np.ndarray:
    if ((dimension < 0) | (dimension >= value.ndim)).any():
        raise ValueError(f"a tensor of rank {value.ndim} has no dimension {dimension}")
    return np.array(value.shape)[dimension]


@register_kernel("tensor.rank")
def _rank(op: Operation, value: np.ndarray) -> int:
    return value.ndim


def _checked(indices: tuple[np.ndarray, ...], shape: Sequence[int]) -> tuple[np.ndarray, ...]:
    for dimension, (index, size) in enumerate(zip(indices, shape, strict=False)):
        check_indices(index, size, dimension)
    return indices


@register_kernel("tensor.extract")
def _extract(op: Operation, value: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    return value[_checked(indices, value.shape)]


@register_kernel("tensor.insert")
def _insert(op: Operation, scalar: np.ndarray, into: np.ndarray, *at: np.ndarray) -> np.ndarray:
    result = into.copy()
    result[_checked(at, into.shape)] = scalar
    return result


def _window(op: Operation, shape: Sequence[int], operands: Sequence[np.ndarray]) -> list[slice]:
    lists = slice_lists(op, _numbers(operands))
    window = []
    for dimension, (extent, offset, size, stride) in enumerate(zip(shape, *lists, strict=True)):
        last = offset + (size - 1) * stride
        if size < 0 or (size and not (0 <= offset < extent and 0 <= last < extent)):
            raise ValueError(
                f"the slice of size {size} at offset {offset} with stride {stride} is out of range "
                f"for dimension {dimension} of size {extent}"
            )
        stop = last + (1 if stride > 0 else -1)
        window.append(slice(offset, stop if stop >= 0 else None, stride) if size else slice(0))
    return window


@register_kernel("tensor.extract_slice")
def _extract_slice(op: Operation, source: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    piece = source[(*_window(op, source.shape, operands), ...)]
    return piece.reshape([piece.shape[d] for d in kept_dimensions(op, op.results[0])])


@register_kernel("tensor.insert_slice")
def _insert_slice(
    op: Operation, piece: np.ndarray, into: np.ndarray, *operands: np.ndarray
) -> np.ndarray:
    result = into.copy()
    window = result[(*_window(op, into.shape, operands), ...)]
    if np.squeeze(window).shape != np.squeeze(piece).shape:
        raise ValueError(f"the source has shape {piece.shape}, but the slice {window.shape}")
    window[...] = piece.reshape(window.shape)
    return result


@register_kernel("tensor.concat")
def _concat(op: Operation, *pieces: np.ndarray) -> np.ndarray:
    return np.concatenate(pieces, integer(op, "dim"))


@register_kernel("tensor.pad")
def _pad(op: Operation, source: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    lows, highs = pad_lists(op, _numbers(operands))
    if min(lows + highs, default=0) < 0:
        raise ValueError(f"the padding {min(lows + highs)} is negative")
    shape = [sum(parts) for parts in zip(lows, source.shape, highs, strict=True)]
    check_size(shape, source.dtype)
    result = _generated(op, shape).copy()
    result[tuple(slice(low, low + n) for low, n in zip(lows, source.shape, strict=True))] = source
    return result


@register_kernel("tensor.collapse_shape")
def _collapse_shape(op: Operation, source: np.ndarray) -> np.ndarray:
    groups = op.get_attr_or_prop("reassociation")
    assert isinstance(groups, ArrayAttr)
    sizes = iter(source.shape)
    return source.reshape([math.prod(next(sizes) for _ in group) for group in groups])


@register_kernel("tensor.expand_shape")
def _expand_shape(op: Operation, source: np.ndarray, *sizes: np.ndarray) -> np.ndarray:
    shape = mixed(ints(op, "static_output_shape"), _numbers(sizes))
    check_size(shape, source.dtype)
    return source.reshape(shape)


@register_kernel("tensor.reshape")
def _reshape(op: Operation, source: np.ndarray, shape: np.ndarray) -> np.ndarray:
    check_size(shape.tolist(), source.dtype)
    return source.reshape(shape.tolist())
