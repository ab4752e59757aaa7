"""Steps that scan over stacked layers, which a plan deals out: python stacked_steps.py COUNT"""

import random
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np
from support import ROOT

from mesh_dialect import partition_jit

sys.path.append(str(ROOT / "benchmarks"))

from training_programs import LAYERS, VOCABULARY


def stacked_step(seed):
    """The step, its arguments and its depth. It sums over microbatches, and keeps a momentum."""
    rng = random.Random(seed)
    depth = rng.choice((4, 4, 5, 6))
    microbatches = rng.choice((2, 4))
    layer = rng.choice(LAYERS)
    layer = jax.checkpoint(layer) if rng.random() < 0.3 else layer
    is_reversed, is_tied, is_clipped, may_skip = (rng.random() < 0.35 for _ in range(4))

    def loss_of(weights, tokens, key):
        def block(x, own):
            x = layer(x, *own)
            return x, x.mean()

        stacks = (weights["up"], weights["down"]), jax.random.split(key, depth)
        x, means = jax.lax.scan(block, weights["table"][tokens], stacks, reverse=is_reversed)
        logits = x @ (weights["table"].T if is_tied else weights["head"])
        return (logits**2).mean() + 0.1 * (means**2).sum()

    def step(state, batch, key):
        def accumulate(total, tokens):
            gradients = jax.grad(loss_of)(state["weights"], tokens, key)
            return jax.tree.map(jnp.add, total, gradients), None

        total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, state["weights"]), batch)
        norm = jnp.sqrt(sum((own**2).sum() for own in jax.tree.leaves(total)))
        rate = 0.1 / jnp.maximum(norm, 0.1) if is_clipped else 0.1
        momentum = jax.tree.map(lambda old, own: 0.9 * old + own, state["momentum"], total)
        weights = jax.tree.map(lambda old, own: old - rate * own, state["weights"], momentum)
        new = {"weights": weights, "momentum": momentum}
        return jax.lax.cond(jnp.isfinite(norm), lambda: new, lambda: state) if may_skip else new

    numbers = np.random.default_rng(seed)
    shapes = {"table": (VOCABULARY, 4), "up": (depth, 4, 6), "down": (depth, 6, 4)}
    shapes["head"] = 4, VOCABULARY
    state = {
        part: {name: 0.3 * numbers.standard_normal(own, "f") for name, own in shapes.items()}
        for part in ("weights", "momentum")
    }
    batch = numbers.integers(VOCABULARY, size=(microbatches, 2, 3), dtype="i")
    return step, (state, batch, np.array([0, seed], "uint32")), is_reversed


def plan_for(seed, is_reversed):
    stages = ["stage1", "stage0"] if is_reversed else ["stage0", "stage1"]
    return f"""
[mesh]
shape = [2, 2]
axis_names = ["stage", "model"]
stage_axis = "stage"

[[argument]]
name = ["*weights*up*", "*weights*down*"]
mesh = {stages * (1 + seed % 2)}
stacked = true

[[argument]]
name = "*weights*up*"
sharding = [[], [], "model"]

[[argument]]
name = ["batch", "*weights*table*"]
mesh = "stage0"

[[argument]]
name = "*weights*head*"
mesh = "stage1"
"""


def check_stacked_step(seed, folder):
    """Two steps through `partition_jit`, the second on what the first returns."""
    step, (state, *inputs), is_reversed = stacked_step(seed)
    path = Path(folder) / "plan.toml"
    path.write_text(plan_for(seed, is_reversed))
    options = {"pass_options": {"schedule": "interleaved"}, "donate_argnums": 0}
    ours = partition_jit(step, plan=path, **options)
    actual = ours(ours(state, *inputs), *inputs)
    theirs = jax.jit(step)
    wanted = theirs(theirs(state, *inputs), *inputs)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), actual, wanted)
    crossing = [op.global_shape for op in ours.module.walk() if op.name == "mesh.transfer"]
    assert not [shape for shape in crossing if tuple(shape)[-2:] in ((4, 6), (6, 4))]
    return actual


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[1])):
            print(f"seed {seed}", flush=True)
            check_stacked_step(seed, folder)
