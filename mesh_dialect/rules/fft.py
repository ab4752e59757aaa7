"""Fourier transforms over several dimensions, one dimension at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import data_of, ints
from mesh_dialect.ir.collectives import AllToAllOp
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.tensors import index_list, static_shape
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import UNKNOWN_SIZE, Rule, Send, Split
from mesh_dialect.sharding.tiles import ceil_div


class _Transposes(NamedTuple):
    """A split dimension trades its axes with the last one, and gets them back afterwards."""

    dimensions: range
    frequencies: int
    """Along the last dimension."""
    element_bytes: int

    def __str__(self) -> str:
        return "transposes"

    def sends(self, split: Split) -> Iterable[Send]:
        for axes in filter(None, (split.axes_of([d]) for d in self.dimensions)):
            columns = ceil_div(self.frequencies, split.parts(axes)) * split.parts(axes)
            size = prod(split.tile(0)[:-1]) * columns * self.element_bytes
            yield from [Send("all_to_all", size, axes)] * 2


def _along(local: LocalOp, value: SSAValue, d: int, inverse: bool) -> SSAValue:
    """The complex transform along one dimension that is whole."""
    from mesh_dialect.dialects.stablehlo.attributes import FftTypeAttr

    build, shape = local.build, static_shape(value)
    order = list(range(len(shape)))
    order[d], order[-1] = order[-1], order[d]
    value = build.transpose(value, order)
    inner = replace(local, operands=[value], result_types=[value.type])
    kind = FftTypeAttr("IFFT" if inverse else "FFT")
    return build.transpose(inner.clone(fft_type=kind, fft_length=index_list([shape[d]]))[0], order)


def _across(local: LocalOp, value: SSAValue, d: int, inverse: bool) -> SSAValue:
    build, axes, shape = local.build, local.shares[d], static_shape(value)
    if not axes:
        return _along(local, value, d, inverse)
    last, zero = len(shape) - 1, build.scalar(0, element_of(value))
    value = build.pad(value, last, 0, -shape[last] % local.parts(axes), zero)
    value = build.collective(AllToAllOp, value, axes, split_axis=last, concat_axis=d)
    size, rows = shape_of(local.op.results[0])[d] or 0, static_shape(value)[d]
    value = _along(local, build.slice(value, {d: (0, size)}), d, inverse)
    value = build.pad(value, d, 0, rows - size, zero)
    value = build.collective(AllToAllOp, value, axes, split_axis=d, concat_axis=last)
    return build.slice(value, {last: (0, shape[last])})


@rule_of("stablehlo.fft")
def fft(op: Operation) -> Rule:
    """Splits all dimensions but the last. One that it transforms takes two `all_to_all`s."""
    lengths, kind, rank = (
        ints(op, "fft_length"),
        data_of(op, "fft_type"),
        len(shape_of(op.results[0])),
    )
    leading = range(rank - len(lengths), rank - 1)
    if not leading or not all(shape_of(op.operands[0]) + shape_of(op.results[0])):
        batch = (plain(d if d < leading.start else None for d in range(rank)),)
        return Rule(batch, batch).with_gaps(UNKNOWN_SIZE, 0, leading)
    spectrum = op.operands[0] if kind == "IRFFT" else op.results[0]

    def along_last(local: LocalOp, value: SSAValue) -> SSAValue:
        return local.on([value], local.result_shape).clone(fft_length=index_list(lengths[-1:]))[0]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if not local.axes_of(leading):
            return local.clone()
        # The real transform comes first, and its inverse last.
        value = local.operands[0] if kind == "IRFFT" else along_last(local, local.operands[0])
        for d in leading:
            value = _across(local, value, d, inverse=kind.startswith("I"))
        return [along_last(local, value) if kind == "IRFFT" else value]

    dimensions = (plain((*range(rank - 1), None)),)
    frequencies, size = static_shape(spectrum)[-1], byte_size(element_of(spectrum))
    return Rule(
        dimensions,
        dimensions,
        in_blocks=frozenset(leading),
        exchanges=(_Transposes(leading, frequencies, size),),
        static_hook=True,
        localize=localize,
    )
