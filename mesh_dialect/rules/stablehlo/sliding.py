"""Ops that slide a window: convolution, pooling and its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.dialects.stablehlo.base import number_attr, pairs_attr
from mesh_dialect.dialects.stablehlo.windows import (
    UNIT_WINDOW,
    Window,
    convolution_windows,
    reduction_windows,
)
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.registry import register_rule
from mesh_dialect.rules.rule import Factors, Rule, Shifted, plain
from mesh_dialect.rules.slicing import rows_under_windows
from mesh_dialect.rules.stablehlo.reductions import contraction
from mesh_dialect.sharding.tiles import ceil_div


def _takes_a_halo(op: Operation, window: Window, dimension: int, result_dimension: int) -> bool:
    sizes = shape_of(op.operands[0])[dimension], shape_of(op.results[0])[result_dimension]
    return window.base_dilation == 1 and window.size > 0 and all(sizes) and sizes[1] != 1


def _padding(windows: Sequence[Window], done: Sequence[int]) -> dict[str, Attribute]:
    """The op's `padding`, without that of the windows whose rows already hold it."""
    pairs = [(0, 0) if i in done else (w.low, w.high) for i, w in enumerate(windows)]
    return {"padding": pairs_attr(pairs)} if done else {}


@register_rule("stablehlo.convolution")
def convolution(op: Operation) -> Rule:
    """Splits batch, groups, output channels, and space with a halo; input channels give a sum."""
    numbers, rank = data_of(op, "dimension_numbers"), len(shape_of(op.results[0]))
    counts = {name: integer(op, name) for name in ("feature_group_count", "batch_group_count")}
    features, batches = counts.values()
    batch, inner, outer, group = range(4)
    filters = shape_of(op.operands[1])[numbers.kernel_output_feature_dimension]
    sizes = {
        batch: shape_of(op.results[0])[numbers.output_batch_dimension],
        inner: shape_of(op.operands[1])[numbers.kernel_input_feature_dimension],
        outer: filters and filters // (features * batches),
        group: features * batches,
    }

    def grouped(factor: int, count: int) -> Factors:
        return (factor,) if count == 1 else (group,) if sizes[factor] == 1 else (group, factor)

    tensors: list[list[Factors]] = [[()] * rank for _ in range(3)]
    lhs, rhs, result = tensors
    lhs[numbers.input_batch_dimension] = grouped(batch, batches)
    lhs[numbers.input_feature_dimension] = grouped(inner, features)
    rhs[numbers.kernel_input_feature_dimension] = (inner,) if sizes[inner] != 1 else ()
    result[numbers.output_batch_dimension] = (batch,) if sizes[batch] != 1 or batches == 1 else ()
    channels = grouped(outer, features * batches)
    rhs[numbers.kernel_output_feature_dimension] = channels
    result[numbers.output_feature_dimension] = channels
    windows, halos = convolution_windows(op), {}
    spatial = numbers.input_spatial_dimensions, numbers.output_spatial_dimensions
    for i, (window, a, b) in enumerate(zip(windows, *spatial, strict=True)):
        if _takes_a_halo(op, window, a, b):
            lhs[a] = result[b] = (group + 1 + i,)
            halos[group + 1 + i] = Shifted(0, a, -window.low, window.stride, window.span, b)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build = local.build
        split = [factor for factor in halos if local.shares[factor]]
        for factor in split:
            rows_under_windows(
                local,
                halos[factor],
                local.shares[factor],
                lambda: build.scalar(0, element_of(op.operands[0])),
            )
        parts = build.mesh.group_size(local.shares[group]) or 1
        changed = {name: number_attr(ceil_div(count, parts)) for name, count in counts.items()}
        return local.clone(**changed, **_padding(windows, [f - group - 1 for f in split]))

    return replace(
        contraction(op, tensors, [inner] * (sizes[inner] != 1)),
        sizes=tuple(sizes.items()),
        in_blocks=frozenset(halos),
        exchanges=tuple(halos.values()),
        static_hook=True,
        localize=localize,
    )


@register_rule("stablehlo.reduce_window")
def reduce_window(op: Operation) -> Rule:
    """Splits on any dimension that is not dilated; neighbours exchange what the windows overlap."""
    windows, count = reduction_windows(op), len(op.results)
    halos = {
        d: [Shifted(i, d, -window.low, window.stride, window.span) for i in range(count)]
        for d, window in enumerate(windows)
        if window != UNIT_WINDOW and _takes_a_halo(op, window, d, d)
    }
    own = plain(d if d in halos or w == UNIT_WINDOW else None for d, w in enumerate(windows))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        split = [d for d in halos if local.shares[d]]
        for d in split:
            for shifted, start in zip(halos[d], local.operands[count:], strict=True):
                rows_under_windows(
                    local, shifted, local.shares[d], partial(local.build.element, start)
                )
        return local.clone(**_padding(windows, split))

    return Rule(
        (own,) * count,
        (own,) * count,
        in_blocks=frozenset(halos),
        exchanges=tuple(shifted for each in halos.values() for shifted in each),
        static_hook=True,
        localize=localize,
    )


@register_rule("stablehlo.select_and_scatter")
def select_and_scatter(op: Operation) -> Rule:
    """Splits the dimensions along which the windows lie side by side."""
    windows, shape = reduction_windows(op), shape_of(op.operands[0])
    rank = len(shape)
    tiled = [
        d
        for d, (window, size) in enumerate(zip(windows, shape, strict=True))
        if window == Window(window.size, window.size, 0, 0, 1, 1) and (size or 0) % window.size == 0
    ]
    operand = tuple(
        ((d,) + (rank + d,) * (windows[d].size > 1)) * (d in tiled) for d in range(rank)
    )
    source = plain(d if d in tiled else None for d in range(rank))
    sizes = tuple((rank + d, windows[d].size) for d in tiled)
    return Rule((operand, source), (operand,), sizes, frozenset(factor for factor, _ in sizes))
