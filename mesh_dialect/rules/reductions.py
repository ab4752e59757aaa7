"""Reductions, and argmax."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects import arith
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from mesh_dialect.descriptions.arithmetic import ArgMax, Reduce
from mesh_dialect.descriptions.base import plain
from mesh_dialect.descriptions.registry import operands_of, scalar_function
from mesh_dialect.dialects.elements import byte_size, is_boolean, is_float
from mesh_dialect.ir.types import element_of, is_dynamic, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import UNKNOWN_SIZE, Hook, Mask, Rule, Statistic, linear_in
from mesh_dialect.sharding.reduction import Reduction

UNKNOWN_COMBINER = "no collective combines values as it does"


def body_kinds(body: Block) -> list[Reduction]:
    """The kinds, if the body combines each of its pairs of arguments with one known op."""
    *ops, terminator = body.ops
    count, kinds = len(terminator.operands), []
    for i, value in enumerate(terminator.operands):
        if set(operands_of(value)) == {body.args[i], body.args[count + i]}:
            scalar = scalar_function(value.owner)
            kinds += [scalar.combiner] if scalar and scalar.combiner else []
    return kinds if len(kinds) == len(ops) == count else []


def _expression(value: SSAValue, depth: int = 8) -> str:
    """The text of a small body's result, with its arguments as numbers."""
    if isinstance(value, BlockArgument):
        return str(value.index)
    if not depth or (scalar := scalar_function(value.owner)) is None:
        return "?"
    name = scalar.function.name
    name = "".join(map(str, scalar.parameters[0])) if name == "compare" else name
    return f"{name}({','.join(_expression(operand, depth - 1) for operand in operands_of(value))})"


def _is_argmax(body: Block) -> bool:
    """The reducer of JAX's argmax and argmin: associative, and a tie goes to the lower index."""
    assert body.last_op is not None
    found = [_expression(value) for value in body.last_op.operands]
    for better in ("GT(0,2)", "LT(0,2)", "or(GT(0,2),NE(0,0))", "or(LT(0,2),NE(0,0))"):
        if found == [f"select({better},0,2)", f"select(or({better},and(EQ(0,2),LT(1,3))),1,3)"]:
            return True
    return False


def _gathering(rule: Rule, axis: int, candidates: Sequence[SSAValue], localize: Hook) -> Rule:
    """`rule`, where a split `axis` makes the hook gather each device's value and index."""
    sizes = (byte_size(element_of(value)) for value in candidates)
    return replace(
        rule,
        reduced=frozenset([axis]),
        in_blocks=frozenset([axis]),
        exchanges=tuple(Statistic("all_gather", (axis,), 0, size) for size in sizes),
        static_hook=True,
        localize=localize,
    )


@rule_of(Reduce)
def reduce(op: Operation, description: Reduce) -> Rule:
    """A split of a reduced dimension gives a partial value; argmax gathers its candidates."""
    count, reduced, combiner = len(op.results), description.dimensions, description.combiner
    element, every = element_of(op.results[0]), range(len(shape_of(op.operands[0])))
    kept = (d for d in every if description.keeps_dimensions or d not in reduced)
    rule = Rule(
        (plain(every),) * count + ((),) * (len(op.operands) - count),
        (plain(None if d in reduced else d for d in kept),) * count,
    )
    if any(element_of(op.operands[i]) != element_of(op.results[i]) for i in range(count)):
        return rule.whole_because("it converts its elements as it reduces them", reduced)
    if isinstance(combiner, Block):
        kinds = body_kinds(combiner)
    else:  # Collectives propagate NaN, and take booleans as bits only.
        skips_nan = description.ignores_nan and is_float(element)
        kinds = [] if skips_nan or (is_boolean(element) and not combiner.is_bitwise) else [combiner]
    if kinds:
        return replace(
            rule,
            reduced=frozenset(reduced),
            kinds=tuple(kinds),
            accumulators=tuple((i, i - count) for i in range(count, len(op.operands))),
            linear=(linear_in(kinds[0], *range(len(op.operands))),) if count == 1 else (),
            masks=tuple(map(Mask, range(count), kinds)),
        )
    if not (isinstance(combiner, Block) and len(reduced) == 1 and _is_argmax(combiner)):
        return rule.whole_because(UNKNOWN_COMBINER, reduced)
    if is_dynamic((*op.operands, *op.results)):
        return rule.whole_because(UNKNOWN_SIZE, reduced)

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes = local.build, local.axes_of(reduced)
        for i in range(count):
            if rows := local.padded_rows(i, reduced_only=True):
                start = build.element(local.operands[count + i])
                local.operands[i] = build.keep_rows(local.operands[i], rows, start)
        candidates = local.clone()
        if not axes:
            return candidates
        local.operands[:count] = [build.all_stack(value, axes, reduced[0]) for value in candidates]
        return local.clone()

    return _gathering(rule, reduced[0], op.results, localize)


@rule_of(ArgMax)
def argmax(op: Operation, description: ArgMax) -> Rule:
    """Along a split dimension, devices gather each one's best value and its index."""
    axis, every = description.dimension, range(len(shape_of(op.operands[0])))
    rule = Rule((plain(every),), (plain(d for d in every if d != axis),))
    if is_dynamic((*op.operands, *op.results)):
        return rule.whole_because(UNKNOWN_SIZE, [axis])

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes, tile = local.build, local.shares[axis], local.operands[0]
        (best,) = local.clone()
        if not axes:
            return [best]

        def pick(table: SSAValue, choices: SSAValue) -> SSAValue:
            def read(choice: SSAValue) -> SSAValue:
                indices = [build.loop_index(i) for i in every[:-1]]
                indices.insert(axis, build.index_cast(choice))
                return build.element(table, indices)

            return build.map([choices], read, element_of(table))

        start = build.index_cast(local.offset(axis, static_shape(tile)[axis]), element_of(best))
        own = build.map([best], lambda i: build.value(arith.AddiOp(i, start)))
        indices = build.all_stack(own, axes, axis)
        local.operands[0] = build.all_stack(pick(tile, best), axes, axis)
        return [pick(indices, local.clone()[0])]  # Of equal values, the first device's wins.

    masked = replace(rule, masks=(Mask(0, Reduction.MAX),))
    return _gathering(masked, axis, (op.operands[0], op.results[0]), localize)
