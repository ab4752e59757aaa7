from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_dialect import Machine
from mesh_dialect.machine.network import Level
from mesh_dialect.passes.autoshard.layers import Layer, Weights
from mesh_dialect.passes.autoshard.sketching import Sketch


@given(st.integers(2, 6), st.integers(1, 3), st.integers(1, 9))
@settings(max_examples=40)
def test_even_stages_idle_for_the_textbook_share(stages, runs, groups):
    chunks = stages * runs
    microbatches = stages * groups
    schedule = "interleaved" if runs > 1 else "1f1b"
    sketch = Sketch(stages, schedule, [1 / chunks] * chunks, [0] * (chunks - 1), overlap=0)
    idle_share = 1 - 1 / sketch.seconds(microbatches, least=1, busy=1)
    assert idle_share == pytest.approx((stages - 1) / (runs * microbatches + stages - 1))


@pytest.mark.parametrize("schedule", ["none", "gpipe", "1f1b"])
def test_one_microbatch_goes_there_and_back(schedule):
    sketch = Sketch(2, schedule, [0.25, 0.75], [5], overlap=1)
    assert sketch.seconds(1, least=1, busy=3) == pytest.approx(2 * 3 + 2 * 5)


def test_a_crossing_takes_the_link_between_its_stages():
    machine = replace(Machine.load("h100-80gb"), links=(Level(10, 0, devices=4), Level(1, 0)))
    layers = [Layer(Weights((number,)), flops=1, entering_bytes=40) for number in range(4)]
    sketch = Sketch.of(layers, range(5), 4, "1f1b", machine, devices=8)
    assert sketch.crossings == [2, 20, 2]
