"""Which rows of its image `tosa.resize` reads, and their weights, as MLIR's lowering has them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.elements import dtype_of, is_float
from mesh_dialect.dialects.tosa.parameters import Operands, int_list, is_bilinear, resized
from mesh_dialect.ir.types import element_of, shape_of


class Tap(NamedTuple):
    """Each has an entry for each row of the result, which is the weighted sum of its taps."""

    rows: np.ndarray
    weights: np.ndarray | None = None


def taps_of(op: Operation, lists: Operands, sizes: Sequence[int]) -> dict[int, list[Tap]]:
    """For dimensions 1 and 2 of an image of those two `sizes`. `lists` are operands 1 to 3."""
    scale = int_list(op, "scale", lists)
    offset = int_list(op, "offset", lists[1:])
    border = int_list(op, "border", lists[2:])
    element = element_of(op.results[0])
    # MLIR folds such an op away, so that an infinity does not meet a weight of 0.
    is_identity = scale[::2] == scale[1::2] and not any(offset + border) and is_float(element)
    taps = {}
    for i, size in enumerate(sizes):
        numerator, denominator = scale[2 * i : 2 * i + 2]
        count = shape_of(op.results[0])[i + 1]
        if count is None:
            count = resized(size, numerator, denominator, offset[i], border[i])
        places = np.arange(count) * denominator + offset[i]
        blends = is_bilinear(op) and not is_identity
        along = _float_taps if is_float(element) else _integer_taps
        own = along(places, numerator, size, blends, dtype_of(element))
        taps[i + 1] = [Tap(np.clip(rows, 0, size - 1), weights) for rows, weights in own]
    return taps


def _float_taps(
    places: np.ndarray, unit: int, size: int, blends: bool, dtype: np.dtype
) -> list[Tap]:
    rows = places // unit
    fractions = np.fmod(places, unit).astype(dtype) / dtype.type(unit)
    if size == 1 or not blends:
        return [Tap(rows + (fractions >= 0.5))]
    return [Tap(rows, dtype.type(1) - fractions), Tap(rows + 1, fractions)]


def _integer_taps(
    places: np.ndarray, unit: int, size: int, blends: bool, dtype: np.dtype
) -> list[Tap]:
    """MLIR divides toward zero, so it extrapolates before the first row."""
    rests = np.fmod(places, unit)
    rows = (places - rests) // unit
    if not blends:
        return [Tap(rows + (2 * rests >= unit))]
    if size == 1:
        return [Tap(rows, np.full(len(rows), unit).astype(dtype))]
    return [Tap(rows, (unit - rests).astype(dtype)), Tap(rows + 1, rests.astype(dtype))]
