"""`convert-mesh-to-stablehlo` on XLA, against the simulator, which MLIR and NumPy judge."""

import os
import warnings
from functools import partial
from itertools import product

import collective_programs
import numpy as np
import pytest
from jax_support import assert_same_values, jax, jaxlib_form, lowered_text
from partitioning import after, tensor
from support import DATA, run_tool, shared

from mesh_dialect import Mesh, MeshError, MeshWarning, SchedulePass, partition_jit, simulate
from mesh_dialect.backends.xla import run_on_xla
from mesh_dialect.backends.xla.executable import Executable
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.poison import other_poison
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results

MESHES = """
    mesh.mesh @m(shape = 2x3) {device_ids = array<i64: 7, 2, 4, 3, 6, 5>}
    mesh.mesh @line(shape = 6) {device_ids = array<i64: 2, 3, 4, 5, 6, 7>}"""


def assert_xla_agrees(module, entry="f", inputs=None, per_device=False, labels=None):
    program = Program(module, entry, per_device=per_device)
    inputs = random_inputs(program) if inputs is None else inputs
    actual = join_results(program, run_on_xla(module, entry, program.mesh, Tiles(program, inputs)))
    expected = simulate(module, entry, inputs, per_device=per_device).results
    with other_poison():
        again = simulate(module, entry, inputs, per_device=per_device).results
    for number, (ours, first, second) in enumerate(zip(actual, expected, again, strict=True)):
        defined = (first == second) | (first != first) & (second != second)
        assert ours.shape == first.shape and (defined.any() or not first.size)
        try:
            assert_same_values([ours[defined]], [first[defined]])
        except AssertionError as error:
            raise AssertionError(f"{labels[number] if labels else entry}: {error}") from None


def function_of(arguments, ops, before="", meshes=""):
    """@f returns the result of each of `ops`, which are (text, result type)."""
    names = ", ".join(f"%r{n}" for n in range(len(ops)))
    types = ", ".join(type_ for _, type_ in ops)
    body = "\n".join(f"%r{n} = {text}" for n, (text, _) in enumerate(ops))
    return read_module(
        f"{meshes}\nfunc.func @f({arguments}) -> ({types}) {{\n{before}\n{body}\n"
        f"return {names} : {types}\n}}"
    )


MOVES = [
    ("all_gather", "[1, 0] gather_axis = 1", "6x36"),
    ("all_gather", "[] gather_axis = 0", "6x6"),
    ("all_slice", "[1, 0] slice_axis = 1", "6x1"),
    ("all_to_all", "[1] split_axis = 1 concat_axis = 0", "18x2"),
    ("all_to_all", "[1, 0] split_axis = 0 concat_axis = 0", "6x6"),
    ("broadcast", "[1, 0] root = [2, %one]", "6x6"),
    ("gather", "[0] gather_axis = 1 root = [1]", "6x12"),
    ("scatter", "[1] scatter_axis = 1 root = [%one]", "6x2"),
    ("shift", "[0, 1] shift_axis = 1 offset = -4 rotate", "6x6"),
    ("shift", "[1] shift_axis = 1 offset = 1", "6x6"),
    ("collective_permute", "[0, 1] target_axes = [1, 0]", "6x6"),
    ("collective_permute", "[1] pairs = [[0, 2], [2, 1]]", "6x6"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "element",
    ["f32", "bf16", "f8E4M3FN", "i1", "i8", "i16", "ui32", "index"],
)
def test_every_collective_and_reduction_kind(element):
    cases = list(MOVES)
    kinds = ["sum", "max", "min", "product"] + ["average"] * (element != "i1")
    for kind in kinds + ["bitwise_and", "bitwise_or", "bitwise_xor"] * ("f" not in element):
        cases.append(("all_reduce", f"[1] reduction = <{kind}>", "6x6"))
        cases.append(("reduce_scatter", f"[1, 0] reduction = <{kind}> scatter_axis = 1", "6x1"))
    cases.append(("reduce", "[0] reduction = <min> root = [1]", "6x6"))
    source, ops = f"tensor<6x6x{element}>", []
    for name, fields, shape in cases:
        target = f"tensor<{shape}x{element}>"
        inputs = f"({source}{', index' * ('%' in fields)})" if "root" in fields else source
        types = source if name == "collective_permute" else f"{inputs} -> {target}"
        ops.append((f"mesh.{name} %x on @m mesh_axes = {fields} : {types}", target))
    module = function_of(f"%x: {source}", ops, "%one = arith.constant 1 : index", MESHES)
    dtype = dtype_of(element_of(functions_of(module)["f"].args[0]))
    # Narrow floats hold the sums and products of these exactly, in any order.
    choices = [-1, 0, 1, 2] if "f" in element else [0, 1, 1] if element == "i1" else range(-99, 99)
    x = np.random.default_rng(0).choice(choices, (6, 6, 6)).astype(dtype)
    if "f" in element:
        x[range(6), 0, range(6)] = np.nan
    elif element == "ui32":
        x[range(6), 0, range(6)] = 2**32 - 1
    assert_xla_agrees(module, "f", [x], per_device=True, labels=ops)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_bundles(seed):
    text = collective_programs.program(seed).replace('cf.assert %true, "holds"', "")
    scheduled = after(text, SchedulePass(machine=collective_programs.slow_links(1)))
    assert_xla_agrees(scheduled, "main", per_device=True)


def on_xla(element, tiles, collectives):
    """The results of `collectives` on a line of devices, each stacked like `tiles`."""
    count, *shape = tiles.shape
    source, ops = tensor(shape, element), []
    for text, result in collectives:
        name, _, fields = text.partition(" ")
        target, inputs = tensor(result, element), f"({source})" if "root" in text else source
        ops.append(
            (f"mesh.{name} %x on @m mesh_axes = [0] {fields} : {inputs} -> {target}", target)
        )
    module = function_of(f"%x: {source}", ops, meshes=f"mesh.mesh @m(shape = {count})")
    results = run_on_xla(module, "f", Mesh([count]), [[tile] for tile in tiles])
    return [np.stack(result) for result in zip(*results, strict=True)]


FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f8E5M2": "float8_e5m2"}


@pytest.mark.slow
@pytest.mark.parametrize("element", FLOATS)
def test_reductions_keep_signed_zeros_and_nan(element):
    columns = [  # What three devices hold, then its sum, max and min.
        (-0.0, -0.0, -0.0, -0.0, -0.0, -0.0),
        (-0.0, 0.0, -0.0, 0.0, 0.0, -0.0),
        (0.0, 0.0, -0.0, 0.0, 0.0, -0.0),
        (1, -0.0, -1, 0.0, 1, -1),
        (1, np.nan, np.inf, np.nan, np.nan, np.nan),
        (-np.inf, 2, np.inf, np.nan, np.inf, -np.inf),
    ]
    tiles, expected = np.split(np.array(columns).T, 2)
    kinds = [f"reduction = <{kind}>" for kind in ("sum", "max", "min")]
    collectives = [(f"all_reduce {kind}", [6]) for kind in kinds]
    collectives += [(f"reduce_scatter {kind} scatter_axis = 0", [2]) for kind in kinds]
    results = on_xla(element, tiles.astype(FLOATS[element]), collectives)
    for result, right in zip(results, [*expected, *expected], strict=True):
        for row in result.astype(float).reshape(-1, 6):
            assert str(row.tolist()) == str(right.tolist())


@pytest.mark.parametrize("element", ["f16", "bf16", "f32"])
def test_extremes_keep_subnormals(element):
    tiny = np.array([[1, 2], [3, 1]], f"uint{element[-2:]}")
    collectives = [(f"all_reduce reduction = <{kind}>", [2]) for kind in ("max", "min")]
    largest, least = on_xla(element, tiny.view(FLOATS[element]), collectives)
    assert largest.view(tiny.dtype).tolist() == [[3, 2]] * 2
    assert least.view(tiny.dtype).tolist() == [[1, 1]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("element", [*FLOATS, "complex<f32>"])
def test_moves_keep_every_bit(element):
    dtype = np.dtype(FLOATS.get(element, "complex64"))
    # The high bytes of zeros, subnormals, infinities and NaNs, both signalling and quiet.
    data = np.random.default_rng(0).choice(np.uint8([0, 1, 0x7D, 0x7F, 0x80, 0x81, 0xFF]), 2**13)
    tiles = data.view(dtype).reshape(2, -1)
    size = tiles.shape[1]
    moves = {
        "all_gather gather_axis = 0": np.stack([tiles.ravel()] * 2),
        "all_to_all split_axis = 0 concat_axis = 0": np.hstack(tiles.reshape(2, 2, -1)),
        "shift shift_axis = 0 offset = 1 rotate": tiles[::-1],
        "all_slice slice_axis = 0": np.stack([tiles[0, : size // 2], tiles[1, size // 2 :]]),
        "broadcast root = [1]": tiles[[1, 1]],
    }
    results = on_xla(element, tiles, [(text, moved.shape[1:]) for text, moved in moves.items()])
    for (text, moved), result in zip(moves.items(), results, strict=True):
        assert result.tobytes() == moved.tobytes(), text


@pytest.mark.slow
@pytest.mark.parametrize(("element", "dtype"), [("i2", "int2"), ("i4", "int4"), ("ui4", "uint4")])
def test_integers_narrower_than_a_byte(element, dtype):
    tiles = np.random.default_rng(0).integers(-8, 8, (3, 9)).astype(dtype)
    wide, ufuncs = tiles.astype(int), {"sum": np.add, "product": np.multiply, "max": np.maximum}
    ufuncs |= {"min": np.minimum, "bitwise_xor": np.bitwise_xor}
    cases = {f"all_reduce reduction = <{k}>": [f.reduce(wide)] * 3 for k, f in ufuncs.items()}
    cases["reduce_scatter scatter_axis = 0"] = wide.sum(0).reshape(3, 3)
    cases["all_gather gather_axis = 0"] = [wide.ravel()] * 3
    cases["all_to_all split_axis = 0 concat_axis = 0"] = np.hstack(wide.reshape(3, 3, 3))
    cases["shift shift_axis = 0 offset = 1 rotate"] = wide[[2, 0, 1]]
    cases["broadcast root = [1]"] = wide[[1, 1, 1]]
    results = on_xla(element, tiles, [(text, rows[0].shape) for text, rows in cases.items()])
    for (text, rows), result in zip(cases.items(), results, strict=True):
        assert result.tolist() == np.array(rows).astype(dtype).tolist(), text


@pytest.mark.parametrize("part", [32, 64])
def test_complex_sums_and_products(part):
    tiles = np.array([[1j, complex(-0.0, -0.0), 2]] * 2 + [[3 + 1j, complex(-0.0, -0.0), -1j]])
    element, tiles = f"complex<f{part}>", tiles.astype(f"complex{2 * part}")
    kinds = [(f"all_reduce reduction = <{kind}>", [3]) for kind in ("sum", "product", "average")]
    total, multiplied, mean = on_xla(element, tiles, kinds)
    assert total[2].tobytes() == (tiles[0] + tiles[1] + tiles[2]).tobytes()
    assert multiplied.tolist() == [[-3 - 1j, 0, -4j]] * 3
    np.testing.assert_allclose(mean, total / 3, 1e-6)
    with pytest.raises(MeshError, match="complex"):
        on_xla(element, tiles, [("all_reduce reduction = <max>", [3])])


@pytest.mark.slow
def test_only_a_sum_that_may_be_negative_zero_becomes_an_exchange():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    rows, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
    x = np.full((4, 3), -0.0, np.float32)

    def accumulated(x):
        start = jax.numpy.zeros((3, 3))
        return jax.lax.scan(lambda total, k: (total + (x * k).T @ x, ()), start, np.ones(3))[0]

    def from_negative_zero(x):
        return jax.lax.reduce(x, np.float32(-0.0), lambda a, b: b + a, [0])

    for function, is_exchange in ((accumulated, False), (from_negative_zero, True)):
        ours = partition_jit(jax.jit(function, in_shardings=rows, out_shardings=whole), x)
        assert ("all_to_all" in ours.stablehlo) == is_exchange
        assert np.asarray(ours(x)).tobytes() == np.asarray(jax.jit(function)(x)).tobytes()


@pytest.mark.slow
def test_a_tile_is_not_confused_with_a_slice_out_of_range():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:3]), ("x",))
    whole, x = jax.NamedSharding(mesh, jax.P()), np.arange(27, dtype=np.float32).reshape(9, 3)

    def function(x, at, place=lambda value, _: value):
        rows = jax.NamedSharding(mesh, jax.P("x"))
        window = place(jax.lax.dynamic_slice_in_dim(x, at, 6), whole)
        return place(x, rows).at[at].set(-x[0]), place(window, rows)

    split = partial(function, place=jax.lax.with_sharding_constraint)
    ours = partition_jit(jax.jit(split, in_shardings=whole), x, np.int32(0))
    for at in np.int32([1, 4, 8, 20]):
        assert_same_values(ours(x, at), function(jax.numpy.array(x), at), tolerance=0)


def test_positions_messages_and_a_second_mesh():
    t = "tensor<5xi16>"
    before = f"""
        %at:2 = mesh.process_multi_index on @m : index, index
        %size = mesh.mesh_shape @m axes = [0] : index
        %one = arith.constant 1 : index
        %other = arith.subi %one, %at#0 : index
        %sent = mesh.send %x on @m mesh_axes = [0] destination = [%other] : ({t}, index) -> {t}"""
    ops = [
        (f"mesh.recv %x on @m mesh_axes = [0] source = [%other] : ({t}, index) -> {t}", t),
        ("tensor.from_elements %at#0, %at#1, %size : tensor<3xindex>", "tensor<3xindex>"),
        ("mesh.process_linear_index on @line : index", "index"),
        (f"mesh.all_reduce %x on @line mesh_axes = [0] reduction = <bitwise_xor> : {t} -> {t}", t),
        (f"mesh.all_reduce %x on @line mesh_axes = [0] : {t} -> tensor<5xf64>", "tensor<5xf64>"),
        (
            f"mesh.shift %x on @line mesh_axes = [0] shift_axis = 0 offset = 2 rotate : {t} -> {t}",
            t,
        ),
    ]
    assert_xla_agrees(function_of(f"%x: {t}", ops, before, MESHES), per_device=True, labels=ops)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*XLA has no assertions")
@pytest.mark.parametrize(
    "path",
    [*(f"kernels/{n}" for n in ("linalg", "tensor", "tosa19", "tosa22")), "control_flow"],
)
def test_payload_ops(path):
    module = read_module((DATA / f"{path}.mlir").read_text())
    for name in functions_of(module):
        assert_xla_agrees(module, name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*XLA has no assertions")
@pytest.mark.parametrize("model", ["gpt2_linalg", "bert_tosa"])
def test_torch_export(model):
    module = read_module(shared(f"models/torch_{model}.mlir").read_text())
    (name,) = functions_of(module)
    assert_xla_agrees(module, name)


def test_jaxlib_reads_what_the_pass_writes():
    module = read_module((DATA.parent / "lit/jax/mesh_to_stablehlo.mlir").read_text())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MeshWarning)
        MeshToStableHLOPass().apply(make_context(), module)
    assert {op.name.split(".")[0] for op in module.walk()} == {"builtin", "func", "stablehlo"}
    assert jaxlib_form(print_module(module)) == jaxlib_form(print_module(module, generic=True))


def test_a_device_that_xla_lacks_is_refused():
    ops = [("mesh.process_linear_index on @m : index", "index")]
    module = function_of("", ops, meshes="mesh.mesh @m(shape = 2) {device_ids = array<i64: 0, 9>}")
    with pytest.raises(MeshError, match="the mesh needs device 9, but XLA has 8"):
        assert_xla_agrees(module, per_device=True)


@pytest.mark.slow
def test_mesh_run_sets_up_its_own_devices(tmp_path):
    path = tmp_path / "twelve.mlir"
    path.write_text("""
        mesh.mesh @m(shape = 12)
        func.func @f(%x: tensor<3xf32>) -> tensor<3xf32> {
          %r = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<3xf32> -> tensor<3xf32>
          return %r : tensor<3xf32>
        }""")
    bare = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = run_tool("mesh-run", path, "--backend", "xla", "--per-device", "--check", env=bare)
    assert done.returncode == 0, done.stderr
    assert "devices 0..11 with XLA" in done.stdout


@pytest.mark.slow
def test_a_library_call_runs_in_a_process_that_did_not_lower_it(tmp_path):
    matrix = np.array([[4, 2], [2, 10]], np.float32)
    (tmp_path / "f.mlir").write_text(lowered_text(jax.numpy.linalg.cholesky, matrix))
    np.savez(tmp_path / "in.npz", arg0=matrix)
    flags = "--backend", "xla", "--inputs", "in.npz", "--output", "out.npz"
    done = run_tool("mesh-run", "f.mlir", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["result0"], [[2, 0], [1, 3]])


def test_a_function_without_arguments():
    ops = [("mesh.process_linear_index on @m : index", "index")]
    assert_xla_agrees(function_of("", ops, meshes=MESHES), per_device=True)


def test_what_xla_cannot_compile_is_reported():
    ops = [("stablehlo.custom_call @nowhere() : () -> tensor<f32>", "tensor<f32>")]
    with pytest.raises(MeshError, match=r"XLA cannot \w+ @f: .*nowhere"):
        assert_xla_agrees(function_of("", ops))


@pytest.mark.parametrize(("mark", "compiled"), [("", 1), ("{regathered}", 3)])
def test_xla_keeps_a_gather_that_is_repeated_on_purpose(mark, compiled):
    gather = "mesh.all_gather %x on @m mesh_axes = [0] gather_axis = 0 {} : tensor<3xf32> -> {}"
    ops = [(gather.format(m, "tensor<6xf32>"), "tensor<6xf32>") for m in ("", mark, mark)]
    module = function_of("%x: tensor<3xf32>", ops, meshes=MESHES)
    assert_xla_agrees(module, per_device=True)
    mesh = Program(module, "f", per_device=True).mesh
    (hlo,) = Executable(module, "f", mesh, dict(enumerate(jax.devices()))).loaded.hlo_modules()
    assert hlo.to_string().count(" all-gather(") == compiled


def results_on_both(module, inputs):
    program = Program(module, "f")
    on_xla = join_results(program, run_on_xla(module, "f", program.mesh, Tiles(program, inputs)))
    return on_xla, simulate(module, "f", inputs).results


@pytest.mark.parametrize("element", ["bf16", "f16", "f32", "f64"])
def test_an_integer_exponent_keeps_its_parity_and_size(element):
    exponents = [0, 256, 257, -257, 2049, 2**24 + 1, 2**53 + 1, 2**53 + 2]
    cases = [(-1, n, (-1) ** (n % 2)) for n in exponents]
    cases += [
        (-0.0, -257, -np.inf),
        (-2, 3, -8),
        (np.nan, 0, 1),
        (1 + 2**-7, 257, (1 + 2**-7) ** 257),
    ]
    t, n = f"tensor<{len(cases)}x{element}>", f"tensor<{len(cases)}xi64>"
    module = function_of(f"%x: {t}, %n: {n}", [(f"math.fpowi %x, %n : {t}, {n}", t)])
    bases, powers, expected = map(np.array, zip(*cases, strict=True))
    dtype = dtype_of(element_of(functions_of(module)["f"].args[0]))
    for (result,) in results_on_both(module, [bases.astype(dtype), powers]):
        np.testing.assert_allclose(result.astype(float), expected.astype(dtype).astype(float), 1e-5)


def test_integer_powers_with_large_exponents():
    cases = list(product([0, 1, -1, 2, 3, -5], [0, 63, 64, 65, 257, 2**30 + 1]))
    t = f"tensor<{len(cases)}xi32>"
    module = function_of(f"%x: {t}, %n: {t}", [(f"math.ipowi %x, %n : {t}", t)])
    for (result,) in results_on_both(module, list(np.array(cases, np.int32).T)):
        assert result.view(np.uint32).tolist() == [pow(x, n, 2**32) for x, n in cases]


@pytest.mark.slow
def test_tosa_broadcasts_operands_of_lower_rank():
    names = ["add", "sub", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"]
    names += ["logical_left_shift", "logical_right_shift", "equal", "greater", "greater_equal"]
    forms = [(name, "{shift = 1 : i8}" * (name == "mul")) for name in names]
    forms += [("arithmetic_right_shift", f"{{round = {flag}}}") for flag in ("true", "false")]
    types, ops = {"%x": "tensor<4x6xi32>", "%y": "tensor<6xi32>"}, []
    for (name, fields), (a, b) in product(forms, [("%x", "%y"), ("%y", "%x")]):
        result = f"tensor<4x6x{'i1' if 'equal' in name or 'greater' in name else 'i32'}>"
        ops.append(
            (f"tosa.{name} {a}, {b} {fields} : ({types[a]}, {types[b]}) -> {result}", result)
        )
    module = function_of(", ".join(f"{name}: {t}" for name, t in types.items()), ops)
    x, y = np.arange(24, dtype=np.int32).reshape(4, 6), np.int32([0, 1, 2, 3, 2, 7])
    assert_xla_agrees(module, "f", [x, y], labels=ops)


def test_ops_that_mlir_cannot_run_agree_with_the_simulator():
    x, rows, ints = "tensor<3x5xf32>", "tensor<3x2xf32>", "tensor<3x5xi32>"
    ops = [
        (f"linalg.softmax dimension(1) ins(%x : {x}) outs(%x : {x}) -> {x}", x),
        (
            f"tosa.fully_connected %x, %w, %b : ({x}, tensor<2x5xf32>, tensor<2xf32>) -> {rows}",
            rows,
        ),
        (f"tensor.bitcast %x : {x} to {ints}", ints),
    ]
    assert_xla_agrees(function_of(f"%x: {x}, %w: tensor<2x5xf32>, %b: tensor<2xf32>", ops))
