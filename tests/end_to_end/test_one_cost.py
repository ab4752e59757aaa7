"""The solver's peak and step time are the report's, and naming a machine never slows a step."""

import random
import re
import sys

import pytest
from one_cost import MACHINE, check_one_cost, check_stages, reported_stages
from random_programs import generate
from small_staged_programs import small_staged_program
from staged_programs import random_staged_program, training
from support import ROOT, SHARED, peer_module, shared

sys.path.append(str(ROOT / "benchmarks"))

EXAMPLES = ["heat", "mlp", "report/tensor_parallel"]
SHARED_PROGRAMS = [
    str(path.relative_to(SHARED))
    for folder in ("cases", "movement")
    for path in sorted(SHARED.glob(f"{folder}/*.mlir"))
    if re.search(r"mesh\.shard |shard\.shard |sdy\.sharding", path.read_text())
]
# `python tests/helpers/one_cost.py FILE...` takes the other models too.
SHARED_MODELS = ["models/megatron_block_sp.mlir", "models/moe_ep.mlir", "large/heat.mlir"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    check_one_cost((ROOT / f"examples/{name}.mlir").read_text())


def test_the_example_of_a_pipeline():
    check_stages((ROOT / "examples/pipeline.mlir").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "stages, microbatches, devices, schedule",
    [
        (2, 4, 1, "1f1b"),
        (3, 8, 2, "1f1b"),
        (4, 100, 2, "1f1b"),
        (2, 4, 1, "gpipe"),
        (3, 100, 2, "gpipe"),
    ],
)
def test_pipelined_training_steps(stages, microbatches, devices, schedule):
    check_stages(training(stages, microbatches, devices), schedule=schedule)


@pytest.mark.slow
@pytest.mark.parametrize("stages, microbatches, runs", [(2, 40, 3), (3, 7, 2)])
def test_interleaved_training_steps(stages, microbatches, runs):
    text = training(stages, microbatches, runs=runs)
    reported_stages(text, schedule="interleaved", machine=MACHINE)


@pytest.mark.slow
def test_a_reshard_merges_with_one_in_the_task_that_it_joins():
    reported_stages(training(2, 2, 2), schedule="gpipe", machine=MACHINE, memory_limit=630)


@pytest.mark.slow
def test_an_argument_is_donated_to_a_result_on_another_stage():
    check_stages("""
    mesh.mesh @a(shape = 2)
    mesh.mesh @b(shape = 3) {device_ids = array<i64: 2, 3, 4>}
    func.func @main(%x: tensor<6x8xf32> {tf.aliasing_output = 0 : i32}) -> tensor<6x8xf32> {
      %0 = mesh.shard %x to <@a, [[0]]> : tensor<6x8xf32>
      %1 = math.tanh %0 : tensor<6x8xf32>
      %2 = mesh.shard %1 to <@a, [[0]]> : tensor<6x8xf32>
      %3 = mesh.shard %2 to <@b, [[0]]> annotate_for_users : tensor<6x8xf32>
      %4 = math.tanh %3 : tensor<6x8xf32>
      return %4 : tensor<6x8xf32>
    }""")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 4, 5, 6, 7, 8, 9])
def test_small_staged_programs(seed):
    schedule = "gpipe" if seed % 2 else "1f1b"
    check_stages(small_staged_program(random.Random(seed)), schedule=schedule)


@pytest.mark.slow
@pytest.mark.parametrize("seed, schedule", [(1, "1f1b"), (2, "gpipe")])
def test_random_staged_programs(seed, schedule):
    check_stages(random_staged_program(random.Random(seed)), schedule=schedule)


@pytest.mark.parametrize(
    "seed", [1, 10, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(11, 25))]
)
def test_random_programs(seed):
    check_one_cost(generate(seed)[0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_generated_movements(seed):
    peer_module("jax")
    check_one_cost(peer_module("movement_programs").program(seed).text)


@pytest.mark.slow
@pytest.mark.parametrize("path", [*SHARED_PROGRAMS, *SHARED_MODELS])
def test_shared_programs(path):
    check_one_cost(shared(path).read_text())
