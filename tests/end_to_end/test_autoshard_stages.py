"""`mesh-autoshard` cuts a plain step into stages where that pays, and the values stay."""

from dataclasses import replace
from functools import reduce
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import assert_same_values, jax
from partitioning import after
from support import ROOT

from mesh_dialect import (
    AutoshardPass,
    Machine,
    MeshError,
    PartitionPass,
    check,
    partition_jit,
    print_module,
    read_module,
)
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.machine.network import Level
from mesh_dialect.passes.autoshard import stage_search
from mesh_dialect.passes.autoshard.layers import balanced_cuts
from mesh_dialect.units import format_seconds

import training_steps  # isort: skip (JAX's devices are set up by then)

jnp = jax.numpy
FAST = Machine("fast", 10**9, 1e12, (("f32", 1e6),), 1e9, (Level(1e9, 0),), overlap=1)
SLOW = replace(FAST, name="slow", links=(Level(2e4, 0),), overlap=0)
THREE_LAYERS = (ROOT / "tests/lit/recipe/stages.mlir").read_text()


def step_of(is_stacked):
    """Its weights are large beside its activations, so sharding either sends much."""

    def loss(weights, x):
        if is_stacked:
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.mean()

    def step(weights, unread, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))

    rng = np.random.default_rng(0)
    weights = rng.standard_normal((8, 40, 40), "f") / 6
    return step, (weights if is_stacked else [*weights], 1.0, rng.standard_normal((16, 40), "f"))


def text_of(is_stacked):
    step, arguments = step_of(is_stacked)
    return jax.jit(step, donate_argnums=0).lower(*arguments).as_text()


@given(st.lists(st.integers(1, 9), min_size=2, max_size=7), st.data())
@settings(max_examples=30)
def test_the_cuts_are_near_the_best(work, data):
    runs = data.draw(st.integers(2, len(work)))

    def longest(cuts):
        return max(sum(work[start:stop]) for start, stop in pairwise(cuts))

    cuts = balanced_cuts(work, [0] * len(work), runs)
    others = combinations(range(1, len(work)), runs - 1)
    assert cuts == sorted({0, *cuts, len(work)}) and len(cuts) == runs + 1
    assert longest(cuts) <= runs**0.125 * min(longest([0, *own, len(work)]) for own in others)


def test_a_cut_avoids_what_is_large():
    assert balanced_cuts([1, 1, 1, 1], [0, 0.1, 5, 0.2], 2) == [0, 1, 4]


@pytest.mark.slow
def test_slow_links_get_stages_and_partitioning_gives_the_first_row(capsys):
    text = text_of(is_stacked=False)
    annotated = print_module(after(text, AutoshardPass(machine=SLOW, devices=2)))
    title, _, first, *others = capsys.readouterr().err.splitlines()
    assert "takes 2 stages of mesh 1" in title
    assert any(row.split()[:5] == ["2", "1", "none", "1", "-"] for row in others)
    module = after(annotated, PartitionPass(machine=SLOW))
    assert format_seconds(summarize(module, "main", SLOW).step_seconds) in first
    check(read_module(text), module, "main")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"machine": FAST}, {"machine": SLOW, "stages": 1}])
def test_stages_are_not_tried_where_they_cannot_win_or_are_off(options, monkeypatch):
    monkeypatch.delattr(stage_search, "best_pipelines")
    module = after(text_of(is_stacked=True), AutoshardPass(devices=2, quiet=True, **options))
    assert "@stage0" not in print_module(module)


@pytest.mark.slow
def test_partition_jit_runs_the_stages_and_can_still_lower():
    step, (weights, *inputs) = step_of(is_stacked=True)
    ours = partition_jit(step, devices=2, machine=SLOW, donate_argnums=0)
    new = ours(ours(weights, *inputs), *inputs)
    assert "takes 2 stages" in ours.explanation
    assert [shard.data.shape for shard in new.addressable_shards] == [(4, 40, 40)] * 2
    assert_same_values([new], [jax.jit(step)(jax.jit(step)(weights, *inputs), *inputs)], 1e-4)
    assert "sdy.manual_computation" in ours.lower(weights, *inputs).as_text()


@pytest.mark.slow
def test_stages_are_taken_where_nothing_else_fits():
    """JAX cannot split an odd size in two, so only stages can share these weights."""

    def forward(weights, x):
        return reduce(lambda x, w: jnp.tanh(x @ w), weights, x)

    arguments = [jnp.ones((41, 41))] * 8, jnp.ones((4, 41))
    options = {"devices": 2, "machine": FAST, "memory_limit": 45_000}
    assert "takes 2 stages" in partition_jit(forward, *arguments, **options).explanation
    with pytest.raises(MeshError, match="no solution that we found fits"):
        partition_jit(forward, *arguments, stages=1, **options)


@pytest.mark.slow
def test_a_pipeline_that_holds_more_than_expected_is_followed_by_a_leaner_one(monkeypatch, capsys):
    def loss(weights, x):
        return reduce(lambda x, w: jnp.sin(jnp.sin(x @ w)), weights, x).mean()

    text = jax.jit(jax.grad(loss)).lower([jnp.ones((8, 8))] * 12, jnp.ones((256, 8))).as_text()
    monkeypatch.setattr(stage_search, "_HEADROOM", 100)
    options = {"machine": FAST, "memory_limit": 100_000, "schedule": "gpipe"}
    module = after(text, AutoshardPass(devices=2, stages=2, microbatches=4, **options))
    title, _, _, *others = capsys.readouterr().err.splitlines()
    assert "recomputation" in title
    assert any("none" in row and "too much" in row for row in others)
    module = after(print_module(module), PartitionPass(**options))
    assert summarize(module, "main").peak_bytes <= options["memory_limit"]
    check(read_module(text), module, "main")


@pytest.mark.slow
@settings(max_examples=2)
@given(st.integers(0, 10_000))
def test_a_step_in_stages_gives_the_values_of_jax(seed):
    training_steps.check_in_stages(seed)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"devices": 4, "stages": 3}, "3 stages cannot share 4 devices"),
        ({"devices": 4, "stages": 4}, "cannot cut the step into 4 stages: .* 3 layers"),
    ],
)
def test_stages_that_cannot_be_had(options, message):
    with pytest.raises(MeshError, match=message):
        after(THREE_LAYERS, AutoshardPass(machine="cpu", **options))


@pytest.mark.parametrize("options", [{"stages": 0}, {"stages": 2, "write_plan": "plan.toml"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match="stages"):
        AutoshardPass(**options)
