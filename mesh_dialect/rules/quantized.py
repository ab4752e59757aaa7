"""tosa's `rescale`, `table` and `resize`."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.properties import constant_attr, integer
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.resharding.exchange import Exchange, Needs, plan_exchange
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import UNKNOWN_SIZE, Rule, Send, Split
from mesh_dialect.sharding.tiles import ceil_div


@rule_of("tosa.table")
def table(op: Operation) -> Rule:
    """Splits on any dimension. Every device has the whole table."""
    dimensions = plain(range(len(shape_of(op.operands[0]))))
    return Rule((dimensions,), (dimensions,))


@rule_of("tosa.rescale")
def rescale(op: Operation) -> Rule:
    """Splits on any dimension, and the scales of channels with their channels.

    LLVM 19 lists those in attributes, so there a split of the channels gives a `linalg.generic`.
    """
    dimensions = plain(range(len(shape_of(op.operands[0]))))
    channel = len(dimensions) - 1
    if not integer(op, "per_channel"):
        return Rule((dimensions,), (dimensions,))
    if op.operands[1:]:
        return Rule((dimensions, plain([channel]), plain([channel])), (dimensions,))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        from mesh_dialect.rules.local import quantized

        if not local.shares[channel]:
            return local.clone()
        length = local.result_shape[channel] or 0
        scales = quantized.listed_scales(
            local.build, op, length * local.parts(local.shares[channel])
        )
        window = {0: (local.offset(channel, length), length)}
        own = (local.build.slice(each, window) for each in scales)
        return [quantized.rescale(local.build, op, local.operands[0], *own)]

    last = frozenset([channel])
    whole = last if None in (shape_of(v)[-1] for v in (*op.operands, *op.results)) else frozenset()
    rule = Rule(
        (dimensions,), (dimensions,), whole=whole, in_blocks=last, static=last, localize=localize
    )
    return rule.whole_because(UNKNOWN_SIZE, whole)


class _Reach(NamedTuple):
    """The first and the last row of the image that each row of the result reads."""

    dimension: int
    size: int
    firsts: tuple[int, ...]
    lasts: tuple[int, ...]

    def exchange(self, devices: int, portable: bool) -> Exchange:
        tile = ceil_div(len(self.firsts), devices)
        wanted = []
        for start in range(0, tile * devices, tile):
            firsts = self.firsts[start : start + tile]
            lasts = self.lasts[start : start + tile]
            wanted.append(range(min(firsts, default=0), max(lasts, default=-1) + 1))
        needs = Needs(tuple(rows.start for rows in wanted), max(map(len, wanted)), tuple(wanted))
        return plan_exchange(ceil_div(self.size, devices), needs, portable)


class _ImageHalo(NamedTuple):
    reaches: tuple[_Reach, ...]

    def __str__(self) -> str:
        return "halo of %0 along bc"

    def exchanges(self, split: Split | LocalOp) -> dict[int, Exchange]:
        parts = {reach: split.parts(split.axes_of([reach.dimension])) for reach in self.reaches}
        return {r.dimension: r.exchange(n, split.portable) for r, n in parts.items() if n > 1}

    def sends(self, split: Split) -> Iterator[Send]:
        tile = list(split.tile(0))
        for d, exchange in self.exchanges(split).items():
            row = prod(tile[:d] + tile[d + 1 :]) * split.element_bytes(0)
            for each in exchange.sent:
                name = "shift" if each.offset else "collective_permute"
                yield Send(name, each.length * row, split.axes_of([d]))
            tile[d] = exchange.needs.length


@rule_of("tosa.resize")
def resize(op: Operation) -> Rule:
    """Splits batch and channels, and space with a halo.

    Each device then starts at another fraction of a row, so it runs a `linalg.generic`.
    """
    import numpy as np

    from mesh_dialect.descriptions.resampling import Tap, taps_of
    from mesh_dialect.rules.local import quantized

    dimensions = (plain(range(4)),)
    space = frozenset((1, 2))
    sizes = [size or 0 for size in shape_of(op.operands[0])[1:3]]
    counts = [size or 0 for size in shape_of(op.results[0])[1:3]]
    if not all(sizes + counts) or None in map(constant_attr, op.operands[1:]):
        rule = Rule(dimensions, dimensions, whole=space)
        return rule.whole_because("a size or a scale is no constant", space)
    taps = taps_of(op, op.operands[1:], sizes)
    reaches = (
        _Reach(d, sizes[d - 1], tuple(own[0].rows.tolist()), tuple(own[-1].rows.tolist()))
        for d, own in taps.items()
    )
    halo = _ImageHalo(tuple(reaches))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if not (exchanges := halo.exchanges(local)):
            return local.clone()
        image = local.operands[0]
        own = dict(taps)
        windows = {}
        for d, exchange in exchanges.items():
            image = local.build.exchange(image, d, local.axes_of([d]), exchange)
            length = local.result_shape[d] or 0
            windows[d] = local.offset(d, length), length
            # Each row of the result counts from the first row that its own device fetched.
            origins = np.repeat(exchange.needs.starts, length)
            margin = 0, len(origins) - counts[d - 1]
            own[d] = [
                Tap(
                    np.pad(rows - origins[: len(rows)], margin),
                    None if weights is None else np.pad(weights, margin),
                )
                for rows, weights in taps[d]
            ]
        return [quantized.resize(local.build, image, own, element_of(op.results[0]), windows)]

    return Rule(
        dimensions, dimensions, in_blocks=space, static=space, exchanges=(halo,), localize=localize
    )
