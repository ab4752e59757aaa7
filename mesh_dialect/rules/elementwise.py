"""Elementwise ops and constants."""

from collections.abc import Sequence
from functools import lru_cache

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.base import plain
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.dialects.dense import from_bytes, splat_bytes, splat_value
from mesh_dialect.ir.types import is_tensor, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import ADDITIVE, ALL_KINDS, Linear, Mask, Rule, linear_in
from mesh_dialect.sharding.mesh import Shape
from mesh_dialect.sharding.reduction import Reduction


def linearity(scalar: Elementwise) -> tuple[Linear, ...]:
    function, kind = scalar.function, scalar.combiner
    if function.moves:
        return (Linear(ALL_KINDS, function.moves),)
    sums = (
        Linear(ADDITIVE, group, function.divides, function.negates) for group in scalar.additive
    )
    return *sums, *([linear_in(kind, 0, 1)] if kind and kind != Reduction.SUM else [])


@rule_of(Elementwise)
def elementwise(op: Operation, scalar: Elementwise) -> Rule:
    """Splits on any dimension. A partial value passes where the op is linear in it."""
    divisor = scalar.function.nonzero
    masks = () if divisor is None else (Mask(divisor, Reduction.PRODUCT, reduced_only=False),)
    shapes = tuple(map(shape_of, op.operands[: scalar.arity]))
    return _broadcasting(shapes, shape_of(op.results[0]), len(op.results), linearity(scalar), masks)


@lru_cache(maxsize=4096)
def _broadcasting(
    shapes: tuple[Shape, ...],
    shape: Shape,
    results: int,
    linear: tuple[Linear, ...],
    masks: tuple[Mask, ...],
) -> Rule:
    operands = tuple(
        plain(
            None if size == 1 != shape[d] else d
            for d, size in enumerate(own, len(shape) - len(own))
        )
        for own in shapes
    )
    return Rule(operands, (plain(range(len(shape))),) * results, linear=linear, masks=masks)


@rule_of("arith.constant", "stablehlo.constant", "tosa.const")
def constant(op: Operation) -> Rule | None:
    """A splat stays a splat. Of any other constant, each device keeps its slice."""
    if not is_tensor(op.results[0]):
        return None
    name = "value" if op.get_attr_or_prop("value") is not None else "values"
    attr, rank = op.get_attr_or_prop(name), len(shape_of(op.results[0]))
    element = splat_bytes(attr) if isinstance(attr, DenseIntOrFPElementsAttr) else None
    if attr is None or element is None:
        return Rule((), (plain([None] * rank),))

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        return local.clone(**{name: from_bytes(element, local.result_types[0])})

    results = (plain(range(rank)),)
    return Rule((), results, static_hook=True, localize=localize, splat=splat_value(attr))
