"""Bits that must survive: signed zeros, NaN payloads, and the parts of complex numbers."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from jax_support import assert_same_values, jax, lowered_text, run_reference

from mesh_dialect import simulate
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass
from mesh_dialect.runtime.numbers import as_unsigned, bitcast

jnp, lax = jax.numpy, jax.lax


def program(arguments, ops, before=""):
    """@main returns the result of each of `ops`, which are (text, result type)."""
    names, types = ", ".join(f"%r{n}" for n in range(len(ops))), ", ".join(t for _, t in ops)
    body = "\n".join(f"%r{n} = {text}" for n, (text, _) in enumerate(ops))
    return (
        f"func.func @main({arguments}) -> ({types}) {{{before}\n{body}\nreturn {names} : {types}}}"
    )


def on_both(text, inputs):
    """The results of the kernels, and those of the StableHLO forms on XLA."""
    module = read_module(text)
    simulated = simulate(module, "main", inputs).results
    MeshToStableHLOPass().apply(make_context(), module)
    return simulated, run_reference(print_module(module), inputs)


WIDTHS = {"i1": 1, "ui2": 2, "i4": 4, "f4E2M1FN": 4, "f8E5M2": 8, "bf16": 16, "f32": 32, "i64": 64}
WIDTHS |= {"complex<f32>": 64, "complex<f64>": 128}


@pytest.mark.slow
def test_bitcasts_between_any_two_types_keep_every_bit():
    def type_of(element, other):
        ratio = max(WIDTHS[other] // WIDTHS[element], 1)
        return f"tensor<{128 // WIDTHS[element] // ratio}x{f'{ratio}x' * (ratio > 1)}{element}>"

    pairs = [(type_of(a, b), type_of(b, a)) for a, b in product(WIDTHS, repeat=2) if a != b]
    ops = [(f"stablehlo.bitcast_convert %a{n} : ({a}) -> {b}", b) for n, (a, b) in enumerate(pairs)]
    text = program(", ".join(f"%a{n}: {a}" for n, (a, _) in enumerate(pairs)), ops)
    # Signalling NaNs of f32, bf16 and f64, a subnormal and a negative zero.
    words = np.array([0x7FA1_2345_0000_0001, 0xFFF4_5678_8000_0000], np.uint64)
    bits = bitcast(words, np.dtype(np.complex128))
    arguments = functions_of(read_module(text))["main"].args
    inputs = [bitcast(bits, dtype_of(element_of(a))).reshape(shape_of(a)) for a in arguments]
    for results in on_both(text, inputs):
        for pair, result in zip(pairs, results, strict=True):
            flat = result.reshape(()) if result.size == 1 else result.ravel()
            assert bitcast(flat, bits.dtype).tobytes() == words.tobytes(), pair


def test_conversions_ignore_the_imaginary_part_and_no_mantissa_means_no_nan():
    ops = [
        ("stablehlo.convert %z : (tensor<2xcomplex<f32>>) -> tensor<2xi1>", "tensor<2xi1>"),
        ("stablehlo.reduce_precision %x, format = e4m0 : tensor<2xf32>", "tensor<2xf32>"),
    ]
    text = program("%z: tensor<2xcomplex<f32>>, %x: tensor<2xf32>", ops)
    for flags, rounded in on_both(text, [np.complex64([3j, 2]), np.float32([-np.nan, 5])]):
        assert (flags.tolist(), rounded.tolist()) == ([False, True], [np.inf, 4])


def test_complex_cube_roots_are_the_principal_ones():
    t = "tensor<2xcomplex<f64>>"
    module = read_module(program(f"%z: {t}", [(f"stablehlo.cbrt %z : {t}", t)]))
    (roots,) = simulate(module, "main", [np.array([-8 + 0j, -8j])]).results
    np.testing.assert_allclose(roots, [1 + 3**0.5 * 1j, 3**0.5 - 1j])


def moves(x, at):
    padded = lax.pad(x[::-1, 1:], x[1, 2], [(1, 0, 1), (0, 2, 0)])
    updated = lax.dynamic_update_slice(x, lax.dynamic_slice(x, (at[0], at[1]), (2, 2)), (0, 1))
    joined = jnp.concatenate([x.T.reshape(3, 4), jnp.broadcast_to(x[0], (2, 4))])
    return padded, updated, joined, x[at], x.at[at].set(x[:2]), jnp.where(at[0] > 0, x, x[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float32]
)
def test_data_movement_keeps_nan_payloads(dtype):
    infinity = as_unsigned(np.array(np.inf, dtype))
    bits = (infinity + np.arange(12).reshape(3, 4) % 3 + 1).astype(infinity.dtype)
    at = np.int32([2, 1])
    text = lowered_text(moves, bits.view(dtype), at)
    results = simulate(read_module(text), "main", [bits.view(dtype), at]).results
    assert_same_values(list(map(as_unsigned, results)), jax.jit(moves)(bits, at))


def arithmetic(x, at):
    image = lax.conv_general_dilated(x[None, None], x[None, None, :2, :2], (1, 2), "SAME")
    sums = x.sum(0, x.dtype), x.prod(1, x.dtype), x.at[at].add(x[:2])
    return (
        x @ x.T,
        image,
        *sums,
        lax.reduce_window(x, x.dtype.type(0), lax.add, (2, 2), (1, 1), "SAME"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.complex64, ml_dtypes.int4, ml_dtypes.uint2])
def test_sums_and_moves_of_complex_numbers_and_small_integers(dtype):
    values = np.arange(12).reshape(3, 4) * 5 % 7 - 3
    x, at = (values + 1j / (values + 4) if dtype is np.complex64 else values), np.int32([2, 1])

    def both(x, at):
        return *arithmetic(x, at), *moves(x, at)

    text = lowered_text(both, x.astype(dtype), at)
    results = simulate(read_module(text), "main", [x.astype(dtype), at]).results
    # Arithmetic that wraps around at a byte agrees with it in the lower bits.
    wide = jax.jit(both)(x.astype(dtype if dtype is np.complex64 else np.int8), at)
    assert_same_values(results, [np.asarray(result).astype(dtype) for result in wide])


ZEROS = np.float32([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0], [0.0, 0.0]])
IS_NEGATIVE = {"max": [False, False, True, False], "min": [True, True, True, False]}


@pytest.mark.parametrize("kind", IS_NEGATIVE)
def test_stablehlo_orders_the_two_zeros(kind):
    combine, start = (lax.max, -np.inf) if kind == "max" else (lax.min, np.inf)

    def extremes(x):
        pooled = lax.reduce_window(x, start, combine, (1, 2), (1, 1), "VALID")[:, 0]
        scattered = getattr(x[:, 0].at[np.arange(4)], kind)(x[:, 1])
        return combine(x[:, 0], x[:, 1]), getattr(x, kind)(1), pooled, scattered

    for result in simulate(read_module(lowered_text(extremes, ZEROS)), "main", [ZEROS]).results:
        assert np.signbit(result).tolist() == IS_NEGATIVE[kind]


@pytest.mark.parametrize("kind", IS_NEGATIVE)
def test_tosa_and_linalg_order_the_two_zeros(kind):
    x, flat, column = "tensor<4x2xf32>", "tensor<4xf32>", "tensor<4x1xf32>"
    image, pooled = "tensor<1x4x2x1xf32>", "tensor<1x4x1x1xf32>"
    before = f"""%start = arith.constant dense<{"-1.0" if kind == "max" else "1.0"}> : {flat}
        %image = tensor.expand_shape %x [[0, 1], [2, 3]] output_shape [1, 4, 2, 1]
            : {x} into {image}"""
    fold = f"ins(%x : {x}) outs(%start : {flat}) dimensions = [1]"
    ops = [(f"linalg.reduce {{arith.{kind}{name}}} {fold}", flat) for name in ("imumf", "numf")]
    window = "kernel = array<i64: 1, 2>, stride = array<i64: 1, 1>, pad = array<i64: 0, 0, 0, 0>"
    for mode in ("nan_mode = PROPAGATE", "nan_mode = IGNORE"):
        ops.append(
            (f"tosa.reduce_{kind} %x {{axis = 1 : i32, {mode}}} : ({x}) -> {column}", column)
        )
        if kind == "max":
            ops.append(
                (f"tosa.max_pool2d %image {{{window}, {mode}}} : ({image}) -> {pooled}", pooled)
            )
    for results in on_both(program(f"%x: {x}", ops, before), [ZEROS]):
        for op, result in zip(ops, results, strict=True):
            assert np.signbit(result).ravel().tolist() == IS_NEGATIVE[kind], op


def test_linalg_multiplies_complex_matrices():
    a, b, c = (f"tensor<{shape}xcomplex<f32>>" for shape in ("2x3", "3x4", "2x4"))
    ops = [(f"linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}", c)]
    rng = np.random.default_rng(0)
    x, y, z = (rng.random((m, 2 * n), np.float32).view("c8") for m, n in ((2, 3), (3, 4), (2, 4)))
    for results in on_both(program(f"%a: {a}, %b: {b}, %c: {c}", ops), [x, y, z]):
        assert_same_values(results, [x @ y + z])


def test_negative_powers_of_integers_are_as_in_the_reference_interpreter():
    """XLA is no judge here: for a base of -1, it gives 0 in some programs."""
    t = "tensor<5xi32>"
    module = read_module(program(f"%x: {t}, %n: {t}", [(f"stablehlo.power %x, %n : {t}", t)]))
    (powers,) = simulate(module, "main", [[-1, -1, 1, 2, 0], [-3, -2, -5, -1, -1]]).results
    assert powers.tolist() == [-1, 1, 1, 0, 0]


@pytest.mark.parametrize("name", ["digamma", "lgamma"])
def test_the_library_calls_of_newer_jax_are_its_special_functions(name):
    t, x = "tensor<3xf32>", np.float32([0.5, 3, 7.25])
    call = f"stablehlo.custom_call @cpu_{name}_ffi(%x) : ({t}) -> {t}"
    results = simulate(read_module(program(f"%x: {t}", [(call, t)])), "main", [x]).results
    assert_same_values(results, [getattr(lax, name)(x)])
