"""Native sends end with the call that made them, and hold a bounded amount of memory."""

import sys

import numpy as np
import pytest
from drivers import run_on
from rank_programs import c_program, under_mpiexec
from support import peer_module, peer_tool

from mesh_dialect import Mesh, read_module
from mesh_dialect.backends.llvm import run_on_llvm

peer_tool("mlir-runner-22")
peer_module("mpi4py")
pytestmark = pytest.mark.slow

# Both give device 1 the sum of TRIPS copies of device 0's argument.
DRIVER = """
mesh.mesh @a(shape = 1)
mesh.mesh @b(shape = 1) {device_ids = array<i64: 1>}
func.func private @copy(%x: !t) -> !t attributes {mesh.task = @a} {
  return %x : !t
}
func.func private @zeros() -> !t attributes {mesh.task = @b} {
  %zeros = arith.constant dense<0.0> : !t
  return %zeros : !t
}
func.func private @add(%x: !t, %y: !t) -> !t attributes {mesh.task = @b} {
  %z = arith.addf %x, %y : !t
  return %z : !t
}
func.func @f(%x: !t) -> !t attributes {mesh.interface = {
    version = 1, meshes = [@a, @b], arguments = ["COUNT <@a, [[]]>"], results = ["COUNT <@b, [[]]>"]}} {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %trips = arith.constant TRIPS : index
  %start = func.call @zeros() : () -> !t
  %total = scf.for %i = %zero to %trips step %one iter_args(%sum = %start) -> !t {
    %made = func.call @copy(%x) : (!t) -> !t
    %moved = mesh.transfer %made shape = [COUNT] from <@a, [[]]> to <@b, [[]]> : !t -> !t
    %next = func.call @add(%sum, %moved) : (!t, !t) -> !t
    scf.yield %next : !t
  }
  return %total : !t
}
"""
BY_HAND = """
mesh.mesh @m(shape = 2)
func.func @hand_over(%x: !t) {
  %s = mesh.send %x on @m mesh_axes = [0] destination = [1] : (!t) -> !t
  return
}
func.func @f(%x: !t) -> !t {
  %me = mesh.process_linear_index on @m : index
  %zero = arith.constant 0 : index
  %is_first = arith.cmpi eq, %me, %zero : index
  %y = scf.if %is_first -> !t {
    func.call @hand_over(%x) : (!t) -> ()
    scf.yield %x : !t
  } else {
    %r = mesh.recv %x on @m mesh_axes = [0] source = [0] : (!t) -> !t
    scf.yield %r : !t
  }
  return %y : !t
}
"""
# Rank 1 is slow. Each rank prints its last result, and by how many KiB its peak memory grew.
CALLER = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>
typedef struct { float *allocated, *data; long offset, size, stride; } Vector;
void _mlir_ciface_f(Vector *, Vector *);
static long peak(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}
int main(void) {
  static float data[COUNT];
  int rank;
  MPI_Init(0, 0);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  Vector x = {data, data, 0, COUNT, 1}, y;
  long before = peak();
  for (int call = 1; call <= CALLS; call++) {
    data[COUNT - 1] = rank ? -1 : call;
    if (rank) usleep(PAUSE);
    _mlir_ciface_f(&y, &x);
    if (call == CALLS) printf("%d %.0f %ld\n", rank, rank ? y.data[COUNT - 1] : 0, peak() - before);
    free(y.allocated);
  }
  return MPI_Finalize();
}
"""


def sized(text, count, trips=1):
    text = text.replace("!t", "tensor<COUNTxf32>")
    return text.replace("COUNT", str(count)).replace("TRIPS", str(trips))


@pytest.mark.parametrize(
    ("text", "count", "calls", "trips"),
    [
        (DRIVER, 2**16, 1000, 2),
        (DRIVER, 2**16, 1, 1000),
        (DRIVER, 500, 2, 50_000),
        (BY_HAND, 2**16, 1000, 1),
    ],
    ids=["many calls", "many microbatches", "small messages", "mesh.send"],
)
def test_beside_a_slow_rank_a_sender_ends_in_flat_memory(text, count, calls, trips, tmp_path):
    """Each case sends over 200 MB."""
    flags = f"-DCOUNT={count}", f"-DCALLS={calls}", f"-DPAUSE={500_000 // calls}"
    done = under_mpiexec(2, c_program(tmp_path, sized(text, count, trips), CALLER, *flags))
    assert done.returncode == 0, done.stderr
    first, second = sorted([*map(int, line.split())] for line in done.stdout.splitlines())
    assert second[1] == calls * trips
    assert max(first[2], second[2]) < 20_000


def test_a_program_that_sends_runs_twice_in_one_process():
    done = under_mpiexec(2, sys.executable, __file__)
    assert (done.returncode, done.stdout) == (0, "1.0\n2.0\n"), done.stderr


# Tiles are carried twice, swapped, left unread, overwritten while shared, and sent while in flight.
SHARING = """
mesh.mesh @a(shape = 1)
mesh.mesh @b(shape = 2) {device_ids = array<i64: 2, 1>}
func.func private @double(%x: !t) -> !t attributes {mesh.task = @a} {
  %y = arith.addf %x, %x : !t
  return %y : !t
}
func.func private @add(%x: !t, %y: !t, %n: f32) -> (!t, f32) attributes {mesh.task = @b} {
  %z = arith.addf %x, %y : !t
  %m = arith.addf %n, %n : f32
  return %z, %m : !t, f32
}
func.func private @head(%x: !t, %n: index) -> tensor<?xf32> attributes {mesh.task = @b} {
  %y = tensor.extract_slice %x[0] [%n] [1] : !t to tensor<?xf32>
  return %y : tensor<?xf32>
}
func.func private @widen(%x: tensor<?xf32>, %into: !t) -> !t attributes {mesh.task = @b} {
  %zero = arith.constant 0 : index
  %n = tensor.dim %x, %zero : tensor<?xf32>
  %y = tensor.insert_slice %x into %into[0] [%n] [1] : tensor<?xf32> into !t
  return %y : !t
}
func.func @main(%x: !t, %w: !t) -> (!t, !t, !t, !t, !t, !t) attributes {mesh.interface = {
    version = 1, meshes = [@a, @b], arguments = ["COUNT <@a, [[]]>", "COUNT <@b, [[]]>"],
    results = ["COUNT <@b, [[]]>", "COUNT <@b, [[]]>", "COUNT <@a, [[]]>", "COUNT <@b, [[]]>", "COUNT <@a, [[]]>", "COUNT <@b, [[]]>"]}} {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %two = arith.constant 2 : index
  %five = arith.constant 5 : index
  %first = mesh.transfer %x shape = [COUNT] from <@a, [[]]> to <@b, [[]]> : !t -> !t
  %unit = arith.constant 1.0 : f32
  %r:4 = scf.for %i = %zero to %five step %one iter_args(%u = %x, %p = %first, %q = %first, %n = %unit) -> (!t, !t, !t, f32) {
    %v = func.call @double(%u) : (!t) -> !t
    %moved = mesh.transfer %v shape = [COUNT] from <@a, [[]]> to <@b, [[]]> : !t -> !t
    %odd = arith.remui %i, %two : index
    %is_odd = arith.cmpi eq, %odd, %one : index
    %next, %m = scf.if %is_odd -> (!t, f32) {
      %sum:2 = func.call @add(%p, %moved, %n) : (!t, !t, f32) -> (!t, f32)
      scf.yield %sum#0, %sum#1 : !t, f32
    } else {
      %sum:2 = func.call @add(%p, %w, %n) : (!t, !t, f32) -> (!t, f32)
      scf.yield %sum#0, %sum#1 : !t, f32
    }
    scf.if %is_odd {
      %unread = mesh.transfer %u shape = [COUNT] from <@a, [[]]> to <@b, [[]]> : !t -> !t
    }
    scf.yield %v, %q, %next, %m : !t, !t, !t, f32
  }
  %there = mesh.transfer %r#0 shape = [COUNT] from <@a, [[]]> to <@b, [[]]> : !t -> !t
  %back = mesh.transfer %there shape = [COUNT] from <@b, [[]]> to <@a, [[]]> : !t -> !t
  %head = func.call @head(%r#1, %two) : (!t, index) -> tensor<?xf32>
  %mixed = func.call @widen(%head, %w) : (tensor<?xf32>, !t) -> !t
  return %r#1, %r#2, %back, %mixed, %x, %w : !t, !t, !t, !t, !t, !t
}
"""


def test_tiles_that_are_shared_or_unread_keep_their_values(monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # Reading what is freed gives a wrong result.
    x, w = np.random.default_rng(0).integers(-9, 9, (2, 30_000)).astype(np.float32)
    p = q = x
    for i in range(5):
        p, q = q, p + (x * 2 ** (i + 1) if i % 2 else w)
    expected = p, q, 32 * x, np.concatenate([p[:2], w[2:]]), x, w
    results = run_on("llvm", read_module(sized(SHARING, len(x))), [x, w])
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


if __name__ == "__main__":
    module = read_module(sized(BY_HAND, 2**16))
    for number in (1, 2):
        tiles = [[np.full(2**16, value, np.float32)] for value in (number, -1)]
        if results := run_on_llvm(module, "f", Mesh([2]), tiles):
            print(results[1][0][-1], flush=True)
