"""Our StableHLO kernels, with XLA as the judge."""

import pytest
from jax_programs import PROGRAMS, program
from jax_support import (
    MODELS,
    assert_same_values,
    model_inputs,
    model_text,
    run_reference,
    seeded_inputs,
)
from support import DATA

from mesh_dialect import MeshError, simulate
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.dialects.stablehlo.ops import COLLECTIVES, OPS
from mesh_dialect.passes.expand import expansion_of
from mesh_dialect.runtime.kernels.registry import has_kernel


def assert_runs_like_xla(text, inputs):
    ours = simulate(read_module(text), "main", inputs).results
    assert_same_values(ours, run_reference(text, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_jax_program(name):
    assert_runs_like_xla(*program(name))


@pytest.mark.slow
def test_ops_that_jax_does_not_emit():
    text = (DATA / "rare_stablehlo.mlir").read_text()
    assert_runs_like_xla(text, seeded_inputs(text))


# The other GPT steps differ from these two in their shardings alone.
@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS[:5], "gpt_dp", "gpt_scan_dp"])
def test_shared_model_on_one_device(name):
    assert_runs_like_xla(model_text(name), model_inputs(name))


def test_which_ops_have_no_kernel():
    control_flow = {"return", "while", "case", "if"}
    missing = {name for name in OPS if not has_kernel(name)} - {op.name for op in COLLECTIVES}
    missing -= {"stablehlo.uniform_quantize", "stablehlo.uniform_dequantize"}
    assert {name for name in missing if not expansion_of(name)} == {
        f"stablehlo.{n}" for n in {*control_flow, "rng", "tuple", "get_tuple_element"}
    }


def test_an_unknown_custom_call_is_refused():
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %0 = stablehlo.custom_call @theirs(%x) : (tensor<2xf32>) -> tensor<2xf32>
      return %0 : tensor<2xf32>
    }"""
    with pytest.raises(MeshError, match=r":2:\d+: error: .*what @theirs computes is not known"):
        simulate(read_module(text), "main", seeded_inputs(text))
