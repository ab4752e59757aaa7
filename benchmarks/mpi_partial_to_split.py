"""Times partial to split on MPI: our output beside mlir-opt-19's, and the bare MPI calls of both.

    python benchmarks/mpi_partial_to_split.py [--ranks 2] [--megabytes 32] [--rounds 40]

Both programs run in the same processes, on the MPI back end, and reuse their result buffers.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from common import partitioned
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.backends.mpi.cluster import has_joined
from mesh_dialect.backends.mpi.launch import find_mpiexec
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.runtime.kernels.session import session
from mesh_dialect.runtime.runnable import Program

COLUMNS = 2048
WARM_UP_ROUNDS = 3
SOURCE = """
mesh.mesh @m(shape = {ranks})
func.func @f(%x: {type}) -> {type} {{
  %pieces = mesh.shard %x to <@m, [[]], partial = sum[0]> : {type}
  %rows = mesh.shard %pieces to <@m, [[0]]> annotate_for_users : {type}
  return %rows : {type}
}}
"""


def upstreams(text: str) -> ModuleOp:
    command = ["mlir-opt-19", "--pass-pipeline=builtin.module(func.func(mesh-spmdization))"]
    return read_module(subprocess.check_output(command, input=text, text=True))


def measure(rows: int, rounds: int) -> None:
    from mpi4py import MPI

    from mesh_dialect.backends.mpi.rank import Rank

    world = MPI.COMM_WORLD
    text = SOURCE.format(ranks=world.size, type=f"tensor<{rows}x{COLUMNS}xf32>")
    piece = np.random.default_rng(world.rank).random((rows, COLUMNS), np.float32)
    whole, part = np.empty_like(piece), np.empty_like(piece[: rows // world.size])

    def on_back_end(module: ModuleOp) -> Callable[[], object]:
        return partial(Rank(Program(module, "f"), cache(np.empty)).run, [piece])

    contenders = {
        "mesh-opt": on_back_end(partitioned(text)),
        "mlir-opt-19": on_back_end(upstreams(text)),
        "bare reduce_scatter": partial(world.Reduce_scatter_block, piece, part),
        "bare all_reduce": partial(world.Allreduce, piece, whole),
    }
    np.testing.assert_allclose(contenders["mesh-opt"](), contenders["mlir-opt-19"](), 1e-6)
    names, seconds = list(contenders), np.zeros((len(contenders), WARM_UP_ROUNDS + rounds))
    order = np.random.default_rng(0)
    for round_ in range(seconds.shape[1]):
        for number in order.permutation(len(names)):
            world.Barrier()
            start = time.perf_counter()
            contenders[names[number]]()
            seconds[number, round_] = time.perf_counter() - start
    world.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    if world.rank == 0:
        print(f"{piece.nbytes / 2**20:g} MB on each of {world.size} ranks, {os.cpu_count()} cores")
        report(dict(zip(names, seconds[:, WARM_UP_ROUNDS:], strict=True)))


def report(seconds: dict[str, np.ndarray]) -> None:
    def spread(values: np.ndarray) -> str:
        return "{1:6.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(values, [0.25, 0.5, 0.75]))

    print(f"median and quartiles of {len(seconds['mesh-opt'])} rounds, by the slowest rank")
    for name, times in seconds.items():
        print(f"{name:40}{spread(times * 1000)} ms")
    for slow, fast in (("mlir-opt-19", "mesh-opt"), ("bare all_reduce", "bare reduce_scatter")):
        print(f"{slow + ' / ' + fast:40}{spread(seconds[slow] / seconds[fast])}")


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if min(options.ranks - 1, options.megabytes, options.rounds) < 1:
        parser.error("expected at least 2 ranks, 1 megabyte and 1 round")
    if shutil.which("mlir-opt-19") is None:
        parser.error("mlir-opt-19 is not installed (Debian: mlir-19-tools)")
    if not has_joined():
        return subprocess.call(
            [find_mpiexec(), "-n", str(options.ranks), sys.executable, *sys.argv]
        )
    rows = options.megabytes * 2**20 // (4 * COLUMNS)
    with session():  # As in a loop: each program is analysed once.
        measure(rows - rows % options.ranks, options.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
