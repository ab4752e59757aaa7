"""The benchmarks that count bytes: their bound and their counting are right, and they run."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, peer_module, peer_tool, shared

from mesh_dialect import Machine, Mesh, Sharding, simulate

sys.path.append(str(ROOT / "benchmarks"))

import native_programs
from common import partitioned
from pairs import Pair, generated_pairs
from peers.hlo import traffic_of
from resharding import shared_pairs


@pytest.mark.parametrize(
    ("source", "target", "elements"),
    [
        (Sharding([]), Sharding([[0]]), 0),
        (Sharding([[0]]), Sharding([]), 72),  # An all-gather: 3/4 of 96 elements.
        (Sharding([[0]]), Sharding([[], [0]]), 18),  # An all-to-all: 3/4 of a tile.
        (Sharding([], [0]), Sharding([[0]]), 72),  # A reduce-scatter.
        (Sharding([], [0]), Sharding([]), 144),  # An all-reduce.
    ],
)
def test_the_lower_bound_is_what_one_collective_sends(source, target, elements):
    assert Pair(Mesh([4]), (8, 12), source, target).lower_bound() == 4 * elements


@pytest.mark.slow
def test_the_lower_bound_agrees_with_one_worked_out_elsewhere():
    cases = json.loads(shared("resharding/cases.json").read_text())
    for case, pair in list(zip(cases, shared_pairs(), strict=True))[::9]:
        assert abs(pair.lower_bound() - case["lower_bound"]) < 1


def test_the_wave_of_the_native_benchmark_is_of_fourth_order_in_three_dimensions():
    text, inputs = native_programs.wave(ranks=2, size=6, steps=1)
    past, u, _, speed = inputs
    weights = {-2: -1, -1: 16, 0: -30, 1: 16, 2: -1}
    laplacian = sum(w * np.roll(u, n, d) for n, w in weights.items() for d in range(3))
    expected = 2 * u - past + 0.01 * speed**2 * laplacian
    future = simulate(partitioned(text), "main", inputs).results[2]
    np.testing.assert_allclose(future[2:-2, 2:-2, 2:-2], expected[2:-2, 2:-2, 2:-2], atol=1e-5)


def test_the_generated_pairs_are_seeded_and_varied():
    pairs = generated_pairs()
    assert pairs == generated_pairs() != generated_pairs(1) and len(set(pairs)) == 400
    assert len({(bool(pair.source.partial), pair.is_even) for pair in pairs}) == 4


HLO = """
%body (x: f32[8]) -> f32[32] {
  %x = f32[8]{0} parameter(0)
  ROOT %g = f32[32]{0} all-gather(%x), replica_groups=mesh['a'=4,'b'=2] {'a'}, dimensions={0}
}

ENTRY %main (p: f32[16]) -> f32[4] {
  %p = f32[16]{0} parameter(0)
  %w = f32[8]{0} while(%p), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %a = f32[16]{0} all-reduce(%p), replica_groups=[2,4]<=[8], to_apply=%add
  %b = f32[16]{0} all-reduce(%p), replica_groups={{0,1,2,3},{4,5,6,7}}, to_apply=%add
  %sum = f32[16]{0} add(%a, %b)
  ROOT %own = f32[4]{0} dynamic-slice(%sum, %p), dynamic_slice_sizes={4}
}
"""


def test_xla_is_credited_with_one_reduce_scatter_for_a_sliced_sum_of_all_reduces():
    gathers, all_reduce = 3 * 3 * 32, 2 * 48
    assert traffic_of(HLO, 8) == (gathers + 2 * all_reduce, gathers + all_reduce // 2, 5)


def output_of(script, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    return subprocess.check_output(command, text=True, env=environment)


@pytest.mark.slow
def test_resharding_measures_each_peer():
    peer_module("jax"), peer_tool("mlir-opt-19")
    output = output_of("resharding.py", "--every", "150")
    assert re.search(r"^3 generated pairs", output)
    for row in (r"mesh-opt +3 ", r"XLA, jax \S+ credited +3 ", r"mlir-opt-19 +\d "):
        assert re.search(row, output), output


@pytest.mark.slow
def test_both_partitioners_reduce_a_row_parallel_product_once():
    peer_module("jax")
    sent = 2 * 3 * (8 * 32 * 64 * 4) // 4
    row = output_of("versus_xla.py", "megatron_mlp").splitlines()[1].split()
    assert row[:7] == ["megatron_mlp", *[str(sent)] * 3, "1.000", "1", "1"]


@pytest.mark.slow
def test_a_stack_of_weights_is_gathered_once_for_both_of_its_loops():
    """Only then does it pay to gather the MLP's weights, and not its activations."""
    peer_module("jax")
    row = output_of("versus_xla.py", "gpt_scan_megatron_sp").splitlines()[1].split()
    assert int(row[1]) < 900_000


@pytest.mark.slow
def test_the_bounds_of_the_textbook_skip_no_better_point():
    peer_module("jax")
    from plain_models import unet
    from textbook import Textbook

    model = unet(batch=4, size=256, channels=16, levels=1)
    machine = Machine.load("tpu-v5e")
    searched, whole = (Textbook(model, 2, machine) for _ in range(2))
    _, best = searched.best()
    points = [own for own in whole.points() if own.runs == 1 and own.recipe.recompute == "none"]
    for point in points:
        whole.estimate(point)
    assert len(searched.results) < len(points)
    assert best.seconds <= min(result.seconds for result in whole.results.values())


@pytest.mark.slow
def test_a_published_run_takes_longer_than_its_matmuls_at_peak(tmp_path):
    peer_module("jax")
    model = {"layers": 8, "hidden": 4096, "ffn": 16384, "heads": 32, "kv_heads": 8, "head_dim": 128}
    run = {"id": "a", "model": "m", "hardware": "tpu-v4", "devices": 24, "fsdp": 12, "tp": 2}
    run |= {"seq_len": 1024, "global_batch": 192, "microbatch": 8, "recompute": "none"}
    models = {"m": model | {"vocab": 1000, "gated_mlp": False}}
    path = tmp_path / "runs.json"
    staged = run | {"id": "b", "pp": 2, "fsdp": 1, "dp": 6, "sequence_parallel": True}
    path.write_text(json.dumps({"models": models, "runs": [run, staged]}))
    weights = 8 * 4096 * (2 * 16384 + 2 * 4096 + 2 * 1024)
    at_peak = 6 * weights * 192 * 1024 / 24 / 275e12
    estimates = json.loads(output_of("published.py", path, "--json"))
    assert list(estimates) == ["a", "b"] and 1.2 < estimates["a"] / at_peak < 3
    # Two stages with four microbatches are idle for a fifth of the step.
    assert 1.2 < 0.8 * estimates["b"] / at_peak < 3


@pytest.mark.slow
def test_a_published_layer_keeps_what_autograd_does():
    peer_module("jax")
    torch = peer_module("torch")
    from published import _completed
    from published_model import parts_of
    from published_step import Layout

    model = {"layers": 1, "hidden": 32, "ffn": 80, "heads": 4, "vocab": 50, "gated_mlp": True}
    run = {"id": "a", "model": "m", "hardware": "h200", "seq_len": 24, "global_batch": 3}
    own = Layout(_completed(run, {"m": model})).slice

    def narrow(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)

    functional = torch.nn.functional
    weights = {name: narrow(*shape) for name, shape in own.layer_shapes.items()}
    kept = {}

    def keep(tensor):
        if tensor.dtype == torch.bfloat16 and tensor.shape[-1] > 1:  # Not a row's statistics.
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        x = narrow(3, 24, 32)
        qkv = functional.linear(functional.layer_norm(x, [32]), weights["qkv"])
        heads = qkv.view(3, 24, 12, 8).transpose(1, 2).chunk(3, 1)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2)
        x = x + functional.linear(attended.flatten(2), weights["out"])
        gate, up = functional.linear(functional.layer_norm(x, [32]), weights["up"]).chunk(2, -1)
        functional.linear(functional.silu(gate) * up, weights["down"])
    activations = sum(each.nbytes() for each in kept.values())
    activations -= sum(weight.nbytes for weight in weights.values())
    assert parts_of(own).kept_bytes == activations


@pytest.mark.slow
def test_the_memory_estimate_is_near_xlas(tmp_path):
    peer_module("jax")
    path = tmp_path / "step.mlir"
    path.write_text(output_of("models.py", "gpt", "--strategy", "dp", "--layers", "1"))
    ratio = float(output_of("memory_versus_xla.py", path).splitlines()[1].split()[-1])
    assert 1 / 1.3 < ratio < 1.3
