"""The textbook's grid: strategy, mesh, stages, runs of layers, microbatches and recomputation.

A strategy annotates a step as `plain_models` says, and our passes rewrite and partition it. A point
is skipped if even an equal share of its memory would not fit, or of its arithmetic would not win.
The second mesh axis grows until the step gets slower, and so does the number of microbatches.
"""

import warnings
from collections.abc import Iterator
from itertools import groupby
from math import inf
from typing import NamedTuple

from models import Step
from plain_models import Model
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect import Machine, MeshError, MeshWarning, PartitionPass, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.dealing import Dealing, homes_of
from mesh_dialect.passes.autoshard.layers import balanced_cuts, layers_of
from mesh_dialect.passes.autoshard.recipe_search import RecipeSearch, Wishes
from mesh_dialect.passes.recipe import Recipe
from mesh_dialect.passes.support.importing import convert_annotations
from mesh_dialect.sharding.mesh import Mesh, format_shape
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.annotations import producer_claim


class Result(NamedTuple):
    seconds: float
    compute_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        share = self.compute_seconds / self.seconds
        return f"{1e3 * self.seconds:8.1f} {share:7.0%} {self.peak_bytes / 1e9:6.1f}"


class Point(NamedTuple):
    strategy: str
    shape: tuple[int, ...]
    stages: int
    runs: int
    recipe: Recipe

    def __str__(self) -> str:
        stages = f"{self.stages} stages in {self.runs} runs" * (self.stages > 1)
        parts = f"{self.strategy} on {format_shape(self.shape)}", stages, str(self.recipe)
        return "; ".join(filter(None, parts))


def estimated(module: ModuleOp, machine: Machine) -> Result:
    """It partitions `module`, and recomputes no more than that does already."""
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        PartitionPass(machine=machine, recompute="none").apply(make_context(), module)
    summary = summarize(module, "main", machine)
    assert summary.step is not None
    return Result(summary.step.seconds, summary.step.compute_seconds, summary.peak_bytes)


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
        self.results: dict[Point, Result] = {}
        """Of those that fit."""

    def _in_stages(self, point: Point, annotated: ModuleOp) -> ModuleOp:
        """Each weight is sharded on its stage as in `annotated`. The runs have equal FLOPs."""
        work = [layer.flops for layer in self.layers]
        cuts = balanced_cuts(work, [0] * len(work), point.stages * point.runs)
        shardings: dict[tuple[str, int], Sharding] = {
            ("argument", argument.index): claim.placement.sharding
            for argument in find_function(annotated, "main").args
            if (claim := producer_claim(argument))
        }
        mesh = Mesh(point.shape, axis_names="xy"[: len(point.shape)])
        schedule = "interleaved" if point.runs > 1 else "1f1b"
        homes = homes_of(self.layers, cuts, point.stages)
        copy = self.recipes.program(point.recipe).original.cloned()
        dealing = Dealing(point.recipe, point.stages, mesh, point.runs, schedule, homes, shardings)
        dealing.write(copy.function)
        return copy.module

    def _estimated(self, point: Point, step: Step) -> Result | None:
        """None if the microbatches cannot be cut."""
        module = read_module(step.text())
        convert_annotations(make_context(), module)
        try:
            if point.stages > 1:
                return estimated(self._in_stages(point, module), self.machine)
            point.recipe.apply(find_function(module, "main"))
            return estimated(module, self.machine)
        except MeshError:
            return None

    def _may_win(self, point: Point) -> bool:
        recipes = self.recipes
        count = point.recipe.microbatches
        activations = recipes.peak(point.recipe._replace(microbatches=1)) - recipes.state
        held = recipes.state + activations * min(point.stages, count) / count
        idle = (point.stages - 1) / (point.runs * count)
        least = min((result.seconds for result in self.results.values()), default=inf)
        return held <= recipes.room and recipes.least_seconds * (1 + idle) < least

    def _vary_microbatches(self, first: Point, step: Step) -> float:
        """Returns the least time."""
        least = inf
        for count in self.recipes.counts:
            point = first._replace(recipe=first.recipe._replace(microbatches=count))
            if count < point.stages or not self._may_win(point):
                continue
            result = self._estimated(point, step)
            if result and result.peak_bytes <= self.machine.usable_bytes:
                self.results[point] = result
                if result.seconds > least or point.stages == 1:
                    return min(least, result.seconds)
                least = result.seconds
        return least

    def _pipelines(self) -> Iterator[tuple[int, int]]:
        """The stages, and the runs of layers on each."""
        yield 1, 1
        layers = sum(bool(layer.flops) for layer in self.layers)
        for stages in range(2, self.devices + 1):
            if self.devices % stages == 0:
                yield from ((stages, runs) for runs in (1, 2, 4) if stages * runs <= layers)

    def best(self) -> tuple[Point, Result] | None:
        for stages, runs in self._pipelines():
            splits = self.model.textbook(self.devices // stages)
            for name, group in groupby(splits, key=lambda each: each[0]):
                least = inf
                for _, shape, step in group:
                    recipes = self.recipes.recomputations()
                    points = (Point(name, shape, stages, runs, recipe) for recipe in recipes)
                    seconds = min(self._vary_microbatches(point, step) for point in points)
                    if seconds > least:
                        break
                    least = seconds
        return min(self.results.items(), key=lambda pair: pair[1], default=None)
