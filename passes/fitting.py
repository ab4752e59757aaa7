"""Holding the solver's estimate of memory against the code that it leads to.

The solver does not see the temporaries of masks and halos. Where they break a stated limit, it is
given a lower one.
"""

import warnings
from itertools import accumulate
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.dialects.shortcuts import all_ops, clone
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.passes.base import move_contents
from mesh_dialect.passes.insert_reshards import Outcome, insert_reshards
from mesh_dialect.passes.localize import localize
from mesh_dialect.passes.stage import MEMORY_LIMIT, StagePass
from mesh_dialect.solver import tuning


class Written(NamedTuple):
    outcome: Outcome
    functions: list[FuncOp]


def _write(module: ModuleOp, options: StagePass) -> Written:
    return Written(insert_reshards(module, options), localize(module, options))


class _Trial:
    """The per-device code for a copy of a module."""

    def __init__(self, module: ModuleOp, options: StagePass) -> None:
        self._copies: dict[SSAValue, SSAValue] = {}
        self._module = clone(module, self._copies)
        with warnings.catch_warnings(record=True, action="always") as caught:
            self._written = outcome, functions = _write(self._module, options)
        self._warnings = caught or []
        self.peaks = {
            (name := f.sym_name.data): (outcome.estimated_peaks.get(name, 0), peak_bytes(f))
            for f in filter(is_partitioned, functions)
        }
        """The estimated and the measured one of each function."""

    def move_into(self, module: ModuleOp) -> Written:
        move_contents(self._module, module)
        for warning in self._warnings:
            warnings.warn(warning.message, stacklevel=2)
        outcome, originals = self._written[0], {new: old for old, new in self._copies.items()}
        outcome.placements = {originals.get(v, v): own for v, own in outcome.placements.items()}
        return Written(*self._written)


def _set_limits(module: ModuleOp, limits: dict[str, int]) -> None:
    for op in all_ops(module):
        if isinstance(op, FuncOp) and op.sym_name.data in limits:
            op.attributes[MEMORY_LIMIT] = IntegerAttr(limits[op.sym_name.data], i64)


def tighten_limits(module: ModuleOp, options: StagePass) -> _Trial | None:
    """Leaves the lower limits on the functions that need them, and returns any trial with those."""
    if not (limit := options.limit):
        return None
    values = (value for op in all_ops(module) for value in (*op.operands, *op.results))
    if not any(total > limit for total in accumulate(map(tensor_bytes, values))):
        return None
    asked: dict[str, int] = {}
    best: dict[str, tuple[int, int]] = {}
    trial, tried = None, asked
    for _ in range(tuning.FITTING_ROUNDS):
        trial, tried, lower = _Trial(module, options), asked, {}
        for name, (estimate, peak) in trial.peaks.items():
            own = peak, asked.get(name, limit)
            best[name] = min(best.get(name, own), own, key=lambda pair: pair[0])
            if peak > limit and 0 < estimate <= own[1]:
                lower[name] = max(estimate * limit // peak, 1)
        if not lower:
            break
        _set_limits(module, asked := asked | lower)
    _set_limits(module, chosen := {name: best[name][1] for name in asked})
    return trial if chosen == tried else None


def write_within_limit(module: ModuleOp, options: StagePass) -> Written:
    """`mesh-insert-reshards` and `mesh-localize`."""
    trial = tighten_limits(module, options)
    return trial.move_into(module) if trial else _write(module, options)
