"""The sizes that a description leaves open until its operands' shapes are known."""

from collections.abc import Mapping, Sequence
from math import prod

from xdsl.ir import Operation

from mesh_dialect.descriptions.arithmetic import Contraction, Window
from mesh_dialect.descriptions.movement import Broadcast, Reshape
from mesh_dialect.dialects.stablehlo.windows import Slide
from mesh_dialect.ir.types import shape_of

Sizes = Sequence[int]


def factor_sizes(product: Contraction, *shapes: Sizes) -> dict[int, int]:
    """`shapes` are those of the two operands, with any window already cut."""
    sizes = {factor: size for factor, size in product.sizes if size is not None}
    dimensions = zip(
        product.operands[0] + product.operands[1], [*shapes[0], *shapes[1]], strict=True
    )
    for factors, size in sorted(dimensions, key=lambda dimension: len(dimension[0])):
        if len(unknown := set(factors) - sizes.keys()) == 1:
            sizes[unknown.pop()] = size // max(prod(sizes.get(f, 1) for f in factors), 1)
    return sizes


def convolution_slides(window: Window, product: Contraction, weights: Sizes) -> dict[int, Slide]:
    """The slides with the sizes of the actual `weights`, whose type may have a `?`."""
    sizes = dict(zip(product.operands[1], weights, strict=True))
    taps = product.operands[0][len(product.operands[0]) - len(window.slides) :]
    slides = zip(window.slides.items(), taps, strict=True)
    return {d: slide._replace(size=sizes[tap]) for (d, slide), tap in slides}


def windowed_shape(shape: Sizes, slides: Mapping[int, Slide]) -> list[int]:
    """The places of the windows instead of the dimensions that slide, and then their taps."""
    places = [slides[d].count(size) if d in slides else size for d, size in enumerate(shape)]
    return places + [slide.size for slide in slides.values()]


def reshaped(reshape: Reshape, shape: Sizes, sizes: Sizes) -> list[int]:
    """`sizes` are the description's, read from the operands where need be."""
    if reshape.sizes is None:
        return [prod(shape[d] for d in group) for group in reshape.groups or ()]
    rest = prod(shape) // max(prod(size for size in sizes if size >= 0), 1)
    return [rest if size < 0 else size for size in sizes]


def broadcast_shape(op: Operation, broadcast: Broadcast, shape: Sizes) -> tuple[int, ...]:
    sizes = {d: size for d, size in enumerate(shape_of(op.results[0])) if size is not None}
    sizes = dict(zip(broadcast.places, shape, strict=True)) | sizes
    if len(sizes) < len(shape_of(op.results[0])):
        raise ValueError("its result must have a static shape")
    return tuple(sizes[d] for d in range(len(sizes)))
