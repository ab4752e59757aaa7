"""Times a training step on two pipelined stages, beside the same stages taking turns.

    python benchmarks/pipeline_mpi.py [--microbatches 8] [--width 1024] [--rows 512] [--rounds 10]

Each stage is one MPI rank with one BLAS thread, and does three matmuls for each microbatch. Both
runs have the same tasks and transfers; in turn, a task starts only when the one before has ended.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import deque
from typing import Any

import numpy as np
from common import partitioned
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.schedule import Call
from mesh_dialect.backends.mpi.cluster import has_joined
from mesh_dialect.backends.mpi.launch import find_mpiexec
from mesh_dialect.ir.tasks import task_mesh
from mesh_dialect.runtime import driver, interpreter
from mesh_dialect.runtime.kernels.session import session
from mesh_dialect.runtime.numbers import Arrays
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles

STAGES = 2
WARM_UP_ROUNDS = 2
SOURCE = """
mesh.mesh @first(shape = 1)
mesh.mesh @second(shape = 1) {{device_ids = array<i64: 1>}}
func.func @step(%batch: {batch}, %w_in: {w}, %v_in: {w}) -> ({w}, {w}, {x}) {{
  %w = mesh.shard %w_in to <@first, [[]]> : {w}
  %v = mesh.shard %v_in to <@second, [[]]> : {w}
  %no_dw = arith.constant dense<0.0> : {w}
  %no_dx = arith.constant dense<0.0> : {x}
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = arith.constant {microbatches} : index
  %sums:3 = scf.for %i = %c0 to %count step %c1
      iter_args(%dw_sum = %no_dw, %dv_sum = %no_dw, %dx_sum = %no_dx) -> ({w}, {w}, {x}) {{
    %x = tensor.extract_slice %batch[%i, 0, 0] [1, {rows}, {width}] [1, 1, 1] : {batch} to {x}
    %h = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({x}, {w}) -> {x}
    %y = stablehlo.dot_general %h, %v, contracting_dims = [1] x [0] : ({x}, {w}) -> {x}
    %dv = stablehlo.dot_general %h, %y, contracting_dims = [0] x [0] : ({x}, {x}) -> {w}
    %dh = stablehlo.dot_general %y, %v, contracting_dims = [1] x [1] : ({x}, {w}) -> {x}
    %dw = stablehlo.dot_general %x, %dh, contracting_dims = [0] x [0] : ({x}, {x}) -> {w}
    %dx = stablehlo.dot_general %dh, %w, contracting_dims = [1] x [1] : ({x}, {w}) -> {x}
    %dw_next = stablehlo.add %dw_sum, %dw : {w}
    %dv_next = stablehlo.add %dv_sum, %dv : {w}
    %dx_next = stablehlo.add %dx_sum, %dx : {x}
    scf.yield %dw_next, %dv_next, %dx_next : {w}, {w}, {x}
  }}
  %dw = mesh.shard %sums#0 to <@first, [[]]> annotate_for_users : {w}
  %dv = mesh.shard %sums#1 to <@second, [[]]> annotate_for_users : {w}
  return %dw, %dv, %sums#2 : {w}, {w}, {x}
}}
"""


class TakingTurns(interpreter.Interpreter):
    """Passes a token to the other rank wherever the schedule's next task is the other's."""

    def __init__(self, program: Program, world: Any) -> None:
        super().__init__()
        assert program.schedule is not None
        meshes = program.schedule.meshes_with(world.rank)
        own = [step.mesh in meshes for step in program.schedule.steps if isinstance(step, Call)]
        around = zip([True, *own], own, [*own[1:], True], strict=False)
        self._turns = deque((before, after) for before, is_own, after in around if is_own)
        self._world = world

    def run_function(self, function: FuncOp, arguments: Arrays) -> interpreter.Execution:
        has_token, keeps_token = self._turns.popleft() if task_mesh(function) else (True, True)
        if not has_token:
            self._world.Recv(bytearray(), 1 - self._world.rank)
        results = yield from super().run_function(function, arguments)
        if not keeps_token:
            self._world.Send(b"", 1 - self._world.rank)
        return results


def measure(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    from mesh_dialect.backends.mpi.rank import Rank

    class InTurn(Program):
        def start(self, device: int, interpreter: Any, arguments: Arrays) -> driver.Execution:
            return super().start(device, TakingTurns(self, world), arguments)

    world, count, rows, width = MPI.COMM_WORLD, options.microbatches, options.rows, options.width
    shapes = {"batch": (count, rows, width), "w": (width, width), "x": (rows, width)}
    types = {name: f"tensor<{'x'.join(map(str, shape))}xf32>" for name, shape in shapes.items()}
    module = partitioned(SOURCE.format(**types, **vars(options)))
    rng = np.random.default_rng(0)
    batch, w, v = (
        rng.standard_normal(shapes[n], np.float32) / width**0.5 for n in ("batch", "w", "w")
    )
    programs = {"pipelined": Program(module, "step"), "in turn": InTurn(module, "step")}
    tiles = Tiles(programs["pipelined"], [batch, w, v])[world.rank]
    ranks = [Rank(program) for program in programs.values()]

    x = batch.reshape(-1, width)
    y = x @ w @ v
    expected = (x @ w).T @ y if world.rank else x.T @ (y @ v.T)
    for rank in ranks:
        gradient = rank.run(tiles)[world.rank]
        np.testing.assert_allclose(gradient, expected, atol=1e-4 * abs(expected).max())

    seconds = np.zeros((len(ranks), WARM_UP_ROUNDS + options.rounds))
    for round_ in range(seconds.shape[1]):
        for number in rng.permutation(len(ranks)):
            world.Barrier()
            start = time.perf_counter()
            ranks[number].run(tiles)
            seconds[number, round_] = time.perf_counter() - start
    world.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    if world.rank == 0:
        print(f"{STAGES} stages, {count} microbatches of {rows}x{width}, {os.cpu_count()} cores")
        report(dict(zip(programs, seconds[:, WARM_UP_ROUNDS:], strict=True)), count)


def report(seconds: dict[str, np.ndarray], microbatches: int) -> None:
    def spread(values: np.ndarray) -> str:
        return "{1:7.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(values, [0.25, 0.5, 0.75]))

    print(f"median and quartiles of {len(seconds['pipelined'])} rounds, by the slowest rank")
    for name, times in seconds.items():
        print(f"{name:24}{spread(times * 1000)} ms")
    print(f"{'pipelined / in turn':24}{spread(seconds['pipelined'] / seconds['in turn'])}")
    print(f"{'the least possible':24}{(microbatches + STAGES - 1) / (microbatches * STAGES):7.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    for name, default in (("microbatches", 8), ("width", 1024), ("rows", 512), ("rounds", 10)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("expected positive numbers")
    if not has_joined():
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        command = [find_mpiexec(), "-n", str(STAGES), sys.executable, *sys.argv]
        return subprocess.call(command, env=os.environ | threads)
    with session():  # As in a loop: each program is analysed once.
        measure(options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
