"""From an op on tiles to the op on the whole tensors that they are cut from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineExpr, AffineMap

from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured, terms
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, with_shape
from mesh_dialect.passes.tiled_loops.traced_tiles import Filler, Tile
from mesh_dialect.passes.tiled_loops.trip_tables import (
    Box,
    NotTiled,
    Table,
    Window,
    expect,
    only_value,
)
from mesh_dialect.rules.linalg.body import combiner
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape


class Nest(NamedTuple):
    """How an op indexes its operands, and then its results."""

    maps: list[tuple[AffineExpr, ...] | None]
    """None for an operand that every trip needs whole."""
    result_maps: list[tuple[AffineExpr, ...]]
    loops: int
    reductions: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()
    """The operands that only give a shape."""


def nest_of(op: Operation) -> Nest | None:
    if op.name in STRUCTURED_OPS:
        view = structured(op)
        listed = [map_.results for map_ in view.maps]
        reductions = tuple(n for n, kind in enumerate(view.iterators) if kind == "reduction")
        candidates = view.body.args[: len(view.inputs)] if reductions else view.body.args
        unread = tuple(argument.index for argument in candidates if not argument.uses)
        own = [map_ if is_tensor(v) else None for map_, v in zip(listed, op.operands, strict=True)]
        return Nest(own, listed[len(view.inputs) :], len(view.iterators), reductions, unread)
    shape = shape_of(op.results[0])
    identity = AffineMap.identity(len(shape)).results
    if op.name == "linalg.softmax":
        return Nest([identity] * 2, [identity], len(shape), (integer(op, "dimension"),), (1,))
    if not isinstance(described := describe(op), Elementwise) or op.regions:
        return None
    maps: list[tuple[AffineExpr, ...] | None] = [None] * len(op.operands)
    for number, operand in enumerate(op.operands[: described.arity]):
        if sizes := shape_of(operand):
            expect(len(sizes) == len(shape))
            maps[number] = tuple(
                AffineExpr.constant(0) if size == 1 != full else index
                for size, full, index in zip(sizes, shape, identity, strict=True)
            )
    return Nest(maps, [identity] * len(op.results), len(shape))


def without_lanes(op: Operation, nest: Nest, outputs: Sequence[Tile]) -> Nest:
    """An op that accumulates in lanes reduces along the loops that index those."""
    carries = [tile.part.carry for tile in outputs if tile.part and tile.part.lanes]
    if not carries:
        return nest
    expect(op.name in STRUCTURED_OPS and len(outputs) == 1)
    joining = combiner(structured(op), 0, [0])
    expect(joining is not None and joining.name == carries[0].combiner)
    (indices,) = nest.result_maps
    if len(indices) == len(outputs[0].box):
        return nest
    expect(op.name == "linalg.generic")
    kept = tuple(index for d, index in enumerate(indices) if d not in carries[0].lanes)
    reductions = tuple(n for n in range(nest.loops) if AffineDimExpr(n) not in kept)
    return nest._replace(maps=[*nest.maps[:-1], kept], result_maps=[kept], reductions=reductions)


def points_of(nest: Nest, tiles: Sequence[Tile | None]) -> Box:
    """The points of the whole op that each trip visits, counted from the first of all."""
    windows: dict[int, Window] = {}
    # A tensor of one value may be one tile large, and then says nothing about the position.
    order = sorted(
        (number for number, tile in enumerate(tiles) if tile),
        key=lambda n: n in nest.unread or tiles[n].filler is not None,  # pyright: ignore
    )
    for number in order:
        for index, window in zip(nest.maps[number], tiles[number].box, strict=True):  # pyright: ignore
            if isinstance(index, AffineDimExpr):
                known = windows.setdefault(index.position, window)
                expect((known.size == window.size).all())
    expect(len(windows) == nest.loops)
    return tuple(Window(start - start.min(), size) for _, (start, size) in sorted(windows.items()))


def extent_of(window: Window) -> int:
    extent = int(np.where(window.size > 0, window.start + window.size, 0).max())
    expect(extent > 0)
    return extent


def _reach(index: AffineExpr, window: Window, points: Box) -> tuple[Table, int]:
    """Along one dimension of an operand: where each trip starts, and how much all need."""
    if steps := terms(index):
        start = sum(points[loop].start * step for loop, step in steps.items())
        last = sum((extent_of(points[loop]) - 1) * step for loop, step in steps.items())
        return np.asarray(start), last + 1
    size = only_value(window.size)
    if size is None or not all(points[loop].is_fixed for loop in index.used_dims()):
        raise NotTiled
    return np.array(0), size


def whole_operand(
    build: TensorBuilder, tile: Tile, indices: Sequence[AffineExpr], points: Box, is_read: bool
) -> SSAValue:
    reaches = [_reach(*pair, points) for pair in zip(indices, tile.box, strict=True)]
    shape = static_shape(tile.whole)
    windows = {}
    for d, (start, size) in enumerate(reaches):
        offset = only_value(tile.box[d].start - start)
        if offset is None or not 0 <= offset <= shape[d] - size:
            sizes = [size for _, size in reaches]
            if not is_read:
                return build.empty(sizes, element_of(tile.whole))
            if tile.filler is None:
                raise NotTiled
            return tile.filler(sizes)
        # A strided window may leave the last rows unread.
        if offset or len(terms(indices[d])) < 2:
            windows[d] = offset, size
    return build.slice(tile.whole, windows)


def result_box(indices: Sequence[AffineExpr], points: Box) -> Box:
    single = Window(np.array(0), np.array(1))
    expect(all(isinstance(i, AffineDimExpr) or i == AffineConstantExpr(0) for i in indices))
    loops = [i.position for i in indices if isinstance(i, AffineDimExpr)]
    expect(len(set(loops)) == len(loops))
    return tuple(points[i.position] if isinstance(i, AffineDimExpr) else single for i in indices)


def whole_op(op: Operation, nest: Nest, operands: Sequence[SSAValue], points: Box) -> Operation:
    """A copy of `op` on `operands`, not yet in any block."""
    shapes = [tuple(map(extent_of, result_box(own, points))) for own in nest.result_maps]
    if op.name in STRUCTURED_OPS:
        expect([*map(shape_of, operands[-len(shapes) :])] == shapes)
    new = type(op).create(
        operands=operands,
        result_types=[with_shape(*pair) for pair in zip(op.result_types, shapes, strict=True)],
        properties=dict(op.properties),
        attributes=dict(op.attributes),
        regions=[region.clone() for region in op.regions],
    )
    if op.name == "linalg.generic" and len(shapes[0]) != len(shape_of(op.results[0])):
        maps = structured(op).maps[:-1]
        own = AffineMap(nest.loops, 0, nest.result_maps[0])
        kinds = (
            IteratorType.REDUCTION if loop in nest.reductions else IteratorType.PARALLEL
            for loop in range(nest.loops)
        )
        new.properties["indexing_maps"] = ArrayAttr(map(AffineMapAttr, (*maps, own)))
        new.properties["iterator_types"] = ArrayAttr(map(IteratorTypeAttr, kinds))
    return new


def whole_pad(
    build: TensorBuilder, tile: Tile, lows: Sequence[Table], highs: Sequence[Table], fill: SSAValue
) -> Tile:
    """A padded tile is a tile of the padded tensor, if only those at the edges get padding."""
    windows = {}
    box = []
    edges = []
    for d, ((start, size), low, high) in enumerate(zip(tile.box, lows, highs, strict=True)):
        stop = start + size
        expect((size > 0).all() and (low >= 0).all() and (high >= 0).all())
        expect(((low == 0) | (start == start.min())).all())
        expect(((high == 0) | (stop == stop.max())).all())
        windows[d] = int(start.min()), int(stop.max() - start.min())
        edges.append((int(low.max()), int(high.max())))
        padded_start = start - start.min() + low.max() - low
        box.append(Window(np.asarray(padded_start), np.asarray(low + size + high)))
    source = build.slice(tile.whole, windows)
    body = Block(arg_types=[INDEX] * len(box))
    with build.inside(body):
        build.add(tensor.YieldOp(fill))
    shape = tuple(size + sum(own) for size, own in zip(static_shape(source), edges, strict=True))
    before, after = zip(*edges, strict=True)
    type_ = with_shape(source.type, shape)
    padded = build.value(tensor.PadOp(source, [], [], Region(body), before, after, type_))  # pyright: ignore
    return Tile(padded, tuple(box))


def empty_filler(build: TensorBuilder, like: SSAValue) -> Filler:
    return lambda sizes: build.empty(sizes, element_of(like))


def fill_filler(build: TensorBuilder, fill: Operation) -> Filler:
    """Repeats a `linalg.fill` whose scalar is defined outside of the loops."""

    def filler(sizes: Sequence[int]) -> SSAValue:
        output = build.empty(sizes, element_of(fill.results[0]))
        new = type(fill).create(
            operands=[fill.operands[0], output],
            result_types=[output.type],
            properties=dict(fill.properties),
            regions=[region.clone() for region in fill.regions],
        )
        return build.value(new)

    return filler
