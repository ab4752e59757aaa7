"""Pipelined training steps, as JAX lowers them, against JAX's values."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from partitioning import after
from support import peer_module

from mesh_dialect import PartitionPass, check, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.schedule import Send, unroll

jax, models = peer_module("jax"), peer_module("jax_pipelines")


def run_like_jax(function, arguments, plan, folder, **options):
    """The driver's steps, once its values have been found to be JAX's."""
    text = models.annotated_text(function, arguments, plan, folder)
    module = after(text, PartitionPass(**options))
    run = check(read_module(text), module, "main", jax.tree.leaves(arguments))
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for ours, theirs in zip(run.results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5)
    return unroll(find_function(module, "main"))


def float_crossings(schedule):
    sends = (step.op for step in schedule.steps if isinstance(step, Send))
    floats = (op for op in sends if "f32" in str(op.result.type) and op.global_shape)
    return Counter((op.source.mesh[-1] + op.target.mesh[-1], op.global_shape) for op in floats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "stacked", "remat", "schedule"), [(2, (2,), True, "gpipe"), (4, (), False, "1f1b")]
)
def test_a_gpt_step(stages, stacked, remat, schedule, tmp_path):
    arguments, last = models.gpt_arguments(stages, 5, stacked), stages - 1
    plan, step = models.gpt_plan(stages, stacked=stacked), partial(models.gpt_step, remat=remat)
    steps = run_like_jax(step, arguments, plan, tmp_path, schedule=schedule)
    table, rows = arguments[0]["embedding"].shape, (models.ROWS, models.TOKENS, models.WIDTH)
    hops = [hop for s in range(last) for hop in (f"{s}{s + 1}", f"{s + 1}{s}")]
    expected = {(hop, rows): 5 for hop in hops} | {(f"0{last}", table): 1, (f"{last}0", table): 1}
    assert float_crossings(steps) == expected
    assert [s.mesh for s in steps.results[:-1]] == [s.mesh for s in steps.arguments[:-1]]


@pytest.mark.slow
def test_a_backward_pass_that_starts_from_a_constant(tmp_path):
    """The last forward matmul is dead, so the first backward one looks like a forward one."""

    def loss(params, x):
        return (jax.numpy.tanh(jax.numpy.tanh(x @ params[0]) @ params[1]) @ params[2]).sum()

    def step(params, batch):
        def accumulate(total, x):
            return jax.tree.map(jax.numpy.add, total, jax.grad(loss)(params, x)), None

        return jax.lax.scan(accumulate, jax.tree.map(jax.numpy.zeros_like, params), batch)[0]

    numbers = np.random.default_rng(0).standard_normal((6, 6, 6), np.float32) / 2
    plan = """
    mesh = {shape = [2, 1], stage_axis = 0}
    argument = [{name = "params*#*", mesh = "stage*"}, {name = "batch", mesh = "stage0"}]"""
    steps = run_like_jax(step, ([*numbers[:3]], numbers[3:, :4]), plan, tmp_path)
    assert [slot.mesh[-1] for slot in steps.results[:2]] == ["0", "0"]
    assert float_crossings(steps) == {("10", (4, 6)): 1}


@pytest.mark.slow
def test_dropout_clipping_momentum_and_a_skipped_update(tmp_path):
    jnp, each = jax.numpy, jax.tree.map

    def loss(params, x, key):
        for number, weight in enumerate(params):
            kept = jax.random.bernoulli(jax.random.fold_in(key, number), 0.8, x.shape)
            x = jnp.tanh(x @ weight) * kept
        return jnp.mean(x * x)

    @jax.jit
    def update(params, momentum, gradients):
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in gradients))
        momentum = each(lambda m, g: 0.9 * m + g / jnp.maximum(norm, 0.1), momentum, gradients)
        moved = partial(each, jnp.subtract, params, momentum)
        return jax.lax.cond(jnp.isfinite(norm), moved, lambda: params), momentum

    def step(params, momentum, batch):
        def accumulate(i, carried):
            key, own = jax.random.split(carried[1])
            return each(jnp.add, carried[0], jax.grad(loss)(params, batch[i], own)), key

        first = each(jnp.zeros_like, params), jax.random.key(0)
        return update(params, momentum, jax.lax.fori_loop(0, len(batch), accumulate, first)[0])

    numbers = np.random.default_rng(0).standard_normal((10, 6, 6), np.float32)
    plan = """
    mesh = {shape = [3, 1], stage_axis = 0}
    argument = [{name = "params*#*", mesh = "stage*"}, {name = "batch", mesh = "stage0"}]"""
    steps = run_like_jax(step, ([*numbers[:3]], [*numbers[3:6]], numbers[6:, :4]), plan, tmp_path)
    assert float_crossings(steps) == {(hop, (4, 6)): 4 for hop in ("01", "12", "21", "10")}
    assert "".join(slot.mesh[-1] for slot in (*steps.arguments, *steps.results)) == "0120120012012"


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_state_does_not_keep_a_loop_in_order(schedule, tmp_path):
    """Sums decay before the forward pass; its biases and a counter change after the backward one."""
    jnp, each = jax.numpy, jax.tree.map

    def loss(params, biases, x):
        means = []
        for weight, bias in zip(params, biases, strict=True):
            x = jnp.tanh(x @ weight + bias)
            means.append(x.mean(0))
        return jnp.mean(x * x), means

    def step(params, batch):
        def accumulate(carried, x):
            totals, biases, count = carried
            totals = each(lambda total: 0.9 * total, totals)
            gradients, means = jax.grad(loss, has_aux=True)(params, biases, x)
            totals = each(lambda t, g: t + (g - t) / (count + 1), totals, gradients)
            return (totals, each(jnp.subtract, biases, means), count + 1), None

        first = each(jnp.zeros_like, params), [jnp.zeros(6)] * 3, 0.0
        return jax.lax.scan(accumulate, first, batch)[0]

    numbers = np.random.default_rng(0).standard_normal((7, 6, 6), np.float32)
    plan = """
    mesh = {shape = [3, 1], stage_axis = 0}
    argument = [{name = "params*#*", mesh = "stage*"}, {name = "batch", mesh = "stage0"}]"""
    # The warning of a loop that runs in order would be an error here.
    run_like_jax(step, ([*numbers[:3]], numbers[3:, :4]), plan, tmp_path, schedule=schedule)


@pytest.mark.slow
def test_nested_sums_a_tied_weight_and_a_branch_over_gradients_and_state(tmp_path):
    jnp, each = jax.numpy, jax.tree.map

    def loss(params, x):
        return jnp.sum(jnp.tanh(jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[0].T) ** 2)

    def summed(function, like, rows):
        def accumulate(total, row):
            return each(jnp.add, total, function(row)), None

        return jax.lax.scan(accumulate, each(jnp.zeros_like, like), rows)[0]

    def step(params, momentum, batch):
        gradients = summed(partial(summed, partial(jax.grad(loss), params), params), params, batch)

        @jax.jit
        def clipped(momentum, gradients):
            norm = jnp.sqrt(sum(jnp.sum(g * g) for g in gradients))
            return each(lambda m, g: 0.9 * m + g / norm, momentum, gradients)

        def unless_zero(number, then):
            return lambda: jax.lax.cond(number != 0, then, lambda: momentum)

        update = partial(clipped, momentum, gradients)
        momentum = unless_zero(batch[0, 0, 0, 0], unless_zero(batch[0, 0, 0, 1], update))()
        return each(jnp.subtract, params, momentum), momentum

    numbers = np.random.default_rng(0).standard_normal((10, 6, 6), np.float32) / 2
    plan = """
    mesh = {shape = [2, 1], stage_axis = 0}
    argument = [{name = "params*#*", mesh = "stage*"}, {name = "batch", mesh = "stage0"}]"""
    arguments = [*numbers[:2]], [*numbers[2:4]], numbers[4:, :4].reshape(2, 3, 4, 6)
    steps = run_like_jax(step, arguments, plan, tmp_path)
    hops = {(hop, shape): n for hop in ("01", "10") for shape, n in (((4, 6), 6), ((6, 6), 1))}
    assert float_crossings(steps) == hops
    assert "".join(slot.mesh[-1] for slot in (*steps.arguments, *steps.results)) == "010100101"


@pytest.mark.slow
@pytest.mark.parametrize("held", ["gradients", "with a weight", "with all weights", "in the loop"])
def test_a_barrier_leaves_gradients_on_their_stages(held, tmp_path):
    jnp, each, barrier = jax.numpy, jax.tree.map, jax.lax.optimization_barrier

    def loss(params, x):
        for weight in params:
            x = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, weight)
        return jnp.sum(x * x)

    def step(params, batch):
        def accumulate(total, x):
            gradients = jax.grad(loss)(params, x)
            gradients = barrier(gradients) if held == "in the loop" else gradients
            return each(jnp.add, total, gradients), None

        gradients = jax.lax.scan(accumulate, each(jnp.zeros_like, params), batch)[0]
        if held == "gradients":
            gradients = barrier(gradients)
        elif held == "with a weight":
            params[0], gradients = barrier((params[0], gradients))
        elif held == "with all weights":
            params, gradients = barrier((params, gradients))
        return each(jnp.subtract, params, gradients)

    numbers = np.random.default_rng(0).standard_normal((7, 12, 12), np.float32) / 4
    plan = """
    mesh = {shape = [2, 1], stage_axis = 0}
    argument = [{name = "params*#*", mesh = "stage*"}, {name = "batch", mesh = "stage0"}]"""
    steps = run_like_jax(step, ([*numbers[:4]], numbers[4:, :2]), plan, tmp_path)
    assert float_crossings(steps) == {("01", (2, 12)): 3, ("10", (2, 12)): 3}
    assert "".join(slot.mesh[-1] for slot in steps.results) == "0011"
