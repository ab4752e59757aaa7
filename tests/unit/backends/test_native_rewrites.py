"""The values of optimized native code, and what it calls. `tests/lit/native` has the shapes."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from native_cases import assert_exact, contraction, native, time_loop
from rank_programs import c_program, under_mpiexec, with_main
from support import DATA, ROOT, peer_module, peer_tool, run_tool

from mesh_dialect import read_module, simulate
from mesh_dialect.backends.llvm import run_on_llvm
from mesh_dialect.backends.mpi import run_on_mpi
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.tools import mesh_opt, mesh_run

peer_tool("mlir-runner-22")
peer_module("mpi4py")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("blas", "seeds"), [(None, range(10)), ("none", range(10, 20))])
def test_random_contractions(blas, seeds):
    assert_exact(map(contraction, seeds), blas=blas)


def test_a_complex_product_is_four_real_ones():
    module = read_module("""
        !a = tensor<9x20xcomplex<f32>>
        !b = tensor<20x30xcomplex<f32>>
        !c = tensor<9x30xcomplex<f32>>
        func.func @main(%a: !a, %b: !b, %c: !c) -> !c {
          %d = linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
          return %d : !c
        }""")
    a, b, c = inputs = random_inputs(Program(module, "main"))
    np.testing.assert_allclose(native(module, inputs)[0], a @ b + c, atol=1e-5)


def test_a_grid_is_not_overwritten_by_a_nest_that_reads_its_neighbours():
    """The transpose keeps %shifted apart at first, so the old grid is dead at the last nest."""
    assert_exact(["""
        func.func private @f(%start: !t) -> !t {
          %first = arith.constant 0 : index
          %one = arith.constant 1 : index
          %trips = arith.constant 3 : index
          %zero = arith.constant 0 : i32
          %end = scf.for %i = %first to %trips step %one iter_args(%u = %start) -> !t {
            %padded = tensor.pad %u low[1, 0] high[0, 0] { ^bb0(%j: index, %k: index):
              tensor.yield %zero : i32 } : !t to tensor<7x6xi32>
            %above = tensor.extract_slice %padded[0, 0] [6, 6] [1, 1] : tensor<7x6xi32> to !t
            %shifted = arith.addi %above, %u : !t
            %turned = linalg.transpose ins(%shifted : !t) outs(%start : !t) permutation = [1, 0]
            %next = arith.addi %turned, %start : !t
            scf.yield %next : !t
          }
          return %end : !t
        }""".replace("!t", "tensor<6x6xi32>")])  # fmt: skip


def test_random_time_loops():
    assert_exact(map(time_loop, [*range(7), 22]))  # In 22, a carried tensor is a slice of another.


@pytest.mark.parametrize("backend", [run_on_llvm, run_on_mpi], ids=["llvm", "mpi"])
def test_random_time_loops_with_posted_collectives(backend):
    assert_exact([time_loop(seed, communicates=True) for seed in range(8, 16)], backend)


def test_the_ops_that_judge_the_simulator():
    names = "linalg", "tosa22", "transposed22"
    texts = [(DATA / f"kernels/{name}.mlir").read_text() for name in names]
    text = "".join(text.replace("func @", f"func private @f{n}_") for n, text in enumerate(texts))
    module = read_module(with_main(text))
    inputs = random_inputs(Program(module, "main"))
    expected = simulate(module, "main", inputs).results
    for ours, theirs in zip(native(module, inputs), expected, strict=True):
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 1e-5, 1e-5)


SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 1e-9, 88.5, -100, 3e38, 1, -2.5]
FUNCTIONS = ["exp", "tanh", "log", "erf", "sin", "expm1", "log1p"]


def test_vector_code_keeps_special_values_and_fuses_no_multiply_add():
    lines = [f"%{name} = math.{name} %x : !t" for name in FUNCTIONS]
    results = [f"%{name}" for name in (*FUNCTIONS, "power", "largest", "rest", "rounded")]
    types = ", ".join(["!t"] * len(results) + ["!row"] * 2)
    module = read_module(f"""
        !t = tensor<13x64xf32>
        !row = tensor<13xf32>
        func.func @main(%x: !t, %y: !t) -> ({types}) {{
          {" ".join(lines)}
          %power = math.powf %x, %y : !t
          %largest = arith.maximumf %x, %y : !t
          %square = arith.mulf %y, %y : !t
          %rest = arith.subf %square, %x : !t
          %narrow = arith.truncf %y : !t to tensor<13x64xbf16>
          %narrow_square = arith.mulf %narrow, %narrow : tensor<13x64xbf16>
          %rounded = arith.extf %narrow_square : tensor<13x64xbf16> to !t
          %zeros = arith.constant dense<-0.0> : !row
          %sums = linalg.reduce {{ arith.addf }} ins(%x : !t) outs(%zeros : !row) dimensions = [1]
          %peaks = linalg.reduce {{ arith.maximumf }} ins(%x : !t) outs(%zeros : !row) dimensions = [1]
          return {", ".join(results)}, %sums, %peaks : {types}
        }}""")
    x = np.repeat(np.float32(SPECIAL)[:, None], 64, 1)
    y = np.tile(np.resize(np.float32([*SPECIAL, 1 + 2**-12, 1 + 2**-8]), 64), (13, 1))
    expected = simulate(module, "main", [x, y]).results
    for number, (ours, theirs) in enumerate(zip(native(module, [x, y]), expected, strict=True)):
        is_exact = len(FUNCTIONS) < number < len(results)
        np.testing.assert_allclose(
            ours, theirs, 0 if is_exact else 2e-6, 1e-44, err_msg=str(number)
        )
        assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(theirs)].all(), number


COUNT = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { float *allocated, *data; long offset, sizes[2], strides[2]; } Matrix;
void _mlir_ciface_heat(Matrix *, Matrix *, long), *__real_malloc(size_t);
static long calls;
void *__wrap_malloc(size_t size) { calls++; return __real_malloc(size); }
static long calls_in(long steps) {
  static float data[32 * 48];
  Matrix x = {data, data, 0, {32, 48}, {48, 1}}, y;
  calls = 0;
  _mlir_ciface_heat(&y, &x, steps);
  free(y.allocated);
  return calls;
}
int main(void) {
  MPI_Init(0, 0);
  long first = calls_in(3);
  printf("%d %ld\n", first > 1, calls_in(100));
  return MPI_Finalize();
}
"""


def test_a_time_loop_allocates_nothing_per_step_and_has_no_generic_copy(tmp_path):
    text = (ROOT / "examples/heat.mlir").read_text().replace("shape = 4", "shape = 2")
    text = text.replace("%steps = arith.constant 10 : index", "")
    text = text.replace("%start: !grid", "%start: !grid, %steps: index")
    text = run_tool("mesh-opt", "--mesh-partition", stdin=text).stdout
    program = c_program(tmp_path, text, COUNT, "-Wl,--wrap=malloc")
    counts = [*map(int, under_mpiexec(2, program).stdout.split())]
    assert counts[::2] == [1, 1]
    assert max(counts[1::2]) < 5  # Of 100 steps. Under Open MPI, a rank takes a second block.
    assert b"memrefCopy" not in (tmp_path / "f.o").read_bytes()


def test_users_give_their_own_blas_and_pipeline(tmp_path, capsys):
    """This BLAS fills the result with its number of threads."""
    source = """
        #include <stdlib.h>
        void cblas_sgemm(int o, int ta, int tb, int m, int n, int k, float alpha, float *a, int lda,
                         float *b, int ldb, float beta, float *c, int ldc) {
          for (int i = 0; i < m * n; i++) c[i] = atoi(getenv("OMP_NUM_THREADS"));
        }"""
    library = tmp_path / "libmine.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode())
    (file := tmp_path / "in.mlir").write_text("""
        !t = tensor<32x32xf32>
        func.func @f(%x: !t) -> !t {
          %zeros = arith.constant dense<0.0> : !t
          %y = linalg.matmul ins(%x, %x : !t, !t) outs(%zeros : !t) -> !t
          return %y : !t
        }""")
    output = run_tool("mesh-run", file, "--backend=llvm", f"--blas={library}", "--threads=3").stdout
    assert "from 3 to 3" in output
    for flag, message in {
        f"--blas={file}": "cannot load the BLAS",
        "--llvm-pipeline=no-such-pass": "'no-such-pass' does not refer to a registered pass",
        "--llvm-pipeline=builtin.module(cse)": "LLVM cannot compile this",
    }.items():
        assert mesh_run.main([str(file), "--backend=llvm", flag]) == 1
        assert message in capsys.readouterr().err
    assert mesh_opt.main([str(file), "--emit-object", "--blas", "-o", str(tmp_path / "f.o")]) == 0
    assert b"cblas_sgemm" in Path(tmp_path / "f.o").read_bytes()
