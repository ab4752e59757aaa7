"""Small training steps in plain JAX, drawn from a seed."""

import random
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

VOCABULARY = 11
Pair = tuple[Array, Array]
Weights = dict[str, Array]


def _dense(x: Array, weights: Pair, key: Array) -> Array:
    return jnp.tanh(x @ weights[0]) @ weights[1]


def _gated(x: Array, weights: Pair, key: Array) -> Array:
    return x + (jax.nn.silu(x @ weights[0]) * (x @ weights[0])) @ weights[1]


def _attention(x: Array, weights: Pair, key: Array) -> Array:
    q = x @ weights[0]
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), jnp.einsum("bqh,bkh->bqk", q, q), -1e4)
    return x + jnp.einsum("bqk,bkh->bqh", jax.nn.softmax(scores), q) @ weights[1]


def _dropout(x: Array, weights: Pair, key: Array) -> Array:
    hidden = jax.nn.gelu(x @ weights[0])
    return x + (hidden * jax.random.bernoulli(key, 0.8, hidden.shape)) @ weights[1]


def _normalized(x: Array, weights: Pair, key: Array) -> Array:
    return x + jax.nn.relu(jax.nn.standardize(x) @ weights[0]) @ weights[1]


def _flattened(x: Array, weights: Pair, key: Array) -> Array:
    rows = jnp.sin(x.reshape(-1, x.shape[-1]) @ weights[0])
    return x + (rows @ weights[1]).reshape(x.shape)


def _convolution(x: Array, weights: Pair, key: Array) -> Array:
    kernel = jnp.stack([weights[0], -weights[0]])
    layout = "NWC", "WIO", "NWC"
    hidden = jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout)
    return x + jnp.tanh(hidden) @ weights[1]


LAYERS = _dense, _gated, _attention, _dropout, _normalized, _flattened, _convolution


def training_step(
    seed: int, batch: int | None = None, length: int = 3, depth: int | None = None
) -> tuple[Any, tuple[Any, ...]]:
    """The function, and its arguments. The first is the state, which it returns anew."""
    rng = random.Random(seed)
    batch = batch or rng.choice((4, 8, 12))
    depth = depth or rng.randint(2, 4)
    width, hidden = rng.choice(((5, 7), (6, 6), (4, 10)))
    layer = rng.choice(LAYERS)
    layer = jax.jit(layer) if rng.random() < 0.25 else layer
    way = rng.choice(("unrolled", "unrolled", "scan", "scan", "reversed"))
    is_tied, is_masked, is_clipped, lists_losses = (rng.random() < 0.4 for _ in range(4))

    def loss_of(weights: Weights, tokens: Array, key: Array) -> tuple[Array, Array]:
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

    def step(weights: Weights, tokens: Array, key: Array) -> tuple[Weights, Array, Any]:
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
