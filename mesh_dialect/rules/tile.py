"""One device's part of an embedder's op: its halos, and what the rule's `local` function sees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.diagnostics import errors_at
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.rules.halo import Halo, overlay
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.notation import ANY_RANK, Notation, Window
from mesh_dialect.sharding.tiles import ceil_div

_Op = TypeVar("_Op", bound=Operation)


class Layout(NamedTuple):
    """What fitting found out about each letter."""

    notation: Notation
    factors: Mapping[str, int]
    sizes: Mapping[str, int | None]
    halos: Sequence[Halo]


def _margins(window: Window | None) -> tuple[int, int]:
    """The rows of results around the tile's own, which the op's padding adds on every device."""
    if window is None:
        return 0, 0
    return ceil_div(window.padding[0], window.stride), window.padding[1] // window.stride


class Tile:
    """A stretch of the op's results for one device to compute, and the operands that it reads.

    Along a window with padding, the stretch is longer than the device's own rows, so that the op
    can pad it as it pads the whole. The extra rows are dropped afterwards.
    """

    op: Operation
    """The global op."""
    operands: tuple[SSAValue, ...]
    result_types: tuple[Attribute, ...]

    def __init__(self, local: LocalOp, layout: Layout, windows: Mapping[int, Window]) -> None:
        self._local, self._layout, self._windows = local, layout, windows
        self.op, self.operands = local.op, tuple(local.operands)
        self.result_types = tuple(local.result_types)

    def _factor(self, letter: str) -> int:
        if letter == ANY_RANK or letter not in self._layout.notation.letters:
            raise ValueError(f"the rule {self._layout.notation.text!r} has no letter {letter!r}")
        return self._layout.factors[letter]

    def _own_size(self, letter: str) -> int | None:
        parts = self._local.parts(self._local.shares[self._factor(letter)])
        return (size := self._layout.sizes[letter]) and ceil_div(size, parts)

    def size(self, letter: str) -> int | None:
        """Of the stretch along that letter, alike on all devices. None if it is `?`."""
        size = self._own_size(letter)
        return size and size + sum(_margins(self._windows.get(self._factor(letter))))

    def offset(self, letter: str) -> SSAValue:
        """The global index at which the stretch starts along that letter, as an `index`."""
        local, factor, size = self._local, self._factor(letter), self._own_size(letter)
        if size is None and local.shares[factor]:
            pairs = zip(local.rule.operands, local.operands, strict=False)
            own, value = next(pair for pair in pairs if (factor,) in pair[0])
            size = local.build.size(value, own.index((factor,)))
        before, _ = _margins(self._windows.get(factor))
        return local.build.index(local.build.minus(local.offset(factor, size or 0), before))

    def add(self, op: _Op) -> _Op:
        """Appends a new op to the device's program."""
        return self._local.build.add(op)

    def clone(
        self, operands: Sequence[SSAValue] | None = None, /, **changed: Attribute
    ) -> Sequence[SSAValue]:
        """Appends the op itself, on other operands or with some of its attributes changed."""
        if unknown := changed.keys() - {*self.op.attributes, *self.op.properties}:
            raise ValueError(f"the op has no attribute {min(unknown)!r} to change")
        chosen = list(self.operands if operands is None else operands)
        return replace(self._local, operands=chosen).clone(**changed)


def _stretched_operands(
    local: LocalOp, layout: Layout, windows: Mapping[int, Window]
) -> list[SSAValue]:
    build, operands = local.build, list(local.operands)
    for halo in layout.halos:
        if any(along.frame.factor in windows for along in halo.dimensions):
            (value,) = halo.fetch(local)
            fill = build.scalar(layout.notation.fill_of(halo.operand), element_of(value))
            real = {along.dimension: (along.frame, range(along.size)) for along in halo.dimensions}
            operands[halo.operand] = overlay(local, value, real, fill)
    for i, dimensions in enumerate(local.rule.operands[: len(operands)]):
        for d, window in _windows_in(dimensions, windows):
            low, high = _margins(window)
            if i in window.operands:
                low, high = low * window.stride - window.padding[0], 0
            if low or high:
                zero = build.scalar(0, element_of(operands[i]))
                operands[i] = build.pad(operands[i], d, low, high, zero)
    return operands


def _windows_in(
    dimensions: Sequence[Sequence[int]], windows: Mapping[int, Window]
) -> list[tuple[int, Window]]:
    return [
        (d, windows[f]) for d, factors in enumerate(dimensions) for f in factors if f in windows
    ]


def build_tile(layout: Layout, local: LocalOp) -> Sequence[SSAValue]:
    given = ((layout.factors[c], window) for c, window in layout.notation.windows.items())
    windows = {factor: window for factor, window in given if local.shares[factor]}
    types, kept = [], []
    for type_, dimensions in zip(local.result_types, local.rule.results, strict=True):
        shape, rows = list(shape_of(type_)), {}
        for d, window in _windows_in(dimensions, windows):
            (before, after), own = _margins(window), shape[d] or 0
            shape[d], rows[d] = before + own + after, (before, own)
        types.append(with_shape(type_, tuple(shape)))
        kept.append(rows)
    stretch = replace(
        local, operands=_stretched_operands(local, layout, windows), result_types=types
    )
    with errors_at(local.op, f"in the local form of this {name_of(local.op)}: "):
        results = (layout.notation.local or Tile.clone)(Tile(stretch, layout, windows))
        is_list = isinstance(results, Sequence) and all(isinstance(r, SSAValue) for r in results)
        if not is_list or [result.type for result in results] != types:
            got = f"[{', '.join(str(r.type) for r in results)}]" if is_list else repr(results)
            raise ValueError(f"expected values of [{', '.join(map(str, types))}], got {got}")
    return [local.build.slice(value, rows) for value, rows in zip(results, kept, strict=True)]
