"""Times partial to split as native code: ours, upstream's all_reduce and slice, and bare MPI.

    python benchmarks/native_partial_to_split.py [--ranks 2] [--megabytes 32] [--rounds 40]

Both programs go through convert-mesh-to-mpi and run in the same processes. Their times include
allocating and freeing the result; the bare calls write into buffers that they keep.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from ctypes import c_void_p
from pathlib import Path

import numpy as np
from common import partitioned
from mpi_partial_to_split import COLUMNS, SOURCE, WARM_UP_ROUNDS, report, upstreams

from mesh_dialect.backends.llvm import engine
from mesh_dialect.backends.mpi.installation import find_mpiexec

PROGRAMS = {"mesh-opt": partitioned, "mlir-opt-19": upstreams}


def compiled(folder: Path, piece: np.ndarray) -> Callable[..., None]:
    """Runs the program in `folder`. Its result is copied only if an array is given for it."""
    entry, free = (
        ctypes.CDLL(str(folder / engine.LIBRARY))._mlir_ciface_entry,
        ctypes.CDLL(None).free,
    )
    argument = np.array(engine.descriptor(piece), np.int64)
    result = np.empty_like(argument)

    def run(copy: np.ndarray | None = None) -> None:
        entry(result.ctypes, argument.ctypes)
        if copy is not None:
            ctypes.memmove(copy.ctypes.data, int(result[1]), copy.nbytes)
        free(c_void_p(int(result[0])))

    return run


def measure(folder: Path, rows: int, rounds: int) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    piece = np.random.default_rng(world.rank).random((rows, COLUMNS), np.float32)
    whole, part = np.empty_like(piece), np.empty_like(piece[: rows // world.size])

    contenders = {name: compiled(folder / name, piece) for name in PROGRAMS} | {
        "bare reduce_scatter": lambda: world.Reduce_scatter_block(piece, part),
        "bare all_reduce": lambda: world.Allreduce(piece, whole),
    }
    contenders["bare reduce_scatter"]()
    for name in PROGRAMS:
        contenders[name](result := np.zeros_like(part))
        np.testing.assert_allclose(result, part, 1e-6)
    names, order = list(contenders), np.random.default_rng(0)
    own = np.zeros((len(names), WARM_UP_ROUNDS + rounds), np.float32)
    for round_ in range(own.shape[1]):
        for number in order.permutation(len(names)):
            world.Barrier()
            start = time.perf_counter()
            contenders[names[number]]()
            own[number, round_] = time.perf_counter() - start
    world.Allreduce(own, slowest := np.empty_like(own), MPI.MAX)
    if world.rank == 0:
        print(f"{piece.nbytes / 2**20:g} MB on each of {world.size} ranks, {os.cpu_count()} cores")
        report(seconds := dict(zip(names, slowest[:, WARM_UP_ROUNDS:], strict=True)))
        ratio = np.median(seconds["mesh-opt"] / seconds["bare reduce_scatter"])
        print(f"{'mesh-opt / bare reduce_scatter':40}{ratio:6.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--compiled", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.ranks - 1, options.megabytes, options.rounds) < 1:
        parser.error("expected at least 2 ranks, 1 megabyte and 1 round")
    if shutil.which("mlir-opt-19") is None:
        parser.error("mlir-opt-19 is not installed (Debian: mlir-19-tools)")
    rows = options.megabytes * 2**20 // (4 * COLUMNS) // options.ranks * options.ranks
    if options.compiled:
        measure(options.compiled, rows, options.rounds)
        return 0
    text = SOURCE.format(ranks=options.ranks, type=f"tensor<{rows}x{COLUMNS}xf32>")
    with tempfile.TemporaryDirectory() as folder:
        for name, partition in PROGRAMS.items():
            (own := Path(folder, name)).mkdir()
            engine.build(partition(text), "f", own)
        command = [sys.executable, *sys.argv, "--compiled", folder]
        return subprocess.call([find_mpiexec(), "-n", str(options.ranks), *command])


if __name__ == "__main__":
    sys.exit(main())
