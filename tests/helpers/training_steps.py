"""Checks of generated training steps: python training_steps.py [--stages] COUNT [FIRST]

Each gets a memory limit under which `mesh-autoshard` must cut it into microbatches, recompute, or
both. It is then partitioned, and must give JAX's values. With `--stages` it is cut into two.
"""

import random
import sys
from collections import Counter

import jax
import numpy as np
from support import ROOT

from mesh_dialect import PartitionPass, print_module, read_module, simulate
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.annotate.runs import pieces_of
from mesh_dialect.passes.autoshard import autoshard, autoshard_with_stages
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.passes.recipe import MicrobatchPass, RecomputePass

sys.path.append(str(ROOT / "benchmarks"))

from training_programs import training_step


def assert_same_values(module, jitted, arguments):
    """`module` is printed and read again, as a user would."""
    module = read_module(print_module(module))
    actual = simulate(module, "main", jax.tree.leaves(arguments)).results
    for got, wanted in zip(actual, jax.tree.leaves(jitted(*arguments)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)


def rewritten(seed, **sizes):
    """By the passes alone, in a way that the seed picks."""
    jitted, arguments = training_step(seed, **sizes)
    ctx = make_context()
    module = read_module(jitted.lower(*arguments).as_text(), ctx=ctx)
    if seed % 3 != 0:
        RecomputePass(selective=seed % 2 == 0).apply(ctx, module)
    if seed % 3 != 1:
        MicrobatchPass(count=random.Random(seed).choice((2, 4))).apply(ctx, module)
    return module, jitted, arguments


def check_under_a_limit(seed):
    """Returns what was chosen."""
    jitted, arguments = training_step(seed, batch=64, length=4, depth=4)
    ctx = make_context()
    module = read_module(jitted.lower(*arguments).as_text(), ctx=ctx)
    wishes = (Wishes(None, "none"), Wishes(1, None), Wishes())[seed % 3]
    share = (0.45, 0.85, 0.3)[seed % 3]
    main = find_function(module, "main")
    options = PartitionPass(machine="cpu", memory_limit=int(peak_bytes(main) * share / 2))
    found = autoshard(main, 2, options, wishes=wishes)
    module = found.annotated.copy.module
    options.apply(ctx, module)
    assert peak_bytes(find_function(module, "main")) <= options.limit
    assert_same_values(module, jitted, arguments)
    return found.recipe


def check_in_stages(seed):
    """Returns what was chosen."""
    jitted, arguments = training_step(seed, batch=8, depth=4)
    ctx = make_context()
    main = find_function(read_module(jitted.lower(*arguments).as_text(), ctx=ctx), "main")
    options = PartitionPass(machine="cpu", schedule=("auto", "gpipe")[seed % 2])
    wishes = Wishes(2, ("none", "full", "selective")[seed % 3], stages=2)
    found = autoshard_with_stages(main, 2, options, wishes)
    module = read_module(print_module(found.module), ctx=ctx)
    main = find_function(module, "main")
    pieces = pieces_of(main)
    inputs = []
    for array, (_, *others) in zip(jax.tree.leaves(arguments), pieces, strict=False):
        rows = [main.args[n - 1].type.get_shape()[0] for n in others]
        inputs += np.split(array, np.cumsum(rows)) if others else [array]
    options.apply(ctx, module)
    results = [*inputs, *simulate(module, "main", inputs).results]
    wanted = jax.tree.leaves(jitted(*arguments))
    for own, array in zip(pieces[-len(wanted) :], wanted, strict=True):
        actual = np.concatenate([np.ravel(results[n]) for n in own])
        np.testing.assert_allclose(actual, np.ravel(array), rtol=1e-3, atol=1e-4)
    return found.dealing.recipe


if __name__ == "__main__":
    check = check_under_a_limit
    if sys.argv[1] == "--stages":
        check = check_in_stages
        del sys.argv[1]
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    failures = 0
    chosen = Counter()
    for seed in range(first, first + count):
        try:
            chosen[check(seed)] += 1
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    for recipe, times in chosen.most_common():
        print(f"{times:4} {str(recipe) or 'as written'}")
    print(f"{failures} of {count} fail")
    sys.exit(failures > 0)
