"""Programs on several meshes, on MPI, as native code and on XLA."""

import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
from drivers import AWKWARD_MOVES, TWO_STAGES, counting, moves, moving, run_on, two_stages_case
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after
from rank_programs import under_mpiexec
from staged_programs import random_staged_program
from support import BIN, ROOT, peer_module, peer_tool

from mesh_dialect import MeshError, PartitionPass, read_module, simulate
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.symbols import meshes_of
from mesh_dialect.passes.registry import PASSES
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.runnable import Program

long_run = pytest.mark.skipif(not os.environ.get("ALL_NATIVE"), reason="set ALL_NATIVE=1")


def long(value):
    return pytest.param(value, marks=long_run)


@pytest.fixture(params=["mpi", "llvm", "xla"])
def backend(request, monkeypatch):
    peer_module("jax" if request.param == "xla" else "mpi4py")
    if request.param == "llvm":
        peer_tool("mlir-runner-22")
        monkeypatch.setenv("MALLOC_PERTURB_", "165")  # Reading what is freed gives a wrong result.
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("backend", [long("mpi"), "llvm", "xla"], indirect=True)
def test_a_pipeline_gives_numpys_values(backend):
    inputs, expected = two_stages_case()
    results = run_on(backend, read_module(TWO_STAGES.read_text()), inputs)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)


def in_linalg(text):
    """Native code takes no StableHLO."""
    names = {"10": "matmul", "00": "matmul_transpose_a", "11": "matmul_transpose_b"}

    def matmul(found):
        value, operands, left, right, types, result = found.groups()
        return (
            f"%zero{value} = arith.constant dense<0.0> : {result}\n%{value} = linalg.{names[left + right]} "
            f"ins({operands} : {types}) outs(%zero{value} : {result}) -> {result}"
        )

    dot = r"stablehlo.dot_general (.*), contracting_dims = \[(.)\] x \[(.)\]\s*: \((.*)\) -> (\S+)"
    return re.sub(rf"%(\w+) = {dot}", matmul, text)


def check_partitioned(backend, text, **options):
    original = read_module(text := in_linalg(text).replace("@gradients", "@main"))
    inputs = random_inputs(Program(original, "main"))
    module = after(text, PartitionPass(**options), tolerated="runs in order")
    expected = simulate(original, "main", inputs).results
    for result, wanted in zip(run_on(backend, module, inputs), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [long("mpi"), long("llvm"), "xla"], indirect=True)
@pytest.mark.parametrize("schedule", ["1f1b", long("gpipe")])
def test_a_partitioned_pipeline_gives_the_originals_values(backend, schedule):
    check_partitioned(backend, (ROOT / "examples/pipeline.mlir").read_text(), schedule=schedule)


@long_run
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_on_several_meshes(backend, seed):
    text = random_staged_program(random.Random(seed))
    if max(max(mesh.devices) for mesh in meshes_of(read_module(text)).values()) >= 8:
        pytest.skip("the tests' XLA has 8 devices, and more ranks are slow")
    check_partitioned(backend, text, schedule=("1f1b", "gpipe")[seed % 2])


def check_moves(backend, cases):
    inputs = [counting(case[-1], np.int32) for case in cases]
    for result, given_ in zip(run_on(backend, moving(cases, "i32"), inputs), inputs, strict=True):
        np.testing.assert_array_equal(result, given_)


@pytest.mark.slow
def test_awkward_moves(backend):
    check_moves(backend, AWKWARD_MOVES)


@long_run
@given(cases=st.lists(moves(devices=6), min_size=25, max_size=25))
@settings(max_examples=4)
def test_random_moves(backend, cases):
    check_moves(backend, cases)


def test_xla_keeps_every_bit_of_a_narrow_float():
    peer_module("jax")
    case = (*AWKWARD_MOVES[0][:-1], (256, 256))
    bits = counting(case[-1], np.uint16)
    (result,) = run_on("xla", moving([case], "bf16"), [bits.view(ml_dtypes.bfloat16)])
    np.testing.assert_array_equal(result.view(np.uint16), bits)


@pytest.mark.slow
def test_under_mpiexec_rank_0_collects_the_results_of_every_stage():
    peer_module("mpi4py")
    done = under_mpiexec(4, BIN / "mesh-run", TWO_STAGES, "--backend=mpi", "--check")
    assert done.returncode == 0 and "the simulator gives the same" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "name, advice",
    [("convert-mesh-to-stablehlo", "--backend xla"), ("convert-mesh-to-shard", "mpi")],
)
def test_what_cannot_hold_a_driver_says_so(name, advice):
    module = read_module(TWO_STAGES.read_text(), "two.mlir")
    with pytest.raises(MeshError, match=rf"two.mlir:\d+:\d+: .* several meshes.*{advice}"):
        PASSES[name]()().apply(make_context(), module)
