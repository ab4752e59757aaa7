"""`chlo.ragged_dot`: dropless mixtures of experts, and their gradients."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.linalg import ops as linalg
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap

from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.stablehlo.ragged import GROUP, einsum_of
from mesh_dialect.ir.types import element_of, is_dynamic
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import UNKNOWN_SIZE, NoRule, Rule
from mesh_dialect.sharding.reduction import Reduction


def _bounds(
    local: LocalOp, first_group: Index, groups: int, first_row: Index, rows: int
) -> SSAValue:
    """Where in this device's rows each of its groups starts, and where the last one ends."""
    b, sizes = local.build, local.build.signless(local.operands[2])
    element = element_of(sizes)
    zero, body = b.scalar(0, element), Block(arg_types=[element] * 2)
    with b.inside(body):
        is_before = b.compare("ult", b.loop_index(1), b.plus(b.loop_index(0), first_group))
        counted = b.select(is_before, body.args[0], zero)
        b.add(linalg.YieldOp(b.value(arith.AddiOp(body.args[1], counted))))
    maps = [AffineMap.from_callable(lambda i, j: (j,)), AffineMap.from_callable(lambda i, j: (i,))]
    starts = b.generic([sizes], [b.full([groups + 1], zero)], maps, ["parallel", "reduction"], body)

    def within_tile(start: SSAValue) -> SSAValue:
        return b.index_cast(b.clamp(b.minus(b.index_cast(start), first_row), 0, rows), element)

    return b.map(starts.results, within_tile)


@rule_of("chlo.ragged_dot")
def ragged_dot(op: Operation) -> Rule | NoRule:
    """Splits the rows, the groups and the other dimensions. Split experts give a partial sum."""
    if is_dynamic((*op.operands, *op.results)):
        return NoRule(UNKNOWN_SIZE)
    *terms, ragged = einsum_of(op)
    group = 1 + max(terms[0] + terms[1])
    lhs, rhs, result = ([group if f == GROUP else f for f in term] for term in terms)
    *leading, count = static_shape(op.operands[2])
    # Sizes that differ from one batch to the next would have to be split with it.
    whole = frozenset((*lhs, group) if leading else ())

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        b, rows = local.build, static_shape(local.operands[0])[ragged]
        if not local.axes_of((ragged, group)):
            return local.clone()
        groups = count // (b.mesh.group_size(local.shares[group]) or 1)
        bounds = _bounds(
            local, local.offset(group, groups), groups, local.offset(ragged, rows), rows
        )
        ends, starts = (b.slice(bounds, {0: (first, groups)}) for first in (1, 0))
        sizes = b.map([ends, starts], lambda end, start: b.value(arith.SubiOp(end, start)))
        local.operands[2] = b.convert(sizes, element_of(local.operands[2]))
        if not local.shares[group]:
            return local.clone()
        # The op takes its first group to start at row 0.
        first, last = (b.index_cast(b.element(bounds, [i])) for i in (0, groups))

        def moved(value: SSAValue, d: int, low: int, start: Index) -> SSAValue:
            padded = b.pad(value, d, low, rows - low, b.scalar(0, element_of(value)))
            return b.slice(padded, {d: (start, rows)})

        for i, term in enumerate((lhs, rhs)):
            if ragged in term:
                local.operands[i] = moved(local.operands[i], term.index(ragged), 0, first)
        (product,) = local.clone()
        if ragged not in result:
            return [product]
        d, zero = result.index(ragged), b.scalar(0, element_of(product))
        product = moved(product, d, rows, b.minus(rows, first))
        return [
            b.map([product], lambda x: b.select(b.compare("ult", b.loop_index(d), last), x, zero))
        ]

    reduced = frozenset(lhs + rhs) - set(result)
    return Rule(
        (plain(lhs), plain(rhs)),
        (plain(result),),
        whole=whole,
        reduced=reduced - whole,
        kinds=(Reduction.SUM,),
        in_blocks=frozenset((ragged, group)),
        even=reduced | {ragged, group},
        heavy=True,
        static_hook=True,
        localize=localize,
    ).whole_because("its groups differ from one batch to the next", whole)
