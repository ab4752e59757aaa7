"""x * inf and x / 0 have a value, but a summand of 0 would add NaN to it."""

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.elements import is_float
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.solver.choices import Choice
from mesh_dialect.passes.solver.graph import Recipe
from mesh_dialect.passes.support.constants import Evaluator
from mesh_dialect.rules.rule import ADDITIVE


def _spoils_summands(constants: Evaluator, value: SSAValue, divides: bool) -> bool:
    if not is_float(element_of(value)) or (array := constants.of(value)) is None:
        return False
    import numpy as np

    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return not np.isfinite(distinct).all() or (divides and not np.all(distinct))


def keeps_summands_finite(
    constants: Evaluator, op: Operation, recipe: Recipe, choice: Choice
) -> bool:
    """False if `choice` multiplies summands by a constant infinity, or divides them by 0."""
    rule = recipe.rule
    for way, axes in zip(rule.linear, choice.shares[recipe.signature.factors :], strict=True):
        if axes and way.kinds == ADDITIVE:
            skipped = {*way.operands, *rule.unread}
            factors = [value for port, value in enumerate(recipe.inputs) if port not in skipped]
            factors += (value for value in recipe.captured if not is_tensor(value))
            factors += (r for inner in op.walk() if not inner.operands for r in inner.results)
            if any(_spoils_summands(constants, value, way.divides) for value in factors):
                return False
    return True
