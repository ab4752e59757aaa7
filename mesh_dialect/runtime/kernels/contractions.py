"""Matrix products, and every other einsum of two operands."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.descriptions.arithmetic import Contraction
from mesh_dialect.descriptions.base import Dimensions
from mesh_dialect.runtime.kernels.common import number, result_dtype
from mesh_dialect.runtime.kernels.open_sizes import factor_sizes
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.numbers import is_complex, is_inexact, widened

_LARGEST_COPY = 2**24
"""Overlapping windows are a view, which is copied in pieces of about this many elements."""


def for_summing(op: Operation, *operands: np.ndarray) -> list[np.ndarray]:
    """The operands in the type in which their products are summed."""
    wide = [widened(operand) for operand in operands]
    dtype = widened(np.empty(0, result_dtype(op))).dtype
    if all(is_inexact(operand.dtype) for operand in wide):
        dtype = np.result_type(dtype, *wide)
    return [operand.astype(dtype, copy=False) for operand in wide]


def _grouped(value: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """One dimension for each group of dimensions."""
    sizes = [prod(value.shape[d] for d in group) for group in groups]
    return value.transpose([d for group in groups for d in group]).reshape(sizes)


def sum_of_products(left: np.ndarray, right: np.ndarray, summed: Sequence[int]) -> np.ndarray:
    """Of `left * right` over `summed`, which both have in full, as one batched matmul."""
    longest = max(summed, key=left.shape.__getitem__, default=None)
    if longest is not None and left.size > _LARGEST_COPY and left.shape[longest] > 1:
        (a, b), (x, y) = np.array_split(left, 2, longest), np.array_split(right, 2, longest)
        return sum_of_products(a, x, summed) + sum_of_products(b, y, summed)
    kept = [d for d in range(left.ndim) if d not in summed]
    batch = [d for d in kept if left.shape[d] == right.shape[d]]
    rows = [d for d in kept if d not in batch and right.shape[d] == 1]
    columns = [d for d in kept if d not in batch + rows]
    free = rows + columns
    result = _grouped(left, batch, free, summed) @ _grouped(right, batch, summed, free)
    if is_complex(result.dtype):
        result += 0  # The sum starts from +0, but BLAS may leave -0 where terms cancel.
    shape = [left.shape[d] for d in batch + rows] + [right.shape[d] for d in columns]
    return result.reshape(shape + [1] * len(summed)).transpose(np.argsort([*batch, *free, *summed]))


@computes(Contraction)
def contract(
    op: Operation,
    product: Contraction,
    *operands: np.ndarray,
    cut: Callable[[np.ndarray, int], np.ndarray] = lambda value, fill: value,
) -> np.ndarray:
    """In full precision, which StableHLO's `precision` and `algorithm` always allow.

    `cut` makes windows of the first operand.
    """
    left, right = (
        value - np.asarray(number(point, operands)).astype(value.dtype) if point else value
        for value, point in zip(for_summing(op, *operands[:2]), product.zero_points, strict=True)
    )
    left = cut(left, 0)
    sizes, kept = factor_sizes(product, left.shape, right.shape), sum(product.result, ())
    order = [*kept, *sorted(product.summed)]

    def over_factors(value: np.ndarray, dimensions: Dimensions) -> np.ndarray:
        own = sum(dimensions, ())
        split = value.reshape([sizes[factor] for factor in own])
        ordered = split.transpose([own.index(factor) for factor in order if factor in own])
        return np.expand_dims(ordered, [i for i, factor in enumerate(order) if factor not in own])

    left, right, *bias = map(over_factors, (left, right, *operands[2:]), product.operands)
    total = sum(map(widened, bias), sum_of_products(left, right, range(len(kept), len(order))))
    return total.reshape([prod(sizes[f] for f in factors) for factors in product.result])
