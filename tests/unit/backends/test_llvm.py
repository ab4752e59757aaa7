"""Native code against the simulator. ALL_NATIVE=1 adds the cases that take minutes together."""

import itertools
import os
import re
import subprocess
from functools import partial

import numpy as np
import pytest
from drivers import AWKWARD_MOVES, counting, moving, run_on
from native_cases import PLAIN_PIPELINE
from partitioning import tensor
from random_programs import generate
from rank_programs import (
    ELEMENTS,
    all_programs,
    assert_agrees,
    c_program,
    every_collective,
    under_mpiexec,
    with_main,
)
from support import ROOT, peer_module, peer_tool, run_tool
from torch_exports import annotated_export

from mesh_dialect import read_module
from mesh_dialect.backends.llvm import engine, run_on_llvm
from mesh_dialect.runtime.check import Reference
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.tools.mesh_run import main

peer_tool("mlir-runner-22")
peer_tool("cc")
peer_module("mpi4py")  # Its extra brings the MPI library.
long_run = pytest.mark.skipif(not os.environ.get("ALL_NATIVE"), reason="set ALL_NATIVE=1")


@pytest.fixture(autouse=True)
def scribbling_malloc(monkeypatch):
    """In the ranks, glibc overwrites what is freed, so that reading it gives a wrong result."""
    monkeypatch.setenv("MALLOC_PERTURB_", "165")


def long(*values):
    return pytest.param(*values, marks=long_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "elements", [["bf16"], *(long(ELEMENTS[i::4]) for i in range(4))], ids="-".join
)
def test_every_collective_kind_and_type(elements):
    assert_agrees(run_on_llvm, *every_collective(elements))


# Each is an op on @m, its operand's shape and element, and its result's.
CORNERS = [
    ("all_reduce [0, 1] reduction = <max>", "4x8xf32", "4x8xf32"),
    ("all_reduce [1, 0] reduction = <min>", "3x3xf64", "3x3xf64"),
    ("all_reduce [0, 1] reduction = <max>", "f16", "f16"),
    ("all_reduce [0, 1]", "f32", "f32"),
    ("all_reduce [0, 1]", "4x8xf8E4M3FN", "4x8xf8E4M3FN"),
    ("all_reduce [0, 1] reduction = <average>", "5xui4", "5xui4"),
    ("all_reduce [0, 1] reduction = <max>", "4x8xui16", "4x8xui16"),
    ("all_reduce [0, 1] reduction = <min>", "4x8xcomplex<f32>", "4x8xcomplex<f32>"),
    ("all_reduce [0] reduction = <product>", "7xi1", "7xi1"),
    ("all_reduce [0, 1] reduction = <max>", "?x3x?xf32", "?x3x?xf32"),
    ("all_reduce [] reduction = <average>", "3xf32", "3xf16"),
    ("all_reduce [1]", "4x8xui8", "4x8xf32"),
    ("all_reduce [1]", "4x8xi1", "4x8xindex"),
    ("all_reduce [1] reduction = <max>", "4x8xf16", "4x8xbf16"),
    ("all_reduce [1] reduction = <max>", "0x3xf32", "0x3xf32"),
    ("reduce_scatter [1, 0] scatter_axis = 1", "1x8x3xi32", "1x2x3xi32"),
    ("reduce_scatter [1] reduction = <min> scatter_axis = 1", "?x6x?xf32", "?x3x?xf32"),
    ("all_gather [1] gather_axis = 1", "2x0xf32", "2x0xf32"),
    ("all_gather [1] gather_axis = 1", "?x3x?xf32", "?x?x?xf32"),
    ("all_gather [1, 0] gather_axis = 1", "1x8x3xi32", "1x32x3xi32"),
    ("all_to_all [0] split_axis = 1 concat_axis = 2", "?x6x?xf32", "?x3x?xf32"),
    ("all_to_all [0] split_axis = 0 concat_axis = 1", "2x3xi4", "1x6xi4"),
]
# The operands are views that start late or have gaps, and a message comes from outside the group.
VIEWS_AND_MESSAGES = """
    %rows = tensor.extract_slice %a0[2, 0] [2, 8] [1, 1] : tensor<4x8xf32> to tensor<2x8xf32>
    %column = tensor.extract_slice %a0[0, 0] [4, 1] [1, 1] : tensor<4x8xf32> to tensor<4xf32>
    %two = arith.constant 2 : index
    %corner = tensor.extract_slice %a0[0, 0] [%two, %two] [1, 1] : tensor<4x8xf32> to tensor<?x?xf32>
    %late = mesh.all_gather %rows on @m mesh_axes = [0] gather_axis = 0 : tensor<2x8xf32> -> tensor<4x8xf32>
    %gaps = mesh.all_gather %column on @m mesh_axes = [0] gather_axis = 0 : tensor<4xf32> -> tensor<8xf32>
    %both = mesh.all_gather %corner on @m mesh_axes = [0] gather_axis = 0 : tensor<?x?xf32> -> tensor<?x?xf32>
    %i:2 = mesh.process_multi_index on @m : index, index
    %one = arith.constant 1 : index
    %up = arith.subi %one, %i#0 : index
    %across = arith.subi %one, %i#1 : index
    %rooted = mesh.broadcast %rows on @m mesh_axes = [0] root = [%i#1] : (tensor<2x8xf32>, index) -> tensor<2x8xf32>
    %s0 = mesh.send %column on @m mesh_axes = [0] destination = [%up] : (tensor<4xf32>, index) -> tensor<4xf32>
    %s1 = mesh.send %gaps on @m mesh_axes = [1] destination = [%across] : (tensor<8xf32>, index) -> tensor<8xf32>
    %any = mesh.recv %gaps on @m mesh_axes = [1] : (tensor<8xf32>) -> tensor<8xf32>
    %named = mesh.recv %column on @m mesh_axes = [0] source = [%up] : (tensor<4xf32>, index) -> tensor<4xf32>
    %place = mesh.process_linear_index on @m : index
    %half = arith.mulf %scalar, %scalar : f16
"""


@pytest.mark.slow
def test_odd_shapes_conversions_views_and_messages():
    shapes = {
        "%late": "4x8",
        "%gaps": "8",
        "%both": "?x?",
        "%rooted": "2x8",
        "%any": "8",
        "%named": "4",
    }
    results = {name: f"tensor<{shape}xf32>" for name, shape in shapes.items()}
    results |= {"%place": "index", "%half": "f16", "%a0": "tensor<4x8xf32>"}
    names, arguments, body = list(results), ["%scalar: f16"], VIEWS_AND_MESSAGES
    for n, (op, source, target) in enumerate(CORNERS):
        name, fields = op.split(" ", 1)
        arguments.append(f"%a{n}: tensor<{source}>")
        results[f"%r{n}"] = f"tensor<{target}>"
        names.append(
            f"%r{n} = mesh.{name} %a{n} on @m mesh_axes = {fields} : tensor<{source}> -> tensor<{target}>"
        )
        body += names[-1] + "\n"
    types = ", ".join(results.values())
    text = f"""mesh.mesh @m(shape = 2x2) {{device_ids = array<i64: 3, 1, 0, 2>}}
        func.func @f({", ".join(arguments)}) -> ({types}) {{
          {body} return {", ".join(results)} : {types}
        }}"""
    assert_agrees(run_on_llvm, read_module(text), names)


def assert_runs_as_simulated(text, tmp_path, *flags):
    (file := tmp_path / "program.mlir").write_text(text)
    for backend, check in (("sim", []), ("llvm", ["--check"])):
        output = f"--output={tmp_path / backend}"
        assert main([str(file), f"--backend={backend}", output, *check, *flags]) == 0
    simulated, actual = np.load(tmp_path / "sim"), np.load(tmp_path / "llvm")
    assert actual.files == simulated.files
    for key in simulated.files:
        np.testing.assert_allclose(actual[key], simulated[key], 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    ["(shape = 4)", "(shape = 2) {device_ids = array<i64: 2, 1>}", long("(shape = 2)")],
)
def test_programs(mesh, tmp_path):
    assert_runs_as_simulated(all_programs(mesh, stablehlo=False), tmp_path)


@pytest.mark.parametrize("first_seed", [long(seed) for seed in (0, 100, 200)])
def test_random_programs(first_seed, tmp_path):
    """All that have four devices and no StableHLO, in one launch."""
    texts, inputs = [], []
    for seed in range(first_seed, first_seed + 100):
        text, own = generate(seed)
        if re.search(r"shape = (4|2x2|1x4)\)", text) and "stablehlo" not in text:
            text = re.sub(r"@(\w+)", rf"@_\1_{seed}", text)
            texts.append(text.replace(f"func @_main_{seed}", f"func private @main_{seed}"))
            inputs += own
    np.savez(tmp_path / "in.npz", **{f"arg{n}": array for n, array in enumerate(inputs)})
    assert_runs_as_simulated(
        with_main("\n".join(texts)), tmp_path, f"--inputs={tmp_path / 'in.npz'}"
    )


@pytest.mark.slow
def test_ops_that_llvm_has_no_pass_for(tmp_path):
    text = """func.func @exp(%x: tensor<?x5xf32>) -> (tensor<?x5xf32>, tensor<?x5xui32>) {
      %y = linalg.softmax dimension(1) ins(%x : tensor<?x5xf32>) outs(%x : tensor<?x5xf32>) -> tensor<?x5xf32>
      %z = tensor.bitcast %x : tensor<?x5xf32> to tensor<?x5xui32>
      return %y, %z : tensor<?x5xf32>, tensor<?x5xui32>
    }"""
    program = Program(read_module(text), "exp")
    inputs = random_inputs(program)
    engine.build(program.module, "exp", tmp_path)
    assert not Reference(program, inputs).compare(program, engine.load(program, tmp_path)(inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dialect", "mesh"),
    [
        case if case == ("gpt2", "tosa", (1, 2)) else long(*case)
        for case in itertools.product(["bert", "gpt2"], ["linalg", "tosa"], [(1, 2), (2, 2)])
    ],
    ids=str,
)
def test_pytorch_exports(model, dialect, mesh, tmp_path):
    text, inputs = annotated_export(model, dialect, mesh, tmp_path)
    np.savez(tmp_path / "in.npz", **{f"arg{n}": array for n, array in enumerate(inputs)})
    assert_runs_as_simulated(text, tmp_path, f"--inputs={tmp_path / 'in.npz'}")


LOOP = """
mesh.mesh @m(shape = 2)
func.func @step(%x: !t, %trips: index) -> !t {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %end = scf.for %i = %zero to %trips step %one iter_args(%u = %x) -> !t {
    %a = mesh.reduce_scatter %u on @m mesh_axes = [0] reduction = <max> scatter_axis = 1 : !t -> !half
    %b = mesh.shift %a on @m mesh_axes = [0] shift_axis = 0 offset = 1 rotate : !half -> !half
    %c = mesh.all_gather %b on @m mesh_axes = [0] gather_axis = 1 : !half -> !t
    %d = arith.negf %c : !t
    scf.yield %d : !t
  }
  return %end : !t
}
""".replace("!t", "tensor<8x8xf32>").replace("!half", "tensor<8x4xf32>")
MEASURE = r"""
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { float *allocated, *data; long offset, sizes[2], strides[2]; } Matrix;
void _mlir_ciface_step(Matrix *, Matrix *, long);
static size_t bytes_after(long calls, long trips) {
  static float data[64];
  for (Matrix x = {data, data, 0, {8, 8}, {8, 1}}, y; calls--; free(y.allocated))
    _mlir_ciface_step(&y, &x, trips);
  return mallinfo2().uordblks;
}
int main(void) {
  MPI_Init(0, 0);
  size_t before = bytes_after(2, 5), after = bytes_after(TRIPS / 10, 10);
  printf("%ld\n", (long)(after - before));
  return MPI_Finalize();
}
"""


@pytest.mark.slow
def test_a_long_loop_keeps_no_memory(tmp_path):
    """A buffer or a communicator that is made in each trip and kept would take over 100 bytes."""
    trips = 20_000 if os.environ.get("ALL_NATIVE") else 300
    output = under_mpiexec(2, c_program(tmp_path, LOOP, MEASURE, f"-DTRIPS={trips}")).stdout
    growths = list(map(int, output.split()))
    assert len(growths) == 2 and max(growths) < 8 * trips
    alone = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, timeout=600)
    assert alone.returncode and "needs 2 ranks" in alone.stdout


@pytest.mark.parametrize(
    ("element", "op", "message"),
    [
        (
            "f32",
            "stablehlo.negate",
            "LLVM cannot compile stablehlo.negate; run it with --backend xla",
        ),
        ("f8E5M2", "arith.negf", "LLVM cannot compile this: arith.negf"),
    ],
)
def test_what_llvm_cannot_compile_is_an_error_at_the_op(element, op, message, tmp_path, capsys):
    type_ = tensor([2], element)
    (file := tmp_path / "in.mlir").write_text(
        f"func.func @f(%x: {type_}) -> {type_} {{\n  %y = {op} %x : {type_}\n  return %y : {type_}\n}}"
    )
    assert main([str(file), "--backend=llvm"]) == 1
    assert f"in.mlir:2:3: error: {message}" in capsys.readouterr().err


@pytest.mark.slow
def test_a_foreign_op_and_a_lowered_file_are_errors_at_the_op(tmp_path, capsys):
    (file := tmp_path / "in.mlir").write_text(
        'func.func @f() {\n  "my.op"() : () -> ()\n  return }'
    )
    assert main([str(file), "--backend=llvm", "--allow-unregistered-dialect"]) == 1
    assert "in.mlir:2:3: error: LLVM cannot compile my.op; lower it" in capsys.readouterr().err
    file.write_text(run_tool("mesh-opt", "--convert-mesh-to-mpi", stdin=OVERWRITTEN).stdout)
    assert main([str(file), "--backend=llvm"]) == 1
    assert "from before convert-mesh-to-mpi" in capsys.readouterr().err


# Bufferization may put %y into the buffer of %x, unless it sees that %b still reads that.
OVERWRITTEN = """
mesh.mesh @m(shape = 2) {device_ids = array<i64: 1, 0>}
func.func @f(%in: tensor<4xf32>) -> (tensor<8xf32>, tensor<4xf32>, tensor<4xf32>) {
  %first = arith.constant 0 : index
  %large = arith.constant 42.0 : f32
  %x = arith.addf %in, %in : tensor<4xf32>
  %a = mesh.all_gather %x on @m mesh_axes = [0] gather_axis = 0 : tensor<4xf32> -> tensor<8xf32>
  %y = tensor.insert %large into %x[%first] : tensor<4xf32>
  %b = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<4xf32> -> tensor<4xf32>
  return %a, %b, %y : tensor<8xf32>, tensor<4xf32>, tensor<4xf32>
}
"""


@pytest.mark.slow
def test_a_pipeline_may_run_cse_before_bufferization():
    backend = partial(run_on_llvm, pipeline=f"cse,{PLAIN_PIPELINE}")
    assert_agrees(backend, read_module(OVERWRITTEN), ["%a", "%b", "%y"])


@pytest.mark.slow
def test_the_adapter_cuts_counts_that_an_int_cannot_hold(tmp_path, monkeypatch):
    """It is built as if an int ended at 5."""
    (adapter := tmp_path / "adapter.c").write_text(
        f"#define MOST_COUNT 5\n{engine.ADAPTER.read_text()}"
    )
    monkeypatch.setattr(engine, "ADAPTER", adapter)
    assert_agrees(run_on_llvm, *every_collective(["i32"]))
    inputs = [counting(case[-1], np.int32) for case in AWKWARD_MOVES[:3]]
    moved = run_on("llvm", moving(AWKWARD_MOVES[:3], "i32"), inputs)
    for result, given in zip(moved, inputs, strict=True):
        np.testing.assert_array_equal(result, given)


def test_a_missing_tool_says_what_to_install(tmp_path, monkeypatch, capsys):
    (tmp_path / "cc").symlink_to(peer_tool("cc"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main([str(ROOT / "examples/mlp.mlir"), "--backend=llvm"]) == 1
    assert "apt install mlir-22-tools" in capsys.readouterr().err
