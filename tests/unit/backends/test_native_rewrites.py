"""The values of optimized native code, and what it calls. `tests/lit/native` has the shapes."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from native_cases import PLAIN_PIPELINE, assert_exact, contraction, native, time_loop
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


# Each makes a %y that may share memory with %x, at least once MLIR has folded it.
TWINS = {
    "same": "%y = tensor.cast %x : !t to !t",
    "call": "%y = func.call @_identity(%x) : (!t) -> !t",
    "whole_insert": "%y = tensor.insert_slice %x into %b[0] [8] [1] : !t into !t",
    "read_back": """%wide = tensor.empty() : tensor<10xi32>
        %w = tensor.insert_slice %x into %wide[1] [8] [1] : !t into tensor<10xi32>
        %y = tensor.extract_slice %w[1] [8] [1] : tensor<10xi32> to !t""",
    "pad": "%y = tensor.pad %x low[0] high[0] { ^bb0(%j: index): tensor.yield %k : i32 } : !t to !t",
    "concat": "%y = tensor.concat dim(0) %x : (!t) -> !t",
    "transpose": "%y = linalg.transpose ins(%x : !t) outs(%b : !t) permutation = [0]",
    "plus_zero": "%zeros = arith.constant dense<0> : !t  %y = arith.addi %x, %zeros : !t",
    "recomputed": "%y = linalg.add ins(%a1, %b : !t, !t) outs(%e : !t) -> !t",
    "region": "%y = scf.execute_region -> !t { scf.yield %x : !t }",
    "no_trips": """%y = scf.for %j = %c0 to %c0 step %c1 iter_args(%q = %x) -> !t {
        %w = arith.addi %q, %q : !t  scf.yield %w : !t }""",
    "tosa": "%y = tosa.identity %x : (!t) -> !t",
    "two_results": """%ones = arith.constant dense<1> : !t
        %y, %high = arith.mului_extended %x, %ones : !t""",
}
CONSTANTS = """%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c3 = arith.constant 3 : index
    %k = arith.constant 100 : i32"""


def updating_loop(name, ending, yielded="%x, %y"):
    """Each trip updates %a in place, and then reads %b."""
    return f"""func.func private @{name}(%p: !t, %q0: !t) -> (!t, !t) {{
        {CONSTANTS}
        %r:2 = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %p, %b = %q0) -> (!t, !t) {{
          %a1 = tensor.insert %k into %a[%i] : !t
          %e = tensor.empty() : !t
          %x = linalg.add ins(%a1, %b : !t, !t) outs(%e : !t) -> !t
          {ending}
          scf.yield {yielded} : !t, !t
        }}
        return %r#0, %r#1 : !t, !t
      }}""".replace("!t", "tensor<8xi32>")


@pytest.mark.parametrize(
    "pipeline", [None, PLAIN_PIPELINE, f"cse,{PLAIN_PIPELINE}"], ids=["ours", "plain", "cse"]
)
def test_the_tensors_that_a_loop_carries_stay_apart(pipeline):
    identity = "func.func private @_identity(%x: !t) -> !t { return %x : !t }"
    constant = "%y = arith.constant dense<[1, 2, 3, 4, 5, 6, 7, 8]> : !t"
    tosa_loop = """func.func private @tosa_loop(%p: !t, %q: !t) -> !t {
        %none = "tosa.const"() <{values = dense<0> : !n}> : () -> !n
        %r:3 = tosa.while_loop (%n = %none, %a = %p, %b = %q) : (!n, !t, !t) -> (!n, !t, !t) {
          %three = "tosa.const"() <{values = dense<3> : !n}> : () -> !n
          %more = tosa.greater %three, %n : (!n, !n) -> tensor<i1>
          tosa.yield %more : tensor<i1>
        } do { ^bb0(%n: !n, %a: !t, %b: !t):
          CONSTANTS
          %one = "tosa.const"() <{values = dense<1> : !n}> : () -> !n
          %next = tosa.add %n, %one : (!n, !n) -> !n
          %a1 = tensor.insert %k into %a[%c1] : !t
          %e = tensor.empty() : !t
          %x = linalg.add ins(%a1, %b : !t, !t) outs(%e : !t) -> !t
          tosa.yield %next, %x, %x : !n, !t, !t
        }
        return %r#1 : !t
      }""".replace("CONSTANTS", CONSTANTS).replace("!n", "tensor<i32>")
    functions = [updating_loop(*twin) for twin in TWINS.items()]
    functions += [updating_loop("twice", "", "%x, %x"), updating_loop("fixed", constant, "%y, %x")]
    functions += [text.replace("!t", "tensor<8xi32>") for text in (identity, tosa_loop)]
    assert_exact(functions, pipeline=pipeline)


def test_a_piece_stays_apart_from_the_tensor_that_it_is_computed_in():
    assert_exact([f"""
        func.func private @f(%p: !t, %q: !s) -> (!t, !s) {{
          {CONSTANTS}
          %r:2 = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %p, %b = %q) -> (!t, !s) {{
            %whole = linalg.add ins(%p, %p : !t, !t) outs(%p : !t) -> !t
            %a1 = tensor.insert %k into %a[%c1] : !t
            %old = tensor.extract_slice %a1[0] [3] [1] : !t to !s
            %room = tensor.extract_slice %whole[0] [3] [1] : !t to !s
            %piece = linalg.add ins(%old, %b : !s, !s) outs(%room : !s) -> !s
            %next = tensor.insert_slice %piece into %whole[0] [3] [1] : !s into !t
            scf.yield %next, %piece : !t, !s
          }}
          return %r#0, %r#1 : !t, !s
        }}""".replace("!t", "tensor<8xi32>").replace("!s", "tensor<3xi32>")])  # fmt: skip


def test_a_copy_of_a_grid_outlives_its_update_in_place():
    assert_exact([f"""
        func.func private @f(%start: !g) -> !g {{
          {CONSTANTS}
          %end = scf.for %i = %c0 to %c3 step %c1 iter_args(%u = %start) -> !g {{
            %e = tensor.empty() : !g
            %saved = linalg.transpose ins(%u : !g) outs(%e : !g) permutation = [0, 1]
            %in = tensor.extract_slice %u[1, 0] [6, 5] [1, 1] : !g to tensor<6x5xi32>
            %twice = arith.addi %in, %in : tensor<6x5xi32>
            %n = tensor.insert_slice %twice into %u[1, 0] [6, 5] [1, 1] : tensor<6x5xi32> into !g
            %row = tensor.extract_slice %saved[1, 0] [1, 5] [1, 1] : !g to tensor<1x5xi32>
            %next = tensor.insert_slice %row into %n[0, 0] [1, 5] [1, 1] : tensor<1x5xi32> into !g
            scf.yield %next : !g
          }}
          return %end : !g
        }}""".replace("!g", "tensor<8x5xi32>")])  # fmt: skip


def test_no_read_moves_past_a_write_to_its_buffer():
    """%t stands for a buffer that holds %x, and is not read after that is overwritten."""
    allocated = "%buffer = memref.alloc() : !m"
    fill = "linalg.fill ins(%k : i32) outs(%buffer : !m)"
    fused = "%a = arith.muli %t, %t : !t  WRITE  %y = arith.addi %a, %x : !t"
    masked = """%padded = tensor.pad %t low[1] high[0] { ^bb0(%j: index): tensor.yield %k : i32
          } : !t to tensor<9xi32>
        %shifted = tensor.extract_slice %padded[1] [8] [1] : tensor<9xi32> to !t
        WRITE
        %y = scf.for %i = %c0 to %c1 step %c1 iter_args(%u = %x) -> !t {
          %next = linalg.generic {indexing_maps = [affine_map<(j) -> (j)>, affine_map<(j) -> (j)>],
              iterator_types = ["parallel"]} ins(%shifted : !t) outs(%u : !t) {
          ^bb0(%new: i32, %old: i32):
            %j = linalg.index 0 : index
            %inside = arith.cmpi ult, %j, %c3 : index
            %square = arith.muli %new, %new : i32
            %sum = arith.addi %square, %old : i32
            %chosen = arith.select %inside, %sum, %old : i32
            linalg.yield %chosen : i32 } -> !t
          scf.yield %next : !t
        }"""
    cases = [
        (allocated, fused, fill),
        (allocated, fused, "func.call @clear(%buffer) : (!m) -> ()"),
        (allocated, fused, f"scf.for %n = %c0 to %c1 step %c1 {{ {fill} }}"),
        ("%buffer = memref.get_global @kept : !m", fused, "func.call @clear_kept() : () -> ()"),
        (allocated, masked, fill),
    ]
    x = np.arange(8, dtype=np.int32)
    for buffer, reads, write in cases:
        global_ = """"memref.global"() <{sym_name = "kept", type = !m, initial_value,
              sym_visibility = "private"}> : () -> ()
            func.func private @clear_kept() {
              %buffer = memref.get_global @kept : !m
              func.call @clear(%buffer) : (!m) -> ()
              return }"""
        module = read_module(f"""
            !t = tensor<8xi32>
            !m = memref<8xi32>
            {global_ if "@kept" in buffer else ""}
            func.func private @clear(%buffer: !m) {{ {CONSTANTS} {fill} return }}
            func.func @main(%x: !t) -> !t {{
              {CONSTANTS}
              {buffer}
              bufferization.materialize_in_destination %x in writable %buffer : (!t, !m) -> ()
              %t = bufferization.to_tensor %buffer restrict : !m to !t
              {reads.replace("WRITE", write)}
              return %y : !t
            }}""")
        expected = x + x * x * (x < 3 if reads is masked else 1)
        np.testing.assert_array_equal(native(module, [x])[0], expected, write)


def test_a_contraction_divides_only_by_the_elements_that_it_reads(tmp_path):
    (file := tmp_path / "in.mlir").write_text("""
        !a = tensor<40x59xi32>
        !b = tensor<30x17xi32>
        !c = tensor<40x17xi32>
        func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
          %k = arith.constant 1000 : i32
          %r = linalg.generic {iterator_types = ["parallel", "parallel", "reduction"],
              indexing_maps = [affine_map<(i, j, k) -> (i, 2 * k)>, affine_map<(i, j, k) -> (k, j)>,
                               affine_map<(i, j, k) -> (i, j)>]} ins(%a, %b : !a, !b) outs(%c : !c) {
          ^bb0(%x: i32, %y: i32, %sum: i32):
            %quotient = arith.divsi %k, %x : i32
            %product = arith.muli %quotient, %y : i32
            %next = arith.addi %product, %sum : i32
            linalg.yield %next : i32 } -> !c
          return %r : !c
        }""")
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(1, 9, shape, np.int32) for shape in [(40, 59), (30, 17), (40, 17)])
    a[:, 1::2] = 0
    np.savez(tmp_path / "in.npz", arg0=a, arg1=b, arg2=c)
    flags = [f"--inputs={tmp_path / 'in.npz'}", f"--output={tmp_path / 'out.npz'}"]
    assert mesh_run.main([str(file), "--backend=llvm", *flags]) == 0  # A trap ends only the rank.
    (result,) = np.load(tmp_path / "out.npz").values()
    np.testing.assert_array_equal(result, 1000 // a[:, ::2] @ b + c)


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
        "--llvm-pipeline=builtin.module(cse)": "must end in the llvm dialect",
    }.items():
        assert mesh_run.main([str(file), "--backend=llvm", flag]) == 1
        assert message in capsys.readouterr().err
    assert mesh_opt.main([str(file), "--emit-object", "--blas", "-o", str(tmp_path / "f.o")]) == 0
    assert b"cblas_sgemm" in Path(tmp_path / "f.o").read_bytes()
