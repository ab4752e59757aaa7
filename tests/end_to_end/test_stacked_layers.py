"""A plan deals the rows of stacked layers to stages, and the values stay."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import jax
from partitioning import after
from support import ROOT

from mesh_dialect import MeshError, MeshWarning, PartitionPass, partition_jit, read_module, simulate
from mesh_dialect.passes.annotate import AnnotatePass

import stacked_steps  # isort: skip (JAX's devices are set up by then)

SCAN = (ROOT / "tests/lit/pipeline/stacks.mlir").read_text()


def dealt(text, **entry):
    entry = {"name": "w", "mesh": "stage*", "stacked": True, **entry}
    plan = {"mesh": {"shape": [3, 1], "stage_axis": 0}, "argument": [entry]}
    return after(text, AnnotatePass(plan), PartitionPass())


@settings(max_examples=8)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=2).map(sorted), st.booleans())
def test_any_runs_of_rows_give_the_same_values(cuts, is_reversed):
    backwards = "%c4 = arith.constant 4 : index\n%j = arith.subi %c4, %i : index\n%layer ="
    text = SCAN.replace("%layer =", backwards).replace("%w[%i", "%w[%j") if is_reversed else SCAN
    rng = np.random.default_rng(0)
    x, *stacks = (rng.standard_normal(own, "f") for own in [(4, 3), (5, 3, 3), (5, 3, 3)])
    module = dealt(text, layers=np.diff([0, *cuts, 5]).tolist())
    pieces = [own for stack in stacks for own in np.split(stack, cuts) if len(own)]
    y, *new = simulate(module, "main", [x, *pieces]).results
    wanted = simulate(read_module(text), "main", [x, *stacks]).results
    np.testing.assert_allclose(y, wanted[0], rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(np.concatenate(new), wanted[1])


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"layers": [1, 1, 1]}, "adds up to 3, but there are 5 layers"),
        ({"stacked": "yes"}, "`stacked` must be true or false"),
        ({"stacked": False}, "or say `stacked = true`"),
    ],
)
def test_bad_entries(entry, message):
    with pytest.raises(MeshError, match=message):
        dealt(SCAN, **entry)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 5])
def test_partition_jit_keeps_a_stack_as_one_array(seed, tmp_path):
    state = stacked_steps.check_stacked_step(seed, tmp_path)
    assert state["momentum"]["up"].devices() == set(jax.devices()[:4])


def scanning_with_keys(tmp_path, unroll):
    def step(layers, x):
        def layer(h, own):
            return (h @ own["w"]) * jax.random.bernoulli(own["key"], 0.8, h.shape), None

        return layers, jax.lax.scan(layer, x, layers, unroll=unroll)[0]

    (plan := tmp_path / "plan.toml").write_text(
        '[mesh]\nshape = [2, 1]\nstage_axis = 0\n[[argument]]\nname = "layers*"\n'
        'mesh = "stage*"\nstacked = true'
    )
    layers = {"w": np.ones((4, 3, 3), "f"), "key": jax.random.split(jax.random.key(0), 4)}
    x = np.ones((5, 3), "f")
    new, y = partition_jit(step, plan=plan)(layers, x)
    np.testing.assert_allclose(y, step(layers, x)[1], rtol=1e-5)
    np.testing.assert_array_equal(*(jax.random.key_data(own["key"]) for own in (new, layers)))


@pytest.mark.slow
def test_a_stack_may_hold_random_keys(tmp_path):
    scanning_with_keys(tmp_path, unroll=1)


@pytest.mark.slow
def test_a_scan_that_cannot_be_dealt_gets_a_warning(tmp_path):
    with pytest.warns(MeshWarning, match="runs on one stage with the whole stack"):
        scanning_with_keys(tmp_path, unroll=2)
