"""Contractions and reductions."""

from collections.abc import Sequence

from xdsl.ir import BlockArgument, Operation, Region, SSAValue

from mesh_dialect.dialects.elements import byte_size, is_boolean
from mesh_dialect.dialects.properties import data_of, ints
from mesh_dialect.ir.types import element_of, is_dynamic, shape_of
from mesh_dialect.rules import common
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.tensors import index_list, static_shape
from mesh_dialect.rules.registry import register_rule
from mesh_dialect.rules.rule import Factors, Mask, Rule, Statistic, linear_in, plain
from mesh_dialect.rules.stablehlo.common import body_kinds
from mesh_dialect.sharding.reduction import Reduction


def contraction(
    op: Operation,
    tensors: Sequence[Sequence[Factors]],
    reduced: Sequence[int],
) -> Rule:
    lhs, rhs, result = map(tuple, tensors)
    if is_boolean(element_of(op.results[0])):
        reduced = ()
    return Rule(
        (lhs, rhs),
        (result,),
        reduced=frozenset(reduced),
        kinds=(Reduction.SUM,),
        linear=common.contraction_linearity(op),
        masks=common.CONTRACTION_MASKS,
        heavy=True,
    )


@register_rule("stablehlo.dot_general", "stablehlo.dot")
def dot(op: Operation) -> Rule:
    """Splits batch and free dimensions; a split of a contracted one gives a partial sum."""
    left, right = (len(shape_of(operand)) for operand in op.operands)
    batch, contracted = {}, {0: left - 1}
    if op.name == "stablehlo.dot_general":
        numbers = data_of(op, "dot_dimension_numbers")
        batch = dict(
            zip(numbers.rhs_batching_dimensions, numbers.lhs_batching_dimensions, strict=True)
        )
        contracted = dict(
            zip(numbers.rhs_contracting_dimensions, numbers.lhs_contracting_dimensions, strict=True)
        )
    shared = batch | contracted
    rhs = [shared.get(d, left + d) for d in range(right)]
    free = [f for f in (*range(left), *rhs) if f not in shared.values()]
    tensors = plain(range(left)), plain(rhs), plain([*batch.values(), *free])
    return contraction(op, tensors, list(contracted.values()))


def _expression(value: SSAValue, depth: int = 8) -> str:
    """The text of a small body's result, with its arguments as numbers."""
    if isinstance(value, BlockArgument):
        return str(value.index)
    op = value.owner
    if not isinstance(op, Operation) or not depth:
        return "?"
    direction = op.get_attr_or_prop("comparison_direction")
    ordering = str(op.get_attr_or_prop("compare_type"))
    name = getattr(direction, "data", op.name.removeprefix("stablehlo.")) + "!" * (
        "TOTAL" in ordering
    )
    return f"{name}({','.join(_expression(operand, depth - 1) for operand in op.operands)})"


def _is_argmax(body: Region) -> bool:
    """The reducer of JAX's argmax and argmin: associative, and a tie goes to the lower index."""
    assert body.block.last_op is not None
    found = [_expression(value) for value in body.block.last_op.operands]
    for better in ("GT(0,2)", "LT(0,2)", "or(GT(0,2),NE(0,0))", "or(LT(0,2),NE(0,0))"):
        if found == [f"select({better},0,2)", f"select(or({better},and(EQ(0,2),LT(1,3))),1,3)"]:
            return True
    return False


@register_rule("stablehlo.reduce")
def reduce(op: Operation) -> Rule:
    """A split of a reduced dimension gives a partial value; argmax gathers its candidates."""
    count, shape = len(op.results), shape_of(op.operands[0])
    reduced = ints(op, "dimensions")
    operands = (plain(range(len(shape))),) * count + ((),) * count
    results = (plain(d for d in range(len(shape)) if d not in reduced),) * count
    same_types = all(element_of(op.operands[i]) == element_of(op.results[i]) for i in range(count))
    if same_types and (kinds := body_kinds(op.regions[0])):
        return Rule(
            operands,
            results,
            reduced=frozenset(reduced),
            kinds=tuple(kinds),
            accumulators=tuple((count + i, i) for i in range(count)),
            linear=(linear_in(kinds[0], 0, 1),) if count == 1 else (),
            masks=tuple(map(Mask, range(count), kinds)),
        )
    is_static = not is_dynamic((*op.operands, *op.results))
    if not same_types or len(reduced) != 1 or not is_static or not _is_argmax(op.regions[0]):
        return Rule(operands, results)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes = local.build, local.axes_of(reduced)
        for i in range(count):
            if rows := local.padded_rows(i, reduced_only=True):
                start = build.element(local.operands[count + i])
                local.operands[i] = build.keep_rows(local.operands[i], rows, start)
        candidates = local.clone()
        if not axes:
            return candidates
        for i, value in enumerate(candidates):
            local.operands[i] = build.all_gather(
                build.reshape(value, [1, *static_shape(value)]), axes, 0
            )
        return local.clone(dimensions=index_list([0]))

    sizes = (byte_size(element_of(result)) for result in op.results)
    return Rule(
        operands,
        results,
        reduced=frozenset(reduced),
        in_blocks=frozenset(reduced),
        exchanges=tuple(Statistic("all_gather", reduced, 0, size) for size in sizes),
        static_hook=True,
        localize=localize,
    )
