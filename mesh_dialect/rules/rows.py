"""Rows along one dimension: where a movement copies them from, and which a device works on."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from mesh_dialect.dialects.stablehlo.windows import Slide
from mesh_dialect.resharding.exchange import Needs
from mesh_dialect.sharding.tiles import ceil_div


class NoChain(Exception):
    """These ops cannot be planned as one."""


def spaced(start: int, count: int, step: int = 1) -> range:
    """Fewer than two rows have the step 1."""
    step = step if count > 1 else 1
    return range(start, start + count * step, step)


def _between(rows: range, low: int, high: int) -> range:
    """The positions in `rows` of those from `low` up to, but without, `high`."""
    if rows.step < 0:
        return _between(range(-rows.start, -rows.stop, -rows.step), 1 - high, 1 - low)
    first, stop = (ceil_div(end - rows.start, rows.step) for end in (low, high))
    return range(max(first, 0), min(stop, len(rows)))


class Run(NamedTuple):
    """The ascending `rows` of a result are copies of the rows `source`, one for one."""

    rows: range
    source: range

    @staticmethod
    def of(size: int, start: int = 0) -> "Run":
        """All of a source with `size` rows, from the result's row `start` on."""
        return Run(spaced(start, size), range(size))

    def through(self, inner: "Run") -> "Run":
        """The part of this run that `inner` gives, if the source is the result of `inner`."""
        near = _between(self.source, inner.rows.start, inner.rows.stop)
        period = inner.rows.step // gcd(inner.rows.step, self.source.step)
        first = next((i for i in near[:period] if self.source[i] in inner.rows), None)
        if first is None:
            return Run.of(0)
        count, start = len(range(first, near.stop, period)), inner.rows.index(self.source[first])
        step = self.source.step * period // inner.rows.step * inner.source.step
        rows = spaced(self.rows[first], count, self.rows.step * period)
        return Run(rows, spaced(inner.source[start], count, step))

    def needs(self, result: Needs) -> tuple[Needs, tuple[int, ...]]:
        """Of the source. Also, for each device, how far into its rows the run's spacing starts."""
        rows, source = self
        count = ceil_div(result.length, rows.step)
        firsts = [ceil_div(start - rows.start, rows.step) for start in result.starts]
        back = count - 1 if source.step < 0 else 0
        starts = tuple(source.start + (first + back) * source.step for first in firsts)
        picked = (_between(rows, own.start, own.stop) for own in result.wanted)
        ends = ((source[own[0]], source[own[-1]]) if own else () for own in picked)
        wanted = tuple(range(min(own), max(own) + 1) if own else range(0) for own in ends)
        phases = tuple((rows.start - start) % rows.step for start in result.starts)
        return Needs(starts, (count - 1) * abs(source.step) + 1, wanted), phases


class Edge(NamedTuple):
    """A place at which a window sticks out, by `low` rows before and `high` rows behind."""

    place: int
    low: int
    high: int


def edges_of(slide: Slide, size: int) -> list[Edge]:
    """Of a window without dilations, on `size` rows."""
    count = slide.count(size)
    inner = range(
        ceil_div(slide.low, slide.stride), (size + slide.low - slide.size) // slide.stride + 1
    )
    places = sorted({*range(min(inner.start, count)), *range(max(inner.stop, 0), count)})
    starts = ((place, place * slide.stride - slide.low) for place in places)
    return [Edge(place, max(-at, 0), max(at + slide.size - size, 0)) for place, at in starts]


class Frame(NamedTuple):
    """The rows that a device works on, if it has a tile of the `units` of `factor`.

    Unit i covers `span` rows from `origin + i * stride` on.
    """

    factor: int
    units: int
    stride: int = 1
    span: int = 1
    origin: int = 0
    dilation: int = 1
    """Those rows count holes too: only one in so many exists."""
    window: tuple[int, int] = (1, 1)
    """If what exists are places of a window: its stride and its span, which give the rows."""
    is_optional: bool = False
    """Where the factor is not split, the op deals with this dimension itself."""

    def extent(self, devices: int) -> int:
        """Of one device's units, with the holes."""
        return (ceil_div(self.units, devices) - 1) * self.stride + self.span

    def origins(self, devices: int) -> list[int]:
        step = ceil_div(self.units, devices) * self.stride
        return [self.origin + device * step for device in range(devices)]

    @lru_cache(maxsize=256)  # noqa: B019  A frame is a small value.
    def needs(self, devices: int) -> Needs:
        tile, (stride, span) = ceil_div(self.units, devices), self.window

        def covered(origin: int, units: int) -> range:
            first = ceil_div(origin, self.dilation)
            last = (origin + (units - 1) * self.stride + self.span - 1) // self.dilation
            exists = units > 0 and first <= last
            return range(first * stride, last * stride + span if exists else first * stride)

        origins = self.origins(devices)
        wanted = [covered(at, min(tile, self.units - k * tile)) for k, at in enumerate(origins)]
        length = max(span, *(len(covered(at, tile)) for at in origins))
        return Needs(tuple(rows.start for rows in wanted), length, tuple(wanted))
