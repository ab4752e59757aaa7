"""composite, the custom calls whose meaning is public, and tokens."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.descriptions.elementwise.stablehlo import (
    CUSTOM_CALLS,
    IDENTITY_CALLS,
    is_callback,
)
from mesh_dialect.dialects.properties import data_of
from mesh_dialect.runtime.interpreter import Interpreter, function_named_by, run_alone
from mesh_dialect.runtime.kernels.common import result_shape
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.kernels.scalars import implementation
from mesh_dialect.runtime.kernels.stablehlo.linear_algebra import lapack_solve
from mesh_dialect.runtime.kernels.stablehlo.sorting import top_k


@computes("stablehlo.composite")
def _composite(op: Operation, *operands: np.ndarray) -> Sequence[np.ndarray]:
    function = function_named_by(op, "decomposition")
    try:
        return run_alone(Interpreter().run_function(function, operands), "a decomposition")
    except RecursionError:
        raise ValueError(f"@{function.sym_name.data} decomposes into itself") from None


_TARGETS = {
    **dict.fromkeys(("Sharding", *IDENTITY_CALLS), lambda op, value: value),
    **{name: lambda op, value, f=f: implementation(f)(value) for name, f in CUSTOM_CALLS.items()},
    "mhlo.topk": lambda op, value: top_k(value, result_shape(op)[-1]),
}


@computes("stablehlo.custom_call")
def _custom_call(op: Operation, *operands: np.ndarray) -> Any:
    target = data_of(op, "call_target_name")
    if target == "shape_assertion" and operands and not operands[0].all():
        message = str(getattr(op.attributes.get("error_message"), "data", "the shapes do not fit"))
        for number, value in enumerate(operands[1:]):
            message = message.replace(f"{{{number}}}", str(value))
        raise ValueError(message)
    if not op.results and (target == "shape_assertion" or is_callback(op)):
        return None  # A callback's Python function is not in the file.
    if re.fullmatch("lapack_[sdcz]trsm_ffi", target) and len(operands) == 2:
        return lapack_solve(op, *operands)
    if target not in _TARGETS or len(operands) != 1:
        raise ValueError(f"what @{target} computes is not known; the XLA back end may run it")
    return _TARGETS[target](op, *operands)


@computes("stablehlo.create_token", "stablehlo.after_all")
def _token(op: Operation, *tokens: np.ndarray) -> np.ndarray:
    return np.zeros(0, bool)
