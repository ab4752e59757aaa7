"""`pack` and `unpack` as a pad, a reshape and a transpose, and `tensor.gather` as a lookup."""

from collections.abc import Mapping, Sequence

from xdsl.dialects import tensor
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, i64
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from mesh_dialect.dialects.packing import Packing, packing_of, padding_of
from mesh_dialect.dialects.properties import constant_number, ints
from mesh_dialect.ir.types import element_of, shape_of, tensor_type, to_sentinels
from mesh_dialect.passes.expand.builder import Expander, expansion
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import dynamic_part, static_part


class _Tiling:
    """In the tiled form, each dimension of the plain tensor is followed by its tile, if any."""

    def __init__(self, b: Expander, packing: Packing, packed: SSAValue) -> None:
        order, tiles = packing
        self.groups: list[list[int]] = []
        """The tiled form's dimensions, for each of the plain tensor."""
        for d in range(len(order)):
            first = sum(map(len, self.groups))
            self.groups.append([first, first + 1] if d in tiles else [first])
        self.places = [*(self.groups[d][0] for d in order), *(self.groups[d][1] for d in tiles)]
        """The tiled form's dimension, for each of the packed tensor."""
        self.sources = sorted(range(len(self.places)), key=self.places.__getitem__)
        """The inverse of `places`."""
        known = {
            place: tile if isinstance(tile, int) else constant_number(tile)
            for place, tile in enumerate(tiles.values(), len(order))
        }
        sizes = b.sizes(packed, {place: tile for place, tile in known.items() if tile})
        self.packed_sizes = sizes
        self.sizes = [sizes[d] for d in self.sources]
        self.padded_sizes = [
            b.times(self.sizes[group[0]], self.sizes[group[1]] if group[1:] else 1)
            for group in self.groups
        ]
        self.reassociation = ArrayAttr(
            ArrayAttr(IntegerAttr(d, i64) for d in group) for group in self.groups
        )


def _sized(b: Expander, value: SSAValue, sizes: Sequence[Index]) -> SSAValue:
    return b.cast(value, tensor_type(static_part(sizes), element_of(value)))


def _transposed(b: Expander, value: SSAValue, order: Sequence[int]) -> SSAValue:
    if list(order) == sorted(order):
        return value
    rank = len(order)
    loops = tuple(AffineExpr.dimension(order.index(d)) for d in range(rank))
    sizes = [b.size(value, d) for d in order]
    return b.generated(sizes, element_of(value), [(value, AffineMap(rank, 0, loops))], lambda x: x)


def _padded(b: Expander, value: SSAValue, sizes: Mapping[int, Index], fill: SSAValue) -> SSAValue:
    own = b.sizes(value)
    highs = [b.minus(sizes[d], size) if d in sizes else 0 for d, size in enumerate(own)]
    if all(high == 0 for high in highs):
        return value
    body = Block(arg_types=[INDEX] * len(own))
    with b.inside(body):
        b.add(tensor.YieldOp(fill))
    shape = static_part([sizes.get(d, size) for d, size in enumerate(own)])
    type_ = tensor_type(shape, element_of(value))
    static = to_sentinels(static_part(highs))
    lows = [0] * len(own)
    return b.value(tensor.PadOp(value, [], dynamic_part(highs), Region(body), lows, static, type_))


@expansion
def pack(b: Expander, op: Operation, value: SSAValue, dest: SSAValue, *_: SSAValue) -> SSAValue:
    packing = packing_of(op)
    tiling = _Tiling(b, packing, dest)
    if (fill := padding_of(op)) is not None:
        value = _padded(b, value, {d: tiling.padded_sizes[d] for d in packing.tiles}, fill)
    value = _sized(b, value, tiling.padded_sizes)
    if packing.tiles:
        shape = static_part(tiling.sizes)
        type_ = tensor_type(shape, element_of(value))
        dynamic = dynamic_part(tiling.sizes)
        value = b.value(
            tensor.ExpandShapeOp(value, dynamic, tiling.reassociation, to_sentinels(shape), type_)
        )
    return b.cast(_transposed(b, value, tiling.places), dest.type)


@expansion
def unpack(b: Expander, op: Operation, value: SSAValue, dest: SSAValue, *_: SSAValue) -> SSAValue:
    packing = packing_of(op)
    tiling = _Tiling(b, packing, value)
    value = _transposed(b, _sized(b, value, tiling.packed_sizes), tiling.sources)
    if packing.tiles:
        value = b.value(
            tensor.CollapseShapeOp.create(
                operands=[value],
                result_types=[tensor_type(static_part(tiling.padded_sizes), element_of(value))],
                properties={"reassociation": tiling.reassociation},
            )
        )
    return b.cast(b.slice(value, {d: (0, b.size(dest, d)) for d in packing.tiles}), dest.type)


@expansion
def gather(b: Expander, op: Operation, source: SSAValue, indices: SSAValue) -> SSAValue:
    gathered = ints(op, "gather_dims")
    batch = len(shape_of(indices)) - 1
    rank = len(shape_of(op.results[0]))
    dimensions = range(len(shape_of(source)))
    keeps_all = rank == batch + len(dimensions)
    kept = [d for d in dimensions if keeps_all or d not in gathered]
    sizes = [b.size(indices, d) for d in range(batch)]
    sizes += [1 if d in gathered else b.size(source, d) for d in kept]
    leading = tuple(map(AffineExpr.dimension, range(batch)))
    maps = [AffineMap(rank, 0, (*leading, AffineExpr.constant(i))) for i in range(len(gathered))]

    def look_up(*entries: SSAValue) -> SSAValue:
        rows = dict(zip(gathered, map(b.index_cast, entries), strict=True))
        place = [rows.get(d) or b.loop_index(batch + kept.index(d)) for d in dimensions]
        return b.element(source, place)

    listed = b.signless(indices)
    result = b.generated(sizes, element_of(source), [(listed, map_) for map_ in maps], look_up)
    return b.like_result(result, op.results[0])
