"""The textbook's grid: strategy, mesh, stages, runs of layers, microbatches and recomputation.

A strategy annotates a step as `plain_models` says, and our passes rewrite and partition it. The
point with the least lower bound is worked on next, until no bound is below the best step. Bounds
come from *probes*: the whole step on one stage's devices, of which each of p stages does a p-th.
A sketch of the schedule then bounds a pipeline, until one with that schedule has been partitioned.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import inf
from typing import NamedTuple

from plain_models import Model
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect import Machine, MeshError, MeshWarning, PartitionPass, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.dealing import Dealing, homes_of
from mesh_dialect.passes.autoshard.layers import balanced_cuts, layers_of
from mesh_dialect.passes.autoshard.recipe_search import RecipeSearch, Wishes
from mesh_dialect.passes.autoshard.sketching import Sketch
from mesh_dialect.passes.autoshard.trials import Figures, OnMesh
from mesh_dialect.passes.partition import Forecast
from mesh_dialect.passes.recipe import Recipe
from mesh_dialect.passes.support.importing import convert_annotations
from mesh_dialect.sharding.mesh import Mesh, format_shape
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.annotations import producer_claim
from mesh_dialect.solver.solution import Solution

_AMPLE_BYTES = 1 << 60
_ROUGHNESS = 1.03
"""A probe is solved with less effort, and is taken to be at most so many times too slow."""
_SKETCH_ERROR = 1.08
"""The same for a sketch."""


class Result(NamedTuple):
    seconds: float
    compute_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        share = self.compute_seconds / self.seconds
        return f"{1e3 * self.seconds:8.1f} {share:7.0%} {self.peak_bytes / 1e9:6.1f}"


class Layout(NamedTuple):
    strategy: str
    shape: tuple[int, ...]
    """Of one stage."""
    stages: int


class Point(NamedTuple):
    layout: Layout
    runs: int
    recipe: Recipe

    @property
    def schedule(self) -> tuple[int, int, int]:
        return self.layout.stages, self.runs, self.recipe.microbatches

    def __str__(self) -> str:
        strategy, shape, stages = self.layout
        pipeline = f"{stages} stages in {self.runs} runs" * (stages > 1)
        parts = f"{strategy} on {format_shape(shape)}", pipeline, str(self.recipe)
        return "; ".join(filter(None, parts))


def estimated(module: ModuleOp, machine: Machine, limit: int | None = None) -> Result:
    """It partitions `module`, and recomputes no more than that does already."""
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        options = Forecast(machine=machine, memory_limit=limit, recompute="none")
        options.apply(make_context(), module)
    summary = summarize(module, "main", machine)
    assert summary.step is not None
    return Result(summary.step.seconds, summary.step.compute_seconds, summary.peak_bytes)


def _argument_bytes(solution: Solution) -> int:
    graph = solution.problem.graph
    arguments = (graph.root.values[own] for own in graph.root.function.args)
    return sum(own.tensor.tile_bytes(own.source(solution.assignment)) for own in arguments)


def _schedule(runs: int) -> str:
    return "interleaved" if runs > 1 else "1f1b"


class Textbook:
    def __init__(self, model: Model, devices: int, machine: Machine) -> None:
        self.model = model
        self.devices = devices
        self.machine = machine
        function = find_function(read_module(model.plain().text()), "main")
        plain = Program(function, devices, PartitionPass(machine=machine), is_even=False)
        self.recipes = RecipeSearch(plain, Wishes())
        has_batch = self.recipes.counts[-1] > 1
        batch = self.recipes.batch.arguments if has_batch else ()
        self.layers = layers_of(plain.base.cloned().function, batch)
        self.levels = [recipe.recompute for recipe in self.recipes.recomputations()]
        """Of recomputation, the least first."""
        self.results: dict[Point, Result] = {}
        """Of those that fit."""
        self._probes: dict[Layout, dict[Recipe, Figures]] = defaultdict(dict)
        self._unlimited: dict[Point, Result] = {}
        """With memory to spare."""
        self._state_bytes: dict[Layout, int] = {}
        self._text = cache(self._lowered)
        self._cuts = cache(self._even_cuts)
        self._sketched = cache(self._sketched_seconds)
        self._work = cache(self._seconds_on_one_device)

    def _pipelines(self) -> Iterator[tuple[int, int]]:
        """The stages, and the runs of layers on each."""
        yield 1, 1
        layers = sum(bool(layer.flops) for layer in self.layers)
        for stages in range(2, self.devices + 1):
            if self.devices % stages == 0:
                yield from ((stages, runs) for runs in (1, 2, 4) if stages * runs <= layers)

    def _microbatch_counts(self, layout: Layout) -> Iterator[int]:
        """Each replica gets whole examples, and each stage can be busy."""
        for count in self.recipes.counts:
            is_even = count == 1 or self._examples_of_replica(layout) % count == 0
            if is_even and count >= layout.stages:
                yield count

    def _examples_of_replica(self, layout: Layout) -> int:
        rules = self.model.strategies[layout.strategy]
        return self.model.tile_size("batch", rules, layout.shape)

    def points(self) -> Iterator[Point]:
        for stages, runs in self._pipelines():
            for strategy, shape in self.model.layouts(self.devices // stages):
                layout = Layout(strategy, shape, stages)
                for count in self._microbatch_counts(layout):
                    yield from (Point(layout, runs, Recipe(count, own)) for own in self.levels)

    def _lowered(self, layout: Layout) -> str:
        return self.model.split(self.model.strategies[layout.strategy], layout.shape).text()

    def _annotated(self, layout: Layout) -> ModuleOp:
        module = read_module(self._text(layout))
        convert_annotations(make_context(), module)
        return module

    def _even_cuts(self, runs: int) -> list[int]:
        work = [layer.flops for layer in self.layers]
        return balanced_cuts(work, [0] * len(work), runs)

    def _sketched_seconds(self, stages: int, runs: int, microbatches: int, busy: float) -> float:
        if stages == 1:
            return busy
        cuts = self._cuts(stages * runs)
        sketch = Sketch.of(self.layers, cuts, stages, _schedule(runs), self.machine, self.devices)
        return sketch.seconds(microbatches, self.recipes.least_seconds, busy)

    def _in_stages(self, point: Point) -> ModuleOp:
        """Each weight is sharded on its stage as the strategy says. The runs have equal FLOPs."""
        _, shape, stages = point.layout
        shardings: dict[tuple[str, int], Sharding] = {
            ("argument", argument.index): claim.placement.sharding
            for argument in find_function(self._annotated(point.layout), "main").args
            if (claim := producer_claim(argument))
        }
        mesh = Mesh(shape, axis_names="xy"[: len(shape)])
        schedule = _schedule(point.runs)
        homes = homes_of(self.layers, self._cuts(stages * point.runs), stages)
        copy = self.recipes.program(point.recipe).original.cloned()
        dealing = Dealing(point.recipe, stages, mesh, point.runs, schedule, homes, shardings)
        dealing.write(copy.function)
        return copy.module

    def _on_one_mesh(self, layout: Layout, recipe: Recipe) -> ModuleOp:
        module = self._annotated(layout)
        recipe.apply(find_function(module, "main"))
        return module

    def _probe(self, layout: Layout, recipe: Recipe) -> None:
        """With memory to spare, so that no leaner recipe can be faster."""
        module = self._on_one_mesh(layout, recipe)
        options = PartitionPass(machine=self.machine, memory_limit=_AMPLE_BYTES)
        program = Program(find_function(module, "main"), None, options, is_even=False)
        assert program.given is not None
        on_mesh = OnMesh(program, program.given)
        trial = on_mesh.solved(on_mesh.problem.propagated)
        self._probes[layout][recipe] = trial.figures
        self._state_bytes[layout] = _argument_bytes(trial.solution)

    def _module(self, point: Point) -> ModuleOp:
        layout, _, recipe = point
        return self._in_stages(point) if layout.stages > 1 else self._on_one_mesh(layout, recipe)

    def estimate(self, point: Point) -> None:
        limit = self.machine.usable_bytes
        result = estimated(self._module(point), self.machine, _AMPLE_BYTES)
        self._unlimited[point] = result
        if result.peak_bytes > limit and result.seconds / _ROUGHNESS < self._best_seconds:
            result = estimated(self._module(point), self.machine)
        if result.peak_bytes <= limit:
            self.results[point] = result

    @property
    def _best_seconds(self) -> float:
        return min((result.seconds for result in self.results.values()), default=inf)

    def _seconds_on_one_device(self, level: str) -> float:
        function = self.recipes.program(Recipe(recompute=level)).base.function
        return estimate_step(function, self.machine).seconds

    def _may_fit(self, point: Point) -> bool:
        """If the activations were shared evenly."""
        stages = point.layout.stages
        count, level = point.recipe
        activations = self.recipes.peak(Recipe(recompute=level)) - self.recipes.state
        in_flight = activations * min(stages, count) / count / self.devices
        whole_state = self.recipes.state * stages / self.devices
        state = self._state_bytes.get(point.layout, whole_state) / stages
        return state + in_flight <= self.machine.usable_bytes

    def _busy(self, point: Point) -> float:
        """The least time of a stage. More microbatches or recomputation never make it faster."""
        count, level = point.recipe
        work = self._work(level) / self._work("none")
        bounds = [self.recipes.least_seconds * work]
        for recipe, probe in self._probes[point.layout].items():
            if recipe.microbatches <= count:
                seconds = max(probe.seconds, probe.compute_seconds * work)
                bounds.append(seconds / point.layout.stages / _ROUGHNESS)
        return max(bounds)

    def _least_seconds(self, point: Point) -> float:
        if not self._may_fit(point):
            return inf
        sketched = self._sketched(*point.schedule, self._busy(point))
        if point.layout.stages == 1:
            return sketched
        corrections = (
            result.seconds - self._sketched(*other.schedule, self._busy(other))
            for other, result in self._unlimited.items()
            if other.schedule == point.schedule
        )
        return sketched + min(corrections, default=sketched / _SKETCH_ERROR - sketched)

    def _missing_probe(self, point: Point) -> Recipe | None:
        """The one with the fewest microbatches, which bounds all with more."""
        counts = self._microbatch_counts(point.layout)
        wanted = (Recipe(own) for own in counts if own <= point.recipe.microbatches)
        return next((own for own in wanted if own not in self._probes[point.layout]), None)

    def best(self) -> tuple[Point, Result] | None:
        bounds = {point: self._least_seconds(point) for point in self.points()}
        while bounds:
            point = min(bounds, key=bounds.__getitem__)
            if bounds[point] >= self._best_seconds:
                break
            try:
                if recipe := self._missing_probe(point):
                    self._probe(point.layout, recipe)
                else:
                    del bounds[point]
                    self.estimate(point)
            except MeshError:  # The microbatches cannot be cut.
                bounds.pop(point, None)
            alike = [own for own in bounds if own.layout.stages == point.layout.stages]
            bounds |= {own: self._least_seconds(own) for own in alike}
        return min(self.results.items(), key=lambda pair: pair[1], default=None)
