"""Matrix products, and the contraction within a convolution."""

from dataclasses import replace

from xdsl.ir import Operation

from mesh_dialect.descriptions.arithmetic import Contraction
from mesh_dialect.descriptions.base import Dimensions
from mesh_dialect.descriptions.elementwise.description import keeps_sums
from mesh_dialect.dialects.elements import is_boolean
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import Mask, Rule, linear_in
from mesh_dialect.sharding.reduction import Reduction

SUM = Reduction.SUM


@rule_of(Contraction)
def contraction(op: Operation, product: Contraction) -> Rule:
    """Splits batch and free dimensions; a split of a contracted one gives a partial sum."""
    # A factor of size 1 would only keep the rest of its dimension from splitting unevenly.
    joined = {f for own in product.operands for factors in own if factors[1:] for f in factors}
    weights = zip(product.operands[1], shape_of(op.operands[1]), strict=True)
    units = {factors[0] for factors, size in weights if size == 1 and factors} & joined
    units |= {f for f, size in product.sizes if size == 1} & (joined | product.summed)

    def without_units(dimensions: Dimensions) -> Dimensions:
        return tuple(tuple(f for f in factors if f not in units) for factors in dimensions)

    operands = tuple(map(without_units, product.operands))
    rule = Rule(operands, (without_units(product.result),), product.sizes, heavy=True)
    element, addend = element_of(op.results[0]), range(2, len(operands))
    if is_boolean(element) or any(element_of(op.operands[i]) != element for i in addend):
        return rule.whole_because("it sums booleans, or onto another type", product.summed)
    accumulators = tuple((i, 0) for i in addend)
    rule = replace(rule, reduced=product.summed - units, kinds=(SUM,), accumulators=accumulators)
    if product.zero_points != (0, 0):  # Padding with zeros would add something.
        return replace(rule, even=rule.reduced)
    factors = (i for i in (0, 1) if keeps_sums(element_of(op.operands[i]), element))
    # Both are masked, since zero times a NaN in the other's padding would still be NaN.
    masks = Mask(0, SUM), Mask(1, SUM)
    return replace(rule, linear=tuple(linear_in(SUM, i, *addend) for i in factors), masks=masks)
