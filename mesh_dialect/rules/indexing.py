"""gather and scatter. Factor d is the table's dimension d; the indices' factors follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, product

from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from mesh_dialect.descriptions.base import Dimensions, plain
from mesh_dialect.descriptions.movement import Gather, Scatter
from mesh_dialect.dialects.stablehlo.dimensions import BATCHED_ROWS, GatherDimensionNumbers, others
from mesh_dialect.ir.types import element_of, is_dynamic, shape_of, with_shape
from mesh_dialect.rules.chains import lone_rule
from mesh_dialect.rules.layers import layers_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.scalars import Index, lookup_kind
from mesh_dialect.rules.reductions import UNKNOWN_COMBINER, body_kinds
from mesh_dialect.rules.registry import Constants, rule_of
from mesh_dialect.rules.rule import MOVES_DATA, UNKNOWN_SIZE, Mask, NoRule, Rule, linear_in
from mesh_dialect.sharding.reduction import Reduction


@dataclass
class _Access:
    """How a table, its indices and the rows that they address line up."""

    numbers: GatherDimensionNumbers
    table: Dimensions
    indices: Dimensions
    rows: Dimensions
    looked_up: list[int]
    """The table's dimensions from which an index picks one position."""
    per_index: list[int]
    """The factors that count indices, and that the table does not have."""
    windows: dict[int, int]
    """Those of `looked_up` at whose position several rows start, and how many."""

    @staticmethod
    def of(
        numbers: GatherDimensionNumbers,
        table: SSAValue,
        indices: SSAValue,
        rows: SSAValue,
        splits_rows: bool = True,
        splits_windows: bool = False,
    ) -> "_Access":
        shape, row_shape = shape_of(table), shape_of(rows)
        rank = len(shape)
        window = dict(zip(numbers.offset_dims, numbers.window_dims(rank), strict=True))
        sizes = {d: row_shape[place] for place, d in window.items()}
        indexed = numbers.start_index_map
        full = [d for d, size in sizes.items() if size == shape[d] and d not in indexed]
        looked_up = [d for d in indexed if sizes.get(d, 1) == 1 and shape[d] and splits_rows]
        windows = {
            d: n
            for d in indexed
            if splits_windows and 1 < (n := sizes.get(d) or 1) < (shape[d] or 0)
        }
        looked_up += windows
        batching = dict(
            zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )
        fresh = count(rank)
        own = [
            None if d == numbers.index_vector_dim else batching[d] if d in batching else next(fresh)
            for d in range(len(shape_of(indices)))
        ]
        counted = iter(factor for factor in own if factor is not None)
        row_factors = (
            (window[d] if window[d] in full else None) if d in window else next(counted)
            for d in range(len(row_shape))
        )
        split = {*full, *looked_up, *batching.values()}
        table_factors = plain(d if d in split else None for d in range(rank))
        per_index = [factor for factor in own if factor is not None and factor >= rank]
        return _Access(
            numbers, table_factors, plain(own), plain(row_factors), looked_up, per_index, windows
        )

    def first_rows(self, local: LocalOp) -> dict[int, Index]:
        """Where the tile starts along each split dimension that is looked up."""
        tile = shape_of(local.operands[0])
        return {d: local.offset(d, tile[d] or 0) for d in self.looked_up if local.shares[d]}

    def moved(
        self,
        local: LocalOp,
        indices: SSAValue,
        move: Callable[[Index, int], Index],
        element: Attribute,
    ) -> SSAValue:
        """`indices`, with `move(index, d)` for those that pick a row of a split dimension d."""
        build, indexed = local.build, self.numbers.start_index_map

        def compute(index: SSAValue) -> SSAValue:
            result = old = build.index_cast(index)
            for d in filter(local.shares.__getitem__, self.looked_up):
                new = build.index(move(old, d))
                if len(indexed) > 1:
                    entry = build.loop_index(self.numbers.index_vector_dim)
                    new = build.select(build.compare("eq", entry, indexed.index(d)), new, result)
                result = new
            return build.index_cast(result, element)

        return build.map([indices], compute, element)

    def index_map(self, d: int) -> AffineMap:
        """From an element of the rows to the index that picks its place along dimension d."""
        numbers, rank = self.numbers, len(self.rows)
        entries = list(map(AffineExpr.dimension, others(rank, numbers.offset_dims)))
        if len(entries) < len(self.indices):
            entry = AffineExpr.constant(numbers.start_index_map.index(d))
            entries.insert(numbers.index_vector_dim, entry)
        return AffineMap(rank, 0, tuple(entries))


_VALID_INDICES = (Mask(1, Reduction.SUM, reduced_only=False),)
"""Zeros in the padding of the indices, for an op that fails on one out of range."""


def _is_identity(op: Operation, description: Gather, constants: Constants) -> bool:
    """Whether the indices are known to list all rows in order."""
    if description.numbers != BATCHED_ROWS or op.operands[0].type != op.results[0].type:
        return False
    known, rows = constants.of(op.operands[1]), range(shape_of(op.operands[0])[1] or 0)
    return known is not None and all(row == list(rows) for row in known.tolist())


@rule_of(Gather, takes_constants=True)
def gather(op: Operation, description: Gather, constants: Constants) -> Rule | NoRule:
    """In a table split by rows, a masked local lookup gives a selection."""
    if description.clamps and is_dynamic(op.operands[:1]):
        return NoRule(UNKNOWN_SIZE)
    if rule := lone_rule(op, layers_of(op, constants), constants):
        return rule
    if _is_identity(op, description, constants):
        in_order = Rule((plain(range(3)), plain(range(2))), (plain(range(3)),))
        return replace(in_order, linear=MOVES_DATA, localize=lambda local: local.operands[:1])
    access = _Access.of(description.numbers, op.operands[0], op.operands[1], op.results[0])
    shape, element = shape_of(op.operands[0]), element_of(op.results[0])
    kind = lookup_kind(element)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, tile = local.build, shape_of(local.operands[0])
        sizes = tuple(a and b and min(a, b) for a, b in zip(description.sizes, tile, strict=True))
        first_rows = access.first_rows(local)
        # Padding is in no order. Clamping keeps the order of numbers, but not that of tuples.
        clamps_tuples = first_rows and len(description.numbers.start_index_map) > 1
        keeps_order = not (clamps_tuples or local.padded_rows(1, reduced_only=False))
        own = replace(description, sizes=sizes, is_sorted=description.is_sorted and keeps_order)
        if not first_rows:
            return local.encoded(own)
        indices, neutral = build.signless(local.operands[1]), build.neutral(kind, element)

        def local_row(index: Index, d: int) -> Index:
            return build.minus(build.clamp(index, 0, (shape[d] or 0) - 1), first_rows[d])

        def nearest_row(index: Index, d: int) -> Index:
            return build.clamp(local_row(index, d), 0, (tile[d] or 0) - 1)

        def keep_own(value: SSAValue, *picked: SSAValue) -> SSAValue:
            held = [
                build.compare("ult", local_row(build.index_cast(index), d), tile[d] or 0)
                for index, d in zip(picked, first_rows, strict=True)
            ]
            return build.select(build.all_of(held), value, neutral)

        local.operands[1] = access.moved(local, indices, nearest_row, element_of(indices))
        (rows,) = local.encoded(own)
        maps = dict(enumerate(map(access.index_map, first_rows), 1))
        return [build.map([rows, *[indices] * len(maps)], keep_own, own_maps=maps)]

    rule = Rule(
        (access.table, access.indices),
        (access.rows,),
        sizes=tuple(enumerate(shape)),
        reduced=frozenset(access.looked_up),
        kinds=(kind,),
        linear=MOVES_DATA,
        masks=() if description.clamps else _VALID_INDICES,
        in_blocks=frozenset(access.looked_up),
        static_hook=True,
        localize=localize,
    )
    return rule.bare_because("it reads several rows at a time there, or their number is `?`", 0)


@rule_of(Scatter, takes_constants=True)
def scatter(op: Operation, description: Scatter, constants: Constants) -> Rule | NoRule:
    """Each device updates its own rows. Split updates give a partial value, if they combine."""
    if is_dynamic(op.operands):
        return NoRule(UNKNOWN_SIZE)
    if rule := lone_rule(op, layers_of(op, constants), constants):
        return rule
    tables, body = len(op.results), description.combiner
    values = op.operands[0], op.operands[tables], op.operands[-1]
    # A device can ignore the others' rows only if the op drops what is out of range.
    access = _Access.of(description.numbers, *values, description.drops, description.drops)
    same_types = len({element_of(value) for value in (values[0], values[2], op.results[0])}) == 1
    kinds = body_kinds(body) if body is not None and tables == 1 and same_types else []

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, shape = local.build, shape_of(op.operands[0])
        # A window that lies partly in the tile would be dropped, so margins take its other rows.
        margins = {d: rows - 1 for d, rows in access.windows.items() if local.shares[d]}
        tile = {d: (rows, local.result_shape[d] or 0) for d, rows in margins.items()}
        if first_rows := access.first_rows(local):

            def local_row(index: Index, d: int) -> Index:
                row = build.plus(build.minus(index, first_rows[d]), margins.get(d, 0))
                if d not in margins:
                    return row
                fits = build.compare("ult", index, (shape[d] or 0) - margins[d])
                return build.select(fits, build.index(row), build.index(-1))

            indices = build.signless(local.operands[tables])
            local.operands[tables] = access.moved(local, indices, local_row, i64)
        for i, (d, rows) in product(range(tables), margins.items()):
            zero = build.scalar(0, element_of(local.operands[i]))
            local.operands[i] = build.pad(local.operands[i], d, rows, rows, zero)
            local.result_types[i] = with_shape(local.result_types[i], shape_of(local.operands[i]))
        # A shift keeps both promises. Padding does not, nor does the -1 of a dropped window.
        is_shifted = not (margins or local.padded_rows(tables, reduced_only=False))
        own = description if is_shifted else replace(description, is_sorted=False, is_unique=False)
        results = local.encoded(own) if any(local.shares) else local.clone()
        return [build.slice(result, tile) for result in results]

    rule = Rule(
        (access.table,) * tables + (access.indices,) + (access.rows,) * tables,
        (access.table,) * tables,
        sizes=tuple(enumerate(shape_of(op.operands[0]))),
        reduced=frozenset(access.per_index if kinds else ()),
        kinds=tuple(kinds),
        accumulators=((0, 0),) if kinds else (),
        partly_updated=0,
        linear=(linear_in(kinds[0], 0, 2),) if kinds else (),
        masks=(*(Mask(2, kind) for kind in kinds), *(() if description.drops else _VALID_INDICES)),
        in_blocks=frozenset(access.looked_up),
        static_hook=True,
        localize=localize,
    )
    if not kinds and body is not None and len(body.ops) > 1:
        rule = rule.whole_because(UNKNOWN_COMBINER, access.per_index)
    cause = "it writes only a part of it, or may not skip the rows of other devices"
    return rule.bare_because(cause, *range(tables))
