"""Convolutions and pools: a view of the windows, to which the inner description is applied."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.descriptions.arithmetic import Contraction, Mean, Reduce, Window
from mesh_dialect.dialects.elements import integer_range
from mesh_dialect.dialects.stablehlo.windows import UNIT_WINDOW, Slide
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.kernels.common import number
from mesh_dialect.runtime.kernels.contractions import contract
from mesh_dialect.runtime.kernels.movement import padded
from mesh_dialect.runtime.kernels.open_sizes import convolution_slides, windowed_shape
from mesh_dialect.runtime.kernels.reductions import reduce
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.numbers import is_float, widened


def window_view(
    value: np.ndarray, fill: Any, slides: Mapping[int, Slide], backwards: Collection[int] = ()
) -> np.ndarray:
    """Has the places of the windows in the dimensions that slide, and their taps at the end."""
    shape = windowed_shape(value.shape, slides)
    if 0 in shape:
        return np.empty(shape, value.dtype)
    every = [slides.get(d, UNIT_WINDOW) for d in range(value.ndim)]
    base = padded(value, fill, [(s.low, s.high, s.base_dilation - 1) for s in every])
    strides = [slide.stride * step for slide, step in zip(every, base.strides, strict=True)]
    strides += [slide.dilation * base.strides[d] for d, slide in slides.items()]
    view = np.ndarray(shape, value.dtype, base.reshape(-1).view(np.uint8), 0, strides)
    return np.flip(view, tuple(tap for tap, d in enumerate(slides, value.ndim) if d in backwards))


@computes(Window)
def _window(op: Operation, window: Window, *operands: np.ndarray) -> Any:
    inner, slides = window.inner, window.slides

    def cut(value: np.ndarray, fill: Any) -> np.ndarray:
        return window_view(value, fill, slides, window.reversed)

    if isinstance(inner, Contraction):
        slides = convolution_slides(window, inner, operands[1].shape)
        return contract(op, inner, *operands, cut=cut)
    if isinstance(inner, Reduce):
        return reduce(op, inner, *operands, cut=cut)
    assert isinstance(inner, Mean)
    image, taps = operands[0], tuple(range(-len(slides), 0))
    present = np.ones([size if d in slides else 1 for d, size in enumerate(image.shape)], np.int16)
    count = cut(present, 0).sum(taps)
    if is_float(image.dtype):
        return cut(widened(image), 0).sum(taps) / count
    before, after = (number(point, operands) for point in inner.zero_points)
    total = cut(image.astype(np.int64) - before, 0).sum(taps)
    mean = np.sign(total) * ((2 * np.abs(total) + count) // (2 * count))
    return np.clip(mean + after, *integer_range(element_of(op.results[0])))
