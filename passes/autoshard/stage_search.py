"""The search over pipelines: how many stages, which layers each gets, and the schedule.

Each of p stages does a p-th of the step. So a *probe* solves the whole step on one stage's devices,
with the memory of all. That gives a mesh, the weights' shardings and an estimate. Only the best
probe is cut into stages and partitioned.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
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
from mesh_dialect.passes.autoshard.trials import Figures, Trial
from mesh_dialect.passes.recipe import Recipe
from mesh_dialect.progress import Progress

_WORTH_STAGES = 0.02
"""The share of the step time that stages must save, and each further probe must promise."""
_MICROBATCHES_PER_STAGE = 4
"""Where the search starts. The stages then idle for a fifth of the step, or less if interleaved."""
_RUNS = 1, 2, 4
"""Of layers on a stage."""
_MOST_PROBES = 5
_HEADROOM = 0.7
"""The share of the free memory for activations. Gradients and gathered weights need the rest."""


class _Shape(NamedTuple):
    stages: int
    recipe: Recipe


@dataclass(frozen=True)
class _Probe:
    shape: _Shape
    trial: Trial
    seconds: dict[int, float]
    """Estimates, by the runs of layers on a stage."""

    @property
    def rank(self) -> tuple[float, float]:
        return self.trial.figures.excess_bytes / self.shape.stages, min(self.seconds.values())


class _Cuts(NamedTuple):
    """Times are multiples of an even share of the step's work."""

    starts: list[int]
    busiest: float
    """The work of the stage that has the most."""
    crossing: float
    """Of the whole batch, from one run to the next."""


def _stretch(cuts: _Cuts, stages: int, runs: int, microbatches: int, overlap: float) -> float:
    """The step, with the time in which stages idle and send."""
    # Too few microbatches leave a gap in each lap.
    gaps = (runs - 1) * max(stages - microbatches, 0) + stages - 1
    # Under 1F1B every p-th microbatch waits for a transfer's way there and back.
    awaited = 2 * (stages - 1) * (runs if runs > 1 else 1 + microbatches / stages)
    sending = 2 * runs * (1 - overlap) + awaited / microbatches
    return cuts.busiest + gaps / (runs * microbatches) + cuts.crossing * sending


def beats(figures: Figures, goal: Figures) -> bool:
    """Whether a pipeline is to take the place of the best solution on one mesh."""
    is_faster = figures.seconds < goal.seconds * (1 - _WORTH_STAGES)
    return not figures.excess_bytes and (is_faster or bool(goal.excess_bytes))


class _Search:
    def __init__(self, recipes: RecipeSearch, goal: Figures | None) -> None:
        self.recipes = recipes
        self.plain = recipes.plain
        self.goal = goal
        machine = self.plain.options.target
        assert machine is not None
        self.machine = machine
        self._fastest_group = machine.links[0].devices or self.plain.devices
        """How many devices the fastest links join."""
        self.probes: dict[_Shape, _Probe] = {}
        self._cuts = cache(self._find_cuts)

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.plain.base.cloned().function, self.recipes.batch.arguments)

    def _could_win(self, seconds: float) -> bool:
        goal = self.goal
        return (
            goal is None or bool(goal.excess_bytes) or seconds < goal.seconds * (1 - _WORTH_STAGES)
        )

    def _find_cuts(self, stages: int, runs: int) -> _Cuts | None:
        layers = self.layers
        if sum(bool(layer.flops) for layer in layers) < stages * runs:
            return None
        total = sum(layer.flops for layer in layers)
        work = [layer.flops / total for layer in layers]
        devices = self.plain.devices
        links = self.machine.links
        link = next((own for own in links if (own.devices or devices) >= devices), links[-1])
        rate = link.bandwidth * link.send_share * self.recipes.least_seconds * devices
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
                runs == 1 and not self.goal
            )
            if not are_slabs and not is_wanted:
                return None
        loads = [sum(work[start:stop]) for start, stop in pairwise(cuts)]
        busiest = max(sum(loads[stage::stages]) for stage in range(stages))
        return _Cuts(cuts, stages * busiest, stages * max(entering[own] for own in cuts[1:-1]))

    def _stretches(self, stages: int, microbatches: int) -> dict[int, float]:
        """By the runs on a stage: the step, as a multiple of an even share of the work."""
        schedule = self.plain.options.schedule
        allowed = {"auto": _RUNS, "interleaved": _RUNS[1:]}.get(schedule, _RUNS[:1])
        found = {}
        for runs in allowed:
            if cut := self._cuts(stages, runs):
                found[runs] = _stretch(cut, stages, runs, microbatches, self.machine.overlap)
        return found

    def _stage_counts(self) -> list[int]:
        devices = self.plain.devices
        wanted = self.recipes.wishes.stages
        counts = [wanted] if wanted else range(2, min(devices, len(self.layers)) + 1)
        most = self.recipes.counts[-1]
        stretches = {own: self._stretches(own, most) for own in counts if devices % own == 0}
        least = {own: min(each.values()) for own, each in stretches.items() if each}
        return [own for own in least if self._could_win(self.recipes.least_seconds * least[own])]

    def _activations(self, recipe: Recipe) -> float:
        """Of one microbatch, on whole tensors."""
        whole = recipe._replace(microbatches=self.recipes.first.microbatches)
        held = max(self.recipes.peak(whole) - self.recipes.state, 0)
        return held * whole.microbatches / recipe.microbatches

    def _first_shape(self, stages: int) -> _Shape:
        """The least recomputation, and then the fewest microbatches, that may fit."""
        counts = self.recipes.counts
        counts = [own for own in counts if own >= _MICROBATCHES_PER_STAGE * stages] or counts[-1:]
        room = self.recipes.room - self.recipes.state
        recipe = self.recipes.first
        for level, count in ((own, n) for own in self.recipes.recomputations() for n in counts):
            recipe = level._replace(microbatches=count)
            # The first stage holds as many microbatches as there are stages.
            if self._activations(recipe) * stages <= room * _HEADROOM:
                break
        return _Shape(stages, recipe)

    def _probe(self, shape: _Shape) -> _Probe:
        if shape not in self.probes:
            stages, recipe = shape
            devices = self.plain.devices // stages
            limit = self.plain.options.limit or 0
            held = min(self._activations(recipe) / devices, limit)
            pooled = int(stages * (limit - held) + held)
            options = replace(self.plain.options, memory_limit=pooled)
            trial = MeshSearch(self.recipes.program(recipe).on(devices, options)).probe()
            stretches = self._stretches(stages, recipe.microbatches)
            seconds = {
                runs: trial.figures.seconds / stages * own for runs, own in stretches.items()
            }
            self.probes[shape] = _Probe(shape, trial, seconds)
        return self.probes[shape]

    def _neighbours(self, probe: _Probe, stage_counts: Sequence[int]) -> Iterator[_Shape]:
        """Those that a bound lets be notably better."""
        stages, recipe = probe.shape
        figures = probe.trial.figures
        goal = min(probe.seconds.values()) * (1 - _WORTH_STAGES)
        more = [own for own in self.recipes.counts if own > recipe.microbatches][:1]
        shapes = [_Shape(stages, recipe._replace(microbatches=count)) for count in more]
        place = stage_counts.index(stages)
        shapes += map(
            self._first_shape, [*stage_counts[place + 1 :][:1], *stage_counts[:place][-1:]]
        )
        if figures.excess_bytes:
            *_, leanest = self.recipes.recomputations()
            yield _Shape(stages, leanest._replace(microbatches=recipe.microbatches))
            yield from shapes
            return
        for shape in shapes:
            stretch = min(self._stretches(shape.stages, shape.recipe.microbatches).values())
            least = self._least_busy(probe, shape.stages) * stretch
            if least < goal and self._could_win(least):
                yield shape

    def _least_busy(self, probe: _Probe, stages: int) -> float:
        """The time of one of so many stages. Fewer devices wait less for their own collectives."""
        figures = probe.trial.figures
        probed = probe.shape.stages
        waiting = figures.seconds - figures.compute_seconds
        if stages > probed:
            spans_slow_links = probed * self._fastest_group < self.plain.devices
            waiting = 0 if spans_slow_links else waiting * probed / stages
        return (figures.compute_seconds + waiting) / probed

    def _best_probe(self, stage_counts: Sequence[int]) -> _Probe:
        """It starts with the fewest stages that lie within the machine's fastest links."""
        most = max(self.recipes.counts[-1] // _MICROBATCHES_PER_STAGE, stage_counts[0])
        usable = [own for own in stage_counts if own <= most]
        within = (own for own in usable if own * self._fastest_group >= self.plain.devices)
        first = next(within, usable[-1])
        best = self._probe(self._first_shape(first))
        while len(self.probes) < _MOST_PROBES:
            fresh = (own for own in self._neighbours(best, stage_counts) if own not in self.probes)
            if (shape := next(fresh, None)) is None:
                break
            best = min(best, self._probe(shape), key=lambda probe: probe.rank)
        return best

    def _partitioned(self, probe: _Probe, runs: int) -> Pipelined:
        stages, recipe = probe.shape
        cut = self._cuts(stages, runs)
        assert cut is not None
        homes = homes_of(self.layers, cut.starts, stages)
        schedule = self.plain.options.schedule
        if schedule == "auto":
            schedule = "interleaved" if runs > 1 else "1f1b"
        shardings = shardings_in(probe.trial, homes)
        dealing = Dealing(recipe, stages, probe.trial.mesh, runs, schedule, homes, shardings)
        Progress.say(f"partitioning {stages} stages under {schedule}")
        return pipelined(self.recipes.program(recipe), dealing)

    def run(self) -> list[Pipelined]:
        if not (stage_counts := self._stage_counts()):
            return []
        probe = self._best_probe(stage_counts)
        least = min(probe.seconds.values())
        if not self._could_win(least):
            return []
        # More runs hold more, and are more to read.
        runs = min(
            own for own in probe.seconds if probe.seconds[own] <= least * (1 + _WORTH_STAGES)
        )
        found = [self._partitioned(probe, runs)]
        figures = found[0].figures
        fewer = [own for own in probe.seconds if own < runs]
        if fewer and (
            figures.excess_bytes or probe.seconds[fewer[-1]] < figures.seconds * (1 - _WORTH_STAGES)
        ):
            found.append(self._partitioned(probe, fewer[0 if figures.excess_bytes else -1]))
        return sorted(found, key=lambda each: each.figures.rank)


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
