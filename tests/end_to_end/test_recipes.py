"""Microbatches and recomputation keep JAX's values, and save the memory that they should."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import assert_same_values, jax
from partitioning import after
from support import ROOT

from mesh_dialect import (
    AutoshardPass,
    MeshError,
    MeshWarning,
    PartitionPass,
    partition_jit,
    print_module,
    read_module,
    simulate,
)
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.recipe import MicrobatchPass, RecomputePass

import training_steps  # isort: skip (JAX's devices are set up by then)

jnp = jax.numpy


def peak_after(text, *passes):
    return peak_bytes(find_function(after(text, *passes), "main"))


@pytest.mark.slow
@settings(max_examples=5)
@given(st.integers(0, 10_000))
def test_a_rewritten_step_gives_the_values_of_jax(seed):
    training_steps.assert_same_values(*training_steps.rewritten(seed))


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [("microbatches", MicrobatchPass(count=4)), ("recomputation", RecomputePass())],
)
def test_the_programs_of_the_lit_tests_keep_their_values(name, rewrite):
    rng = np.random.default_rng(0)
    for text in (ROOT / f"tests/lit/recipe/{name}.mlir").read_text().split("// -----"):
        original = read_module(text)
        shapes = [own.type.get_shape() for own in find_function(original, "main").args]
        inputs = [rng.integers(1, 3, shape) / 2 for shape in shapes]
        wanted = simulate(original, "main", inputs).results
        assert_same_values(simulate(after(text, rewrite), "main", inputs).results, wanted, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [102, 103], ids=["unrolled", "scanned"])
def test_each_rewrite_lowers_the_peak(seed):
    jitted, arguments = training_steps.training_step(seed, batch=512, length=16, depth=12)
    text = jitted.lower(*arguments).as_text()
    plain = peak_after(text)
    selective = peak_after(text, RecomputePass(selective=True))
    assert peak_after(text, RecomputePass()) < 0.6 * selective < 0.5 * plain
    assert peak_after(text, MicrobatchPass(count=8)) < plain / 6


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "devices"), [("float32", 1), ("bfloat16", 2)])
def test_recomputation_of_unrolled_layers_survives_xla(dtype, devices):
    def gradient(weights, x):
        def loss(weights):
            hidden = x
            for up, down in weights:
                hidden = jnp.sin(hidden @ up) @ down
            return hidden.mean()

        return jax.grad(loss)(weights)

    rng = np.random.default_rng(0)
    shapes = [((4, 32), (32, 4))] * 8
    weights = [[jnp.asarray(rng.normal(0, 0.2, own), dtype) for own in pair] for pair in shapes]
    x = jnp.asarray(rng.standard_normal((2048, 4)), dtype)
    results = []
    temporaries = []
    for recompute in ("none", "full"):
        ours = partition_jit(gradient, devices=devices, microbatches=1, recompute=recompute)
        results.append(jax.tree.leaves(ours(weights, x)))
        temporaries.append(ours.lower(weights, x).compile().memory_analysis().temp_size_in_bytes)
    assert_same_values(*results, 1e-5 if dtype == "float32" else 2e-2)
    assert temporaries[1] < 0.5 * temporaries[0]


def test_one_device_runs_its_recipe_also_within_jit():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)

    arguments = jnp.eye(4), jnp.arange(32.0).reshape(8, 4) / 32
    ours = partition_jit(step, devices=1, microbatches=4, recompute="none")
    for function in (ours, jax.jit(ours)):
        assert "stablehlo.while" in function.lower(*arguments).as_text()
        assert_same_values([function(*arguments)], [step(*arguments)], 1e-5)


def step_with_a_key(weights, x, key):
    def layer(state, w):
        key, own = jax.random.split(state[1])
        return (jnp.tanh(state[0] @ w) * jax.random.bernoulli(own, 0.8, x.shape), key), w.max()

    def loss(weights):
        (hidden, last_key), largest = jax.lax.scan(layer, (x, key), weights)
        return (hidden**2).mean(), (last_key, largest)

    return jax.value_and_grad(loss, has_aux=True)(weights)


def step_with_a_penalty(weights, x, _):
    def loss(weights):
        hidden, norms = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), (w * w).sum()), x, weights)
        return (hidden**2).mean() + 0.01 * norms.sum()

    return jax.value_and_grad(loss)(weights)


@pytest.mark.parametrize(
    "step", [pytest.param(step_with_a_key, marks=pytest.mark.slow), step_with_a_penalty]
)
def test_a_scan_may_also_give_what_does_not_depend_on_the_batch(step):
    rng = np.random.default_rng(0)
    inputs = rng.random((3, 4, 4), "f"), rng.random((8, 4), "f"), np.array([1, 2], np.uint32)
    jitted = jax.jit(step, keep_unused=True)
    module = after(jitted.lower(*inputs).as_text(), MicrobatchPass(count=2))
    wanted = jax.tree.leaves(jitted(*inputs))
    assert_same_values(simulate(module, "main", inputs).results, wanted, 1e-4)


def normalized_step(weights, x):
    def loss(weights):
        hidden = jax.nn.standardize(x @ weights[0], axis=0)
        return jnp.tanh(hidden @ weights[1]).sum()

    return jax.grad(loss)(weights)


def test_a_batch_norm_is_not_cut():
    weights = jnp.ones((6, 5)), jnp.ones((5, 3))
    text = jax.jit(normalized_step).lower(weights, jnp.ones((8, 6))).as_text()
    with pytest.raises(MeshError, match="each would need this value for the whole batch"):
        after(text, MicrobatchPass(count=2))
    with pytest.raises(MeshError, match="3 does not divide the batch of 8"):
        after(text, AutoshardPass(machine="cpu", devices=2, microbatches=3))


@pytest.mark.slow
def test_partition_jit_runs_the_recipe_that_fits():
    def step(weights, x):
        def loss(weights):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()

        return weights - jax.grad(loss)(weights)

    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((6, 8, 8), "f") / 3, rng.standard_normal((512, 8), "f")
    ours = partition_jit(step, devices=2, memory_limit=48_000)
    assert_same_values([ours(*arguments)], [jax.jit(step)(*arguments)], 1e-4)
    assert "microbatches" in ours.explanation.splitlines()[0]
    assert peak_bytes(find_function(ours.module, "main")) <= 48_000
    with pytest.raises(MeshError, match="no solution that we found fits"):
        options = {"microbatches": 1, "recompute": "none", "memory_limit": 48_000}
        partition_jit(step, *arguments, devices=2, **options)


def test_the_report_knows_the_values_of_a_step_that_is_recomputed():
    text = (ROOT / "tests/lit/recipe/recomputation.mlir").read_text().split("// -----")[0]
    header = "-> tensor<64x4xf32> {"
    annotation = "%rows = mesh.shard %h0 to <@m, [[0]]> : tensor<64x4xf32>"
    module = read_module("mesh.mesh @m(shape = 2)\n" + text.replace(header, header + annotation))
    first = next(op for op in module.walk() if op.name == "stablehlo.dot_general").results[0]
    limit = peak_after(print_module(module), PartitionPass()) - 1
    outcome = PartitionPass(memory_limit=limit).partition(make_context(), module)
    assert "optimization_barrier" in print_module(module)
    assert first in outcome.placements


@pytest.mark.slow
def test_a_memory_limit_is_met_by_recomputing():
    def gradient(weights, x):
        def loss(weights):
            return jax.lax.scan(lambda x, w: (jax.nn.gelu(x @ w), None), x, weights)[0].mean()

        return jax.grad(loss)(weights)

    rng = np.random.default_rng(0)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), jax.P("x"))
    weights = rng.standard_normal((8, 8, 8), "f") / 2
    x = jax.device_put(rng.standard_normal((512, 8), "f"), rows)
    ours = partition_jit(gradient, memory_limit=160_000)
    assert_same_values([ours(weights, x)], [jax.jit(gradient)(weights, x)], 1e-4)
    assert peak_bytes(find_function(ours.module, "main")) <= 160_000
    with pytest.warns(MeshWarning, match="more than the memory limit"):
        partition_jit(gradient, weights, x, memory_limit=160_000, recompute="none")
