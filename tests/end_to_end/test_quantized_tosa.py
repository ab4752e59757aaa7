"""tosa's `rescale`, `table` and `resize`, and an int8 CNN, bit for bit against MLIR's runner."""

import os
import re
from functools import cache

import numpy as np
import pytest
from judges import mlir_opt
from mlir_runner import run_on_mlir
from partitioning import after, checked, collectives_in
from quantized_programs import (
    cnn,
    full_range_inputs,
    random_rescale,
    random_resize,
    random_table,
    split,
    wide_sums,
)
from support import peer_module, peer_tool

from mesh_dialect import MeshError, PartitionPass, print_module, read_module, simulate
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.passes.mesh_to_shard import MeshToShardPass
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass

SEEDS = int(os.environ.get("QUANTIZED_SEEDS", "8"))
PROGRAMS = {
    **{f"rescale{seed}": (random_rescale, seed) for seed in range(SEEDS)},
    **{f"resize{seed}": (random_resize, seed) for seed in range(SEEDS)},
    **{f"table{seed}": (random_table, seed) for seed in range(2)},
    "wide": (wide_sums, 0),
    "cnn": (cnn, 6),
}
BATCH, ROWS, CHANNELS = "[[0]]", "[[], [0]]", "[[], [], [], [0]]"


def text_of(name, version, called="main"):
    write, argument = PROGRAMS[name]
    return write(version, argument, name=called)


def all_of(version):
    return "".join(text_of(name, version, name) for name in PROGRAMS)


def signless(text):
    """The runner cannot print unsigned tensors. LLVM 22's attributes say what is unsigned."""
    text = re.sub(
        r"dense<\[?(\d+)]?> : tensor<1xui8>",
        lambda found: f"dense<{np.uint8(found[1]).view(np.int8)}> : tensor<1xi8>",
        text,
    )
    return text.replace("xui8", "xi8")


@cache
def judged():
    """The inputs and MLIR's result for each program."""
    text = signless(all_of(22))
    functions = functions_of(read_module(all_of(22)))
    inputs = {name: full_range_inputs(functions[name]) for name in PROGRAMS}
    functions = functions_of(read_module(text))
    results = run_on_mlir(text, [(functions[name], inputs[name]) for name in PROGRAMS])
    return {name: (inputs[name], own[0]) for name, own in zip(PROGRAMS, results, strict=True)}


def assert_same_bits(ours, name):
    theirs = judged()[name][1]
    assert ours.shape == theirs.shape
    np.testing.assert_array_equal(
        ours.view(f"u{ours.itemsize}"), theirs.view(f"u{theirs.itemsize}"), name
    )


@pytest.mark.parametrize("version", [19, 22])
def test_one_device_gives_mlirs_bits(version):
    module = read_module(mlir_opt(version, print_module(read_module(all_of(version)))))
    for name, (inputs, _) in judged().items():
        assert_same_bits(simulate(module, name, inputs).results[0], name)


def test_the_results_are_not_just_saturated():
    assert len(np.unique(judged()["cnn"][1])) > 100


def test_the_older_spelling_becomes_the_newer():
    module = read_module(mlir_opt(22, print_module(after(all_of(19), MeshToShardPass()))))
    for name, (inputs, _) in judged().items():
        assert_same_bits(simulate(module, name, inputs).results[0], name)


@pytest.mark.parametrize("version", [19, 22])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith(("resc", "table"))])
def test_scales_split_with_their_channels(name, version):
    text = split(text_of(name, version), "2x3", "[[0], [], [1]]")
    assert not collectives_in(after(text, PartitionPass()))
    assert_same_bits(checked(text, inputs=judged()[name][0]).results[0], name)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_resize_sends_only_halos(seed):
    name = f"resize{seed}"
    devices, axes = [("3", ROWS), ("3x2", "[[], [0], [1]]"), ("5x2", "[[1], [0]]")][seed % 3]
    text = split(text_of(name, (19, 22)[seed % 2]), devices, axes)
    assert_same_bits(checked(text, inputs=judged()[name][0]).results[0], name)
    if 1 not in judged()[name][0][0].shape:
        assert collectives_in(after(text, PartitionPass())).keys() <= {
            "shift",
            "collective_permute",
        }


@pytest.mark.parametrize("quantized_types", [False, True])
@pytest.mark.parametrize("version", [19, 22])
@pytest.mark.parametrize(("axes", "allowed"), [(BATCH, set()), (ROWS, {"shift"})])
def test_the_cnn_needs_no_collective_but_halos(axes, allowed, version, quantized_types):
    text = split(cnn(version, quantized_types=quantized_types), 3, axes)
    assert collectives_in(after(text, PartitionPass())).keys() == allowed
    assert_same_bits(checked(text, inputs=judged()["cnn"][0]).results[0], "cnn")


@pytest.mark.parametrize(
    ("version", "batch", "devices", "axes"),
    [(19, 6, 3, CHANNELS), (22, 6, 3, CHANNELS), (22, 6, 5, ROWS), (19, "?", "2x2", "[[0], [1]]")],
)
def test_the_cnn_on_other_splits(version, batch, devices, axes):
    text = split(cnn(version, batch), devices, axes)
    assert_same_bits(checked(text, inputs=judged()["cnn"][0]).results[0], "cnn")


@pytest.mark.parametrize("axes", [ROWS, CHANNELS])
def test_sums_in_48_bits(axes):
    text = split(text_of("wide", 22), 3, axes)
    assert_same_bits(checked(text, inputs=judged()["wide"][0]).results[0], "wide")


@pytest.mark.slow
def test_the_stablehlo_form_gives_mlirs_bits():
    run_reference = peer_module("jax_support").run_reference
    for name in ("rescale0", "rescale1", "table1", "cnn"):
        module = after(text_of(name, 19 if name == "rescale0" else 22), MeshToStableHLOPass())
        assert_same_bits(run_reference(print_module(module), judged()[name][0])[0], name)


def test_the_cnn_splits_by_batch_once_mlir_has_lowered_it():
    passes = "tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith,tosa-to-tensor"
    flags = f"--pass-pipeline=builtin.module(func.func({passes}))", "--mlir-print-local-scope"
    function = mlir_opt(22, cnn(22), *flags).removeprefix("module {\n").replace("%arg0", "%x")
    text = split(function, 3, BATCH)
    assert not collectives_in(after(text, PartitionPass()))
    assert_same_bits(checked(text, inputs=judged()["cnn"][0]).results[0], "cnn")


def called_in_turn(functions):
    """A module whose `@main` calls each of the split `functions` on an argument of its own."""
    mesh = functions[0].split("\n")[0]
    text = "".join(
        each.removeprefix(mesh).replace("func.func", "func.func private") for each in functions
    )
    parsed = functions_of(read_module(mesh + text))
    types = [function.function_type for function in parsed.values()]
    arguments = ", ".join(f"%a{i}: {own.inputs.data[0]}" for i, own in enumerate(types))
    calls = "".join(f"%{i} = call @{name}(%a{i}) : {types[i]}\n" for i, name in enumerate(parsed))
    results = ", ".join(f"%{i}" for i in range(len(types)))
    outputs = ", ".join(str(own.outputs.data[0]) for own in types)
    body = f"{calls}return {results} : {outputs}"
    return f"{mesh}{text}func.func @main({arguments}) -> ({outputs}) {{\n{body}\n}}"


@pytest.mark.slow
def test_native_code_gives_mlirs_bits(tmp_path):
    from mesh_dialect.tools.mesh_run import main

    peer_module("mpi4py")
    peer_tool("cc")
    functions = []
    for i, name in enumerate(PROGRAMS):
        axes = "[[], [], [0]]" if name.startswith(("rescale", "table")) else ROWS
        text = text_of(name, (19, 22)[i % 2], name)
        if name == "cnn":
            text = cnn(19, quantized_types=True, name=name)
        functions.append(split(text, 3, CHANNELS if name == "wide" else axes))
    (source := tmp_path / "all.mlir").write_text(called_in_turn(functions))
    arrays = {f"arg{i}": inputs[0] for i, (inputs, _) in enumerate(judged().values())}
    np.savez(tmp_path / "in.npz", **arrays)
    flags = ["--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    assert not main([str(source), "--backend", "llvm", *map(str, flags)])
    results = np.load(tmp_path / "out.npz")
    for i, name in enumerate(PROGRAMS):
        assert_same_bits(results[f"result{i}"], name)


@pytest.mark.slow
@pytest.mark.parametrize("element", ["i8", "ui8"])
def test_native_code_reads_a_computed_zero_point_as_unsigned(tmp_path, element):
    from mesh_dialect.tools.mesh_run import main

    peer_module("mpi4py")
    peer_tool("cc")
    scales = "tensor<1xi32>, tensor<1xi8>"
    flags = "per_channel = false, rounding_mode = SINGLE_ROUND, scale32 = true"
    (source := tmp_path / "f.mlir").write_text(f"""!u = tensor<8x{element}>
    !s = tensor<8xi8>
    !point = tensor<1x{element}>
    mesh.mesh @m(shape = 2)
    func.func @main(%a: !u, %point: !point) -> (!s, !u) {{
      %x = mesh.shard %a to <@m, [[0]]> : !u
      %one = "tosa.const"() <{{values = dense<{2**30}> : tensor<1xi32>}}> : () -> tensor<1xi32>
      %shift = "tosa.const"() <{{values = dense<30> : tensor<1xi8>}}> : () -> tensor<1xi8>
      %zero = "tosa.const"() <{{values = dense<0> : tensor<1xi8>}}> : () -> tensor<1xi8>
      %y = tosa.rescale %x, %one, %shift, %point, %zero
        {{input_unsigned = true, output_unsigned = false, {flags}}}
        : (!u, {scales}, !point, tensor<1xi8>) -> !s
      %z = tosa.rescale %y, %one, %shift, %zero, %point
        {{input_unsigned = false, output_unsigned = true, {flags}}}
        : (!s, {scales}, tensor<1xi8>, !point) -> !u
      return %y, %z : !s, !u
    }}""")
    x = np.array([0, 71, 72, 127, 128, 199, 200, 255], np.uint8)
    dtype = np.uint8 if element == "ui8" else np.int8
    np.savez(tmp_path / "in.npz", arg0=x.view(dtype), arg1=np.uint8([200]).view(dtype))
    files = ["--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    assert not main([str(source), "--backend", "llvm", "--check", *map(str, files)])
    results = np.load(tmp_path / "out.npz")
    np.testing.assert_array_equal(results["result0"], np.maximum(x.astype(int) - 200, -128))
    np.testing.assert_array_equal(results["result1"].view(np.uint8), np.maximum(x, 72))


@pytest.mark.slow
def test_native_code_casts_and_moves_unsigned_tensors(tmp_path):
    from mesh_dialect.tools.mesh_run import main

    peer_module("mpi4py")
    peer_tool("cc")
    results = "tensor<8xi32>, tensor<8xf32>, tensor<8xi1>, !u, !u, tensor<2x4xui8>"
    (source := tmp_path / "f.mlir").write_text(f"""!u = tensor<8xui8>
    func.func @main(%x: !u, %f: tensor<8xf32>) -> ({results}) {{
      %0 = tosa.cast %x : (!u) -> tensor<8xi32>
      %1 = tosa.cast %x : (!u) -> tensor<8xf32>
      %2 = tosa.cast %x : (!u) -> tensor<8xi1>
      %3 = tosa.cast %f : (tensor<8xf32>) -> !u
      %4 = tosa.add %x, %x : (!u, !u) -> !u
      %shape = tosa.const_shape {{values = dense<[2, 4]> : tensor<2xindex>}} : () -> !tosa.shape<2>
      %5 = tosa.reshape %x, %shape : (!u, !tosa.shape<2>) -> tensor<2x4xui8>
      return %0, %1, %2, %3, %4, %5 : {results}
    }}""")
    x = np.uint8([0, 2, 72, 127, 128, 199, 200, 255])
    floats = np.float32([-3, 0.5, 1.5, 127.6, 200, 254.5, 300, np.inf])
    np.savez(tmp_path / "in.npz", arg0=x, arg1=floats)
    files = ["--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    assert not main([str(source), "--backend", "llvm", "--check", *map(str, files)])
    expected = x, x, x != 0, floats.round().clip(0, 255), x + x, x.reshape(2, 4)
    for got, wanted in zip(np.load(tmp_path / "out.npz").values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_native_code_refuses_tosas_arithmetic_on_unsigned_tensors():
    from mesh_dialect.backends.llvm.toolchain import refuse_foreign_ops

    peer_tool("mlir-opt-22")
    module = read_module("""!u = tensor<8xui8>
    func.func @main(%x: !u) -> !u {
      %0 = tosa.clamp %x {min_val = 10 : ui8, max_val = 220 : ui8} : (!u) -> !u
      return %0 : !u
    }""")
    with pytest.raises(MeshError, match=r"tosa\.clamp on unsigned integers; cast them"):
        refuse_foreign_ops(module)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("per_channel = true", "per_channel = false", "its multiplier must list 1"),
        ("scale32 = true", "scale32 = false", "double rounding needs scale32"),
        ('"BILINEAR"', '"CUBIC"', "its mode must be one of NEAREST_NEIGHBOR, BILINEAR"),
        ("scale = array<i64: 4, 2", "scale = array<i64: 4, 0", "its scale must be above 0"),
        ('"NEAREST_NEIGHBOR"', '"BILINEAR"', "interpolating integers gives wider integers"),
    ],
)
def test_invalid_ops_are_refused(old, new, message):
    with pytest.raises(MeshError, match=rf":\d+:\d+: error: invalid tosa.*{message}"):
        read_module(cnn(19).replace(old, new))
