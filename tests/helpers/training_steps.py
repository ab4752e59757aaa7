"""Small training steps in plain JAX: python training_steps.py [--stages] COUNT [FIRST]

Each gets a memory limit under which `mesh-autoshard` must cut it into microbatches, recompute, or
both. It is then partitioned, and must give JAX's values. With `--stages` it is cut into two.
"""

import random
import sys
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mesh_dialect import PartitionPass, print_module, read_module, simulate
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.annotate.runs import pieces_of
from mesh_dialect.passes.autoshard import autoshard, autoshard_with_stages
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.passes.recipe import MicrobatchPass, RecomputePass

VOCABULARY = 11


def _dense(x, weights, key):
    return jnp.tanh(x @ weights[0]) @ weights[1]


def _gated(x, weights, key):
    return x + (jax.nn.silu(x @ weights[0]) * (x @ weights[0])) @ weights[1]


def _attention(x, weights, key):
    q = x @ weights[0]
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), jnp.einsum("bqh,bkh->bqk", q, q), -1e4)
    return x + jnp.einsum("bqk,bkh->bqh", jax.nn.softmax(scores), q) @ weights[1]


def _dropout(x, weights, key):
    hidden = jax.nn.gelu(x @ weights[0])
    return x + (hidden * jax.random.bernoulli(key, 0.8, hidden.shape)) @ weights[1]


def _normalized(x, weights, key):
    return x + jax.nn.relu(jax.nn.standardize(x) @ weights[0]) @ weights[1]


def _flattened(x, weights, key):
    rows = jnp.sin(x.reshape(-1, x.shape[-1]) @ weights[0])
    return x + (rows @ weights[1]).reshape(x.shape)


def _convolution(x, weights, key):
    kernel = jnp.stack([weights[0], -weights[0]])
    layout = "NWC", "WIO", "NWC"
    hidden = jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout)
    return x + jnp.tanh(hidden) @ weights[1]


LAYERS = _dense, _gated, _attention, _dropout, _normalized, _flattened, _convolution


def training_step(seed, batch=None, length=3, depth=None):
    """The function, and its arguments. The first is the state, which it returns anew."""
    rng = random.Random(seed)
    batch = batch or rng.choice((4, 8, 12))
    depth = depth or rng.randint(2, 4)
    width, hidden = rng.choice(((5, 7), (6, 6), (4, 10)))
    layer = rng.choice(LAYERS)
    layer = jax.jit(layer) if rng.random() < 0.25 else layer
    way = rng.choice(("unrolled", "unrolled", "scan", "scan", "reversed"))
    is_tied, is_masked, is_clipped, lists_losses = (rng.random() < 0.4 for _ in range(4))

    def loss_of(weights, tokens, key):
        x = weights["table"][tokens]
        stacks = (weights["up"], weights["down"]), jax.random.split(key, depth)
        if way == "unrolled":
            for number in range(depth):
                x = layer(x, *jax.tree.map(lambda own, n=number: own[n], stacks))
        else:
            scan = partial(jax.lax.scan, reverse=way == "reversed")
            x, _ = scan(lambda x, own: (layer(x, *own), None), x, stacks)
        logits = x @ (weights["table"].T if is_tied else weights["head"])
        targets = jnp.roll(tokens, 1, 1)[..., None]
        losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), targets, 2)[..., 0]
        if is_masked:
            return (losses * (tokens > 2)).sum() / (tokens > 2).sum(), losses
        return losses.mean(), losses

    def step(weights, tokens, key):
        (loss, losses), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, tokens, key)
        norm = jnp.sqrt(sum((own**2).sum() for own in jax.tree.leaves(gradients)))
        rate = 1 / jnp.maximum(norm, 0.1) if is_clipped else 1
        new = jax.tree.map(lambda weight, own: weight - rate * own, weights, gradients)
        return new, loss, (losses.max(), losses.mean(1)) if lists_losses else ()

    numbers = np.random.default_rng(seed)
    shapes = {
        "table": (VOCABULARY, width),
        "up": (depth, width, hidden),
        "down": (depth, hidden, width),
        "head": (width, VOCABULARY),
    }
    weights = {name: 0.3 * numbers.standard_normal(own, "f") for name, own in shapes.items()}
    tokens = numbers.integers(VOCABULARY, size=(batch, length), dtype="i")
    donated = (0,) if rng.random() < 0.5 else ()
    jitted = jax.jit(step, donate_argnums=donated, keep_unused=True)
    return jitted, (weights, tokens, np.array([0, seed], "uint32"))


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
