"""Holding the solver's estimate of memory against the code that it leads to.

The solver does not see the temporaries of masks and halos. Where they break a stated limit, it is
given a lower one.
"""

import warnings

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.dialects.shortcuts import all_ops, clone
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.passes.insert_reshards import insert_reshards
from mesh_dialect.passes.localize import localize
from mesh_dialect.passes.solver import tuning
from mesh_dialect.passes.stage import MEMORY_LIMIT, StagePass


def _trial(module: ModuleOp, options: StagePass) -> dict[str, tuple[int, int]]:
    """The estimated and the measured peak of each partitioned function."""
    trial = clone(module)
    with warnings.catch_warnings(action="ignore"):  # The real run gives them.
        estimates = insert_reshards(trial, options).estimated_peaks
        entries = filter(is_partitioned, localize(trial, options))
    return {(name := f.sym_name.data): (estimates.get(name, 0), peak_bytes(f)) for f in entries}


def _set_limits(module: ModuleOp, limits: dict[str, int]) -> None:
    for op in all_ops(module):
        if isinstance(op, FuncOp) and op.sym_name.data in limits:
            op.attributes[MEMORY_LIMIT] = IntegerAttr(limits[op.sym_name.data], i64)


def tighten_limits(module: ModuleOp, options: StagePass) -> None:
    """Leaves the lower limits on the functions that need them."""
    if not (limit := options.limit):
        return
    values = (value for op in all_ops(module) for value in (*op.operands, *op.results))
    if sum(map(tensor_bytes, values)) <= limit:
        return
    asked: dict[str, int] = {}
    best: dict[str, tuple[int, int]] = {}
    for _ in range(tuning.FITTING_ROUNDS):
        lower = {}
        for name, (estimate, peak) in _trial(module, options).items():
            tried = peak, asked.get(name, limit)
            best[name] = min(best.get(name, tried), tried, key=lambda pair: pair[0])
            if peak > limit and 0 < estimate <= tried[1]:
                lower[name] = max(estimate * limit // peak, 1)
        if not lower:
            break
        _set_limits(module, asked := asked | lower)
    _set_limits(module, {name: best[name][1] for name in asked})
