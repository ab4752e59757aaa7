"""linalg. Every structured op is read as the `linalg.generic` that it stands for."""

from collections.abc import Sequence

from xdsl.dialects import arith as arith_ops
from xdsl.dialects import math as math_ops
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from mesh_dialect.dialects.dense import splat_value
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import constant_attr, integer
from mesh_dialect.dialects.structured import (
    OPS_WITH_WRITTEN_BODY,
    STRUCTURED_OPS,
    Structured,
    structured,
)
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.rules import arith, common, linalg_body
from mesh_dialect.rules.linalg_local import LoopNest, is_understood
from mesh_dialect.rules.local.context import LocalOp
from mesh_dialect.rules.regions import captured_values
from mesh_dialect.rules.registry import Constants, register_rule
from mesh_dialect.rules.rule import Dimensions, Mask, Rule, Statistic, plain
from mesh_dialect.sharding.reduction import Reduction


def _loops(nest: Structured) -> tuple[list[Dimensions], list[int | None], set[int]]:
    """Each operand's dimensions, each loop's extent, and the loops that must stay whole."""
    extents: list[int | None] = [None] * len(nest.iterators)
    operands, whole = [], set()
    for value, map_ in zip((*nest.inputs, *nest.outputs), nest.maps, strict=True):
        loops = [e.position if isinstance(e, AffineDimExpr) else None for e in map_.results]
        for loop, expr, size in zip(loops, map_.results, shape_of(value), strict=True):
            if loop is None:
                whole |= expr.used_dims()
            elif size is not None:
                extents[loop] = size
        operands.append(plain(loops))
    for output in operands[len(nest.inputs) :]:
        parallel = {loop for loop, kind in enumerate(nest.iterators) if kind == "parallel"}
        whole |= parallel ^ {loop for factors in output for loop in factors}
    return operands, extents, whole


def _is_contraction(nest: Structured) -> bool:
    names = {op.name for op in nest.body.ops}
    multiplies = bool(names & {"arith.mulf", "arith.muli"}) and len(nest.inputs) > 1
    return "reduction" in nest.iterators and multiplies and len(set(nest.maps)) > 2


@register_rule(*STRUCTURED_OPS, takes_constants=True)
def loop_nest(op: Operation, constants: Constants) -> Rule | None:
    """Splits any loop that indexes dimensions alone. A split reduction gives a partial value."""
    nest = structured(op)
    if not op.results or not all(map(is_tensor, nest.outputs)):
        return None
    if not all(map(is_understood, nest.body.walk())):
        return None
    body, first_output = nest.body, len(nest.inputs)
    operands, extents, whole = _loops(nest)
    results = tuple(operands[first_output:])
    reduced = {loop for loop, kind in enumerate(nest.iterators) if kind == "reduction"}
    linear = linalg_body.linearity(body, op.operands)

    # A result that nobody reads, like the index beside PyTorch's row maximum, may be garbage.
    wanted = [i for i, result in enumerate(op.results) if result.first_use] or [0]
    combiners = {i: linalg_body.combiner(nest, i, wanted) for i in wanted if reduced}
    kinds = [linalg_body.combiner_kind(combiners.get(i)) for i in range(len(op.results))]
    candidates = combiners.get(0) if len(op.results) == 1 else None
    if (
        candidates is None
        or candidates.name not in arith.OTHER_IDEMPOTENT_COMBINERS
        or None in extents
    ):
        candidates = None
    if reduced:
        linear = tuple(
            way for way in linear if kinds[0] in way.kinds and first_output in way.operands
        )
        if candidates is None and not all(kinds[i] for i in wanted):
            whole |= reduced
    accumulators = tuple((first_output + i, i) for i, kind in enumerate(kinds) if kind)

    lookups, row_factors = {}, {}
    written = op.name in OPS_WITH_WRITTEN_BODY
    for table in filter(is_tensor, captured_values(op) if written else ()):
        lookup = linalg_body.lookup_of(nest, table, extents, constants)
        factors = list(lookup.loops) if lookup else [None] * len(shape_of(table))
        if lookup:
            lookups[table] = lookup
        operands.append(plain(factors))
    if len(lookups) == 1 and not reduced:
        ((table, lookup),) = lookups.items()
        element = lookup.op.results[0]
        if list(linalg_body.yielded(body)) == [element] and element.has_one_use():
            sizes = shape_of(table)
            rows = [d for d, loop in enumerate(lookup.loops) if loop is None and sizes[d]]
            row_factors = {d: len(extents) + i for i, d in enumerate(rows)}
            place = len(op.operands) + [v for v in captured_values(op) if is_tensor(v)].index(table)
            operands[place] = plain(row_factors.get(d, f) for d, f in enumerate(lookup.loops))
            reduced, kinds = set(row_factors.values()), [common.lookup_kind(element.type)]

    positional = any(inner.name == "linalg.index" for inner in body.walk()) or bool(lookups)
    heavy = _is_contraction(nest)
    product_of_inputs = heavy and not written and len(nest.inputs) == 2 and kinds == [Reduction.SUM]
    source = linalg_body.yielded(body)[0]
    repeats = next((i for i in range(first_output) if source is body.args[i]), None)
    number = constant_attr(op.operands[repeats]) if repeats is not None else None
    statistics = ()
    if candidates is not None:
        size = byte_size(element_of(op.results[0]))
        statistics = (Statistic("all_gather", tuple(sorted(reduced)), first_output, size),)
    return Rule(
        tuple(operands),
        results,
        sizes=tuple(enumerate(extents)),
        whole=frozenset(whole),
        reduced=frozenset(reduced),
        kinds=tuple(kinds),
        accumulators=accumulators,
        linear=linear,
        masks=common.CONTRACTION_MASKS if product_of_inputs else (),
        in_blocks=frozenset(range(len(extents) + len(row_factors)) if positional else ()),
        exchanges=statistics,
        unread=frozenset(_unread_outputs(nest, whole)),
        heavy=heavy,
        static_hook=candidates is not None or bool(row_factors),
        localize=LoopNest(nest, extents, lookups, row_factors, candidates).localize,
        splat=None if number is None else splat_value(number),
        repeats=repeats if not whole and not reduced else None,
    )


def _unread_outputs(nest: Structured, whole: set[int]) -> list[int]:
    """The outputs of which every element is overwritten."""
    if whole or "reduction" in nest.iterators:
        return []
    return [
        i
        for i, output in enumerate(nest.outputs, len(nest.inputs))
        if not nest.body.args[i].first_use
        and None not in shape_of(output)
        and len(nest.maps[i].used_dims()) == len(shape_of(output))
    ]


@register_rule("linalg.softmax")
def softmax(op: Operation) -> Rule | None:
    """Over a split dimension, devices exchange each row's maximum and sum."""
    if not op.results:
        return None
    shape, element = shape_of(op.results[0]), element_of(op.results[0])
    axis = integer(op, "dimension")

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, axes, value = local.build, local.axes_of([axis]), local.operands[0]
        if not axes:
            return local.clone()

        def statistic(
            rows: SSAValue, kind: Reduction, combiner: type[arith_ops.AddfOp | arith_ops.MaximumfOp]
        ) -> SSAValue:
            start = build.full(build.sizes(rows, {axis: 1}), build.neutral(kind, element))
            own = build.reduce(rows, axis, start, lambda a, b: build.value(combiner(a, b)))
            return build.all_reduce(own, axes, kind)

        def exponential(x: SSAValue, largest: SSAValue) -> SSAValue:
            return build.value(math_ops.ExpOp(build.value(arith_ops.SubfOp(x, largest))))

        powers = build.map(
            [value, statistic(value, Reduction.MAX, arith_ops.MaximumfOp)], exponential
        )
        total = statistic(powers, Reduction.SUM, arith_ops.AddfOp)
        result = build.map([powers, total], lambda a, b: build.value(arith_ops.DivfOp(a, b)))
        return [build.cast(result, local.result_types[0])]

    dimensions = plain(range(len(shape)))
    return Rule(
        (dimensions, dimensions),
        (dimensions,),
        reduced=frozenset([axis]),
        masks=(Mask(0, Reduction.MAX),),
        exchanges=(Statistic("all_reduce", (axis,), 0, byte_size(element)),) * 2,
        unread=frozenset(() if None in shape else (1,)),
        localize=localize,
    )
