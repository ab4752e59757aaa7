"""Contractions, reductions and windows."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

from xdsl.dialects.builtin import i64
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.arithmetic import ArgMax, Contraction, Mean, Reduce, Window
from mesh_dialect.descriptions.base import Dimensions, Factors
from mesh_dialect.descriptions.elementwise.description import combining, neutral_element
from mesh_dialect.dialects.elements import integer_range, is_float
from mesh_dialect.dialects.stablehlo.attributes import ConvAttr
from mesh_dialect.dialects.stablehlo.dimensions import ConvDimensionNumbers, DotDimensionNumbers
from mesh_dialect.dialects.stablehlo.op_table import int_array, number_attr, pairs_attr
from mesh_dialect.dialects.stablehlo.windows import UNIT_WINDOW, Slide
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import (
    FULL_PRECISION,
    Builder,
    hlo_element,
    sizes,
)
from mesh_dialect.passes.mesh_to_stablehlo.converter import Values
from mesh_dialect.passes.mesh_to_stablehlo.described import form_of, number
from mesh_dialect.passes.mesh_to_stablehlo.scalars import call
from mesh_dialect.runtime.kernels.open_sizes import convolution_slides, factor_sizes, windowed_shape
from mesh_dialect.sharding.reduction import Reduction


def _regrouped(
    b: Builder, value: SSAValue, old: Dimensions, new: Dimensions, lengths: Mapping[int, int]
) -> SSAValue:
    """`value`, whose dimensions are the `old` products of factors, with the `new` ones."""
    factors = sum(old, ())
    split = b.reshape(value, [lengths[factor] for factor in factors])
    ordered = b.transpose(split, [factors.index(factor) for factor in sum(new, ())])
    return b.reshape(ordered, [prod(lengths[factor] for factor in group) for group in new])


def _apart(factors: Sequence[int]) -> Dimensions:
    return tuple((factor,) for factor in factors)


def _centered(b: Builder, op: Operation, product: Contraction, operands: Values) -> Values:
    """The two operands, in the result's type and less their zero points."""
    values = [b.convert(operand, hlo_element(op.results[0])) for operand in operands[:2]]
    points = [number(point, operands) for point in product.zero_points]
    return [b.apply("subtract", v, n) if n else v for v, n in zip(values, points, strict=True)]


def _finished(
    b: Builder,
    product: Contraction,
    total: SSAValue,
    dimensions: Dimensions,
    lengths: Mapping[int, int],
    operands: Values,
) -> SSAValue:
    """The sum `total`, in the result's order of dimensions and with any third operand added."""
    total = _regrouped(b, total, dimensions, product.result, lengths)
    for bias, own in zip(operands[2:], product.operands[2:], strict=False):
        spread = tuple(group if group in own else () for group in product.result)
        total = b.apply(
            "add", total, b.convert(_regrouped(b, bias, own, spread, lengths), element_of(total))
        )
    return total


@form_of(Contraction)
def _dot(b: Builder, op: Operation, product: Contraction, *operands: SSAValue) -> SSAValue:
    lengths = factor_sizes(product, *map(sizes, operands[:2]))
    left, right = (sum(own, ()) for own in product.operands[:2])
    batch = [factor for factor in left if factor in right and factor not in product.summed]
    pairs = zip(_centered(b, op, product, operands), product.operands, strict=False)
    x, y = (_regrouped(b, value, own, _apart(sum(own, ())), lengths) for value, own in pairs)
    groups = batch, sorted(product.summed)
    lists = (tuple(map(side.index, group)) for group in groups for side in (left, right))
    free = [factor for factor in left + right if factor not in left or factor not in right]
    total = b.dot(x, y, DotDimensionNumbers(*lists))
    return _finished(b, product, total, _apart(batch + free), lengths, operands)


def convolve(
    b: Builder, op: Operation, window: Window, product: Contraction, operands: Values
) -> SSAValue:
    image, weights = _centered(b, op, product, operands)
    slides, rank = convolution_slides(window, product, sizes(weights)), len(sizes(image))
    lengths = factor_sizes(product, windowed_shape(sizes(image), slides), sizes(weights))
    seen, filters = product.operands[0][:rank], product.operands[1]
    places, taps = tuple(seen[d] for d in slides), product.operands[0][rank:]
    if flipped := [
        filters.index(t) for d, t in zip(slides, taps, strict=True) if d in window.reversed
    ]:
        weights = b.emit("reverse", [weights], dimensions=int_array(flipped))
    if any(min(slide.low, slide.high) < 0 for slide in slides.values()):
        # XLA's CPU back end miscomputes convolutions with negative padding.
        every = [slides.get(d, UNIT_WINDOW) for d in range(rank)]
        margins = zip(*((s.low, s.high, s.base_dilation - 1) for s in every), strict=True)
        image = b.pad(image, b.constant(0, element_of(image)), *margins)
        slides = {d: s._replace(low=0, high=0, base_dilation=1) for d, s in slides.items()}

    left, right = (
        [f for group in own if group not in places + taps for f in group] for own in (seen, filters)
    )
    inner: Factors = tuple(factor for factor in left if factor in product.summed)
    groups = tuple(factor for factor in left if factor in right and factor not in inner)
    batch = tuple(factor for factor in left if factor not in right)
    outer = groups + tuple(factor for factor in right if factor not in left)
    extents = lengths | {seen[d][0]: sizes(image)[d] for d in slides}
    image = _regrouped(b, image, seen, (batch, *places, groups + inner), extents)
    weights = _regrouped(b, weights, filters, (outer, *taps, inner), lengths)
    last, spatial = len(slides) + 1, tuple(range(1, len(slides) + 1))
    numbers = ConvDimensionNumbers(0, last, spatial, last, 0, spatial, 0, last, spatial)
    total = b.emit(
        "convolution",
        [image, weights],
        [sizes(image)[0], *(lengths[place] for (place,) in places), sizes(weights)[0]],
        dimension_numbers=ConvAttr(numbers),
        window_strides=int_array(slide.stride for slide in slides.values()),
        lhs_dilation=int_array(slide.base_dilation for slide in slides.values()),
        rhs_dilation=int_array(slide.dilation for slide in slides.values()),
        padding=pairs_attr([(slide.low, slide.high) for slide in slides.values()]),
        feature_group_count=number_attr(prod(lengths[factor] for factor in groups)),
        batch_group_count=number_attr(1),
        precision_config=FULL_PRECISION,
    )
    return _finished(b, product, total, (batch, *places, outer), lengths, operands)


def _combiner(b: Builder, how: Reduce, value: SSAValue) -> tuple[Callable[..., SSAValue], float]:
    """The function that combines two elements, and its neutral element."""
    assert isinstance(how.combiner, Reduction), "only StableHLO's own ops have bodies"
    function = combining(how.combiner, element_of(value), how.ignores_nan)
    return lambda x, y: call(b, function.name, x, y), neutral_element(function, element_of(value))


@form_of(Reduce)
def _reduce(b: Builder, op: Operation, how: Reduce, value: SSAValue) -> SSAValue:
    total = b.reduce(value, how.dimensions, *_combiner(b, how, value))
    flat = [1 if d in how.dimensions else size for d, size in enumerate(sizes(value))]
    return b.reshape(total, flat) if how.keeps_dimensions else total


@form_of(ArgMax)
def _argmax(b: Builder, op: Operation, argmax: ArgMax, value: SSAValue) -> SSAValue:
    d, length = argmax.dimension, sizes(value)[argmax.dimension]
    largest = _reduce(b, op, Reduce((d,), Reduction.MAX, argmax.ignores_nan, True), value)
    both_nan = b.apply("and", b.is_nan(value), b.is_nan(largest))
    wins = b.apply("or", b.compare("EQ", value, largest), both_nan)
    places = b.select(wins, b.iota(sizes(value), d, hlo_element(op.results[0])), length)
    return b.reduce(places, [d], "minimum", length)


def _pool(b: Builder, image: SSAValue, slides: Mapping[int, Slide], how: Reduce) -> SSAValue:
    every = [slides.get(d, UNIT_WINDOW) for d in range(len(sizes(image)))]
    combine, neutral = _combiner(b, how, image)
    return b.emit(
        "reduce_window",
        [image, b.constant(neutral, element_of(image))],
        windowed_shape(sizes(image), slides)[: len(every)],
        regions=[b.reducer(element_of(image), combine)],
        window_dimensions=int_array(slide.size for slide in every),
        window_strides=int_array(slide.stride for slide in every),
        base_dilations=int_array(slide.base_dilation for slide in every),
        window_dilations=int_array(slide.dilation for slide in every),
        padding=pairs_attr([(slide.low, slide.high) for slide in every]),
    )


@form_of(Window)
def _window(b: Builder, op: Operation, window: Window, *operands: SSAValue) -> SSAValue:
    image, inner, slides = operands[0], window.inner, window.slides
    if isinstance(inner, Contraction):
        return convolve(b, op, window, inner, operands)
    if isinstance(inner, Reduce):
        return _pool(b, image, slides, inner)
    assert isinstance(inner, Mean)
    before, after = (number(point, operands) for point in inner.zero_points)
    element = element_of(image)
    wide = image if is_float(element) else b.apply("subtract", b.convert(image, i64), before)
    plane = tuple(size if d in slides else 1 for d, size in enumerate(sizes(image)))
    present = b.constant(1, element_of(wide), plane)
    total, count = (_pool(b, v, slides, Reduce((), Reduction.SUM)) for v in (wide, present))
    if is_float(element):
        return b.apply("divide", total, count)
    half = b.apply("multiply", b.apply("sign", total), b.apply("divide", count, 2))
    mean = b.apply("add", b.apply("divide", b.apply("add", total, half), count), after)
    return b.convert(call(b, "clip", mean, *integer_range(element), False), element)
