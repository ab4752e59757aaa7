"""StableHLO."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import BoolAttr
from xdsl.ir import Operation

from mesh_dialect.descriptions.arithmetic import Contraction, Reduce, Window
from mesh_dialect.descriptions.base import Encoding, Factors, FromOperand, plain
from mesh_dialect.descriptions.movement import (
    Broadcast,
    Concat,
    Gather,
    Margin,
    Pad,
    Range,
    Reshape,
    Reverse,
    Scatter,
    Slice,
    Transpose,
    Update,
)
from mesh_dialect.descriptions.registry import decodes
from mesh_dialect.dialects.properties import data_of, integer, ints
from mesh_dialect.dialects.stablehlo.dimensions import DotDimensionNumbers
from mesh_dialect.dialects.stablehlo.op_table import number_attr, pairs_attr
from mesh_dialect.dialects.stablehlo.windows import (
    UNIT_WINDOW,
    Slide,
    convolution_windows,
    reduction_windows,
)
from mesh_dialect.ir.types import shape_of
from mesh_dialect.sharding.mesh import Shape
from mesh_dialect.sharding.tiles import ceil_div


@decodes("stablehlo.dot_general", "stablehlo.dot")
def dot(op: Operation) -> Contraction:
    left, right = (len(shape_of(operand)) for operand in op.operands)
    n = DotDimensionNumbers((), (), (left - 1,), (0,))
    if op.name == "stablehlo.dot_general":
        n = data_of(op, "dot_dimension_numbers")
    paired = zip(
        n.rhs_batching_dimensions + n.rhs_contracting_dimensions,
        n.lhs_batching_dimensions + n.lhs_contracting_dimensions,
        strict=True,
    )
    rhs = {d: left + d for d in range(right)} | dict(paired)
    result = *n.lhs_batching_dimensions, *n.lhs_free(left), *map(rhs.get, n.rhs_free(right))
    return Contraction((plain(range(left)), plain(rhs.values())), plain(result))


def _changed(old: Mapping[int, Slide], new: Mapping[int, Slide], **names: str) -> dict[str, Any]:
    """The properties that differ: the padding, and the fields of a slide in `names`."""
    changed: dict[str, Any] = {}
    for field, name in names.items():
        before, after = ([getattr(s, field) for s in own.values()] for own in (old, new))
        changed |= {name: after} if before != after else {}
    if old != new:
        changed["padding"] = pairs_attr([(s.low, s.high) for s in new.values()])
    return changed


@decodes("stablehlo.convolution")
def convolution(op: Operation) -> Window:
    n, rank = data_of(op, "dimension_numbers"), len(shape_of(op.results[0]))
    counts = {name: integer(op, name) for name in ("feature_group_count", "batch_group_count")}
    features, batches = counts.values()
    batch, inner, outer, group = range(4)
    places, taps = range(4, rank + 2), range(rank + 2, 2 * rank)
    filters = shape_of(op.operands[1])[n.kernel_output_feature_dimension]
    sizes = {
        batch: shape_of(op.results[0])[n.output_batch_dimension],
        inner: shape_of(op.operands[1])[n.kernel_input_feature_dimension],
        outer: filters and filters // (features * batches),
        group: features * batches,
    }

    def grouped(factor: int, count: int) -> Factors:
        return (factor,) if count == 1 else (group, factor)

    lhs = dict(zip(n.input_spatial_dimensions, plain(places), strict=True))
    rhs = dict(zip(n.kernel_spatial_dimensions, plain(taps), strict=True))
    out = dict(zip(n.output_spatial_dimensions, plain(places), strict=True))
    lhs[n.input_batch_dimension] = grouped(batch, batches)
    lhs[n.input_feature_dimension] = grouped(inner, features)
    rhs[n.kernel_input_feature_dimension], out[n.output_batch_dimension] = (inner,), (batch,)
    channels = grouped(outer, features * batches)
    rhs[n.kernel_output_feature_dimension] = out[n.output_feature_dimension] = channels
    image, weights, result = (tuple(own[d] for d in range(rank)) for own in (lhs, rhs, out))
    slides = dict(zip(n.input_spatial_dimensions, convolution_windows(op), strict=True))

    def encode(local: Window, shape: Shape) -> Encoding:
        assert isinstance(local.inner, Contraction)
        groups = dict(local.inner.sizes)[group] or 1
        changed: dict[str, Any] = {
            name: number_attr(groups) for name, count in counts.items() if count > 1
        }
        return Encoding(changed | _changed(slides, local.slides, base_dilation="lhs_dilation"))

    flags = zip(slides, ints(op, "window_reversal", ()), strict=False)
    product = Contraction((image + plain(taps), weights), result, tuple(sizes.items()))
    return Window(slides, product, frozenset(d for d, flag in flags if flag), encode=encode)


@decodes("stablehlo.reduce")
def reduce(op: Operation) -> Reduce:
    return Reduce(ints(op, "dimensions"), op.regions[0].block)


@decodes("stablehlo.reduce_window")
def reduce_window(op: Operation) -> Window:
    every = reduction_windows(op)
    slides = {d: slide for d, slide in enumerate(every) if slide != UNIT_WINDOW}

    def encode(local: Window, shape: Shape) -> Encoding:
        old = dict(enumerate(every))
        names = {"base_dilation": "base_dilations", "size": "window_dimensions"}
        return Encoding(_changed(old, {**old, **local.slides}, **names))

    taps = tuple(range(len(every), len(every) + len(slides)))
    return Window(slides, Reduce(taps, op.regions[0].block), encode=encode)


@decodes("stablehlo.slice")
def slice_(op: Operation) -> Slice:
    names = ("start_indices", "limit_indices", "strides")
    lists = zip(*(ints(op, name) for name in names), strict=True)
    ranges = tuple(Range(start, ceil_div(end - start, step), step) for start, end, step in lists)

    def encode(local: Any, shape: Shape) -> Encoding:
        rows = [(at, at + max((size - 1) * step + 1, 0), step) for at, size, step in local.ranges]
        return Encoding(dict(zip(names, zip(*rows, strict=True), strict=False)))

    return Slice(ranges, tuple(range(len(ranges))), encode=encode)


@decodes("stablehlo.dynamic_slice")
def dynamic_slice(op: Operation) -> Slice:
    def encode(local: Any, shape: Shape) -> Encoding:
        # Where a start has become 0, the slice takes everything, so any start is clamped to that.
        return Encoding({"slice_sizes": [size for _, size, _ in local.ranges]})

    ranges = tuple(Range(FromOperand(i), n) for i, n in enumerate(ints(op, "slice_sizes"), 1))
    return Slice(ranges, tuple(range(len(ranges))), clamps=True, encode=encode)


@decodes("stablehlo.dynamic_update_slice")
def dynamic_update_slice(op: Operation) -> Update:
    ranges = tuple(Range(FromOperand(i), -1) for i in range(2, len(op.operands)))
    return Update(1, 0, ranges, tuple(range(len(ranges))), clamps=True)


@decodes("stablehlo.pad")
def pad(op: Operation) -> Pad:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")

    def encode(local: Any, shape: Shape) -> Encoding:
        return Encoding(dict(zip(names, zip(*local.margins, strict=True), strict=False)))

    margins = tuple(map(Margin, *(ints(op, name) for name in names)))
    return Pad(margins, FromOperand(1), crops=True, encode=encode)


@decodes("stablehlo.concatenate")
def concatenate(op: Operation) -> Concat:
    return Concat(integer(op, "dimension"))


@decodes("stablehlo.reverse")
def reverse(op: Operation) -> Reverse:
    return Reverse(ints(op, "dimensions"))


@decodes("stablehlo.transpose")
def transpose(op: Operation) -> Transpose:
    return Transpose(ints(op, "permutation"))


@decodes("stablehlo.broadcast_in_dim")
def broadcast_in_dim(op: Operation) -> Broadcast:
    return Broadcast(ints(op, "broadcast_dimensions"))


@decodes("stablehlo.broadcast")
def broadcast(op: Operation) -> Broadcast:
    added, shape = len(ints(op, "broadcast_sizes")), shape_of(op.results[0])

    def encode(local: Broadcast, shape: Shape) -> Encoding:
        return Encoding({"broadcast_sizes": shape[:added]})

    places = tuple(range(added, len(shape)))
    return Broadcast(places, encode=None if None in shape[:added] else encode)


@decodes("stablehlo.reshape")
def reshape(op: Operation) -> Reshape:
    return Reshape(tuple(-1 if size is None else size for size in shape_of(op.results[0])))


@decodes("stablehlo.gather")
def gather(op: Operation) -> Gather:
    def encode(local: Gather, shape: Shape) -> Encoding:
        is_sorted = BoolAttr.from_bool(local.is_sorted)
        return Encoding({"slice_sizes": local.sizes, "indices_are_sorted": is_sorted})

    numbers = data_of(op, "dimension_numbers")
    is_sorted = bool(integer(op, "indices_are_sorted", 0))
    return Gather(numbers, ints(op, "slice_sizes"), clamps=True, is_sorted=is_sorted, encode=encode)


@decodes("stablehlo.scatter")
def scatter(op: Operation) -> Scatter:
    def encode(local: Scatter, shape: Shape) -> Encoding:
        hints = {"indices_are_sorted": local.is_sorted, "unique_indices": local.is_unique}
        return Encoding({name: BoolAttr.from_bool(holds) for name, holds in hints.items()})

    return Scatter(
        data_of(op, "scatter_dimension_numbers").as_gather(),
        op.regions[0].block,
        drops=True,
        is_sorted=bool(integer(op, "indices_are_sorted", 0)),
        is_unique=bool(integer(op, "unique_indices", 0)),
        encode=encode,
    )
