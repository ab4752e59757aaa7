"""Control flow inside a vectorized body, where each element (a lane) may go its own way."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.runtime.interpreter import run_op_alone
from mesh_dialect.runtime.kernels.evaluation import evaluate_block
from mesh_dialect.runtime.kernels.session import Values


def run_per_lane(op: Operation, operands: Sequence[np.ndarray], scope: Values) -> list[np.ndarray]:
    """The results of `op`. No lane runs a branch that it does not take: that might fail."""
    used = {v: scope[v] for inner in op.walk() for v in inner.operands if v in scope}
    used.update(zip(op.operands, operands, strict=True))
    varying = {v: array for v, array in used.items() if not shape_of(v)}
    shape = np.broadcast_shapes(*(array.shape for array in varying.values()))
    results = [np.empty(shape, dtype_of(element_of(result))) for result in op.results]

    def at(lanes: np.ndarray | tuple[int, ...]) -> dict[SSAValue, np.ndarray]:
        picked = {v: np.asarray(np.broadcast_to(a, shape)[lanes]) for v, a in varying.items()}
        return used | picked

    if name_of(op) == "scf.if":
        taken = np.broadcast_to(operands[0], shape)
        for region, lanes in zip(op.regions, (taken, ~taken), strict=True):
            if region.blocks and lanes.any():
                yielded = evaluate_block(region.block, (), at(lanes))
                for result, value in zip(results, yielded, strict=True):
                    result[lanes] = value
    else:
        for lane in np.ndindex(shape):
            for result, value in zip(results, run_op_alone(op, at(lane)), strict=True):
                result[lane] = value
    return results
