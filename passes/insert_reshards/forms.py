"""Solving a module in each form that may serve better than the one that the user wrote."""

from collections.abc import Callable
from functools import cache, partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.dialects.shortcuts import all_ops, clone
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.passes.atomic import move_contents
from mesh_dialect.passes.partitioning_pass import RECOMPUTATIONS, PartitioningPass
from mesh_dialect.solver.solution import Solution

Copies = dict[SSAValue, SSAValue]
"""From values of the module as it was given to those of another form."""
_Rewrite = Callable[[ModuleOp], bool]
"""Returns whether the result is worth solving."""


def _total_rank(solutions: list[Solution]) -> list[float]:
    return [*map(sum, zip(*(each.rank for each in solutions), strict=True))]


def _recompute(peaks: dict[str, int], is_selective: bool, module: ModuleOp) -> bool:
    """It is worth solving only if the functions' `peaks` on whole tensors fall."""
    from mesh_dialect.passes.recipe.recomputing import recompute

    functions = [find_function(module, name) for name in peaks]
    changes = [recompute(function, is_selective) for function in functions]
    return any(changes) and sum(map(peak_bytes, functions)) < sum(peaks.values())


class _Forms:
    def __init__(self, module: ModuleOp, options: PartitioningPass) -> None:
        self.options = options
        self.module = module
        self.solutions = options.solve(module)
        self.copies: Copies = {}

    def offer(self, rewrite: _Rewrite, must_fit: bool = False) -> None:
        copies: Copies = {}
        copy = clone(self.module, copies)
        if not rewrite(copy):
            return
        solutions = self.options.solve(copy)
        is_valid = not (must_fit and any(each.excess_bytes for each in solutions))
        if is_valid and _total_rank(solutions) < _total_rank(self.solutions):
            self.module = copy
            self.solutions = solutions
            twice = {old: copies[new] for old, new in self.copies.items() if new in copies}
            self.copies = twice or copies

    def route_experts(self) -> None:
        from mesh_dialect.passes.support.experts import has_split_experts, route_experts

        if any(has_split_experts(each.problem) for each in self.solutions):
            self.offer(partial(route_experts, options=self.options))

    def recompute(self) -> None:
        """As little as lets each function keep to the limit."""
        most = RECOMPUTATIONS.index(self.options.recompute or "full")
        peak_of = cache(peak_bytes)
        for level in RECOMPUTATIONS[1 : most + 1]:
            roots = (each.problem.graph.root for each in self.solutions if each.excess_bytes)
            peaks = {root.function.sym_name.data: peak_of(root.function) for root in roots}
            if peaks:
                self.offer(partial(_recompute, peaks, level == "selective"), must_fit=True)


def solve_best_form(module: ModuleOp, options: PartitioningPass, copies: Copies) -> list[Solution]:
    """Leaves `module` in the form that the solutions are for. `copies` gains its new values."""
    forms = _Forms(module, options)
    if len(modules_in(module)) == 1:
        if any(op.name == "chlo.ragged_dot" for op in all_ops(module)):
            forms.route_experts()
        if options.limit:
            forms.recompute()
    if forms.module is not module:
        move_contents(forms.module, module)
        copies.update(forms.copies)
    return forms.solutions
