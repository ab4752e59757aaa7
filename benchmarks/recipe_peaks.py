"""How far microbatches and recomputation lower the peak: our estimate beside XLA's buffers.

    python benchmarks/recipe_peaks.py COUNT [FIRST]

Each seed is a step of `training_programs.py`, split by its batch. It is compiled, never run.
"""

import statistics
import sys

from memory_versus_xla import DEVICES, assigned_bytes  # isort: skip (it sets up XLA)

import jax
from common import partitioned
from training_programs import training_step

from mesh_dialect import print_module, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.recipe import AS_WRITTEN, Recipe
from mesh_dialect.passes.support.importing import convert_annotations

RECIPES = Recipe(4), Recipe(1, "selective"), Recipe(1, "full"), Recipe(4, "full")


def step_text(seed: int) -> str:
    jitted, (weights, tokens, key) = training_step(seed, batch=512, length=16, depth=8)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:DEVICES], ("x",)), jax.P("x"))
    return jitted.lower(weights, jax.device_put(tokens, rows), key).as_text()


def peaks(text: str, recipe: Recipe) -> tuple[int, int]:
    """Ours and XLA's."""
    module = read_module(text)
    convert_annotations(make_context(), module)
    recipe.apply(find_function(module, "main"))
    module = partitioned(print_module(module), is_strict=False)
    return summarize(module, "main").peak_bytes, assigned_bytes(module)


def main(count: int, first: int = 0) -> None:
    print("The peak as a share of the plain step's, by our estimate and then by XLA")
    print("seed " + "; ".join(map(str, RECIPES)))
    factors: dict[Recipe, list[float]] = {recipe: [] for recipe in RECIPES}
    for seed in range(first, first + count):
        text = step_text(seed)
        our_plain, their_plain = peaks(text, AS_WRITTEN)
        cells = []
        for recipe, own in factors.items():
            our_bytes, their_bytes = peaks(text, recipe)
            ours = our_bytes / our_plain
            theirs = their_bytes / their_plain
            own.append(max(ours / theirs, theirs / ours))
            cells.append(f"{ours:.2f} {theirs:.2f}")
        print(f"{seed:4} " + "   ".join(cells), flush=True)
    for recipe, own in factors.items():
        median = statistics.median(own)
        print(f"{recipe}: off by a factor of {median:.2f} in the median, {max(own):.2f} at worst")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
