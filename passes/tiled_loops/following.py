"""Follows each tensor through a nest of loops, and builds the ops on whole tensors on the way.

Offsets and sizes are evaluated for all trips, so nothing depends on how they are written. The
trips must fill each result, and visit each point of a reduction, exactly once.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.analysis.dead_code import is_removable
from mesh_dialect.dialects.definitions import terminator_of
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS
from mesh_dialect.dialects.properties import constant_number, ints
from mesh_dialect.dialects.shortcuts import ops_of
from mesh_dialect.dialects.slices import mixed, pad_lists, slice_lists
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.passes.tiled_loops import whole_ops
from mesh_dialect.passes.tiled_loops.body_indices import rebase_indices
from mesh_dialect.passes.tiled_loops.nests import inner_loop, merge_of
from mesh_dialect.passes.tiled_loops.tiling_marks import WAS_PARALLEL, Level, write_levels
from mesh_dialect.passes.tiled_loops.traced_tiles import (
    Carry,
    Filler,
    Part,
    Tile,
    Unfinished,
    Written,
    from_origin,
    same_parts,
    within,
)
from mesh_dialect.passes.tiled_loops.trip_tables import (
    Box,
    Indices,
    NotTiled,
    Table,
    Window,
    bounds_of,
    covered,
    expect,
    in_each_run,
    only_value,
    same_boxes,
    step_at,
)
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape


class Tracer:
    def __init__(self, root: scf.ForOp, uses_lanes: bool) -> None:
        self._root = root
        self._uses_lanes = uses_lanes
        self.build = TensorBuilder(Block())
        self.build.location = root.location
        self._indices = Indices(self._size_of)
        self._known: dict[SSAValue, Tile | Written] = {}
        self._hoisted: dict[SSAValue, SSAValue] = {}
        self._is_parallel: dict[int, bool] = {}
        """Of the loop at each depth."""
        self.computed: list[Operation] = []
        """The ops on whole tensors, fills aside."""

    def _is_inside(self, value: SSAValue) -> bool:
        return value.owner is not self._root and self._root.is_ancestor(value.owner)

    def _size_of(self, value: SSAValue, dimension: int) -> Table:
        shape = shape_of(value)
        expect(0 <= dimension < len(shape))
        if shape[dimension] is not None:
            return np.array(shape[dimension])
        known = self._lookup(value)
        box = known.box if isinstance(known, Tile) else known.before.box
        expect(len(box) == len(shape))
        return box[dimension].size

    def _invariant(self, value: SSAValue) -> SSAValue:
        """`value` ahead of the nest, if it is the same in every trip."""
        if not self._is_inside(value):
            return value
        if value not in self._hoisted:
            op = value.owner
            if not isinstance(op, Operation) or isinstance(op, scf.ForOp) or not is_removable(op):
                raise NotTiled
            used = dict.fromkeys(operand for inner in op.walk() for operand in inner.operands)
            outside = {v: self._invariant(v) for v in used if not op.is_ancestor(v.owner)}
            copy = op.clone(outside)
            self.build.block.add_op(copy)
            self._hoisted.update(zip(op.results, copy.results, strict=True))
        return self._hoisted[value]

    def _captured(self, value: SSAValue) -> SSAValue | Table:
        if value.type == INDEX and (self._is_inside(value) or constant_number(value) is not None):
            return self._indices.of(value)
        return self._invariant(value)

    def _lookup(self, value: SSAValue) -> Tile | Written:
        if value not in self._known:
            whole = self._invariant(value)
            expect(is_tensor(whole) and None not in shape_of(whole))
            box = from_origin([np.array(size) for size in shape_of(whole)])
            self._known[value] = Tile(whole, box, self.filler_of(whole))
        return self._known[value]

    def filler_of(self, whole: SSAValue) -> Filler | None:
        op = whole.owner
        if isinstance(op, Operation) and op.name == "tensor.empty":
            return whole_ops.empty_filler(self.build, whole)
        if isinstance(op, Operation) and op.name == "linalg.fill":
            return whole_ops.fill_filler(self.build, op)
        if (number := constant_number(whole)) is not None:
            return lambda sizes: self.build.full(
                sizes, self.build.scalar(number, element_of(whole))
            )
        return None

    def tile(self, value: SSAValue) -> Tile:
        known = self._lookup(value)
        if isinstance(known, Tile):
            return known
        expect(same_parts(known.before, known.place))
        return known.tile

    def _read(self, value: SSAValue) -> Tile:
        tile = self.tile(value)
        expect(tile.unfinished is None)
        if tile.part:
            tile.part.carry.reads.append(tile.part)
        return tile

    def _visit(self, op: Operation, depth: int) -> None:
        if op.results and op.results[0] in self._known:
            return  # It merges lanes, and was read with its loop.
        self.build.location = op.location
        result = op.results[0] if op.results else None
        if isinstance(op, scf.ForOp):
            self.visit_nest(op, depth)
        elif result is None or not is_tensor(result):
            expect(is_removable(op))
        elif op.name == "tensor.extract_slice":
            self._known[result] = self._extract(op)
        elif op.name == "tensor.insert_slice":
            self._known[result] = self._insert(op)
        elif op.name == "tensor.pad":
            self._known[result] = self._pad(op)
        elif op.name == "scf.if":
            self._visit_branch(op, depth)
        elif op.name == "tensor.cast":
            self._known[result] = self._lookup(op.operands[0])
        elif op.name == "tensor.empty":
            sizes = [self._indices.of(size) for size in mixed(shape_of(result), op.operands)]
            filler = whole_ops.empty_filler(self.build, result)
            whole = filler([max(int(size.max()), 1) for size in sizes])
            self._known[result] = Tile(whole, from_origin(sizes), filler)
        elif (nest := whole_ops.nest_of(op)) is not None:
            self._compute(op, nest)
        else:
            self._invariant(result)

    def _visit_branch(self, op: Operation, depth: int) -> None:
        """A tiled pad has one for tiles that lie in the padding. All trips must go one way."""
        condition = only_value(self._indices.of(op.operands[0]))
        expect(condition is not None)
        *ops, end = ops_of(op.regions[0 if condition else 1].block)
        for inner in ops:
            self._visit(inner, depth)
        self._known.update(zip(op.results, map(self._lookup, end.operands), strict=True))

    def _pad(self, op: Operation) -> Tile:
        source = self._read(op.operands[0])
        expect(len(source.box) == len(shape_of(op.operands[0])) > 0)
        lows, highs = ([*map(self._indices.of, own)] for own in pad_lists(op, op.operands[1:]))
        fill = self._invariant(terminator_of(op.regions[0]).operands[0])
        return whole_ops.whole_pad(self.build, source, lows, highs, fill)

    def _slice_of(self, op: Operation, whole: SSAValue, piece: SSAValue) -> tuple[Box, Box]:
        """The box that a slice names, and apart from that its lanes."""
        offsets, sizes, strides = slice_lists(op, [v for v in op.operands if not is_tensor(v)])
        expect(all(only_value(self._indices.of(stride)) == 1 for stride in strides))
        box = [Window(*map(self._indices.of, pair)) for pair in zip(offsets, sizes, strict=True)]
        known = self._lookup(whole)
        part = known.part if isinstance(known, Tile) else known.before
        if part is None or not part.lanes:
            expect(len(shape_of(piece)) == len(box))
            return tuple(box), ()
        lanes = part.carry.lanes
        kept = [d for d in range(len(box)) if d not in lanes]
        expect(len(kept) == len(part.box))
        if len(shape_of(piece)) != len(box):
            static = ints(op, "static_sizes")
            expect(len(shape_of(piece)) == len(kept) and all(static[d] == 1 for d in lanes))
        return tuple(box[d] for d in kept), tuple(box[d] for d in lanes)

    def _extract(self, op: Operation) -> Tile:
        source = self._lookup(op.operands[0])
        box, lanes = self._slice_of(op, op.operands[0], op.results[0])
        if isinstance(source, Written):
            expect(same_parts(source.before.at(box, lanes), source.place))
            return source.tile
        if source.unfinished:
            expect(same_boxes(box, from_origin([window.size for window in source.box])))
            return source
        part = source.part and source.part.at(box, lanes)
        return replace(source, box=within(source.box, box), part=part)

    def _insert(self, op: Operation) -> Tile | Written:
        piece = self._lookup(op.operands[0])
        target = self._lookup(op.operands[1])
        box, lanes = self._slice_of(op, op.operands[1], op.operands[0])
        before = target.part if isinstance(target, Tile) else target.before
        if before is None:
            assert isinstance(target, Tile)
            expect(same_boxes(box, from_origin([window.size for window in target.box])))
            return piece
        place = before.at(box, lanes)
        if isinstance(piece, Written):
            expect(isinstance(target, Tile) and same_parts(piece.before, place))
            return piece._replace(before=before)
        expect(isinstance(target, Tile) or same_parts(target.place, place))
        return Written(before, place, piece)

    def _compute(self, op: Operation, nest: whole_ops.Nest) -> None:
        tiles: list[Tile | None] = [None] * len(op.operands)
        for number, operand in enumerate(op.operands):
            if nest.maps[number] is not None:
                tiles[number] = self.tile(operand) if number in nest.unread else self._read(operand)
        is_structured = op.name in STRUCTURED_OPS
        outputs = [tile for tile in tiles[-len(op.results) :] if tile and is_structured]
        nest = whole_ops.without_lanes(op, nest, outputs)
        has_lanes = any(tile.part and tile.part.lanes for tile in outputs)
        inputs = tiles[: len(tiles) - len(outputs)]
        expect(not any(tile and tile.part and tile.part.lanes for tile in inputs))
        points = whole_ops.points_of(nest, tiles)
        operands = [
            whole_ops.whole_operand(self.build, tile, indices, points, n not in nest.unread)
            if tile and indices is not None
            else self._invariant(op.operands[n])
            for n, (tile, indices) in enumerate(zip(tiles, nest.maps, strict=True))
        ]
        new = self.build.add(whole_ops.whole_op(op, nest, operands, points))
        if new.regions:
            rebase_indices(new, points, self._captured)
        filler = self.filler_of(new.results[0])
        if filler is None:
            self.computed.append(new)
            if is_structured and (levels := self._levels(points)):
                write_levels(new, levels)
        is_finished = not has_lanes and all(points[loop].is_fixed for loop in nest.reductions)
        if not is_finished:
            # The results may depend on each other, so one nest must accumulate them all.
            loops = {tile.part and tile.part.carry.loop for tile in outputs}
            expect(len(loops) == 1 and None not in loops)
        for number, result in enumerate(op.results):
            box = whole_ops.result_box(nest.result_maps[number], points)
            share = None
            if not is_finished:
                share = Unfinished(points, nest.reductions, outputs[number].part)
            self._known[result] = Tile(new.results[number], box, filler, unfinished=share)

    def _levels(self, points: Box) -> list[Level]:
        """The loops around an op that walk its `points`, the outermost first."""
        return [
            Level(loop, step, is_parallel)
            for depth, is_parallel in self._is_parallel.items()
            for loop, window in enumerate(points)
            if (step := step_at(window.start, depth)) > 0
        ]

    def visit_nest(self, loop: scf.ForOp, depth: int) -> None:
        expect(loop.results)
        merge = merge_of(loop) if self._uses_lanes else None
        firsts = [self.tile(value) for value in (merge.operands[1:] if merge else loop.iter_args)]
        parts = []
        for first in firsts:
            expect(first.unfinished is None and not (first.part and first.part.lanes))
            parts.append(Part(Carry(loop), from_origin([window.size for window in first.box])))
        if merge:
            lanes = ints(merge, "dimensions")
            carry = Carry(loop, lanes, ops_of(merge.regions[0].block)[0].name)
            sizes = [self._size_of(loop.iter_args[0], d) for d in lanes]
            parts = [Part(carry, parts[0].box, from_origin(sizes))]

        trips = []
        innermost = loop
        while True:
            block = innermost.body.block
            bounds = innermost.operands[:3]
            self._is_parallel[depth + len(trips)] = WAS_PARALLEL in innermost.attributes
            trips.append(self._indices.enter(block.args[0], bounds, depth + len(trips)))
            for argument, first, part in zip(block.args[1:], firsts, parts, strict=True):
                self._known[argument] = replace(first, part=part)
            inner = inner_loop(innermost)
            for op in ops_of(block)[:-1]:
                if op is not inner:
                    self._visit(op, depth + len(trips))
            if inner is None:
                break
            innermost = inner

        self.build.location = loop.location
        returned = terminator_of(innermost.body).operands
        written = []
        for value, part in zip(returned, parts, strict=True):
            known = self._lookup(value)
            if isinstance(known, Tile):
                known = Written(part, part, known)
            expect(same_parts(known.before, part))
            if known.tile.part:
                known.tile.part.carry.reads.append(known.tile.part)
            written.append(known)
        for result, first, own in zip((merge or loop).results, firsts, written, strict=True):
            self._known[result] = self._finish(first, own, trips, is_outermost=depth == 0)

    def _finish(
        self, first: Tile, written: Written, trips: Sequence[Table], is_outermost: bool
    ) -> Tile:
        """What a nest makes of a carried tensor that starts as `first`."""
        carried, place, tile = written
        reads = carried.carry.reads
        # So each trip reads only what no trip before it has written, or else a running total.
        expect(all(same_parts(read, place) for read in reads))
        if reads and first.part:
            first.part.carry.reads.append(first.part)
        unfinished = tile.unfinished
        if unfinished is None:
            expect(not carried.lanes)
            filled = covered(place.box, trips)
        else:
            expect(len(reads) == 1 and unfinished.accumulator is reads[0])
            points = covered(unfinished.points, trips)
            filled = bounds_of(place.box, trips)
            unfinished = Unfinished(points, unfinished.reductions, first.part)
            if all(points[loop].is_fixed for loop in unfinished.reductions):
                unfinished = None

        shifts = [
            in_each_run(np.asarray(own.start - at.start), trips)
            for own, at in zip(tile.box, place.box, strict=True)
        ]
        known = [shift for shift in shifts if shift is not None]
        is_full = same_boxes(filled, carried.box)
        if len(known) < len(shifts):
            if not is_full or tile.filler is None:
                raise NotTiled
            return Tile(tile.filler(static_shape(first.whole)), first.box, tile.filler)
        box = tuple(
            Window(shift + start, size) for shift, (start, size) in zip(known, filled, strict=True)
        )
        result = Tile(tile.whole, box, tile.filler, unfinished=unfinished)
        if is_full:
            return result
        # A peeled loop fills a part of its result.
        expect(is_outermost)
        starts = {d: int(window.start) for d, window in enumerate(filled)}
        merged = self.build.insert(self.whole_of(result), self.whole_of(first), starts)
        return Tile(merged, carried.box)

    def whole_of(self, tile: Tile) -> SSAValue:
        """Of a tile outside of all loops."""
        expect(tile.unfinished is None)
        windows = {d: (int(start), int(size)) for d, (start, size) in enumerate(tile.box)}
        return self.build.slice(tile.whole, windows)
