"""reduce, and the ops that reduce over sliding windows."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.dialects.properties import ints
from mesh_dialect.dialects.stablehlo.windows import Window, reduction_windows
from mesh_dialect.runtime.kernels.common import padded
from mesh_dialect.runtime.kernels.evaluation import evaluate_block
from mesh_dialect.runtime.kernels.registry import register_kernel
from mesh_dialect.runtime.kernels.stablehlo.reducers import combine_at, reduce_over


@register_kernel("stablehlo.reduce")
def _reduce(op: Operation, *operands: np.ndarray) -> list[np.ndarray]:
    count = len(op.results)
    body = op.regions[0].block
    return reduce_over(body, operands[:count], operands[count:], ints(op, "dimensions"))


def window_view(value: np.ndarray, fill: np.ndarray, windows: Sequence[Window]) -> np.ndarray:
    """The place of a window in the first half of the dimensions, the place in it in the second."""
    counts = [window.count(size) for window, size in zip(windows, value.shape, strict=True)]
    base = padded(value, fill, [(w.low, w.high, w.base_dilation - 1) for w in windows])
    steps = list(zip(windows, base.strides, strict=True))
    strides = [w.stride * step for w, step in steps] + [w.dilation * step for w, step in steps]
    shape = counts + [window.size for window in windows]
    if 0 in shape:
        return np.empty(shape, value.dtype)
    return np.ndarray(shape, value.dtype, base.reshape(-1).view(np.uint8), 0, strides)


@register_kernel("stablehlo.reduce_window")
def _reduce_window(op: Operation, *operands: np.ndarray) -> list[np.ndarray]:
    count, windows = len(op.results), reduction_windows(op)
    inputs, initials = operands[:count], operands[count:]
    views = [window_view(v, fill, windows) for v, fill in zip(inputs, initials, strict=True)]
    inside = tuple(range(len(windows), 2 * len(windows)))
    return reduce_over(op.regions[0].block, views, initials, inside)


@register_kernel("stablehlo.select_and_scatter")
def _select_and_scatter(
    op: Operation, value: np.ndarray, source: np.ndarray, initial: np.ndarray
) -> list[np.ndarray]:
    windows = reduction_windows(op)
    selector, combiner = (region.block for region in op.regions)
    values = window_view(value, initial, windows)
    # Padding has the place -1, and is never selected.
    places = window_view(np.arange(value.size).reshape(value.shape), np.asarray(-1), windows)
    best, chosen = np.zeros(source.shape, value.dtype), np.full(source.shape, -1)
    for offset in np.ndindex(*(window.size for window in windows)):
        candidate, place = values[..., *offset], places[..., *offset]
        (keeps,) = evaluate_block(selector, [best, candidate])
        takes = (place >= 0) & ((chosen < 0) | ~keeps)
        best, chosen = np.where(takes, candidate, best), np.where(takes, place, chosen)
    found = chosen >= 0
    start = np.broadcast_to(initial, value.shape)
    return combine_at(combiner, [start], chosen[found], [source[found]])
