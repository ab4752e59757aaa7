"""Dots, convolutions and the linear algebra ops."""

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.properties import data_of, integer, ints
from mesh_dialect.dialects.stablehlo.dimensions import ConvDimensionNumbers, DotDimensionNumbers
from mesh_dialect.dialects.stablehlo.windows import UNIT_WINDOW, convolution_windows
from mesh_dialect.runtime.kernels.common import grouped, result_dtype
from mesh_dialect.runtime.kernels.registry import register_kernel
from mesh_dialect.runtime.kernels.stablehlo.reductions import window_view
from mesh_dialect.runtime.numbers import widened


def _for_summing(op: Operation, *operands: np.ndarray) -> list[np.ndarray]:
    """The operands in the type in which their products are summed."""
    wide = [widened(operand) for operand in operands]
    dtype = widened(np.empty(0, result_dtype(op))).dtype
    if all(operand.dtype.kind in "fc" for operand in wide):
        dtype = np.result_type(dtype, *wide)
    return [operand.astype(dtype, copy=False) for operand in wide]


def _contract(lhs: np.ndarray, rhs: np.ndarray, numbers: DotDimensionNumbers) -> np.ndarray:
    batch = numbers.lhs_batching_dimensions
    rows, columns = numbers.lhs_free(lhs.ndim), numbers.rhs_free(rhs.ndim)
    product = grouped(lhs, batch, rows, numbers.lhs_contracting_dimensions) @ grouped(
        rhs, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions, columns
    )
    return product.reshape([lhs.shape[d] for d in batch + rows] + [rhs.shape[d] for d in columns])


@register_kernel("stablehlo.dot_general")
def _dot_general(op: Operation, *operands: np.ndarray) -> np.ndarray:
    """Always in full precision, which every `precision` and `algorithm` allows."""
    lhs, rhs = _for_summing(op, *operands)
    return _contract(lhs, rhs, data_of(op, "dot_dimension_numbers"))


@register_kernel("stablehlo.dot")
def _dot(op: Operation, *operands: np.ndarray) -> np.ndarray:
    return np.matmul(*_for_summing(op, *operands))


@register_kernel("stablehlo.convolution")
def _convolution(op: Operation, *operands: np.ndarray) -> np.ndarray:
    n: ConvDimensionNumbers = data_of(op, "dimension_numbers")
    image, kernel = _for_summing(op, *operands)
    image = image.transpose(
        n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions
    )
    kernel = kernel.transpose(
        n.kernel_input_feature_dimension,
        *n.kernel_spatial_dimensions,
        n.kernel_output_feature_dimension,
    )
    reversals = enumerate(ints(op, "window_reversal", ()), 1)
    kernel = np.flip(kernel, tuple(d for d, is_reversed in reversals if is_reversed))
    spatial = [
        window._replace(size=size)
        for window, size in zip(convolution_windows(op), kernel.shape[1:-1], strict=True)
    ]
    count = len(spatial)
    patches = window_view(image, np.zeros((), image.dtype), [UNIT_WINDOW] * 2 + spatial)
    patches = patches.squeeze((2 + count, 3 + count))  # batch, feature, places, offsets

    by_feature, by_batch = integer(op, "feature_group_count"), integer(op, "batch_group_count")
    groups = by_feature * by_batch
    inputs = np.split(patches, groups, axis=1 if by_feature > 1 else 0)
    summed = [1, *range(2 + count, 2 + 2 * count)], list(range(1 + count))
    outputs = [
        np.tensordot(part, weights, summed)
        for part, weights in zip(inputs, np.split(kernel, groups, axis=-1), strict=True)
    ]
    order = n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension
    return np.concatenate(outputs, axis=-1).transpose(np.argsort(order))


_TRANSFORMS = {
    "FFT": np.fft.fftn,
    "IFFT": np.fft.ifftn,
    "RFFT": np.fft.rfftn,
    "IRFFT": np.fft.irfftn,
}


@register_kernel("stablehlo.fft")
def _fft(op: Operation, value: np.ndarray) -> np.ndarray:
    lengths = ints(op, "fft_length")
    return _TRANSFORMS[data_of(op, "fft_type")](value, lengths, range(-len(lengths), 0))


@register_kernel("stablehlo.cholesky")
def _cholesky(op: Operation, value: np.ndarray) -> np.ndarray:
    """NaN for a matrix that is not positive definite."""
    result = np.full(value.shape, np.nan, widened(value).dtype)
    for index in np.ndindex(value.shape[:-2]):
        try:
            matrix = widened(value[index])
            result[index] = np.linalg.cholesky(matrix, upper=not integer(op, "lower", 0))
        except np.linalg.LinAlgError:
            continue
    return result


@register_kernel("stablehlo.triangular_solve")
def _triangular_solve(op: Operation, *operands: np.ndarray) -> np.ndarray:
    matrix, known = _for_summing(op, *operands)
    lower, left = integer(op, "lower"), integer(op, "left_side")
    transposition = data_of(op, "transpose_a")
    if transposition == "ADJOINT":
        matrix = matrix.conj()
    # Solving from the right is solving the transposed system from the left.
    if (transposition != "NO_TRANSPOSE") == bool(left):
        matrix, lower = matrix.mT, not lower
    solution = (known if left else known.mT).copy()
    size = matrix.shape[-1]
    for row in range(size) if lower else reversed(range(size)):
        done = slice(0, row) if lower else slice(row + 1, size)
        solution[..., [row], :] -= matrix[..., [row], done] @ solution[..., done, :]
        if not integer(op, "unit_diagonal"):
            solution[..., row, :] /= matrix[..., row, [row]]
    return solution if left else solution.mT
