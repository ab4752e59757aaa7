"""Pipelined steps with state in their backward pass, and with a norm over all stages."""

import numpy as np
import pytest
from jax_idioms import floats, mesh_of, on
from jax_support import assert_same_values, jax

from mesh_dialect import partition_jit
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.pipeline import pipeline_of
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.ir.types import shape_of

jnp, lax = jax.numpy, jax.lax
from jax.flatten_util import ravel_pytree

pytestmark = pytest.mark.filterwarnings("error::mesh_dialect.MeshWarning")
TRIPS, ROWS, WIDTH = 4, 2, 32
ACTIVATIONS = 2 * TRIPS * ROWS * WIDTH * 4
"""What the middle one of three stages sends."""


def some_slow(cases, quick):
    return [n if n == quick else pytest.param(n, marks=pytest.mark.slow) for n in cases]


def checked_module(step, *others, outs=None, rows=ROWS, tolerance=1e-4, **options):
    stages = [on(mesh_of(1, first=k)) for k in range(3)]
    weights = [floats(stage, WIDTH, WIDTH, seed=k) for k, stage in enumerate(stages)]
    arguments = weights, floats(stages[0], TRIPS, rows, WIDTH), *others
    placed = {"out_shardings": stages} if outs else {}
    ours = partition_jit(step, pass_options=options, **placed)
    expected = jax.jit(step)(*jax.tree.map(np.asarray, arguments))
    assert_same_values(jax.tree.leaves(ours(*arguments)), jax.tree.leaves(expected), tolerance)
    return ours.module


def sent_by_stages(*arguments, **options):
    return summarize(checked_module(*arguments, **options), "main").bytes_sent


def hooked(backward, residual=lambda x, state: state):
    hook = jax.custom_vjp(lambda x, state: x)
    hook.defvjp(lambda x, state: (x, residual(x, state)), backward)
    return lambda x, w, state: hook(jnp.tanh(x @ w), state)


@jax.custom_vjp
def scaled_product(x, w, scale):
    return x @ w


def scaled_product_backward(saved, g):
    x, w, scale = saved
    dx, dw = (g / scale) @ w.T * scale, x.T @ (g / scale) * scale
    return dx, dw, 1 + jnp.abs(dw).max()


scaled_product.defvjp(lambda x, w, scale: (x @ w, (x, w, scale)), scaled_product_backward)


def with_history(history, g):
    return g / (1 + history.max()), jnp.roll(history, 1).at[0].set(jnp.abs(g).max())


LAYERS = {
    "history": (hooked(with_history), np.zeros(4, "f")),
    "scale": (hooked(lambda s, g: (g * (2 / s), 1 + jnp.abs(g).max())), np.float32(1)),
    "residual": (
        hooked(lambda saved, g: (g * saved, jnp.abs(g).max()), lambda x, s: jnp.cos(x + s)),
        np.float32(1),
    ),
    "after a matmul": (lambda x, w, s: jnp.tanh(scaled_product(x, w, s)), np.float32(1)),
}


@pytest.mark.parametrize("name", some_slow(LAYERS, "history"))
def test_state_of_the_backward_pass_keeps_the_schedule(name):
    schedule = "gpipe" if name == "scale" else "1f1b"
    layer, start = LAYERS[name]

    def loss(weights, states, x):
        for w, state in zip(weights, states, strict=True):
            x = layer(x, w, state)
        return (x * x).sum()

    def step(weights, batch, states):
        def add(carry, x):
            gradients, states = jax.grad(loss, (0, 1))(weights, carry[1], x)
            return (jax.tree.map(jnp.add, carry[0], gradients), states), None

        return lax.scan(add, (jax.tree.map(jnp.zeros_like, weights), states), batch)[0]

    assert sent_by_stages(step, [start] * 3, schedule=schedule) <= ACTIVATIONS + 128


def gradients_of(weights, batch):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return (x * x).sum()

    def add(total, x):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, x)), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batch)[0]


def flat(tensors):
    return ravel_pytree(tensors)[0]


def divided_by(norm):
    return lambda ws, gs: [w - g / norm(ws, gs) for w, g in zip(ws, gs, strict=True)]


def flat_update(weights, gradients):
    vector, unravel = ravel_pytree(weights)
    return unravel(vector - flat(gradients) / jnp.linalg.norm(flat(gradients)))


UPDATES = {
    "flat update": flat_update,
    "norm": divided_by(lambda ws, gs: jnp.linalg.norm(flat(gs))),
    "largest": divided_by(lambda ws, gs: jnp.abs(flat(gs)).max()),
    "product": divided_by(lambda ws, gs: jnp.vdot(flat(gs), flat(gs))),
    "of weights": divided_by(lambda ws, gs: jnp.linalg.norm(flat([*ws, ws[0][:3]]), 1)),
    "finite": divided_by(lambda ws, gs: 1.0 + jnp.isfinite(flat(gs)).all()),
    "stacked": divided_by(lambda ws, gs: jnp.linalg.norm(jnp.stack(gs).ravel())),
    "columns": divided_by(lambda ws, gs: jnp.concatenate(gs, 1).std()),
    "many": divided_by(lambda ws, gs: jnp.linalg.norm(flat([jnp.split(g, 8) for g in gs]))),
}


@pytest.mark.parametrize("name", some_slow(UPDATES, "flat update"))
def test_a_norm_over_all_stages_sends_scalars(name):
    def step(weights, batch):
        return UPDATES[name](weights, gradients_of(weights, batch))

    assert sent_by_stages(step, outs=True) <= ACTIVATIONS + 128


FEWEST_TRANSFERS = 4 * TRIPS + 2
"""Each trip crosses two borders and comes back. The tied weight and its gradient cross once."""
UNSCALINGS = {
    "large": (8, lambda g, scale: g / scale),
    "small": (2**-20, lambda g, scale: g / scale),
    "infinite": (np.inf, lambda g, scale: g / scale),
    "inverse": (0.25, lambda g, scale: g * (1 / scale)),
    "negative": (-4, lambda g, scale: g * (1 / scale)),
    "mean": (0.5, lambda g, scale: g / scale / TRIPS),
}


def transfers_of_matrices(scale, unscale, dtype=np.float32, tolerance=1e-4):
    def loss(weights, x):
        weights = [w.astype(dtype) for w in weights]
        for w in (*weights, weights[0].T):
            x = jnp.tanh(x.astype(dtype) @ w)
        return x.sum()

    def step(weights, batch, scale):
        def add(total, x):
            gradients = jax.grad(loss)(weights, x)
            return jax.tree.map(lambda t, g: t + unscale(g, scale), total, gradients), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batch)[0]

    module = checked_module(step, np.float32(scale), outs=True, rows=64, tolerance=tolerance)
    crossings = pipeline_of(find_function(module, "main")).crossings
    return sum(each.runs for each in crossings if shape_of(each.op.operands[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", UNSCALINGS)
def test_a_tied_gradient_under_a_run_time_scale_crosses_once(name):
    assert transfers_of_matrices(*UNSCALINGS[name]) == FEWEST_TRANSFERS


@pytest.mark.slow
def test_it_crosses_once_in_mixed_precision():
    assert transfers_of_matrices(*UNSCALINGS["large"], np.float16, 2e-2) == FEWEST_TRANSFERS
