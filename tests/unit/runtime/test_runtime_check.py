"""`check` must pass right programs and fail wrong ones. All are partitioned by hand."""

from itertools import permutations

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import shared

from mesh_dialect import MeshError, Reduction, check, simulate
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.reductions import random_pieces
from mesh_dialect.runtime.runnable import Program

COMPLEX_AND_SUB_BYTE = ["complex<f32>", "complex<f64>", "i4", "ui4", "i2", "ui2"]


def module(argument, result, body, mesh="4", interface=None):
    record = ""
    if interface:
        record = (
            "attributes {mesh.interface = {version = 1, meshes = [@m], "
            f'arguments = ["{interface[0]}"], results = ["{interface[1]}"]}}}}'
        )
    return read_module(f"""
        mesh.mesh @m(shape = {mesh})
        func.func @f(%x: tensor<{argument}>) -> tensor<{result}> {record} {{
          {body}
          return %r : tensor<{result}>
        }}""")


def identity(type_, mesh="4"):
    return module(type_, type_, f"%r = tensor.cast %x : tensor<{type_}> to tensor<{type_}>", mesh)


def scatter(
    element="f32", op="reduce_scatter %x on @m mesh_axes = [0] scatter_axis = 0", kind="sum"
):
    body = f"%r = mesh.{op} : tensor<8x6x{element}> -> tensor<2x6x{element}>"
    interface = (f"8x6 <@m, [[]], partial = {kind}[0]>", "8x6 <@m, [[0]]>")
    return module(f"8x6x{element}", f"2x6x{element}", body, interface=interface)


@pytest.mark.parametrize(
    "element", ["f16", "bf16", "f32", "f64", "i8", "ui32", "index", "i1", *COMPLEX_AND_SUB_BYTE]
)
def test_a_missing_or_wrong_reduction_fails_in_every_type(element):
    original = identity(f"8x6x{element}")
    assert check(original, scatter(element), "f").notes == []
    unreduced = scatter(element, "all_slice %x on @m mesh_axes = [0] slice_axis = 0")
    wrong_kind = scatter(element, kind="min")
    for wrong in (unreduced, wrong_kind):
        with pytest.raises(MeshError, match=r"result0 of @f differs from the original on device"):
            check(original, wrong, "f")


def test_a_mismatch_names_the_device_and_the_global_index():
    body = """
        %me = mesh.process_linear_index on @m : index
        %zero = arith.constant 0 : index
        %two = arith.constant 2 : index
        %nine = arith.constant 9 : i32
        %mine = arith.cmpi eq, %me, %two : index
        %bad = tensor.insert %nine into %x[%zero, %two] : tensor<2x3xi32>
        %r = arith.select %mine, %bad, %x : tensor<2x3xi32>"""
    split = module("2x3xi32", "2x3xi32", body, interface=["8x3 <@m, [[0]]>"] * 2)
    with pytest.raises(
        MeshError, match=r"on device 2 at index \[4, 2\]: got 9, expected 1 \(1 of 24"
    ):
        check(identity("8x3xi32"), split, "f", [np.ones((8, 3), int)])
    replicated = module("2x3xi32", "2x3xi32", body, interface=["2x3 <@m, [[]]>"] * 2)
    with pytest.raises(
        MeshError, match=r"disagree at index \[0, 2\]: device 0 has 1, but device 2 has 9"
    ):
        check(identity("2x3xi32"), replicated, "f", [np.ones((2, 3), int)])


def column_reduction(element, size, kind="sum", last="%all"):
    def reduce(name, rows):
        return f"""{name} = tosa.reduce_{kind} %x {{axis = 0 : i32}}
            : (tensor<{rows}x16x{element}>) -> tensor<1x16x{element}>"""

    rows, row = -(-size // 4), f"1x16x{element}"
    body = f"""{reduce("%own", rows)}
        %all = mesh.all_reduce %own on @m mesh_axes = [0] reduction = <{kind}> : tensor<{row}> -> tensor<{row}>
        %first = mesh.broadcast %own on @m mesh_axes = [0] root = [0] : (tensor<{row}>) -> tensor<{row}>
        %dropped = tosa.sub %all, %first : (tensor<{row}>, tensor<{row}>) -> tensor<{row}>
        %r = tensor.cast {last} : tensor<{row}> to tensor<{row}>"""
    interface = (f"{size}x16 <@m, [[0]]>", "1x16 <@m, [[]]>")
    original = module(f"{size}x16x{element}", row, reduce("%r", size))
    return original, module(f"{rows}x16x{element}", row, body, interface=interface)


@pytest.mark.parametrize("element", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("size", [8, 4096])
def test_a_reassociated_sum_passes_and_a_dropped_term_fails(element, size):
    for seed in range(3):
        assert check(*column_reduction(element, size), "f", seed=seed).notes == []
        with pytest.raises(MeshError, match="differs"):
            check(*column_reduction(element, size, last="%dropped"), "f", seed=seed)


@pytest.mark.parametrize("element", ["f32", "bf16", "i32"])
@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_padding_that_reaches_a_reduction_fails(element, kind):
    with pytest.raises(MeshError, match="differs"):
        check(*column_reduction(element, 7, kind), "f")


def test_padding_as_a_divisor_fails():
    def quotient(size, **options):
        t = f"{size}x3xi32"
        return module(t, t, f"%r = arith.divsi %x, %x : tensor<{t}>", **options)

    with pytest.raises(MeshError, match=r"on device 3: arith\.divsi: integer division by zero"):
        check(quotient(7), quotient(2, interface=["7x3 <@m, [[0]]>"] * 2), "f")


def test_a_huge_element_does_not_excuse_the_others():
    body = "%r = arith.negf %x : tensor<8xf32>"
    original = module("8xf32", "8xf32", "%r = math.absf %x : tensor<8xf32>")
    wrong = module("8xf32", "8xf32", body, interface=["8 <@m, [[]]>"] * 2)
    with pytest.raises(MeshError, match=r"index \[7\]"):
        check(original, wrong, "f", [[-1e30] * 4 + [-0.3, -0.2, -0.7, 0.1]])


def test_a_result_that_is_only_rounding_noise_passes_with_a_note():
    x = np.random.default_rng(0).normal(size=(4096, 16)).astype(np.float32)
    (note,) = check(*column_reduction("f32", 4096), "f", [x - x.mean(0)]).notes
    assert "outside the tolerance, but the original itself moves as much" in note


def test_nans_that_leave_little_to_compare_are_noted():
    (note,) = check(identity("8x6xf32"), scatter(), "f", [np.full((8, 6), np.nan)]).notes
    assert note == "result0: 48 of 48 elements are NaN or infinite, which leaves little to compare"


def test_what_the_original_leaves_undefined_is_not_compared():
    original = module("8xi32", "8xi32", "%r = tensor.empty() : tensor<8xi32>")
    split = module(
        "2xi32", "2xi32", "%r = tensor.empty() : tensor<2xi32>", interface=["8 <@m, [[0]]>"] * 2
    )
    assert "8 of 8 elements are undefined" in check(original, split, "f").notes[0]


@pytest.mark.parametrize(
    "sharding", ["[[1, 0]]", "[[*3, 1]]", "[[1:(2)2, 0]], partial = max[1:(1)2]"]
)
def test_tiles_are_cut_and_joined_alike(sharding):
    local = {"[[1, 0]]": 3}.get(sharding, 6)
    body = f"%r = tensor.cast %x : tensor<{local}xf32> to tensor<{local}xf32>"
    split = module(f"{local}xf32", f"{local}xf32", body, "2x4", [f"24 <@m, {sharding}>"] * 2)
    assert simulate(split, "f", [np.arange(24)]).results[0].tolist() == list(range(24))


def test_an_unsplit_factor_interleaves_the_tiles():
    body = "%r = mesh.all_gather %x on @m mesh_axes = [0] gather_axis = 0 : tensor<4xi8> -> tensor<8xi8>"
    split = module("4xi8", "8xi8", body, "2", ["8 <@m, [[*2, 0]]>", "8 <@m, [[]]>"])
    assert simulate(split, "f", [range(8)]).results[0].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


def test_dynamic_meshes_and_sizes_are_bound_to_what_divides():
    body = "%r = tensor.cast %x : tensor<?x?xf32> to tensor<?x?xf32>"
    split = module("?x?xf32", "?x?xf32", body, "?x?", ["9x? <@m, [[0], [1]]>"] * 2)
    original = identity("9x?xf32", "?x?")
    assert len(check(original, split, "f").devices) == 3 * 2
    assert len(check(original, split, "f", mesh_shape=(9, 4)).devices) == 36
    with pytest.raises(MeshError, match="dimension 0 of arg0 has size 9, which its 2 devices"):
        check(original, split, "f", mesh_shape={"m": (2, 2)})
    with pytest.raises(MeshError, match="the mesh shape 4 does not fit any mesh"):
        check(original, split, "f", mesh_shape=(4,))


DTYPES = [
    np.float16,
    ml_dtypes.bfloat16,
    np.float32,
    np.float64,
    np.int8,
    np.uint16,
    np.int64,
    bool,
]
COMBINE = {
    Reduction.SUM: np.add,
    Reduction.MAX: np.maximum,
    Reduction.MIN: np.minimum,
    Reduction.PRODUCT: np.multiply,
    Reduction.BITWISE_AND: np.bitwise_and,
    Reduction.BITWISE_OR: np.bitwise_or,
    Reduction.BITWISE_XOR: np.bitwise_xor,
}


@pytest.mark.parametrize("kind", COMBINE)
@given(st.sampled_from(DTYPES), st.integers(2, 4), st.integers(0, 999))
def test_pieces_are_unequal_and_recombine_exactly_in_any_order(kind, dtype, count, seed):
    rng, is_float = np.random.default_rng(seed), dtype in DTYPES[:4]
    if kind.is_bitwise and is_float:
        return
    # Random bits: every magnitude, subnormals, infinities and NaNs.
    value = np.frombuffer(rng.bytes(8 * 64), dtype if dtype is not bool else np.int8)
    value = value > 0 if dtype is bool else value
    with np.errstate(all="ignore"):
        pieces = random_pieces(kind, value, count, rng)
        assert (pieces[0] != pieces[1]).any()
        for first, *others in permutations(pieces):
            for piece in others:
                first = COMBINE[kind](first, piece)
            assert ((first == value) | ((first != first) & (value != value))).all()


def test_pieces_of_an_average_recombine_nearly():
    value = np.random.default_rng(0).normal(size=50).astype(np.float32)
    pieces = random_pieces(Reduction.AVERAGE, value, 3, np.random.default_rng(1))
    assert (pieces[0] != pieces[1]).all()
    np.testing.assert_allclose(pieces.mean(0), value, 2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt_scan_dp", "convnet_dp", "decode_kv", "moe_ep"])
def test_random_inputs_give_the_models_finite_results(model):
    results = simulate(read_module(shared(f"models/{model}.mlir").read_text()), "main").results
    assert all(np.isfinite(result).all() for result in results)


def test_random_inputs_suit_their_uses():
    program = read_module("""
        func.func private @at(%t: tensor<40xf32>, %i: index) -> f32 {
          %offset = arith.constant 30 : index
          %j = arith.addi %i, %offset : index
          %v = tensor.extract %t[%j] : tensor<40xf32>
          return %v : f32
        }
        func.func @f(%t: tensor<40xf32>, %i: index, %a: tensor<?xi32>, %b: tensor<50xi32>) -> (f32, tensor<?xi32>) {
          %v = func.call @at(%t, %i) : (tensor<40xf32>, index) -> f32
          %log = math.log %v : f32
          %c = tensor.cast %b : tensor<50xi32> to tensor<?xi32>
          %q = arith.divsi %a, %c : tensor<?xi32>
          return %log, %q : f32, tensor<?xi32>
        }""")
    for seed in range(30):
        log, quotients = simulate(program, "f", seed=seed).results
        assert np.isfinite(log) and quotients.shape == (50,)


def test_a_dynamic_size_follows_from_any_contraction_or_elementwise_op():
    program = read_module("""
        func.func @f(%a: tensor<?x?xf32>, %b: tensor<5x7xf32>, %c: tensor<11x7xf32>) -> tensor<11x7xf32> {
          %p = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]
              : (tensor<?x?xf32>, tensor<5x7xf32>) -> tensor<?x7xf32>
          %r = stablehlo.maximum %p, %c : (tensor<?x7xf32>, tensor<11x7xf32>) -> tensor<11x7xf32>
          return %r : tensor<11x7xf32>
        }""")
    assert random_inputs(Program(program, "f"))[0].shape == (11, 5)


def test_a_long_chain_needs_no_recursion():
    chain = "".join(f"%v{n + 1} = arith.addf %v{n}, %x : tensor<2xf32>\n" for n in range(3000))
    body = f"%v0 = math.absf %x : tensor<2xf32>\n{chain}%r = math.sqrt %v3000 : tensor<2xf32>"
    assert np.isfinite(simulate(module("2xf32", "2xf32", body), "f").results[0]).all()


def test_limits_are_named():
    with pytest.raises(MeshError, match="MAX_SIMULATED_BYTES"):
        simulate(identity("1000000x1000000xf32"), "f")
    body = "%r = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<f32> -> tensor<f32>"
    with pytest.raises(MeshError, match="MAX_SIMULATED_DEVICES"):
        simulate(module("f32", "f32", body, "4096x4096"), "f", per_device=True)
    with pytest.raises(MeshError, match="calls nest deeper"):
        simulate(module("f32", "f32", "%r = func.call @f(%x) : (tensor<f32>) -> tensor<f32>"), "f")


def test_a_result_has_the_tolerance_of_what_it_depends_on():
    program = read_module("""
        func.func private @both(%a: f32, %b: f32) -> (f32, f32) {
          return %b, %a : f32, f32
        }
        func.func @f(%x: f32, %h: f16, %n: index) -> (f32, f32, f32, f32, f32, f32, f32, f32, index) {
          %narrow = arith.truncf %x : f32 to f8E4M3FN
          %coarse = arith.extf %narrow : f8E4M3FN to f32
          %swapped:2 = func.call @both(%coarse, %x) : (f32, f32) -> (f32, f32)
          %loop:3 = scf.for %i = %n to %n step %n iter_args(%a = %x, %b = %x, %c = %x) -> (f32, f32, f32) {
            scf.yield %b, %coarse, %c : f32, f32, f32
          }
          %flag = arith.cmpf olt, %h, %h : f16
          %chosen = scf.if %flag -> f32 { scf.yield %x : f32 } else { scf.yield %x : f32 }
          return %x, %coarse, %swapped#0, %swapped#1, %loop#0, %loop#1, %loop#2, %chosen, %n
            : f32, f32, f32, f32, f32, f32, f32, f32, index
        }""")
    assert Program(program, "f").tolerances == [5e-5, 0.25, 5e-5, 0.25, 0.25, 0.25, 5e-5, 1e-2, 0]


def test_a_coarse_result_does_not_excuse_another():
    def scaled(factor):
        return read_module(f"""
            func.func @f(%x: f32) -> (f32, f32) {{
              %narrow = arith.truncf %x : f32 to f8E4M3FN
              %coarse = arith.extf %narrow : f8E4M3FN to f32
              %factor = arith.constant {factor} : f32
              %fine = arith.mulf %x, %factor : f32
              return %coarse, %fine : f32, f32
            }}""")

    with pytest.raises(MeshError, match=r"result1 .* beyond the tolerance of 5e-05"):
        check(scaled(1.0), scaled(1.01), "f")
