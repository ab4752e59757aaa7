"""A sum over two stages under a run-time scale, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after
from support import ROOT

from mesh_dialect import simulate
from mesh_dialect.passes.partition import PartitionPass

TEXT = (ROOT / "tests/lit/pipeline/loss_scale.mlir").read_text()
SCALINGS = {"divf": np.divide, "mulf": np.multiply}
MODULES = {}


def ours_and_numpys(name, a, b, scale, batch):
    if name not in MODULES:
        MODULES[name] = after(TEXT.replace("divf", name), PartitionPass())
    total = start = np.full((8, 8), 0.5, "f")
    with np.errstate(all="ignore"):
        for x in batch[:, None]:
            h = x @ a
            total = total + SCALINGS[name](x.T @ h + h.T @ (h @ b) @ b, np.float32(scale))
    run = simulate(MODULES[name], "main", [a, b, np.float32(scale), start, batch])
    return run.results[0], total


def positive(seed, *shape):
    return np.random.default_rng(seed).uniform(0.1, 1, shape).astype("f")


@settings(max_examples=20)
@given(st.sampled_from([*SCALINGS]), st.floats(width=32), st.integers(0, 99))
def test_any_scale_gives_the_same_numbers(name, scale, seed):
    inputs = positive(seed, 8, 8), positive(seed + 1, 8, 8), scale, positive(seed, 4, 8)
    np.testing.assert_allclose(*ours_and_numpys(name, *inputs), rtol=1e-4, atol=1e-5)


def cancelling(size):
    """The two terms are `size**2` and its negative."""
    quarter_turn = np.kron(np.eye(4), [[0, 1], [-1, 0]]).astype("f")
    return np.eye(8, dtype="f"), quarter_turn, np.full((4, 8), size, "f")


@pytest.mark.parametrize(("name", "scale"), [("divf", 2.0**-100), ("mulf", -(2.0**100))])
def test_terms_that_cancel_do_not_overflow(name, scale):
    a, b, batch = cancelling(2.0**40)
    ours, numpys = ours_and_numpys(name, a, b, scale, batch)
    np.testing.assert_array_equal(ours, numpys)
    assert np.isfinite(ours).all()


@pytest.mark.parametrize(("name", "scale"), [("divf", 0), ("mulf", np.inf)])
def test_a_scale_that_leaves_no_finite_number_leaves_none_here(name, scale):
    a, b, batch = cancelling(1)
    for result in ours_and_numpys(name, 2 * a, b, scale, batch):
        assert not np.isfinite(result).any()
