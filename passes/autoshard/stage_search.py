"""The search over pipelines: how many stages, which layers each gets, and the schedule.

Each of p stages does a p-th of the step. So a *probe* solves the whole step on one stage's devices,
with the memory of all. That gives a mesh, the weights' shardings and the time that a stage works,
from which a sketch of the schedule gives the step's. Only the best are cut and partitioned.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from math import inf, sqrt
from typing import NamedTuple

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.passes.autoshard.dealing import (
    Dealing,
    Pipelined,
    homes_of,
    pipelined,
    shardings_in,
)
from mesh_dialect.passes.autoshard.layers import Layer, balanced_cuts, layers_of
from mesh_dialect.passes.autoshard.mesh_search import MeshSearch
from mesh_dialect.passes.autoshard.recipe_search import RecipeSearch
from mesh_dialect.passes.autoshard.sketching import Sketch
from mesh_dialect.passes.autoshard.trials import Figures
from mesh_dialect.passes.recipe import Recipe
from mesh_dialect.progress import Progress
from mesh_dialect.resharding.traffic import link_between

_WORTH_STAGES = 0.01
"""The share of the step time that stages must save, and each further probe must promise."""
_MICROBATCHES_PER_STAGE = 4
"""Where the search starts. The stages then idle for a fifth of the step, or less if interleaved."""
_RUNS = 1, 2, 4
"""Of layers on a stage."""
_MOST_PROBES = 6
_MOST_PIPELINES = 3
_HEADROOM = 0.7
"""The share of the free memory for activations. Gradients and gathered weights need the rest."""


class _Shape(NamedTuple):
    stages: int
    recipe: Recipe


class _Candidate(NamedTuple):
    """By its estimates. The better one is the less."""

    excess_bytes: float
    seconds: float
    shape: _Shape
    runs: int


def beats(figures: Figures, goal: Figures) -> bool:
    """Whether a pipeline is to take the place of the best solution on one mesh."""
    is_faster = figures.seconds < goal.seconds * (1 - _WORTH_STAGES)
    return not figures.excess_bytes and (is_faster or bool(goal.excess_bytes))


def _in_flight(schedule: str, stages: int, runs: int, microbatches: int) -> float:
    """How many microbatches' activations the first stage holds."""
    if schedule == "gpipe":
        return microbatches
    if schedule == "none":
        return 1
    tasks_ahead = stages if runs == 1 else (runs + 1) * stages - 1
    return min(tasks_ahead / runs, microbatches)


class _Search:
    def __init__(self, recipes: RecipeSearch, goal: Figures | None) -> None:
        self.recipes = recipes
        self.plain = recipes.plain
        self.seconds_to_beat = inf if goal is None or goal.excess_bytes else goal.seconds
        machine = self.plain.options.target
        assert machine is not None
        self.machine = machine
        self._fastest_group = machine.links[0].devices or self.plain.devices
        """How many devices the fastest links join."""
        self._headroom = _HEADROOM
        self._probes: dict[_Shape, MeshSearch] = {}
        self._pipelines: dict[tuple[_Shape, int], Pipelined] = {}
        """By their shapes and runs."""
        self._cuts = cache(self._find_cuts)
        self._seconds = cache(self._sketched_seconds)

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.plain.base.cloned().function, self.recipes.batch.arguments)

    def _could_win(self, seconds: float) -> bool:
        return seconds < self.seconds_to_beat * (1 - _WORTH_STAGES)

    def _find_cuts(self, stages: int, runs: int) -> list[int] | None:
        layers = self.layers
        if sum(bool(layer.flops) for layer in layers) < stages * runs:
            return None
        total = sum(layer.flops for layer in layers)
        work = [layer.flops / total for layer in layers]
        devices = self.plain.devices
        link = link_between(self.machine, 0, devices - 1)
        rate = link.bandwidth * self.recipes.least_seconds * devices
        entering = [layer.entering_bytes / rate for layer in layers]
        cuts = balanced_cuts(work, entering, stages * runs)
        rows = [float(layer.weights.is_stacked) for layer in layers]
        if self.plain.is_even and any(rows):
            # A `jax.Array` has equally many rows on each stage, and others would be copied.
            if sum(rows) >= stages * runs:
                cuts = balanced_cuts(rows, [0] * len(rows), stages * runs)
            homes = homes_of(layers, cuts, stages).values()
            are_slabs = runs == 1 and all(len({count for _, count in own}) == 1 for own in homes)
            is_wanted = self.plain.options.schedule == "interleaved" or (
                runs == 1 and bool(self.recipes.wishes.stages)
            )
            if not are_slabs and not is_wanted:
                return None
        return cuts

    def _runs(self, stages: int) -> list[int]:
        """The numbers of runs that so many stages can have."""
        wanted = self.plain.options.schedule
        allowed = {"auto": _RUNS, "interleaved": _RUNS[1:]}.get(wanted, _RUNS[:1])
        return [runs for runs in allowed if self._cuts(stages, runs)]

    def _schedule(self, runs: int) -> str:
        wanted = self.plain.options.schedule
        return wanted if wanted != "auto" else "interleaved" if runs > 1 else "1f1b"

    def _sketched_seconds(self, stages: int, runs: int, microbatches: int, busy: float) -> float:
        cuts = self._cuts(stages, runs)
        assert cuts is not None
        schedule = self._schedule(runs)
        sketch = Sketch.of(self.layers, cuts, stages, schedule, self.machine, self.plain.devices)
        return sketch.seconds(microbatches, self.recipes.least_seconds, busy)

    @cached_property
    def _stage_counts(self) -> list[int]:
        """Those that could win, if the devices of a stage sent each other nothing."""
        devices = self.plain.devices
        wanted = self.recipes.wishes.stages
        counts = [wanted] if wanted else range(2, min(devices, len(self.layers)) + 1)
        ideal = self.recipes.counts[-1], self.recipes.least_seconds
        return [
            stages
            for stages in counts
            if devices % stages == 0
            if any(
                self._could_win(self._seconds(stages, own, *ideal)) for own in self._runs(stages)
            )
        ]

    def _activations(self, recipe: Recipe) -> float:
        """Of one microbatch, on whole tensors."""
        whole = recipe._replace(microbatches=self.recipes.first.microbatches)
        held = max(self.recipes.peak(whole) - self.recipes.state, 0)
        return held * whole.microbatches / recipe.microbatches

    def _held(self, shape: _Shape, runs: int) -> float:
        """The activations on all devices, if each stage had as many as the first."""
        stages, recipe = shape
        in_flight = _in_flight(self._schedule(runs), stages, runs, recipe.microbatches)
        return self._activations(recipe) * in_flight

    def _shortfall(self, shape: _Shape, runs: int) -> float:
        room = self.recipes.room - self.recipes.state
        return max(self._held(shape, runs) - room * self._headroom, 0)

    def _lightest(self, stages: int, microbatches: int, runs: int) -> _Shape:
        """With the least recomputation that may fit, or else with the most."""
        levels = self.recipes.recomputations()
        shapes = [_Shape(stages, own._replace(microbatches=microbatches)) for own in levels]
        return min(shapes, key=lambda shape: self._shortfall(shape, runs))

    def _first_shape(self, stages: int) -> _Shape:
        """The least recomputation, and then the fewest microbatches, that may fit."""
        counts = self.recipes.counts
        counts = [own for own in counts if own >= _MICROBATCHES_PER_STAGE * stages] or counts[-1:]
        levels = self.recipes.recomputations()
        shapes = [_Shape(stages, own._replace(microbatches=n)) for own in levels for n in counts]
        return min(shapes, key=lambda shape: self._shortfall(shape, self._runs(stages)[0]))

    def _probe(self, shape: _Shape) -> None:
        stages, recipe = shape
        devices = self.plain.devices // stages
        limit = self.plain.options.limit or 0
        held = min(self._activations(recipe) / devices, limit)
        pooled = int(stages * (limit - held) + held)
        options = replace(self.plain.options, memory_limit=pooled)
        self._probes[shape] = MeshSearch(self.recipes.program(recipe).on(devices, options))
        self._probes[shape].probe()

    def _figures(self, shape: _Shape) -> Figures:
        return self._probes[shape].ranked()[0].figures

    def _candidate(self, shape: _Shape, runs: int, busy: float, excess: int = 0) -> _Candidate:
        seconds = self._seconds(shape.stages, runs, shape.recipe.microbatches, busy)
        # More runs are more to read.
        seconds *= 1 + _WORTH_STAGES * _RUNS.index(runs)
        shortfall = self._shortfall(shape, runs) / self.plain.devices
        return _Candidate(excess / shape.stages + shortfall, seconds, shape, runs)

    def _probed(self) -> Iterator[_Candidate]:
        """Those that are not partitioned yet."""
        for shape in self._probes:
            figures = self._figures(shape)
            busy = figures.seconds / shape.stages
            for runs in self._runs(shape.stages):
                if (shape, runs) not in self._pipelines:
                    yield self._candidate(shape, runs, busy, figures.excess_bytes)

    def _hoped_busy(self, shape: _Shape, probed: _Shape) -> float:
        """What a stage loses in a probe shrinks at best with its microbatches or its devices."""
        figures = self._figures(probed)
        stages = probed.stages
        lost = figures.compute_seconds / stages - self.recipes.least_seconds_of(probed.recipe)
        waiting = (figures.seconds - figures.compute_seconds) / stages
        if shape.stages > stages:
            spans_slow_links = stages * self._fastest_group < self.plain.devices
            waiting *= 0 if spans_slow_links else stages / shape.stages
        # The examples that a device has at a time, as a multiple of the probe's.
        growth = shape.stages * probed.recipe.microbatches / stages / shape.recipe.microbatches
        lost /= growth if growth > 1 else sqrt(growth)
        return self.recipes.least_seconds_of(shape.recipe) + lost + waiting / max(growth, 1)

    def _hope(self, shape: _Shape, runs: int) -> _Candidate:
        """The best that an unprobed shape may do, by the probes with the nearest stage count."""
        gaps = {own: abs(own.stages - shape.stages) for own in self._probes}
        nearest = (own for own in gaps if gaps[own] == min(gaps.values()))
        return self._candidate(shape, runs, max(self._hoped_busy(shape, own) for own in nearest))

    def _neighbours(self, probed: _Shape) -> Iterator[_Candidate]:
        """With the next numbers of microbatches and of stages, at the best that they may do."""
        stages, recipe = probed
        place = self._stage_counts.index(stages)
        for own in self._stage_counts[max(place - 1, 0) : place + 2]:
            middle = recipe.microbatches * own / stages
            counts = sorted(self.recipes.counts, key=lambda n, m=middle: max(n / m, m / n))[:3]
            for count in counts:
                for runs in self._runs(own):
                    yield self._hope(self._lightest(own, count, runs), runs)
        if self._figures(probed).excess_bytes:
            *_, leanest = self.recipes.recomputations()
            shape = _Shape(stages, leanest._replace(microbatches=recipe.microbatches))
            yield self._hope(shape, self._runs(stages)[0])

    def _hoped_for(self, centre: _Shape) -> _Candidate | None:
        fresh = (own for own in self._neighbours(centre) if own.shape not in self._probes)
        return min(fresh, default=None)

    def _best_candidate(self, centre: _Shape, most_probes: int) -> _Candidate | None:
        """It probes around the best so far, for as long as that promises a notably better one."""
        best = min(self._probed(), default=None)
        while len(self._probes) < most_probes:
            hope = self._hoped_for(centre)
            if hope is None or not self._could_win(hope.seconds):
                break
            if best and hope[:2] >= (best.excess_bytes, best.seconds * (1 - _WORTH_STAGES)):
                break
            self._probe(hope.shape)
            best = min(self._probed())
            centre = best.shape
        return best

    def _partition(self, shape: _Shape, runs: int) -> None:
        stages, recipe = shape
        cuts = self._cuts(stages, runs)
        assert cuts is not None
        homes = homes_of(self.layers, cuts, stages)
        schedule = self._schedule(runs)
        trial = self._probes[shape].best_grid()
        shardings = shardings_in(trial, homes)
        dealing = Dealing(recipe, stages, trial.mesh, runs, schedule, homes, shardings)
        Progress.say(f"partitioning {stages} stages under {schedule}")
        found = self._pipelines[shape, runs] = pipelined(self.recipes.program(recipe), dealing)
        if found.figures.excess_bytes:
            taken = found.figures.peak_bytes * self.plain.devices - self.recipes.state
            self._headroom = min(self._headroom, self._held(shape, runs) / max(taken, 1))
        else:
            self.seconds_to_beat = min(self.seconds_to_beat, found.figures.seconds)

    def _first_stages(self) -> int:
        """The fewest that lie within the machine's fastest links."""
        most = max(self.recipes.counts[-1] // _MICROBATCHES_PER_STAGE, self._stage_counts[0])
        usable = [own for own in self._stage_counts if own <= most]
        within = (own for own in usable if own * self._fastest_group >= self.plain.devices)
        return next(within, usable[-1])

    def run(self) -> list[Pipelined]:
        if not self._stage_counts:
            return []
        centre = self._first_shape(self._first_stages())
        self._probe(centre)
        for number in range(_MOST_PIPELINES):
            best = self._best_candidate(centre, _MOST_PROBES + number)
            if best is None or not self._could_win(best.seconds):
                break
            if best.excess_bytes and self._pipelines:
                break
            self._partition(best.shape, best.runs)
            centre = best.shape
        return sorted(self._pipelines.values(), key=lambda each: each.figures.rank)


def best_pipelines(recipes: RecipeSearch, goal: Figures | None) -> list[Pipelined]:
    """The best first. `goal` is the best without stages, or None if the user asks for them."""
    function = recipes.plain.original.function
    if goal is not None:
        try:
            return _Search(recipes, goal).run() if recipes.counts[-1] > 1 else []
        except MeshError:  # Such as an op that cannot be cut. The step stays on one mesh.
            return []
    search = _Search(recipes, None)
    if not (found := search.run()):
        count = sum(bool(layer.flops) for layer in search.layers)
        cause = (
            f"it applies weights to the batch in {count} layers, which are too few; a stack of "
            "weights counts as one, unless a scan without `unroll` runs over its first dimension"
        )
        raise MeshError(
            f"cannot cut the step into {recipes.wishes.stages} stages: {cause}", function
        )
    return found
