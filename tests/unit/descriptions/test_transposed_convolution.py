"""tosa.transpose_conv2d has only a definition and a decoder. All else must follow from those."""

import numpy as np
import pytest
from jax_support import run_reference
from judges import mlir_opt
from mlir_runner import run_on_mlir
from partitioning import after
from support import DATA

from mesh_dialect import MeshError, print_module, read_module, simulate
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass


def text_of(version):
    return (DATA / f"kernels/transposed{version}.mlir").read_text().replace("@transposed", "@main")


@pytest.mark.slow
@pytest.mark.parametrize("version", [19, 22])
def test_the_kernel_and_the_stablehlo_form_agree_with_mlir(version):
    module = read_module(text := text_of(version))
    mlir_opt(version, print_module(module))
    function, rng = functions_of(module)["main"], np.random.default_rng(0)
    inputs = [rng.integers(-9, 9, shape_of(value)).astype(np.float32) for value in function.args]
    decomposed = mlir_opt(22, text_of(22), "--tosa-optional-decompositions")
    (expected,) = run_on_mlir(decomposed, [(function, inputs)])
    on_xla = run_reference(print_module(after(text, MeshToStableHLOPass())), inputs)
    for results in (simulate(module, "main", inputs).results, on_xla):
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("old", ["out_shape = array<i64: 2, 12", "out_pad = array<i64: 0, 1"])
def test_attributes_must_fit_the_result(old):
    with pytest.raises(MeshError, match=r":3:\d+: error: .*must"):
        read_module(text_of(19).replace(old, old + "0"))
