"""Affine expressions in terms of the scalar functions, and the ops that apply them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, cast

import numpy as np
from xdsl.ir import Operation
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from mesh_dialect.descriptions.elementwise.scalar_functions import FUNCTIONS
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.kernels.scalars import implementation

Call = Callable[..., Any]
"""Applies the scalar function of a name to arrays or IR values; "constant" takes a number."""

_FUNCTIONS = {
    AffineBinaryOpKind.Add: "add",
    AffineBinaryOpKind.Mul: "multiply",
    AffineBinaryOpKind.FloorDiv: "floor_divide",
    AffineBinaryOpKind.CeilDiv: "ceil_divide",
}


def _on_arrays(name: str, *operands: Any) -> np.ndarray:
    return (
        np.asarray(*operands) if name == "constant" else implementation(FUNCTIONS[name])(*operands)
    )


def evaluate_affine(
    expression: AffineExpr,
    dimension: Callable[[int], Any],
    symbols: Sequence[Any] = (),
    call: Call = _on_arrays,
) -> Any:
    if isinstance(expression, AffineDimExpr):
        return dimension(expression.position)
    if isinstance(expression, AffineSymExpr):
        return symbols[expression.position]
    if isinstance(expression, AffineConstantExpr):
        return call("constant", expression.value)
    assert isinstance(expression, AffineBinaryOpExpr)
    x, y = (evaluate_affine(e, dimension, symbols, call) for e in (expression.lhs, expression.rhs))
    if expression.kind == AffineBinaryOpKind.Mod:
        return call("subtract", x, call("multiply", call("floor_divide", x, y), y))
    return call(_FUNCTIONS[expression.kind], x, y)


@computes("affine.apply", "affine.max", "affine.min")
def apply_map(op: Operation, *operands: Any, call: Call = _on_arrays) -> Any:
    map_ = cast(Any, op.get_attr_or_prop("map")).data
    symbols = operands[map_.num_dims :]
    values = [evaluate_affine(e, operands.__getitem__, symbols, call) for e in map_.results]
    return reduce(partial(call, "maximum" if op.name == "affine.max" else "minimum"), values)
