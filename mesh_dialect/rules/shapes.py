"""Ops that change a tensor's shape and keep its rows together: no device needs another's."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod
from typing import Any

from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import Dimensions, plain
from mesh_dialect.descriptions.movement import Broadcast, Reshape, Tile, Transpose
from mesh_dialect.ir.types import known_product, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import MOVES_DATA, UNKNOWN_SIZE, NoRule, Rule
from mesh_dialect.sharding.mesh import Shape


def _copying(operand: Dimensions, result: Dimensions, **fields: Any) -> Rule:
    return Rule((operand,), (result,), linear=MOVES_DATA, repeats=0, **fields)


@rule_of(Transpose)
def transpose(op: Operation, description: Transpose) -> Rule:
    """Keeps any sharding."""
    return _copying(plain(range(len(description.order))), plain(description.order))


@rule_of(Broadcast)
def broadcast(op: Operation, description: Broadcast) -> Rule:
    """Splits on any dimension of the result."""
    new = shape_of(op.results[0])
    sizes = dict(zip(description.places, shape_of(op.operands[0]), strict=True))
    # Such a `?` may be 1 and spread, or be the result's size.
    undecided = [d for d, size in sizes.items() if size is None and new[d] is not None]
    rule = _copying(
        plain(None if size == 1 != new[d] else d for d, size in sizes.items()),
        plain(range(len(new))),
        whole=frozenset(undecided),
        static_hook=True,
        localize=lambda local: local.encoded(description),
    )
    return rule.whole_because(UNKNOWN_SIZE, undecided)


@rule_of(Tile)
def tile(op: Operation, description: Tile) -> Rule | NoRule:
    """Splits a dimension that it broadcasts, or each of the copies alike."""
    multiples = [n if isinstance(n, int) else 0 for n in description.multiples]
    if min(multiples, default=1) < 1:
        return NoRule("its multiples are no positive constants")
    shape, rank = shape_of(op.operands[0]), len(multiples)
    spread = [d for d in range(rank) if shape[d] == 1 < multiples[d] and shape_of(op.results[0])[d]]

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        counts = [local.result_shape[d] or 0 if d in spread else n for d, n in enumerate(multiples)]
        return local.encoded(replace(description, multiples=tuple(counts)))

    return _copying(
        plain(None if d in spread else d for d in range(rank)),
        tuple((d,) if d in spread or n == 1 else (rank + d, d) for d, n in enumerate(multiples)),
        sizes=tuple(enumerate(multiples, rank)),
        whole=frozenset(range(rank, 2 * rank)),
        static_hook=True,
        localize=localize,
    )


def _shared_factors(*shapes: Shape) -> Rule:
    """Both shapes become products of the factors that they share; the rest stays whole."""
    sides: list[list[list[int]]] = [[[] for _ in shape] for shape in shapes]
    sizes: list[int | None] = []
    whole: set[int] = set()

    def add(size: int | None, *places: tuple[int, int]) -> None:
        for side, d in places:
            sides[side][d].append(len(sizes))
        if len(places) == 1:
            whole.add(len(sizes))
        sizes.append(size)

    # A `?` is written as 0 here. Like an empty tensor, it leaves nothing to share,
    # unless it is the leading dimension on both sides.
    pending = [[(d, size or 0) for d, size in enumerate(s) if size != 1][::-1] for s in shapes]
    leading = all(shape[:1] == (None,) and None not in shape[1:] for shape in shapes)
    fewer, more = sorted(map(known_product, shapes))
    if leading and fewer and more % fewer == 0:
        add(None, (0, pending[0].pop()[0]), (1, pending[1].pop()[0]))
        if more > fewer:  # The side with less behind its `?` has the rest in it.
            pending[known_product(shapes[1]) == fewer].append((0, more // fewer))
    if any(size == 0 for side in pending for _, size in side):
        pending = [[], []]
    taken = [1, 1]
    while pending[0] or pending[1]:
        common = gcd(pending[0][-1][1], pending[1][-1][1]) if taken[0] == taken[1] else 1
        if common > 1:
            ends = [side.pop() for side in pending]
            add(common, *((side, d) for side, (d, _) in enumerate(ends)))
            for side, (d, size) in zip(pending, ends, strict=True):
                side += [(d, size // common)] if size > common else []
        else:  # Nothing is shared until both sides end a dimension at once.
            behind = int(taken[1] < taken[0])
            d, size = pending[behind].pop()
            add(size, (behind, d))
            taken[behind] *= size
    operand, result = (tuple(map(tuple, side)) for side in sides)
    return _copying(operand, result, sizes=tuple(enumerate(sizes)), whole=frozenset(whole))


def _regrouping(op: Operation, description: Reshape, groups: Sequence[Sequence[int]]) -> Rule:
    """The op says which dimensions join or part, so their sizes may be unknown."""
    sizes = description.sizes
    shape = shape_of(op.operands[0] if sizes is None else op.results[0])
    joined = tuple(tuple(d for d in group if shape[d] != 1 or len(group) == 1) for group in groups)
    apart = plain(d if any(d in group for group in joined) else None for d in range(len(shape)))
    if sizes is None:
        return _copying(apart, joined)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        own = local.result_sizes([local.index(size) for size in sizes])
        return local.encoded(replace(description, sizes=tuple(map(local.number, own))))

    return _copying(joined, apart, localize=localize)


@rule_of(Reshape)
def reshape(op: Operation, description: Reshape) -> Rule | NoRule:
    """A split survives where it can, on parts of an axis or behind an unsplit factor."""
    if description.groups is not None:
        return _regrouping(op, description, description.groups)
    old, new, written = shape_of(op.operands[0]), shape_of(op.results[0]), description.sizes or ()
    if any(
        size is None and isinstance(n, int) and n >= 0
        for size, n in zip(new, written, strict=False)
    ):
        return NoRule(UNKNOWN_SIZE)  # The local type would not say what to write there.
    rule = _shared_factors(old, new)
    if None in old + new:
        rule = rule.bare_because(UNKNOWN_SIZE, 0)
    unshared = (d for d, own in enumerate(rule.operands[0]) if own and rule.whole.issuperset(own))
    rule = rule.with_gaps("no dimension of its result begins with those rows", 0, unshared)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        if old[:1] == (None,) == local.result_shape[:1] and local.shares[0]:
            rows = prod(size for f, size in rule.sizes if size and f in rule.operands[0][0])
            local.build.require_multiple(local.build.size(local.operands[0], 0), rows)
        pairs = zip(written, local.result_shape, strict=True)
        sizes = tuple(n if size is None else size for n, size in pairs)
        return local.encoded(replace(description, sizes=sizes))

    return replace(rule, static_hook=True, localize=localize)
