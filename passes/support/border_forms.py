"""Two forms of a border that would end a chain become plain movements, which do not.

One is a lookup in linalg that lists all rows and a few more. The other is a padded tensor that is
reshaped and then moved again: its pieces are reshaped instead, ahead of the padding.
"""

from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from itertools import cycle, product
from math import prod
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.dead_code import erase_behind
from mesh_dialect.descriptions.arithmetic import LoopNest, Window
from mesh_dialect.descriptions.base import FromOperand
from mesh_dialect.descriptions.movement import Movement, Reshape
from mesh_dialect.descriptions.registry import describe, kind_of, scalar_function
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.dialects.shortcuts import all_ops, users_of
from mesh_dialect.ir.manual import add_manual_axes, manual_axes
from mesh_dialect.ir.types import element_of, is_dynamic, shape_of, with_shape
from mesh_dialect.rules.borders import border_layers, runs_of
from mesh_dialect.rules.chains import uniform
from mesh_dialect.rules.layers import Layers, layers_of
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape
from mesh_dialect.rules.registry import has_users_rule
from mesh_dialect.rules.resizing import on_one_device, resized
from mesh_dialect.rules.rows import NoChain, Run, spaced
from mesh_dialect.rules.views import Views
from mesh_dialect.runtime.constants import Evaluator

_MOST_OPS = 40
_MOST_ROWS = 16

_Piece = tuple[SSAValue, tuple[Run, ...]]


def _rows(build: TensorBuilder, source: SSAValue, runs: tuple[Run, ...]) -> SSAValue:
    windows = {
        d: (min(run.source[0], run.source[-1]), len(run.source)) for d, run in enumerate(runs)
    }
    value = build.slice(source, windows, {d: abs(run.source.step) for d, run in enumerate(runs)})
    for d, run in enumerate(runs):
        if run.repeats:
            value = build.repeat(value, d, len(run.rows))
    for d, run in enumerate(runs):
        if run.source.step < 0:
            value = build.reverse(value, d)
    return value


def _stacked(build: TensorBuilder, pieces: list[_Piece], under: SSAValue) -> SSAValue:
    """Joined, or else inserted with the largest first. Only a piece of all rows may be covered."""
    shape = static_shape(under)
    cut = {d for _, runs in pieces for d, run in enumerate(runs) if len(run.rows) < shape[d]}
    for d in cut if len(cut) == 1 else ():
        parts = (piece for piece in pieces if len(piece[1][d].rows) < shape[d])
        in_order = sorted(parts, key=lambda piece: piece[1][d].rows.start)
        rows = [runs[d].rows for _, runs in in_order]
        ends = [0, *(own.start + len(own) for own in rows)]
        if [*(own.start for own in rows), shape[d]] == ends and all(own.step == 1 for own in rows):
            return build.concat([_rows(build, *piece) for piece in in_order], d)
    for source, runs in sorted(pieces, key=lambda piece: -prod(len(run.rows) for run in piece[1])):
        piece = _rows(build, source, runs)
        starts = {d: run.rows.start for d, run in enumerate(runs)}
        steps = {d: run.rows.step for d, run in enumerate(runs)}
        under = piece if piece.type == under.type else build.insert(piece, under, starts, steps)
    return under


def _replace(op: Operation, build: TensorBuilder, value: SSAValue) -> None:
    made = [result for new in build.block.ops for result in new.results]
    for new in build.block.ops:
        new.location = op.location
        add_manual_axes(new, manual_axes(op))
    Rewriter.inline_block(build.block, InsertPoint.before(op))
    op.results[0].replace_all_uses_with(value)
    erase_behind([*op.results, *made])


def _slice_lookup(op: Operation, constants: Evaluator) -> bool:
    end = op.regions[0].block.last_op
    lookup = end.operands[0].owner if end is not None and len(op.results) == 1 else None
    if not isinstance(lookup, Operation) or lookup.name != "tensor.extract":
        return False
    table, *indices = lookup.operands
    old, new = shape_of(table), shape_of(op.results[0])
    if len(old) != len(new) or old == new or is_dynamic([table, *op.results]):
        return False
    sizes = list(zip(static_shape(table), static_shape(op.results[0]), strict=True))
    loops = describe(op)
    if not isinstance(loops, LoopNest) or not all(n <= m < 2 * n for n, m in sizes):
        return False
    if not op.is_ancestor(lookup) or op.is_ancestor(table.owner):
        return False
    from mesh_dialect.rules.linalg.body import rows_along

    runs = []
    for d, (index, (size, _)) in enumerate(zip(indices, sizes, strict=True)):
        rows = [0] if size == 1 else rows_along(loops, index, d, constants)
        if rows is None or (own := runs_of(rows, size)) is None:
            return False
        runs.append(own)
    build = TensorBuilder(Block())
    blank = build.empty(static_shape(op.results[0]), element_of(table))
    _replace(op, build, _stacked(build, [(table, own) for own in product(*runs)], blank))
    return True


class _Regrouping(NamedTuple):
    """A reshape. Rows may move along the first dimension of each group that it joins or parts."""

    old: list[int]
    new: list[int]
    firsts: Mapping[int, tuple[int, Fraction]]
    """For such a dimension: the new one, and how many of its rows stand for one of the old."""

    @staticmethod
    def of(old: list[int], new: list[int]) -> "_Regrouping":
        starts = [{prod(own[:d]): d for d, n in enumerate(own) if n > 1} for own in (old, new)]
        pairs = ((d, starts[1][ahead]) for ahead, d in starts[0].items() if ahead in starts[1])
        return _Regrouping(old, new, {d: (e, Fraction(new[e], old[d])) for d, e in pairs})

    def _scaled(self, d: int, rows: int) -> int:
        if d not in self.firsts or (scaled := rows * self.firsts[d][1]).denominator != 1:
            raise NoChain
        return int(scaled)

    def shape(self, old: list[int]) -> list[int]:
        new = list(self.new)
        for d, size in enumerate(old):
            if size != self.old[d]:
                size = self._scaled(d, size)
                new[self.firsts[d][0]] = size
        return new

    def _runs(self, d: int, run: Run) -> list[Run]:
        """Where a row becomes several, only those in order stay together."""
        if self._scaled(d, len(run.rows)) == len(run.rows):
            return [run]
        parts = [run]
        if run.repeats or run.rows.step != 1 or run.source.step != 1:
            if len(run.rows) > _MOST_ROWS:
                raise NoChain
            pairs = zip(run.rows, cycle(run.source))
            parts = [Run(spaced(row, 1), spaced(source, 1)) for row, source in pairs]

        def scaled(rows: range) -> range:
            return spaced(self._scaled(d, rows.start), self._scaled(d, len(rows)))

        return [Run(scaled(part.rows), scaled(part.source)) for part in parts]

    def layers(self, runs: tuple[Run, ...], source: list[int]) -> Iterable[tuple[Run, ...]]:
        new = [[Run.of(size)] for size in self.shape(source)]
        for d, run in enumerate(runs):
            if run != Run.of(self.old[d]) or source[d] != self.old[d]:
                own = self._runs(d, run)
                new[self.firsts[d][0]] = own
        return product(*new)


class _Hoister:
    """Builds the movements behind a reshape once more, on reshaped pieces."""

    def __init__(self, reshape: Operation, regrouping: _Regrouping, constants: Evaluator) -> None:
        self.reshape = on_one_device(reshape)
        self.regrouping = regrouping
        self.constants = constants
        self.build = self.reshape.build
        self.views = Views()
        self.made: dict[SSAValue, SSAValue] = {}
        self.sources: list[list[int]] = []
        """The shapes of the tensors that are now reshaped."""

    def _layers(self, op: Operation, shape: list[int]) -> Layers | None:
        if has_users_rule(op) or is_dynamic([*op.operands, *op.results]):
            return None
        layers = layers_of(op, self.constants) or border_layers(op, self.constants)
        if layers is None or layers.combiner is not None:
            return None
        if layers.is_pointwise and layers.layers:
            is_padded = shape == self.regrouping.old and op.results[0].has_one_use()
            if not (is_padded and scalar_function(op) and len(layers.layers) == len(op.operands)):
                return None
        return self.views.of(op, layers)

    def _fill(self, op: Operation, fill: object) -> SSAValue:
        if isinstance(fill, Block) and fill.last_op is not None:
            fill = constant_number(fill.last_op.operands[0])
        elif isinstance(fill, FromOperand):
            value = op.operands[fill.operand]
            return self.build.element(value, [0] * len(shape_of(value)))
        if fill is None:
            raise NoChain
        return self.build.scalar(fill, element_of(op.results[0]))

    def reshaped(self, value: SSAValue, shape: list[int]) -> SSAValue:
        """`value` has `shape` in the rank of the reshape's operand."""
        if value not in self.made:
            self.made[value] = self._reshaped(value, shape)
        if len(self.made) > _MOST_OPS:
            raise NoChain
        return self.made[value]

    def _reshaped(self, value: SSAValue, shape: list[int]) -> SSAValue:
        build = self.build
        new = self.regrouping.shape(shape)
        if not isinstance(value, OpResult) or not (layers := self._layers(value.op, shape)):
            self.sources.append(shape)
            operands = [build.reshape(value, shape), *self.reshape.operands[1:]]
            local = self.reshape.on(operands, tuple(new))
            local.result_types = [with_shape(value.type, tuple(new))]
            return resized(local, self.constants)[0]
        op = value.op
        if not layers.layers:
            return uniform(build, op, op.operands, new)
        pieces = []
        for operand, runs, seen in layers.layers:
            source = [size or 0 for size in seen or shape_of(op.operands[operand])]
            own = tuple(run for run in runs if isinstance(run, Run))
            piece = self.reshaped(op.operands[operand], source)
            pieces += ((piece, each) for each in self.regrouping.layers(own, source))
        if layers.is_pointwise:
            operands = [piece for piece, _ in pieces]
            types = [with_shape(value.type, tuple(new))]
            return build.value(
                op.create(operands=operands, result_types=types, properties=op.properties)
            )
        if layers.fill is None:
            return _stacked(build, pieces, build.empty(new, element_of(value)))
        return _stacked(build, pieces, build.full(new, self._fill(op, layers.fill)))


def _hoist_reshape(op: Operation, constants: Evaluator) -> bool:
    source = op.operands[0]
    maker = source.owner
    if not isinstance(maker, Operation) or is_dynamic([source, *op.results]):
        return False
    old, new = static_shape(source), static_shape(op.results[0])
    if 0 in old or [n for n in old if n > 1] == [n for n in new if n > 1]:
        return False
    if not (isinstance(describe(maker), Movement) or scalar_function(maker)):
        return False
    if not any(isinstance(describe(user), Movement | Window) for user in users_of(op)):
        return False
    if (reshape := describe(op)) is None or reshape.encode is None:
        return False
    hoister = _Hoister(op, _Regrouping.of(old, new), constants)
    try:
        value = hoister.reshaped(source, old)
        largest = max(map(prod, hoister.sources), default=0)
        if not largest < prod(old) < 2 * largest:
            raise NoChain
    except NoChain:
        hoister.build.block.drop_all_references()
        return False
    _replace(op, hoister.build, value)
    return True


def open_borders_to_chains(functions: Collection[FuncOp]) -> bool:
    """Returns whether any was rewritten."""
    constants = Evaluator()
    changed = False
    for op in [op for function in functions for op in all_ops(function)]:
        if kind_of(op) is Reshape and op.parent and not has_users_rule(op):
            changed |= _hoist_reshape(op, constants)
        elif op.name == "linalg.generic" and op.parent and not has_users_rule(op):
            changed |= _slice_lookup(op, constants)
    return changed
