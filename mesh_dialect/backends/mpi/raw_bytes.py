"""Arrays as the bytes that MPI moves."""

import numpy as np

MOST_BYTES = 2**30
"""Of one buffer in one call. Before MPI 4, counts are 32-bit integers."""


def raw(array: np.ndarray) -> np.ndarray:
    """The bytes of `array`: a view if it is contiguous, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def spans(size: int, pieces: int = 1) -> list[slice]:
    """Cuts `size` bytes between elements, so that `pieces` of each span fit into one call."""
    step = max(MOST_BYTES // pieces // 16, 1) * 16
    return [slice(start, start + step) for start in range(0, size or 1, step)]
