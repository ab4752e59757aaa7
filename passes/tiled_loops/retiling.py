"""Puts a device's share of an op back into the loops that tiled the whole op.

Tiling a linalg op never changes what it computes, so this holds however the op was split.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import callees_first
from mesh_dialect.dialects.forall import ForallOp, InParallelOp, ParallelInsertSliceOp
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured, terms
from mesh_dialect.dialects.properties import integer
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.tiled_loops.tiling_marks import HAS_TILING, OWN_TRIPS, Level, pop_levels
from mesh_dialect.rules.local.scalars import INDEX, Index
from mesh_dialect.rules.local.tensors import TensorBuilder, index_list


class _Share(NamedTuple):
    """Of the op's work, within some of the loops."""

    operands: Sequence[SSAValue]
    starts: Mapping[int, Index]
    sizes: Mapping[int, Index]
    """Like `starts`, along each loop of the op."""


def retile(entry: FuncOp) -> None:
    for function in callees_first(entry):
        function.attributes.pop(HAS_TILING, None)
        for op in all_ops(function):
            levels = pop_levels(op)
            if levels and op.name in STRUCTURED_OPS and op.results:
                _Tiler(op).replace(levels)


class _Tiler:
    def __init__(self, op: Operation) -> None:
        self._op = op
        nest = structured(op)
        self._maps = nest.maps
        self._first_output = len(nest.inputs)
        self._build = TensorBuilder(Block())
        self._build.location = op.location

    def replace(self, levels: Sequence[Level]) -> None:
        op = self._op
        if any(None in shape_of(operand) for operand in op.operands):
            return
        extents = {
            index.position: size or 0
            for operand, map_ in zip(op.operands, self._maps, strict=True)
            for index, size in zip(map_.results, shape_of(operand), strict=True)
            if isinstance(index, AffineDimExpr)
        }
        levels = [
            level._replace(is_parallel=level.is_parallel and self._is_parallel(level.loop))
            for level in levels
            if level.step < extents.get(level.loop, 0) and self._may_walk(level.loop, extents)
        ]
        if not levels:
            return
        results = self._emit(levels, _Share(op.operands, dict.fromkeys(extents, 0), extents))
        outermost = self._build.block.last_op
        assert outermost is not None
        outermost.attributes[OWN_TRIPS] = UnitAttr()
        Rewriter.inline_block(self._build.block, InsertPoint.before(op))
        Rewriter.replace_op(op, [], results)

    def _may_walk(self, loop: int, extents: Mapping[int, int]) -> bool:
        """Whether a range of that loop reads a range of each operand."""
        indices = (i for map_ in self._maps for i in map_.results if loop in i.used_dims())
        return all(terms(index) and terms(index).keys() <= extents.keys() for index in indices)

    def _is_parallel(self, loop: int) -> bool:
        """Whether trips along that loop write apart."""
        return all(AffineDimExpr(loop) in map_.results for map_ in self._maps[self._first_output :])

    def _emit(self, levels: Sequence[Level], share: _Share) -> Sequence[SSAValue]:
        if not levels:
            return self._compute(share)
        build = self._build
        own = _one_loop(levels)
        inputs = share.operands[: self._first_output]
        outputs = share.operands[self._first_output :]
        body = Block(arg_types=[*[INDEX] * len(own), *(output.type for output in outputs)])
        offsets = {level.loop: counter for level, counter in zip(own, body.args, strict=False)}
        carried = body.args[len(own) :]
        with build.inside(body):
            starts = dict(share.starts)
            sizes = dict(share.sizes)
            for loop, step, _ in own:
                starts[loop] = build.plus(starts[loop], offsets[loop])
                sizes[loop] = self._tile_size(step, sizes[loop], offsets[loop])
            windows = [self._windows(map_, offsets, sizes) for map_ in self._maps]
            tiles = list(map(build.slice, (*inputs, *carried), windows))
            results = self._emit(levels[len(own) :], _Share(tiles, starts, sizes))
            updated = list(map(self._put_back, results, carried, tiles[len(inputs) :]))
            build.add(_in_parallel(updated) if own[0].is_parallel else scf.YieldOp(*updated))
        stops = [share.sizes[level.loop] for level in own]
        steps = [level.step for level in own]
        if own[0].is_parallel:
            return build.add(_forall(stops, steps, outputs, body)).results
        lower, upper, step = map(build.index, (0, *stops, *steps))
        return build.add(scf.ForOp(lower, upper, step, outputs, body)).results

    def _put_back(self, result: SSAValue, carried: SSAValue, tile: SSAValue) -> SSAValue:
        """Bufferization works in place only if both slices have the very same indices."""
        if tile is carried:
            return result
        assert isinstance(tile, OpResult)
        return self._build.put_back(result, carried, tile.op)

    def _tile_size(self, step: int, extent: Index, offset: SSAValue) -> Index:
        if isinstance(extent, int) and extent % step == 0:
            return step
        build = self._build
        return build.value(
            arith.MinSIOp(build.index(build.minus(extent, offset)), build.index(step))
        )

    def _windows(
        self, map_: AffineMap, offsets: Mapping[int, SSAValue], sizes: Mapping[int, Index]
    ) -> dict[int, tuple[Index, Index]]:
        """The start and the size of an operand's tile, along the dimensions that `offsets` walk."""
        build = self._build
        windows = {}
        for d, index in enumerate(map_.results):
            if index.used_dims().isdisjoint(offsets):
                continue
            if isinstance(index, AffineDimExpr):
                windows[d] = offsets[index.position], sizes[index.position]
                continue
            start: Index = 0
            size: Index = 1
            for loop, stride in terms(index).items():
                start = build.plus(start, build.times(offsets.get(loop, 0), stride))
                size = build.plus(size, build.times(build.minus(sizes[loop], 1), stride))
            windows[d] = start, size
        return windows

    def _compute(self, share: _Share) -> Sequence[SSAValue]:
        op = self._op
        copy = type(op).create(
            operands=share.operands,
            result_types=[output.type for output in share.operands[self._first_output :]],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
            regions=[region.clone() for region in op.regions],
        )
        for index in [inner for inner in copy.walk() if inner.name == "linalg.index"]:
            build = TensorBuilder(Block())
            build.location = index.location
            loop = integer(index, "dim")
            whole = build.index(build.plus(build.loop_index(loop), share.starts.get(loop, 0)))
            Rewriter.inline_block(build.block, InsertPoint.before(index))
            Rewriter.replace_op(index, [], [whole])
        return self._build.add(copy).results


def _one_loop(levels: Sequence[Level]) -> list[Level]:
    """The first levels. An `scf.forall` has a counter for each of several."""
    own = [levels[0]]
    for level in takewhile(lambda each: each.is_parallel and own[0].is_parallel, levels[1:]):
        if any(level.loop == outer.loop for outer in own):
            break
        own.append(level)
    return own


def _in_parallel(updated: Sequence[SSAValue]) -> Operation:
    """Takes the place of the `tensor.insert_slice` ops that give `updated`."""
    block = Block()
    for value in updated:
        op = value.owner
        assert isinstance(op, Operation)
        block.add_op(ParallelInsertSliceOp.create(operands=op.operands, properties=op.properties))
        Rewriter.erase_op(op)
    return InParallelOp.create(regions=[Region(block)])


def _forall(
    stops: Sequence[Index], steps: Sequence[int], outputs: Sequence[SSAValue], body: Block
) -> Operation:
    return ForallOp.build(
        operands=[[], [stop for stop in stops if isinstance(stop, SSAValue)], [], outputs],
        result_types=[[output.type for output in outputs]],
        properties={
            "staticLowerBound": index_list([0] * len(stops)),
            "staticUpperBound": index_list(stops),
            "staticStep": index_list(steps),
        },
        regions=[Region(body)],
    )
