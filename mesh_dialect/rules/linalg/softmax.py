"""`linalg.softmax`, which has no loop nest to read."""

from collections.abc import Sequence

from xdsl.dialects import arith as arith_ops
from xdsl.dialects import math as math_ops
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import plain
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import Mask, Rule, Statistic
from mesh_dialect.sharding.reduction import Reduction


@rule_of("linalg.softmax")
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
