"""Partitioned programs keep infinities, NaN, zeros and subnormals, on the simulator and on XLA."""

from collections import Counter

import pytest
from jax_special_values import faults
from jax_support import jax


@pytest.fixture(autouse=True)
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_generated_programs_agree_with_unsharded_jax(first):
    tally = Counter()
    for seed in range(first, first + 10):
        found = faults(seed, tally)
        assert not found, "\n".join([f"seed {seed}", *found])
    assert tally["judged"] > tally["elements"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [844, 871, 1626])
def test_zeros_through_single_rows_and_subtracted_selections(seed):
    assert not faults(seed)
