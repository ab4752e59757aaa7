"""Quantized types and their casts, against MLIR's lowering and StableHLO's definitions."""

import numpy as np
import pytest
from judges import mlir_opt
from mlir_runner import run_on_mlir
from partitioning import after, checked, collectives_in
from quantized_programs import full_range_inputs, split
from support import DATA, ROOT, peer_module

from mesh_dialect import MeshError, PartitionPass, print_module, read_module, simulate
from mesh_dialect.ir.symbols import functions_of

CASTS = (DATA / "kernels/quant.mlir").read_text()
ALIASES, *FUNCTIONS = CASTS.split("\n\n")


def test_types_print_as_mlir_reads_them():
    expected = mlir_opt(22, CASTS)
    assert mlir_opt(22, print_module(read_module(expected))) == expected


@pytest.mark.slow
def test_casts_split_with_no_collective_and_give_mlirs_bits():
    functions = functions_of(read_module(CASTS)).values()
    calls = [(function, full_range_inputs(function)) for function in functions]
    flags = "--lower-quant-ops", "--canonicalize", "--strip-func-quant-types", "--canonicalize"
    expected = run_on_mlir(mlir_opt(22, CASTS, *flags), calls)
    for text, (function, inputs), (theirs,) in zip(FUNCTIONS, calls, expected, strict=True):
        name = function.sym_name.data
        text = f"{ALIASES}\n{split(text, '2x4', '[[0], [1]]')}"
        assert not collectives_in(after(text, PartitionPass())), name
        assert checked(text, name, inputs).results[0].tobytes() == theirs.tobytes(), name


def test_what_does_not_fit_saturates():
    x = np.resize(np.float32([np.inf, -np.inf, 1e9, -1e9, 40, -40]), (5, 6))
    (stored,) = simulate(read_module(CASTS), "narrow", [x]).results
    assert stored[0].tolist() == [90, -100] * 3


TYPES = """
!x = !quant.uniform<i8:f32, 0.125:-3>
!y = !quant.uniform<i8:f32, 0.5:-100>
!u = !quant.uniform<u8:f32, 0.25:120>
!w = !quant.uniform<i8<-127:127>:f32:1, {0.5, 0.25, 0.125, 1.0}>
!sum = !quant.uniform<i32:f32:1, {0.0625, 0.03125, 0.015625, 0.125}>
"""
WEIGHTS = np.arange(-12, 12).reshape(6, 4)
SCALES = np.float32([0.5, 0.25, 0.125, 1.0])


def quantized(x, scale, point, low, high):
    return np.rint(np.clip(x / np.float32(scale) + np.float32(point), low, high))


def stored(x):
    return quantized(x, 0.125, -3, -128, 127)


def real(x):
    return (stored(x) + 3) * np.float32(0.125)


def stablehlo(body, result):
    return f"""func.func @main(%x: tensor<5x6xf32>) -> {result} {{
      %q = stablehlo.uniform_quantize %x : (tensor<5x6xf32>) -> tensor<5x6x!x>
      %w = stablehlo.constant() {{value = dense<{WEIGHTS.tolist()}> : tensor<6x4xi8>}} : () -> tensor<6x4x!w>
      {body}
      return %r : {result}
    }}"""


DOT = "%r = stablehlo.dot_general %q, %w, contracting_dims = [1] x [0] : (tensor<5x6x!x>, tensor<6x4x!w>)"
REDUCE = """%low = stablehlo.constant() <{value = dense<-128> : tensor<i8>}> : () -> tensor<!x>
  %r = stablehlo.reduce(%q init: %low) applies stablehlo.maximum across dimensions = [1]
      : (tensor<5x6x!x>, tensor<!x>) -> tensor<5x!x>"""
# The scales are powers of two, so that no order of the float operations rounds.
CASES = {
    "dequantize": (
        "%r = stablehlo.uniform_dequantize %q : (tensor<5x6x!x>) -> tensor<5x6xf32>",
        "tensor<5x6xf32>",
        real,
    ),
    "requantize": (
        "%r = stablehlo.uniform_quantize %q : (tensor<5x6x!x>) -> tensor<5x6x!u>",
        "tensor<5x6x!u>",
        lambda x: quantized(real(x), 0.25, 120, 0, 255),
    ),
    "multiply": (
        "%r = stablehlo.multiply %q, %q : (tensor<5x6x!x>, tensor<5x6x!x>) -> tensor<5x6x!y>",
        "tensor<5x6x!y>",
        lambda x: quantized(real(x) ** 2, 0.5, -100, -128, 127),
    ),
    "add": (
        "%r = stablehlo.add %q, %q : tensor<5x6x!x>",
        "tensor<5x6x!x>",
        lambda x: stored(2 * real(x)),
    ),
    "reverse": (
        "%r = stablehlo.reverse %q, dims = [1] : tensor<5x6x!x>",
        "tensor<5x6x!x>",
        lambda x: stored(x)[:, ::-1],
    ),
    "channels that change places": (
        """%f = stablehlo.slice %x [0:5, 0:4] : (tensor<5x6xf32>) -> tensor<5x4xf32>
        %c = stablehlo.uniform_quantize %f : (tensor<5x4xf32>) -> tensor<5x4x!w>
        %r = stablehlo.reverse %c, dims = [1] : tensor<5x4x!w>""",
        "tensor<5x4x!w>",
        lambda x: quantized(
            (quantized(x[:, :4], SCALES, 0, -127, 127) * SCALES)[:, ::-1], SCALES, 0, -127, 127
        ),
    ),
    "maximum": (REDUCE, "tensor<5x!x>", lambda x: stored(x).max(1)),
    "sums": (f"{DOT} -> tensor<5x4x!sum>", "tensor<5x4x!sum>", lambda x: (stored(x) + 3) @ WEIGHTS),
    "dot": (
        f"{DOT} -> tensor<5x4x!u>",
        "tensor<5x4x!u>",
        lambda x: quantized(real(x) @ (WEIGHTS * SCALES), 0.25, 120, 0, 255),
    ),
    "weights only": (
        """%f = stablehlo.uniform_dequantize %q : (tensor<5x6x!x>) -> tensor<5x6xf32>
        %r = stablehlo.dot %f, %w : (tensor<5x6xf32>, tensor<6x4x!w>) -> tensor<5x4xf32>""",
        "tensor<5x4xf32>",
        lambda x: real(x) @ (WEIGHTS * SCALES),
    ),
    "convolution": (
        """%i = stablehlo.reshape %q : (tensor<5x6x!x>) -> tensor<5x6x1x!x>
        %k = stablehlo.reshape %w : (tensor<6x4x!w>) -> tensor<6x4x1x!w>
        %r = stablehlo.convolution(%i, %k) dim_numbers = [b, f, 0]x[i, o, 0]->[b, 0, f], window = {pad = [[1, 0]]}
            {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
            : (tensor<5x6x1x!x>, tensor<6x4x1x!w>) -> tensor<5x2x4x!u>""",
        "tensor<5x2x4x!u>",
        lambda x: quantized(
            np.stack([np.zeros((5, 4)), real(x) @ (WEIGHTS * SCALES)], 1), 0.25, 120, 0, 255
        ),
    ),
}
X = np.random.default_rng(0).normal(0, 6, (5, 6)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_stablehlo_computes_what_its_specification_says(name):
    body, result, expected = CASES[name]
    function = stablehlo(body, result)
    by_rows = print_module(read_module(TYPES + split(function, 2, "[[0]]")))
    assert not collectives_in(after(by_rows, PartitionPass()))
    for text in (by_rows, TYPES + split(function, 4, "[[], [0]]", "[[]]")):
        np.testing.assert_array_equal(checked(text, inputs=[X]).results[0], expected(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dequantize", "add", "multiply", "sums", "weights only"])
def test_stablehlos_own_lowering_agrees(name):
    jax_support = peer_module("jax_support")
    from jax.interpreters import mlir
    from jaxlib.mlir import passmanager
    from jaxlib.mlir.dialects import stablehlo as dialect

    text = TYPES + stablehlo(*CASES[name][:2])
    dialect.register_stablehlo_passes()
    passes = "stablehlo-legalize-quantized-op-to-qdq,stablehlo-legalize-quant-to-math"
    with mlir.make_ir_context() as context:
        # JAX's parser lacks the quant dialect, and this way loads it.
        artifact = dialect.serialize_portable_artifact_str(text, dialect.get_current_version())
        module = dialect.deserialize_portable_artifact(context, artifact)
        pipeline = f"builtin.module(func.func({passes},chlo-legalize-to-stablehlo,canonicalize))"
        passmanager.PassManager.parse(pipeline).run(module.operation)
    (theirs,) = jax_support.run_reference(str(module), [X])
    np.testing.assert_array_equal(simulate(read_module(text), "main", [X]).results[0], theirs)


def test_a_sharding_on_a_quantize_is_kept():
    text = (
        TYPES
        + """sdy.mesh @m = <["a"=2]>
    func.func @main(%x: tensor<4x6xf32>) -> tensor<4x6x!u> {
      %r = stablehlo.uniform_quantize %x {sdy.sharding = #sdy.sharding_per_value<[<@m, [{}, {"a"}]>]>}
          : (tensor<4x6xf32>) -> tensor<4x6x!u>
      return %r : tensor<4x6x!u>
    }"""
    )
    assert "-> tensor<4x3xui8>" in print_module(after(text, PartitionPass()))


def test_the_manuals_example():
    text = (ROOT / "docs/quantized.md").read_text().split("```mlir")[1].split("```")[0]
    assert "%w: tensor<2x6xi8>" in print_module(after(text, PartitionPass()))
    (real,) = checked(text, inputs=[np.full((4, 6), 7)]).results
    assert real[:, 0].tolist() == [3.5, 1.0, 0.875, 14.0]


def test_a_sum_that_would_round_at_each_step_is_refused():
    text = TYPES + stablehlo(REDUCE.replace("maximum", "add"), "tensor<5x!x>")
    with pytest.raises(MeshError, match=r"stablehlo\.add: in stablehlo\.reduce it would round"):
        simulate(read_module(text), "main", [X])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.37:-3", "0.0:-3", "a scale must be a float above 0"),
        ("<-100:90>", "<-100:190>", "the range -100:190 does not fit i8"),
        ("<u8:f32", "<f16:f32", "expected a storage type"),
        (", 0.43:9", "", r"scales of shape \[5\] do not fit"),
        ("{0:1, 1:3}", "{0:1, 1:2}", r"scales of shape \[5, 2\] do not fit"),
        ("<u8:f32", "<u8:f16", "expected elements of f16"),
    ],
)
def test_invalid_types_are_refused(old, new, message):
    with pytest.raises(MeshError, match=rf":\d+:\d+: error: .*{message}"):
        read_module(CASTS.replace(old, new))
