"""Solving the program on one mesh, and measuring the code that the plan leads to."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.timing import StepTime, estimate_step
from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import Interface, read_interface
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.passes.autoshard.carrying import carried_over
from mesh_dialect.passes.autoshard.program import Copy, Program
from mesh_dialect.passes.autoshard.shapes import axis_maps
from mesh_dialect.passes.insert_reshards import insert_reshards
from mesh_dialect.passes.localize import localize
from mesh_dialect.passes.optimize import optimize_collectives
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver import tuning as solver_tuning
from mesh_dialect.solver.graph import Assignment
from mesh_dialect.solver.meshes import restate_on_mesh
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.search import Solution, solve


class Figures(NamedTuple):
    """Of per-device code, as `mesh-report` gives them."""

    seconds: float
    compute_seconds: float
    busiest_axes: tuple[int, ...]
    """Those whose collectives take longest."""
    peak_bytes: int
    excess_bytes: int
    """Above the memory limit."""

    @property
    def rank(self) -> tuple[int, float]:
        return self.excess_bytes, self.seconds


def _busiest_axes(function: FuncOp, step: StepTime) -> tuple[int, ...]:
    """A collective over parts of axes names another view of the mesh."""
    interface = read_interface(function)
    if not step.traffic or interface is None:
        return ()
    lane: Any = max(step.traffic, key=step.traffic.__getitem__)
    home, view = find_mesh(function, interface.meshes[0]), find_mesh(function, lane[0])
    axes = restate_on_mesh(home, view, Sharding([sorted(lane[1])]))[0].axes
    return tuple(sorted({axis.number for axis in axes}))


def _figures(function: FuncOp, options: PartitionPass) -> Figures:
    assert options.target is not None and options.limit is not None
    step, peak = estimate_step(function, options.target), peak_bytes(function)
    axes = _busiest_axes(function, step)
    return Figures(step.seconds, step.compute_seconds, axes, peak, max(peak - options.limit, 0))


class Partitioned(NamedTuple):
    figures: Figures
    interface: Interface
    placements: dict[SSAValue, Placement]
    """Of the user's values, as the solver first chose them."""


def partitioned(annotated: Copy, options: PartitionPass) -> Partitioned:
    """What `mesh-partition` makes of an annotated program."""
    copy, name = annotated.prepared(), annotated.function.sym_name.data
    solutions = options.solve(copy.module)
    own = next(each for each in solutions if each.problem.graph.root.function is copy.function)
    placements = copy.placements(own)
    if (figures := measured(copy, solutions, options)).excess_bytes:  # The pass would try again.
        with warnings.catch_warnings(action="ignore", category=MeshWarning):
            options.partition(Context(), (copy := annotated.prepared()).module)
        figures = _figures(find_function(copy.module, name), options)
    interface = read_interface(find_function(copy.module, name))
    assert interface is not None
    return Partitioned(figures, interface, placements)


@dataclass(frozen=True)
class _Solved(PartitionPass):
    """The options of the stages, with the solver's answer given."""

    solutions: tuple[Solution, ...] = ()

    def solve(self, module: ModuleOp) -> list[Solution]:
        return list(self.solutions)


def measured(copy: Copy, solutions: Iterable[Solution], options: PartitionPass) -> Figures:
    """It uses the copy up."""
    name = copy.function.sym_name.data
    stated = {field.name: getattr(options, field.name) for field in fields(options)}
    insert_reshards(copy.module, _Solved(**stated, solutions=tuple(solutions)))
    for function in localize(copy.module, options):
        optimize_collectives(function)
    return _figures(find_function(copy.module, name), options)


@dataclass(frozen=True, eq=False)
class Trial:
    """The best plan that was found for one mesh."""

    mesh: Mesh
    is_given: bool
    """By the user's annotations."""
    solution: Solution
    placements: dict[SSAValue, Placement]
    """Of the user's values."""
    results: dict[int, Placement]
    figures: Figures


SolverRank = tuple[int, int]
"""The bytes by which a plan misses the limit, and its cost."""


def solver_rank(problem: Problem, plan: Assignment) -> SolverRank:
    limit = int(problem.memory_limit or 0)
    estimate = problem.evaluate(plan, limit)
    return max(estimate.peak_bytes - limit, 0), estimate.cost


class Attempt:
    """The problem on one mesh, before it is solved."""

    def __init__(
        self, program: Program, mesh: Mesh, is_thorough: bool = False, limit: int | None = None
    ) -> None:
        self.program, self.mesh, self.is_thorough = program, mesh, is_thorough
        self.copy, self.limit = program.base.cloned(), limit or program.options.limit or 0
        declaration = self.copy.move_to(mesh)
        self.problem = program.problem(self.copy, declaration, self.limit)
        self.start = self.problem.propagated
        self.rank: SolverRank | None = None
        """Of the start, once there is one from another mesh."""

    def start_from(self, trials: Iterable[Trial], skipped: int = 0) -> None:
        """Takes the best of those plans, in the best of the ways to carry it over."""
        for trial in trials:
            for axes_of in axis_maps(trial.mesh, self.mesh)[skipped : tuning.AXIS_MAPS]:
                plan = carried_over(trial.solution, self.problem, axes_of)
                rank = solver_rank(self.problem, plan)
                if self.rank is None or rank < self.rank:
                    self.start, self.rank = plan, rank

    def solved(self, rounds: int = solver_tuning.FITTING_ROUNDS) -> Trial:
        """Where the code needs more memory than the solver saw, it is given a lower limit."""
        solution = solve(
            replace(self.problem, propagated=self.start, has_wide_moves=self.is_thorough)
        )
        placements, root = self.copy.placements(solution), self.problem.graph.root
        end = self.copy.function.body.block.last_op
        results = {i: solution.placement(*port) for (op, i), port in root.uses.items() if op is end}
        figures = measured(self.copy, [solution], self.program.options)
        is_given, estimate = self.mesh == self.program.given, solution.peak_bytes or 0
        trial = Trial(self.mesh, is_given, solution, placements, results, figures)
        if rounds == 1 or not figures.excess_bytes or estimate > self.limit:
            return trial
        lower = estimate * (figures.peak_bytes - figures.excess_bytes) // figures.peak_bytes
        again = Attempt(self.program, self.mesh, self.is_thorough, max(lower, 1))
        again.start_from([trial])
        return min(trial, again.solved(rounds - 1), key=lambda each: each.figures.rank)
