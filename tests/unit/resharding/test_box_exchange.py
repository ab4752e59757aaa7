"""The general exchange: right values, at the planned price, and at the lower bound."""

import json
import math
import random
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import checked, collectives_in, resharding, staged
from random_programs import random_sharding
from support import ROOT, peer_module, peer_tool, run_tool, shared

from mesh_dialect import Axis, Mesh, Sharding, plan_resharding
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.resharding.boxes import boxes_between, tile_at
from mesh_dialect.sharding.tiles import tile_indices

meshes = st.sampled_from([(3,), (4,), (6,), (2, 3), (2, 4), (3, 3), (2, 2, 2), (6, 2), (2, 1, 3)])
shapes = st.lists(st.sampled_from([1, 2, 5, 7, 10, 12, 24, 25]), min_size=1, max_size=3)
seeds = st.integers(0, 2**32)


@settings(max_examples=50)
@given(meshes, shapes, seeds)
def test_the_boxes_fill_each_tile_once(sizes, shape, seed):
    rng, mesh = random.Random(seed), Mesh(sizes)
    ends = [random_sharding(rng, sizes, len(shape), []) for _ in range(2)]
    whole, devices = 1 + np.arange(math.prod(shape)).reshape(shape), range(mesh.size)
    old, new = ([whole[np.ix_(*tile_indices(mesh, e, shape, k))] for k in devices] for e in ends)
    for box in boxes_between(*({k: tile_at(mesh, e, shape, k) for k in devices} for e in ends)):
        source, target = (tuple(map(slice, at, np.add(at, box.shape))) for at in box[2:4])
        new[box.receiver][target] -= old[box.sender][source]
    assert not any(tile.any() for tile in new)


def assert_runs_as_planned(sizes, source, target, shape):
    plan = plan_resharding(Mesh(sizes), source, target, shape, exchange=True)
    assert plan.bytes_sent <= plan_resharding(Mesh(sizes), source, target, shape).bytes_sent
    if any(step.name == "exchange" for step in plan.steps):
        run = checked(resharding(sizes, source, target, shape), exchange=True)
        assert run.bytes_sent == plan.bytes_sent


@pytest.mark.slow
@settings(max_examples=80)
@given(meshes, shapes, seeds)
def test_any_pair_keeps_the_values_and_costs_what_was_planned(sizes, shape, seed):
    rng = random.Random(seed)
    kinds = rng.choice([[], [], ["sum"]])
    ends = (random_sharding(rng, sizes, len(shape), kinds) for _ in range(2))
    assert_runs_as_planned(sizes, *ends, shape)


@pytest.mark.slow
@settings(max_examples=30)
@given(seeds)
def test_unsplit_factors_beside_an_uneven_dimension(seed):
    rng = random.Random(seed)
    digits = [Axis(0), Axis(1), Axis.unsplit(2), Axis.unsplit(3)]
    ends = (
        Sharding([rng.sample(digits, rng.randint(1, 4)), rng.choice([[], [2]])]) for _ in range(2)
    )
    assert_runs_as_planned((2, 3, 2), *ends, (36, 5))


def test_the_shared_cases_without_partial_sums_are_at_the_bound():
    ratios = []
    for case in json.loads(shared("resharding/cases.json").read_text()):
        if case["lower_bound"] and not case["source"]["partial"]:
            ends = Sharding(**case["source"]), Sharding(**case["target"])
            plan = plan_resharding(Mesh(case["mesh"]), *ends, case["shape"], exchange=True)
            ratios.append(plan.bytes_sent / case["lower_bound"])
    assert min(ratios) == 1 and statistics.mean(ratios) <= 1.01


def test_every_stage_takes_the_option_and_portable_forbids_it():
    text = resharding((2, 4), "[[0], [1]]", "[[1], [0]]", (64, 96))
    assert summarize(staged(text, exchange=True), "main").bytes_sent == 3072
    assert summarize(staged(text), "main").bytes_sent > 3072
    assert "collective_permute" not in collectives_in(staged(text, exchange=True, portable=True))


def test_latencies_weigh_against_rounds():
    ends = Sharding([[0, 1]]), Sharding([[1], [0]])
    for latency, is_used in ((0, True), (1e-3, False)):
        mesh = Mesh((4, 4), bandwidths=[1e9] * 2, latencies=[latency] * 2)
        plan = plan_resharding(mesh, *ends, (64, 96), exchange=True)
        assert any(step.name == "exchange" for step in plan.steps) == is_used


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "mpi", "llvm"])
def test_it_runs_on_every_back_end(backend):
    peer_module("jax" if backend == "xla" else "mpi4py")
    if backend == "llvm":
        peer_tool("mlir-runner-22")
    file = ROOT / "tests/lit/partition/exchange.mlir"
    result = run_tool("mesh-run", str(file), "--exchange", "--check", f"--backend={backend}")
    assert result.returncode == 0, result.stderr
