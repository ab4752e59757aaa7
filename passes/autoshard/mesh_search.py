"""The search over meshes. Each further axis starts from the best solution with one axis fewer."""

from collections.abc import Iterable
from functools import cache, partial
from itertools import islice

from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.passes.autoshard.carrying import after_trades, with_new_roles
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.mesh_sizes import (
    MeshShape,
    neighbours,
    refinements,
    shape_of_mesh,
    shapes_of_rank,
)
from mesh_dialect.passes.autoshard.trials import OnMesh, Trial, effort
from mesh_dialect.progress import Progress
from mesh_dialect.sharding.mesh import Mesh, format_shape
from mesh_dialect.solver.graph import Assignment
from mesh_dialect.units import format_bytes, format_seconds


def preference(trial: Trial) -> tuple[int, float]:
    """The user's own mesh wins a close race, and else the one with fewer axes."""
    excess, seconds = trial.figures.rank
    axes = 0 if trial.is_given else len(shape_of_mesh(trial.mesh))
    return excess, seconds * (1 + tuning.WORTH_AN_AXIS * axes)


class MeshSearch:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.budget = tuning.SEARCH_BUDGET
        self.trials: dict[Mesh, Trial] = {}
        self.ops = 0
        self._on = cache(partial(OnMesh, program))

    def probe(self) -> Trial:
        """A first idea of how well the program shards: on one axis, and on one cut of that."""
        if not self.trials:
            self._search_rank(1)
            self._search_rank(2, most_meshes=1)
        return self.ranked()[0]

    def best_grid(self) -> Trial:
        """After `probe`, the best on up to two axes."""
        self._search_rank(2)
        return self.ranked()[0]

    def run(self) -> list[Trial]:
        """A trial for each mesh that was solved, the best first."""
        given = self.program.given
        for rank in range(1, tuning.MOST_AXES + 1):
            self._search_rank(rank)
        if given and given not in self.trials:
            self._solve_from(given)
        self._restart()
        if self.ops <= tuning.MOST_OPS_TO_POLISH:
            self._polish()
        self._trade()
        self._mirror(self.ranked()[0])
        self._replicate()
        return self.ranked()

    def _polish(self) -> None:
        """Wide moves take many times longer with each axis, so a third must have paid already."""
        ranked = self.ranked()
        most = max(len(shape_of_mesh(ranked[0].mesh)), 2)
        trials = (trial for trial in ranked if len(shape_of_mesh(trial.mesh)) <= most)
        for trial in islice(trials, tuning.POLISHED_MESHES):
            self._solve(trial.mesh, trial.solution.assignment, is_thorough=True)

    def _restart(self) -> None:
        """The solver changes an axis only where that pays at once, so it is given other roles."""
        grids = [trial for trial in self.ranked() if len(shape_of_mesh(trial.mesh)) > 1]
        if not grids:
            return
        best = grids[0]
        problem = self._on(best.mesh).problem
        for start in islice(with_new_roles(best.solution, problem), tuning.ROLES):
            if self._effort(len(shape_of_mesh(best.mesh))) > self.budget:
                return
            self._solve(best.mesh, start)

    def _trade(self) -> None:
        grids = (trial for trial in self.ranked() if len(shape_of_mesh(trial.mesh)) > 1)
        for trial in islice(grids, tuning.MESHES_TO_TRADE_ON):
            solution = trial.solution
            start = after_trades(solution)
            cost = solution.problem.summed_cost
            if cost(start) < cost(solution.assignment) * (1 - tuning.WORTH_A_TRADE):
                self._solve(trial.mesh, start)

    def _mirror(self, best: Trial) -> None:
        """Swapping two axes may cost the same, and yet overlap better."""
        shape = shape_of_mesh(best.mesh)
        if len(set(shape)) < len(shape) and self._can_afford(len(shape)):
            start = self._on(best.mesh).start_from([best], skipped=1)
            if start.summed_cost <= best.solution.summed_cost * (1 + tuning.WORTH_AN_AXIS):
                self._solve(best.mesh, start.assignment)

    def _replicate(self) -> None:
        """Replicas of the arguments along an outer axis send no less, but may hide more of it."""
        figures = self.ranked()[0].figures
        line = next((own for own in self.ranked() if len(shape_of_mesh(own.mesh)) == 1), None)
        waits = figures.waits_for_over(tuning.WAITING_FOR_REPLICAS)
        if line is None or self.program.given or figures.excess_bytes or not waits:
            return
        last = line
        for shape in sorted(shapes_of_rank(self.program.devices, 2)):
            mesh = self.program.mesh_of(shape)
            assert mesh is not None
            self._say_solving(mesh)
            trial = OnMesh(self.program, mesh).with_replicas(line)
            self._record(trial)
            is_behind = trial.figures.seconds > figures.seconds * tuning.FAR_BEHIND
            if is_behind or preference(trial) >= preference(last):
                return
            last = trial

    def ranked(self) -> list[Trial]:
        return sorted(self.trials.values(), key=preference)

    def _meshes(self, shapes: Iterable[MeshShape]) -> list[Mesh]:
        meshes = filter(None, map(self.program.mesh_of, shapes))
        return [mesh for mesh in meshes if mesh not in self.trials]

    def _effort(self, rank: int) -> int:
        return effort(self.ops, rank)

    def _can_afford(self, rank: int) -> bool:
        return self._effort(rank) <= self.budget or bool(self.ranked()[0].figures.excess_bytes)

    def _search_rank(self, rank: int, most_meshes: int | None = None) -> None:
        meshes = self._meshes(shapes_of_rank(self.program.devices, rank))
        if not self.trials:  # The user's own mesh, if no coarser one can hold the annotations.
            for mesh in sorted(meshes, key=lambda mesh: mesh != self.program.given)[:1]:
                self._solve_from(mesh)
        if not (meshes := [mesh for mesh in meshes if mesh not in self.trials]):
            return
        best = self.ranked()[0]
        machine = self.program.options.target
        assert machine is not None
        shape = shape_of_mesh(best.mesh)
        is_small = len(meshes) * self._effort(rank) <= tuning.SMALL_BUDGET
        probes = self._meshes(refinements(shape, machine)) if self._may_refine(rank) else []
        for mesh in islice(dict.fromkeys(probes + meshes if is_small else probes), most_meshes):
            if is_small or self._can_afford(rank):
                self._solve_from(mesh, self._starts(rank))
            if is_small and self.ops <= tuning.MOST_OPS_TO_START_AFRESH:
                self._solve_from(mesh)
        if most_meshes is None:
            self._climb(rank)

    def _may_refine(self, rank: int) -> bool:
        """If the last axis gained little, the next is not likely to gain more."""
        best, *others = self.ranked()
        if len(shape_of_mesh(best.mesh)) != rank - 1:
            return False
        coarser = (t.figures for t in others if len(shape_of_mesh(t.mesh)) < rank - 1)
        goal = best.figures.seconds * tuning.GAIN_TO_GO_ON
        return all(own.excess_bytes or own.seconds > goal for own in coarser)

    def _starts(self, rank: int) -> list[Trial]:
        """The best solution of this rank, and the best of a lower one."""
        ranked = self.ranked()
        alike = [trial for trial in ranked if len(shape_of_mesh(trial.mesh)) == rank]
        coarser = [trial for trial in ranked if len(shape_of_mesh(trial.mesh)) < rank]
        return [*coarser[:1], *alike[:1]]

    def _climb(self, rank: int) -> None:
        """While the best solution is cheaper on a mesh like its own, that mesh is solved."""
        while self._can_afford(rank):
            best = self.ranked()[0]
            if len(shape := shape_of_mesh(best.mesh)) != rank:
                return
            meshes = self._meshes(own for own in neighbours(shape) if 1 not in own)
            starts = {mesh: self._on(mesh).start_from([best]) for mesh in meshes}
            nearby = min(starts, key=lambda mesh: starts[mesh].summed_cost, default=None)
            if nearby is None:
                return
            is_cheaper = starts[nearby].summed_cost < best.solution.summed_cost
            if not is_cheaper and not best.figures.excess_bytes:
                return
            self._solve(nearby, starts[nearby].assignment)
            if self.ranked()[0] is best:
                return

    def _solve_from(self, mesh: Mesh, trials: Iterable[Trial] = ()) -> None:
        self._solve(mesh, self._on(mesh).start_from(trials).assignment)

    def _solve(self, mesh: Mesh, start: Assignment, is_thorough: bool = False) -> None:
        self._say_solving(mesh)
        self._record(self._on(mesh).solved(start, is_thorough))

    def _say_solving(self, mesh: Mesh) -> None:
        text = f"solving mesh {format_shape(mesh.shape)}"
        if self.trials and not (best := self.ranked()[0]).figures.excess_bytes:
            seconds = format_seconds(best.figures.seconds)
            text += f"; the best so far is {format_shape(best.mesh.shape)}, at {seconds}"
        Progress.say(text)

    def _record(self, trial: Trial) -> None:
        mesh = trial.mesh
        self.ops = len(trial.solution.assignment)
        self.budget -= self._effort(len(shape_of_mesh(mesh)))
        self.trials[mesh] = min(trial, self.trials.get(mesh, trial), key=preference)


def _doubled(mesh: Mesh, times: int) -> list[Mesh]:
    """In each of its axes."""
    shapes = (
        [size << times * (n == number) for n, size in enumerate(mesh.static_shape)]
        for number, own in enumerate(mesh.static_shape)
        if own > 1 or mesh.size == 1
    )
    return [Mesh(shape, axis_names=mesh.axis_names) for shape in shapes]


def devices_that_would_do(trial: Trial) -> str:
    """Advice, from solving on twice the devices until the solution fits or stops shrinking."""
    program = trial.program
    if program.is_mesh_fixed:
        return "the program fixes its mesh, so more devices were not tried"
    while (figures := trial.figures).excess_bytes:
        # Memory shrinks no faster than the devices grow.
        shortfall = figures.peak_bytes // (figures.peak_bytes - figures.excess_bytes)
        times = max(shortfall.bit_length() - 1, 1)
        if trial.mesh.size << times > tuning.MOST_DEVICES_TO_ADVISE:
            break
        Progress.say(f"nothing fits; trying {trial.mesh.size << times} devices")
        larger = (OnMesh(program.grown(trial.mesh, m), m) for m in _doubled(trial.mesh, times))
        starts = {each: each.start_from([trial]) for each in larger}
        chosen = min(starts, key=lambda each: starts[each].summed_cost)
        program = chosen.program
        trial = chosen.solved(starts[chosen].assignment)
        goal = figures.peak_bytes * tuning.STILL_SHRINKING
        if trial.figures.excess_bytes and trial.figures.peak_bytes > goal:  # Another axis may help.
            trial = min(trial, MeshSearch(program).run()[0], key=preference)
        if trial.figures.peak_bytes > goal:
            break
    needs = f"{format_bytes(trial.figures.peak_bytes)} each"
    if trial.figures.excess_bytes:
        return f"more devices do not seem to help, since {trial.mesh.size} still need {needs}"
    return f"{trial.mesh.size} devices would do, with {needs}"
