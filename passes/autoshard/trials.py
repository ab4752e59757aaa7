"""Solving the program on one mesh."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from mesh_dialect.ir.attributes import Placement
from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.passes.autoshard.carrying import carried_over
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.mesh_sizes import axis_maps
from mesh_dialect.sharding.mesh import Axis, Mesh
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.graph import Assignment, NodeRole
from mesh_dialect.solver.restating import restate_on_mesh
from mesh_dialect.solver.solution import Solution
from mesh_dialect.solver.solving import solve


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

    def waits_for_over(self, share: float) -> bool:
        """`share` is of the compute time."""
        return self.seconds > self.compute_seconds * (1 + share)


def _busiest_axes(solution: Solution) -> tuple[int, ...]:
    """A collective over parts of axes names another view of the mesh."""
    traffic = solution.step.traffic
    if not traffic:
        return ()
    lane: Any = max(traffic, key=traffic.__getitem__)
    view, numbers = lane
    home = solution.problem.costs.mesh
    axes = restate_on_mesh(home, view, Sharding([sorted(numbers)]))[0].axes
    return tuple(sorted({axis.number for axis in axes}))


def figures_of(solution: Solution) -> Figures:
    step = solution.step
    excess = int(solution.excess_bytes)
    axes = _busiest_axes(solution)
    return Figures(
        step.seconds, step.compute_seconds, axes, solution.arrangement.peak_bytes, excess
    )


@dataclass(frozen=True, eq=False)
class Trial:
    """The best solution that was found for one mesh."""

    program: Program
    mesh: Mesh
    solution: Solution
    placements: dict[SSAValue, Placement]
    """Of the user's values."""
    results: dict[int, Placement]
    figures: Figures

    @property
    def is_given(self) -> bool:
        """Whether the mesh is that of the user's annotations."""
        return self.mesh == self.program.given


def effort(ops: int, rank: int) -> int:
    """Of solving a program once, on a mesh of that rank."""
    return (ops + tuning.SETUP_OPS) * tuning.GROWTH_PER_AXIS ** (max(rank, 1) - 1)


class Start(NamedTuple):
    summed_cost: int
    assignment: Assignment


class OnMesh:
    """The problem on one mesh, which can be solved from several starts."""

    def __init__(self, program: Program, mesh: Mesh) -> None:
        self.program = program
        self.mesh = mesh
        self._copy = program.base.cloned()
        self.problem = program.problem(self._copy, self._copy.move_to(mesh))

    def start_from(self, trials: Iterable[Trial], skipped: int = 0) -> Start:
        """The best of those solutions, in the best of the ways to carry it over."""
        assignments = [
            carried_over(trial.solution, self.problem, axes_of)
            for trial in trials
            for axes_of in axis_maps(trial.mesh, self.mesh)[skipped : tuning.AXIS_MAPS]
        ]
        starts = (
            Start(self.problem.summed_cost(own), own)
            for own in assignments or [self.problem.propagated]
        )
        return min(starts, key=lambda start: start.summed_cost)

    def with_replicas(self, line: Trial) -> Trial:
        """From a solution on one axis, with no argument or result split along the outer of two."""
        for node in self.problem.graph.nodes:
            if node.role in (NodeRole.ARGUMENT, NodeRole.RESULT):
                node.constrain(lambda choice: Axis(0) not in choice.shardings[-1].axes)
        return self.solved(carried_over(line.solution, self.problem, {0: (Axis(1),)}))

    def solved(self, start: Assignment, is_thorough: bool = False) -> Trial:
        solution = solve(replace(self.problem, propagated=start, has_wide_moves=is_thorough))
        end = self._copy.function.body.block.last_op
        uses = self.problem.graph.root.uses
        results = {i: solution.placement(*port) for (op, i), port in uses.items() if op is end}
        placements = self._copy.placements(solution)
        return Trial(self.program, self.mesh, solution, placements, results, figures_of(solution))
