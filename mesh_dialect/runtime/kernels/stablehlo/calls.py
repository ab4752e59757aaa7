"""composite, the custom calls whose meaning is public, tokens, and Shardy's annotations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.traits import SymbolTable

from mesh_dialect.dialects.properties import data_of
from mesh_dialect.runtime.interpreter import Interpreter
from mesh_dialect.runtime.kernels.math import FLOAT_FUNCTIONS, in_f64
from mesh_dialect.runtime.kernels.registry import register_kernel
from mesh_dialect.runtime.kernels.results import result_shape
from mesh_dialect.runtime.kernels.stablehlo.sorting import top_k


@register_kernel("stablehlo.composite")
def _composite(op: Operation, *operands: np.ndarray) -> Sequence[np.ndarray]:
    reference: Any = op.properties["decomposition"]
    function = SymbolTable.lookup_symbol(op, reference)
    if not isinstance(function, FuncOp):
        raise ValueError(f"unknown function {reference}")
    try:
        stop, _ = next(Interpreter().run_function(function, operands))
    except StopIteration as finished:
        return finished.value
    except RecursionError:
        raise ValueError(f"{reference} decomposes into itself") from None
    raise ValueError(f"{stop.name} cannot run inside a decomposition")


_TARGETS = {
    "LayoutConstraint": lambda op, value: value,
    "Sharding": lambda op, value: value,
    "mhlo.erf": in_f64(FLOAT_FUNCTIONS["erf"]),
    "mhlo.tan": in_f64(FLOAT_FUNCTIONS["tan"]),
    "mhlo.topk": lambda op, value: top_k(value, result_shape(op)[-1]),
}


@register_kernel("stablehlo.custom_call")
def _custom_call(op: Operation, *operands: np.ndarray) -> Any:
    target = data_of(op, "call_target_name")
    if target not in _TARGETS or len(operands) != 1:
        raise ValueError(f"what @{target} computes is not known; the XLA back end may run it")
    return _TARGETS[target](op, *operands)


@register_kernel("stablehlo.create_token", "stablehlo.after_all")
def _token(op: Operation, *tokens: np.ndarray) -> np.ndarray:
    return np.zeros(0, bool)


@register_kernel(
    "sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.sharding_group"
)
def _annotation(op: Operation, value: np.ndarray) -> list[np.ndarray]:
    return [value] * len(op.results)
