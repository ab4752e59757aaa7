"""The search over recipes: how many microbatches, and how much to recompute.

Both only buy memory. So a recipe is solved only if its peak on whole tensors, shared evenly among
the devices, would fit, and the search begins with the fewest microbatches for which it would.
Each recipe is probed on two meshes, and the best one gets the whole search over meshes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.passes.autoshard import tuning
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.mesh_search import MeshSearch, preference
from mesh_dialect.passes.autoshard.trials import Trial
from mesh_dialect.passes.partitioning_pass import RECOMPUTATIONS
from mesh_dialect.passes.recipe import Recipe
from mesh_dialect.passes.recipe.batch import NoCut
from mesh_dialect.passes.recipe.microbatches import Batch, find_batch


class Wishes(NamedTuple):
    """What the user has fixed of a recipe."""

    microbatches: int | None = None
    recompute: str | None = None
    stages: int | None = None


PLAIN = Wishes(*Recipe(), stages=1)


def _preference(trial: Trial) -> tuple[int, float]:
    """A rewrite is more to read, so it must save something."""
    excess, seconds = preference(trial)
    rewrites = (trial.program.recipe.microbatches > 1) + (trial.program.recipe.recompute != "none")
    return excess, seconds * (1 + tuning.WORTH_A_REWRITE * rewrites)


class RecipeSearch:
    def __init__(self, plain: Program, wishes: Wishes) -> None:
        self.plain = plain
        self.wishes = wishes
        self.room = plain.devices * (plain.options.limit or 0)
        self.state = sum(map(tensor_bytes, plain.base.function.args))
        self.first = Recipe(wishes.microbatches or 1, wishes.recompute or "none")
        self.program = cache(plain.following)
        self._even_seconds = cache(self._estimate_evenly)
        self._peaks: dict[Recipe, int] = {}
        self._searches: dict[Recipe, MeshSearch] = {}

    def run(self, prefers_plain: bool) -> list[Trial]:
        """A trial for each recipe and mesh that was solved, the best first.

        With `prefers_plain`, nothing more is rewritten than the wishes ask for if that fits.
        """
        first = self.first
        if self.wishes.microbatches and self.wishes.recompute:
            return self._search(first).run()
        is_done = False
        if self.peak(first) <= self.room and (prefers_plain or self._is_roomy(first)):
            trials = self._search(first).run()
            if not trials[0].figures.excess_bytes:
                return trials
            is_done = True
        # The most recomputation first, which is the quickest to solve and the likeliest to fit.
        for recipe in reversed([*self.recomputations()]):
            self._vary_microbatches(recipe)
        leanest = min(self._peaks, key=self.peak)
        best = self._ranked()[0].program.recipe if self._searches else leanest
        if not (is_done and best == first):
            self._search(best).run()
        return self._ranked()

    def peak(self, recipe: Recipe) -> int:
        """On whole tensors."""
        if recipe not in self._peaks:
            self._peaks[recipe] = peak_bytes(self.program(recipe).base.function)
        return self._peaks[recipe]

    def _ranked(self) -> list[Trial]:
        trials = (own for search in self._searches.values() for own in search.trials.values())
        return sorted(trials, key=_preference)

    def _search(self, recipe: Recipe) -> MeshSearch:
        if recipe not in self._searches:
            self._searches[recipe] = MeshSearch(self.program(recipe))
        return self._searches[recipe]

    def _is_roomy(self, recipe: Recipe) -> bool:
        return self.peak(recipe) - self.state <= self.room * tuning.NOTABLE_ACTIVATIONS

    def recomputations(self) -> Iterator[Recipe]:
        """Each that needs notably less memory than the one before."""
        yield (last := self.first)
        for name in RECOMPUTATIONS[1:] if self.wishes.recompute is None else ():
            recipe = self.first._replace(recompute=name)
            saved = self.peak(last) - self.peak(recipe)
            if saved > (self.peak(last) - self.state) * tuning.NOTABLE_SAVING:
                yield (last := recipe)

    @property
    def least_seconds(self) -> float:
        return self._even_seconds("none")

    def least_seconds_of(self, recipe: Recipe) -> float:
        """As if its microbatches cost nothing."""
        return self._even_seconds(recipe.recompute)

    def _estimate_evenly(self, recompute: str) -> float:
        """If the devices shared all work evenly and sent nothing. Each still starts its kernels."""
        machine = self.plain.options.target
        assert machine is not None
        devices = self.plain.devices
        as_one = replace(
            machine,
            memory_bandwidth=machine.memory_bandwidth * devices,
            vector_flops=machine.vector_flops * devices,
            matrix_flops=tuple((name, rate * devices) for name, rate in machine.matrix_flops),
        )
        program = self.program(Recipe(recompute=recompute))
        return estimate_step(program.base.function, as_one).seconds

    @cached_property
    def batch(self) -> Batch:
        return find_batch(self.plain.base.cloned().function)

    @cached_property
    def counts(self) -> list[int]:
        """Of microbatches, each at least twice the last."""
        if self.wishes.microbatches is not None:
            return [self.wishes.microbatches]
        try:
            batch = self.batch.size
        except NoCut:
            return [1]
        counts = [1]
        for count in range(2, min(batch, tuning.MOST_MICROBATCHES) + 1):
            if batch % count == 0 and count >= 2 * counts[-1]:
                counts.append(count)
        return counts

    def _waits_too_long(self, microbatches: int) -> bool:
        """Whether fewer already waited for longer than recomputing less can make up for."""
        trials = (search.ranked()[0] for search in self._searches.values())
        fitting = [trial for trial in trials if not trial.figures.excess_bytes]
        fewer = [trial for trial in fitting if trial.program.recipe.microbatches < microbatches]
        if not fewer:
            return False
        # Of equals the last, which recomputes the least.
        nearest = max(reversed(fewer), key=lambda own: own.program.recipe.microbatches).figures
        waiting = nearest.seconds - nearest.compute_seconds
        return self.least_seconds + waiting > self._ranked()[0].figures.seconds * tuning.FAR_BEHIND

    def _vary_microbatches(self, first: Recipe) -> None:
        """More of them, for as long as that helps."""
        activations = (self.peak(first) - self.state) * first.microbatches
        spare = max(self.room - self.state, self.room * tuning.NOTABLE_SAVING)
        counts = [own for own in self.counts if activations / own <= spare] or self.counts[-1:]
        if self._waits_too_long(counts[0]):
            return
        last = None
        for count in counts[: tuning.COUNTS_OF_A_RECIPE]:
            recipe = first._replace(microbatches=count)
            try:
                peak = self.peak(recipe)
            except NoCut:
                break
            if peak > self.room:
                continue
            trial = self._search(recipe).probe()
            if last is not None and _preference(trial) >= _preference(last):
                break
            last = trial
            figures = trial.figures
            waits = figures.waits_for_over(tuning.NOTABLE_WAITING)
            is_behind = figures.seconds > self._ranked()[0].figures.seconds * tuning.FAR_BEHIND
            if not figures.excess_bytes and (self._is_roomy(recipe) or not waits or is_behind):
                break
