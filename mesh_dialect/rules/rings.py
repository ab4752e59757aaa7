"""The halos and masks of a chain or a window along `?` dimensions.

Its inputs and its result have one size there, which the devices divide. So each read is
the device's own tile, moved by a known number of rows around the ring of devices.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr, i64
from xdsl.ir import Block, SSAValue

from mesh_dialect.cost.listing import LIKELY_TRIPS
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.rows import NoChain
from mesh_dialect.rules.rule import Send, Split
from mesh_dialect.rules.size_sums import Lag, SizeSums, Sum, Unknown
from mesh_dialect.sharding.mesh import Axes


class RingHalo(NamedTuple):
    """So many rows before and behind the tile of one operand."""

    operand: int
    dimension: int
    factor: int
    before: int
    behind: int

    def __str__(self) -> str:
        return f"halo of %{self.operand} along {chr(ord('a') + self.factor)}"

    def sends(self, split: Split) -> Iterator[Send]:
        axes = split.axes_of([self.factor])
        tile = split.tile(self.operand)
        row = prod(size for d, size in enumerate(tile) if d != self.dimension)
        for rows in (self.before, self.behind):
            if rows and split.parts(axes) > 1:
                yield Send("shift", rows * row * split.element_bytes(self.operand), axes)

    def around(self, local: LocalOp, tile: SSAValue) -> SSAValue:
        build = local.build
        axes = local.axes_of([self.factor])
        pieces = [tile]
        if self.before:
            pieces.insert(0, _rows_beyond(build, tile, self.dimension, axes, -self.before))
        if self.behind:
            pieces.append(_rows_beyond(build, tile, self.dimension, axes, self.behind))
        return _joined(build, pieces, self.dimension) if len(pieces) > 1 else tile

    def padded(self, local: LocalOp, tile: SSAValue, fill: SSAValue) -> SSAValue:
        """With `fill` beyond the ends of the whole tensor."""
        if not self.before and not self.behind:
            return tile
        build = local.build
        size = build.size(tile, self.dimension)
        first = build.minus(self.before, local.offset(self.factor, size))
        count = build.times(size, local.parts(local.axes_of([self.factor])))
        return build.where_rows(self.around(local, tile), {self.dimension: (first, count, 1)}, fill)


def _joined(build: DeviceBuilder, pieces: Sequence[SSAValue], d: int) -> SSAValue:
    shape = tuple(None if i == d else size for i, size in enumerate(shape_of(pieces[0])))
    return build.value(tensor.ConcatOp(pieces, d, with_shape(pieces[0].type, shape)))  # pyright: ignore[reportArgumentType]


def _rows_beyond(build: DeviceBuilder, tile: SSAValue, d: int, axes: Axes, reach: int) -> SSAValue:
    """That many rows behind the tile, or before it if `reach` is negative.

    A tile may turn out thinner than the halo. Devices then pass on what they got, in more rounds.
    """
    width = abs(reach)
    size = build.size(tile, d)

    def sent(rows: SSAValue) -> SSAValue:
        is_split = (build.mesh.group_size(axes) or 1) > 1
        return build.rotate(rows, axes, -1 if reach > 0 else 1) if is_split else rows

    def edge(rows: Index) -> SSAValue:
        return build.slice(tile, {d: (0 if reach > 0 else build.minus(size, rows), rows)})

    if width == 1:
        return sent(edge(1))
    step = build.value(arith.MinUIOp(build.index(size), build.index(width)))
    own = edge(step)

    def passed_on(halo: SSAValue) -> SSAValue:
        both = _joined(build, [own, halo] if reach > 0 else [halo, own], d)
        return sent(build.slice(both, {d: (0 if reach > 0 else step, width)}))

    first = passed_on(build.full(build.sizes(tile, {d: width}), build.scalar(0, element_of(tile))))
    body = Block(arg_types=[INDEX, first.type])
    with build.inside(body):
        build.add(scf.YieldOp(passed_on(body.args[1])))
    further_rounds = scf.ForOp(step, build.index(width), step, [first], body)
    further_rounds.attributes[LIKELY_TRIPS] = IntegerAttr(0, i64)
    return build.value(further_rounds)


class Ring:
    """One `?` dimension of a chain. Raises `NoChain` for what does not fit the result's size."""

    def __init__(
        self,
        d: int,
        result: SSAValue,
        inputs: Sequence[SSAValue],
        sums: SizeSums,
        are_equal: Callable[[Sum, Sum], bool],
    ) -> None:
        self.dimension = d
        self.size = sums.dimension(result, d)
        self._inputs = inputs
        self._sums = sums
        self._are_equal = are_equal
        self._sizes: dict[int, Sum] = {}
        """Of the inputs that are read."""
        self._shifts: dict[int, set[int]] = {}

    @property
    def all_rows(self) -> Lag:
        return Lag(Sum(), self.size, Sum())

    def add_read(self, port: int, lag: Lag) -> None:
        size = self._sums.dimension(self._inputs[port], self.dimension)
        if not size.terms or not (size == self.size or self._are_equal(size, self.size)):
            raise NoChain
        self._sizes[port] = size
        self._shifts.setdefault(port, {0}).add(self._shift(port, lag))

    def _shift(self, port: int, lag: Lag) -> int:
        """Without whole turns around the ring, as in a periodic boundary."""
        for size in (self.size, self._sizes[port]):
            for turns in (0, 1, -1):
                if not (shift := lag.shift - size * turns).terms:
                    return shift.constant
        raise NoChain

    def halo(self, port: int) -> RingHalo | None:
        shifts = self._shifts[port]
        d = self.dimension
        return RingHalo(port, d, d, -min(shifts), max(shifts)) if any(shifts) else None

    def _ports_with(self, unknown: Unknown) -> Iterator[tuple[int, Sum]]:
        """The inputs whose size or value is `unknown` plus a constant."""
        numbers = {
            port: self._sums.index(value)
            for port, value in enumerate(self._inputs)
            if isinstance(value.type, IndexType)
        }
        for port, own in (self._sizes | numbers).items():
            if own.terms == {(unknown, 1)}:
                yield port, own

    def check_known(self, lag: Lag) -> None:
        """A device must be able to work out these rows from the chain's inputs."""
        for unknown in lag.start.unknowns | lag.count.unknowns:
            if not any(self._ports_with(unknown)):
                raise NoChain

    def _value(self, local: LocalOp, number: Sum) -> Index:
        build = local.build
        total: Index = number.constant
        terms = ((next(self._ports_with(unknown)), factor) for unknown, factor in number.terms)
        for (port, own), factor in sorted(terms, key=lambda term: (term[0][0], term[1])):
            value = local.operands[port]
            if port in self._sizes:
                parts = local.parts(local.axes_of([self.dimension]))
                value = build.times(build.size(value, self.dimension), parts)
            total = build.plus(total, build.times(build.minus(value, own.constant), factor))
        return total

    def tile(self, local: LocalOp) -> Index:
        return local.build.size(local.operands[next(iter(self._sizes))], self.dimension)

    def window(self, local: LocalOp, port: int, lag: Lag) -> tuple[int, Index]:
        """Of a read, within the tile with its halo."""
        return self._shift(port, lag) - min(self._shifts[port]), self.tile(local)

    def rows_in_tile(self, local: LocalOp, lag: Lag) -> Mapping[int, tuple[Index, Index, int]]:
        """As `where_rows` takes them."""
        if (lag.start, lag.count) == (Sum(), self.size):
            return {}
        offset = local.offset(self.dimension, self.tile(local))
        first = local.build.minus(self._value(local, lag.start), offset)
        return {self.dimension: (first, self._value(local, lag.count), 1)}
