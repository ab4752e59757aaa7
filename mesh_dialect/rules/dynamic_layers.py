"""The layers of ops with `?` dimensions, along which their rows are lags."""

from xdsl.ir import Operation

from mesh_dialect.descriptions.arithmetic import LoopNest
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import Concat, Pad, Slice, Update
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.types import shape_of
from mesh_dialect.rules.layers import Layer, Layers, has_plain_fill, is_positional, rows_read
from mesh_dialect.rules.rows import NoChain, Run, spaced
from mesh_dialect.rules.size_sums import Lag, SizeSums, Sum, may_spread

_Copied = tuple[Sum | None, Sum | None, Sum | None]
"""The result's first row, the number of rows, and the operand's first row."""


def _run(copied: _Copied, result: Sum, operand: Sum) -> Run | Lag:
    start, count, source = copied
    if start is None or count is None or source is None:
        raise NoChain
    for first, size in ((start, result), (source, operand)):
        # If the rows could not fit were all unknown sizes equal, then they are not equal.
        if min(first.if_all_are_equal, (size - first - count).if_all_are_equal) < (0, 0):
            raise NoChain
    if any(number.terms for number in (start, count, source, result, operand)):
        is_whole = start == source == Sum() and count == result == operand
        return Lag(start, count, source - start, is_whole)
    return Run(spaced(start.constant, count.constant), spaced(source.constant, count.constant))


class _Reader:
    def __init__(self, op: Operation, sums: SizeSums) -> None:
        self.op = op
        self.sums = sums
        self.rank = len(shape_of(op.results[0]))
        self.sizes = [sums.dimension(op.results[0], d) for d in range(self.rank)]

    def sizes_of(self, operand: int) -> list[Sum]:
        value = self.op.operands[operand]
        if len(shape_of(value)) != self.rank:
            raise NoChain
        return [self.sums.dimension(value, d) for d in range(self.rank)]

    def layer(self, operand: int, copied: list[_Copied]) -> Layer:
        return Layer(operand, tuple(map(_run, copied, self.sizes, self.sizes_of(operand))))

    def placed(self, operand: int, starts: list[Sum | None]) -> Layer:
        """All of an operand, at those rows of the result."""
        sizes = self.sizes_of(operand)
        return self.layer(operand, [(*own, Sum()) for own in zip(starts, sizes, strict=True)])

    def pointwise(self, operand: int, offsets: list[int | None]) -> Layer:
        """Without an offset, the operand has the result's size."""
        runs = []
        for offset, size, own in zip(offsets, self.sizes, self.sizes_of(operand), strict=True):
            if offset is not None:
                runs.append(_run((Sum(), size, Sum(offset)), size, own))
                continue
            gap = size - own
            is_alike = gap.is_of_dimensions and gap.if_all_are_equal == (0, 0)
            if gap != Sum() and (not is_alike or may_spread(self.op)):
                raise NoChain
            runs.append(_run((Sum(), size, Sum()), size, size))
        return Layer(operand, tuple(runs))

    def starts(self, moved: Slice | Update) -> list[Sum | None]:
        if moved.clamps or len(moved.kept) != len(moved.ranges):
            raise NoChain
        if any(rows.stride != 1 for rows in moved.ranges):
            raise NoChain
        return [self.sums.number(self.op, rows.start) for rows in moved.ranges]

    def nest(self, loops: LoopNest) -> Layers:
        nest = loops.nest
        is_parallel = nest.iterators == ("parallel",) * self.rank
        if not is_parallel or not nest.maps[-1].results or is_positional(nest.body) is not False:
            raise NoChain
        layers = []
        for operand, map_ in enumerate(nest.maps):
            if not map_.results:
                continue
            if len(map_.results) != self.rank or map_.num_symbols:
                raise NoChain
            offsets: list[int | None] = []
            for d, index in enumerate(map_.results):
                rows = rows_read(index, d, [2] * self.rank)
                if rows is None or rows.step != 1 or (rows.start and operand == len(nest.inputs)):
                    raise NoChain
                offsets.append(rows.start or None)
            layers.append(self.pointwise(operand, offsets))
        return Layers(layers, is_pointwise=True)

    def read(self) -> Layers | None:
        op = self.op
        origin: list[Sum | None] = [Sum()] * self.rank
        if op.name in ("tensor.empty", "tensor.splat"):
            return Layers([], is_pointwise=True)
        description = describe(op)
        match description if description and description.encode else None:
            case Elementwise() as scalar if scalar.function.nonzero is None:
                shapes = enumerate(map(shape_of, op.operands[: scalar.arity]))
                data = [i for i, shape in shapes if set(shape) - {1}]
                layers = [self.pointwise(i, [None] * self.rank) for i in data]
                return Layers(layers, is_pointwise=True) if layers else None
            case LoopNest() as loops:
                return self.nest(loops)
            case Slice() as cut:
                copied = zip(origin, self.sizes, self.starts(cut), strict=True)
                return Layers([self.layer(0, list(copied))])
            case Update() as update:
                piece = self.placed(update.piece, self.starts(update))
                return Layers([self.placed(update.into, origin), piece])
            case Pad() as pad if has_plain_fill(pad) and not any(m.interior for m in pad.margins):
                lows = [self.sums.number(op, margin.low) for margin in pad.margins]
                return Layers([self.placed(0, lows)], fill=pad.fill)
            case Concat(dimension=d):
                layers = []
                start = Sum()
                for i in range(len(op.operands)):
                    layers.append(self.placed(i, [*origin[:d], start, *origin[d + 1 :]]))
                    start += self.sizes_of(i)[d]
                return Layers(layers)
        return None


def dynamic_layers_of(op: Operation, sums: SizeSums) -> Layers | None:
    """None unless the op moves rows as a block, and garbage in an operand does no harm."""
    if len(op.results) != 1 or not shape_of(op.results[0]):
        return None
    if any(0 in shape_of(value) for value in (*op.operands, *op.results)):
        return None
    try:
        return _Reader(op, sums).read()
    except NoChain:
        return None
