"""Ops that make elements or move them, by static offsets or by clamped ones."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.ir.types import shape_of
from mesh_dialect.runtime.kernels.common import constant, padded, result_dtype, result_shape
from mesh_dialect.runtime.kernels.registry import register_kernel

register_kernel("stablehlo.constant")(constant)


@register_kernel("stablehlo.iota")
def _iota(op: Operation) -> np.ndarray:
    shape, dimension = result_shape(op), integer(op, "iota_dimension")
    line = np.arange(shape[dimension]).astype(result_dtype(op))
    return np.broadcast_to(line.reshape(-1, *[1] * (len(shape) - dimension - 1)), shape)


def _keeps_a_scalar(op: Operation) -> bool:
    """In a vectorized body, the array of such an op has further dimensions that must stay."""
    return not shape_of(op.operands[0]) and not shape_of(op.results[0])


@register_kernel("stablehlo.broadcast_in_dim")
def _broadcast_in_dim(op: Operation, value: np.ndarray) -> np.ndarray:
    if _keeps_a_scalar(op):
        return value
    shape, dimensions = result_shape(op), ints(op, "broadcast_dimensions")
    ordered = value.transpose(sorted(range(len(dimensions)), key=dimensions.__getitem__))
    spread = tuple(slice(None) if d in dimensions else None for d in range(len(shape)))
    return np.broadcast_to(ordered[spread], shape)


@register_kernel("stablehlo.broadcast")
def _broadcast(op: Operation, value: np.ndarray) -> np.ndarray:
    return np.broadcast_to(value, ints(op, "broadcast_sizes") + value.shape)


@register_kernel("stablehlo.reshape")
def _reshape(op: Operation, value: np.ndarray) -> np.ndarray:
    return value if _keeps_a_scalar(op) else value.reshape(result_shape(op))


@register_kernel("stablehlo.transpose")
def _transpose(op: Operation, value: np.ndarray) -> np.ndarray:
    return value if _keeps_a_scalar(op) else value.transpose(ints(op, "permutation"))


@register_kernel("stablehlo.reverse")
def _reverse(op: Operation, value: np.ndarray) -> np.ndarray:
    return np.flip(value, ints(op, "dimensions"))


@register_kernel("stablehlo.slice")
def _slice(op: Operation, value: np.ndarray) -> np.ndarray:
    lists = (ints(op, name) for name in ("start_indices", "limit_indices", "strides"))
    return value[tuple(map(slice, *lists))]


@register_kernel("stablehlo.concatenate")
def _concatenate(op: Operation, *operands: np.ndarray) -> np.ndarray:
    return np.concatenate(operands, integer(op, "dimension"))


@register_kernel("stablehlo.pad")
def _pad(op: Operation, value: np.ndarray, fill: np.ndarray) -> np.ndarray:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return padded(value, fill, list(zip(*(ints(op, name) for name in names), strict=True)))


def _clamped_window(
    shape: Sequence[int], sizes: Sequence[int], starts: Sequence[np.ndarray]
) -> tuple[slice, ...]:
    window = []
    for whole, size, start in zip(shape, sizes, starts, strict=True):
        if size > whole:
            raise ValueError(f"a slice of {size} does not fit a dimension of {whole}")
        first = min(max(int(start), 0), whole - size)
        window.append(slice(first, first + size))
    return tuple(window)


@register_kernel("stablehlo.dynamic_slice")
def _dynamic_slice(op: Operation, value: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    return value[_clamped_window(value.shape, ints(op, "slice_sizes"), starts)]


@register_kernel("stablehlo.dynamic_update_slice")
def _dynamic_update_slice(
    op: Operation, value: np.ndarray, update: np.ndarray, *starts: np.ndarray
) -> np.ndarray:
    result = value.copy()
    result[_clamped_window(value.shape, update.shape, starts)] = update
    return result


@register_kernel("stablehlo.get_dimension_size")
def _get_dimension_size(op: Operation, value: np.ndarray) -> int:
    return value.shape[integer(op, "dimension")]


@register_kernel("stablehlo.optimization_barrier")
def _optimization_barrier(op: Operation, *operands: np.ndarray) -> Sequence[np.ndarray]:
    return operands
