"""The k largest elements of each row."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, IntegerType, i64
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.elements import bit_width, byte_size, is_float
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import UNKNOWN_SIZE, Rule, Send, Split
from mesh_dialect.sharding.reduction import Reduction


class _Candidates(NamedTuple):
    """All devices get all candidates' values, and then the winners' indices from their owners."""

    k: int
    index_bytes: int

    def __str__(self) -> str:
        return f"the best {self.k} of each device"

    def sends(self, split: Split) -> Iterable[Send]:
        *batch, length = split.tile(0)
        axes, rows = split.axes_of([len(batch)]), prod(batch)
        yield Send("all_gather", rows * min(self.k, length) * split.element_bytes(0), axes)
        yield Send("all_reduce", rows * self.k * self.index_bytes, axes)


def _least(local: LocalOp, element: Attribute) -> SSAValue:
    """Floats are in their total order, which starts with the NaN whose bits are all set."""
    if not is_float(element):
        return local.build.neutral(Reduction.MAX, element)
    bits = local.build.scalar(-1, IntegerType(bit_width(element)))
    return local.build.value(arith.BitcastOp(bits, element))


def _best(local: LocalOp, value: SSAValue, k: int) -> Sequence[SSAValue]:
    types = [with_shape(type_, (*shape_of(value)[:-1], k)) for type_ in local.result_types]
    return replace(local, operands=[value], result_types=types).clone(k=IntegerAttr(k, i64))


@rule_of("chlo.top_k")
def top_k(op: Operation) -> Rule:
    """Splits on any dimension. Along the last, the best are picked from each device's best."""
    *batch, last = range(len(shape_of(op.operands[0])))
    results, k = (plain((*batch, None)),) * 2, shape_of(op.results[0])[last] or 0
    element, index = map(element_of, op.results)
    if not all(size for value in (*op.operands, *op.results) for size in shape_of(value)):
        return Rule(results[:1], results).bare_because(UNKNOWN_SIZE, 0)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes, tile = local.build, local.shares[last], local.operands[0]
        if not axes:
            return local.clone()
        if rows := local.padded_rows(0, reduced_only=True):
            tile = build.keep_rows(tile, rows, _least(local, element))
        length = shape_of(tile)[last] or 0
        count = min(k, length)
        values, places = _best(local, tile, count)
        # Of equal values the first wins, and candidates are in the order of their indices.
        best, winners = _best(local, build.all_gather(values, axes, last), k)
        first, start = (
            local.offset(last, count),
            build.index_cast(local.offset(last, length), index),
        )

        def own_index(winner: SSAValue) -> SSAValue:
            candidate = build.minus(build.index_cast(winner), first)
            at = [*map(build.loop_index, batch), build.clamp(candidate, 0, count - 1)]
            found = build.value(arith.AddiOp(build.element(places, at), start))
            return build.select(
                build.compare("ult", candidate, count), found, build.scalar(0, index)
            )

        return [best, build.all_reduce(build.map([winners], own_index), axes, Reduction.SUM)]

    return Rule(
        (plain((*batch, last)),),
        results,
        reduced=frozenset([last]),
        in_blocks=frozenset([last]),
        # Some small floats have no NaN to pad with.
        even=frozenset([last] if is_float(element) and "FN" in element.name else ()),
        exchanges=(_Candidates(k, byte_size(index)),),
        static=frozenset([last]),
        localize=localize,
    )
