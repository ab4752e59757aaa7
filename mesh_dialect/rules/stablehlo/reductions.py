"""Contractions, reductions and sliding windows."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import BlockArgument, Operation, Region, SSAValue

from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.stablehlo.checks import data_of
from mesh_dialect.dialects.stablehlo.windows import Window, convolution_windows, reduction_windows
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules import common
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.local.scalars import is_boolean
from mesh_dialect.rules.local.tensors import index_list, static_shape
from mesh_dialect.rules.registry import register_rule
from mesh_dialect.rules.rule import Factors, Hook, Mask, Rule, Statistic, linear_in, plain
from mesh_dialect.rules.stablehlo.common import body_kinds
from mesh_dialect.sharding.reduction import Reduction

_ONE_BY_ONE = Window(1, 1, 0, 0, 1, 1)


def _contraction(
    op: Operation,
    tensors: Sequence[Sequence[Factors]],
    reduced: Sequence[int],
    sizes: tuple[tuple[int, int | None], ...] = (),
    localize: Hook | None = None,
) -> Rule:
    lhs, rhs, result = map(tuple, tensors)
    if is_boolean(element_of(op.results[0])):
        reduced = ()
    return Rule(
        (lhs, rhs),
        (result,),
        sizes,
        reduced=frozenset(reduced),
        kinds=(Reduction.SUM,),
        linear=common.contraction_linearity(op),
        masks=common.CONTRACTION_MASKS,
        heavy=True,
        static_hook=localize is not None,
        localize=localize,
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
    return _contraction(op, tensors, list(contracted.values()))


@register_rule("stablehlo.convolution")
def convolution(op: Operation) -> Rule:
    """Splits batch, groups and output channels; a split of input channels gives a partial sum."""
    numbers, rank = data_of(op, "dimension_numbers"), len(shape_of(op.results[0]))
    counts = {name: integer(op, name) for name in ("feature_group_count", "batch_group_count")}
    features, batches = counts.values()
    batch, inner, outer, group = range(4)
    filters = shape_of(op.operands[1])[numbers.kernel_output_feature_dimension]
    sizes = {
        batch: shape_of(op.results[0])[numbers.output_batch_dimension],
        inner: shape_of(op.operands[1])[numbers.kernel_input_feature_dimension],
        outer: filters and filters // (features * batches),
        group: features * batches,
    }

    def grouped(factor: int, count: int) -> Factors:
        return (factor,) if count == 1 else (group,) if sizes[factor] == 1 else (group, factor)

    tensors: list[list[Factors]] = [[()] * rank for _ in range(3)]
    lhs, rhs, result = tensors
    lhs[numbers.input_batch_dimension] = grouped(batch, batches)
    lhs[numbers.input_feature_dimension] = grouped(inner, features)
    rhs[numbers.kernel_input_feature_dimension] = (inner,) if sizes[inner] != 1 else ()
    result[numbers.output_batch_dimension] = (batch,) if sizes[batch] != 1 or batches == 1 else ()
    channels = grouped(outer, features * batches)
    rhs[numbers.kernel_output_feature_dimension] = channels
    result[numbers.output_feature_dimension] = channels
    spatial = numbers.input_spatial_dimensions, numbers.output_spatial_dimensions
    for i, (window, a, b) in enumerate(zip(convolution_windows(op), *spatial, strict=True)):
        if window == _ONE_BY_ONE:
            lhs[a] = result[b] = (group + 1 + i,)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        parts = local.build.mesh.group_size(local.shares[group]) or 1
        return local.clone(
            **{n: IntegerAttr(-(-count // parts), i64) for n, count in counts.items()}
        )

    return _contraction(op, tensors, [inner] * (sizes[inner] != 1), tuple(sizes.items()), localize)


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
    if not same_types or len(reduced) != 1 or None in shape or not _is_argmax(op.regions[0]):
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


@register_rule("stablehlo.reduce_window", "stablehlo.select_and_scatter")
def sliding_window(op: Operation) -> Rule:
    """Splits the dimensions along which the window does not reach, such as batch and channels."""
    windows = reduction_windows(op)
    dimensions = plain(d if window == _ONE_BY_ONE else None for d, window in enumerate(windows))
    operands = tuple(dimensions if shape_of(value) else () for value in op.operands)
    return Rule(operands, (dimensions,) * len(op.results))
