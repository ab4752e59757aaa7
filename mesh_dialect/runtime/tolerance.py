"""When two arrays count as equal. docs/mesh-run.md explains the figures."""

import numpy as np

from mesh_dialect.runtime.numbers import float_info, is_float

TOLERANCES = {"float64": 1e-11, "float32": 5e-5, "float16": 1e-2, "bfloat16": 5e-2}


def tolerance_of(dtype: np.dtype) -> float:
    return TOLERANCES.get(dtype.name) or 2 * float(float_info(dtype).eps)


def differs(
    actual: np.ndarray, expected: np.ndarray, tolerance: float, slack: np.ndarray | float = 0.0
) -> np.ndarray:
    """Where the arrays differ. Integers must be equal, and so must NaNs and infinities.

    A sum that cancels keeps the rounding error of its large terms, so an element is measured
    against the tensor's mean magnitude as well as against its own.
    """
    unequal = np.asarray(actual != expected)
    if not is_float(expected.dtype) or not unequal.any():
        return unequal
    smallest = float(float_info(expected.dtype).smallest_subnormal)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    sizes = np.where(finite, np.abs(expected), 0)
    allowed = tolerance * (sizes + _typical(sizes)) + 4 * smallest + slack
    close = finite & np.isfinite(actual) & (np.abs(actual - expected) <= allowed)
    return np.asarray(unequal & ~close & ~(np.isnan(actual) & np.isnan(expected)))


def _typical(sizes: np.ndarray) -> float:
    """The mean, but not far above the lower quartile: a mask of -1e30 must not excuse the rest."""
    nonzero = sizes[sizes > 0]
    return min(float(nonzero.mean()), 16 * float(np.quantile(nonzero, 0.25))) if nonzero.size else 0


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
