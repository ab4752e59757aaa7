"""Times native code beside Devito, NumPy and eager PyTorch, with one thread a rank.

    python benchmarks/native_steps.py [CASE ...] [--devito-python PYTHON] [--rounds 3] [--ranks 2]

The tosa exports run only if they are named. Each case also compares its values with the peer's.
Our times are those of `mesh-run --repeat`.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Before NumPy loads.

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import native_programs
import numpy as np
from common import partitioned

from mesh_dialect import read_module
from mesh_dialect.backends.llvm import engine, run_on_llvm
from mesh_dialect.backends.mpi.installation import find_mpiexec
from mesh_dialect.backends.stopwatch import Stopwatch
from mesh_dialect.passes.support.importing import runnable
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results

STENCILS = {"heat": (4096, 200), "wave": (256, 120)}
"""The points along each side, and the steps. The wave's fields are back in their roles after 3."""
STENCIL_TURNS = 7
MLP_TOKENS, MLP_WIDTH = 1024, 2048


class Figures(NamedTuple):
    ours: float
    peer: float
    peer_name: str
    difference: float


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def _on_ranks(text: str, inputs: list[np.ndarray], options: Any) -> tuple[float, list[np.ndarray]]:
    program = Program(runnable(partitioned(text)), "main")
    stopwatch = Stopwatch(options.rounds)
    tiles = Tiles(program, inputs)
    results = run_on_llvm(program.module, "main", program.mesh, tiles, stopwatch, blas=options.blas)
    return median(stopwatch.seconds), join_results(program, results)


def _devito(case: str, folder: str, options: Any, *modes: str) -> dict[str, float]:
    """The median time of a call in each mode."""
    python = Path(options.devito_python)
    script = Path(__file__).parent / "peers/devito_steps.py"
    launcher = [python.with_name("mpiexec"), "-n", str(options.ranks)]
    arguments = [case, str(STENCILS[case][1]), str(options.rounds), folder, *modes]
    # Devito compiles with the mpicc on the PATH.
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    command = [*launcher, python, "-P", script, *arguments]
    subprocess.run(command, check=True, env={**os.environ, "PATH": path})
    seconds = json.loads(Path(folder, "devito.json").read_text())
    return {mode: median(own) for mode, own in seconds.items()}


def stencil(case: str, options: Any) -> Figures:
    """The time of one step. Ours includes moving the grids in and out of their buffers.

    Devito's best mode is timed anew, in turns with us: the least of six times is partly luck.
    """
    size, steps = STENCILS[case]
    text, inputs = getattr(native_programs, case)(options.ranks, size, steps)
    ours = []
    theirs = []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), *inputs)
        modes = _devito(case, folder, options)
        best = min(modes, key=modes.__getitem__)
        for _ in range(STENCIL_TURNS):
            seconds, results = _on_ranks(text, inputs, options)
            ours.append(seconds)
            theirs.append(_devito(case, folder, options, best)[best])
        last = results[0] if case == "heat" else results[1][2:-2, 2:-2, 2:-2]
        difference = _difference(last, np.load(Path(folder, "devito.npy")))
    return Figures(median(ours) / steps, median(theirs) / steps, f"Devito, {best}", difference)


def _numpy_share(ranks: int, rounds: int) -> None:
    """Runs on each rank, so that NumPy shares the memory and the caches as our ranks do."""
    from mpi4py import MPI

    x, up, down = native_programs.mlp(ranks, MLP_TOKENS, MLP_WIDTH)[1]
    up = np.hsplit(up, ranks)[0].copy()
    down = np.vsplit(down, ranks)[0].copy()
    stopwatch = Stopwatch(rounds)
    stopwatch.run(lambda: np.maximum(x @ up, 0) @ down, MPI.COMM_WORLD.Barrier)
    if MPI.COMM_WORLD.rank == 0:
        print(median(stopwatch.seconds))


def mlp(options: Any) -> Figures:
    """Ours includes the reduce_scatter, and NumPy's has no communication."""
    text, (x, up, down) = native_programs.mlp(options.ranks, MLP_TOKENS, MLP_WIDTH)
    seconds, (result,) = _on_ranks(text, [x, up, down], options)
    command = [find_mpiexec(), "-n", str(options.ranks), sys.executable, *sys.argv, "--numpy-share"]
    peer = float(subprocess.check_output(command))
    return Figures(seconds, peer, "NumPy", _difference(result, np.maximum(x @ up, 0) @ down))


def model(name: str, dialect: str, options: Any) -> Figures:
    """On one rank, in this process. The two sides take turns."""
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    eager, example = native_programs.torch_model(name)
    with warnings.catch_warnings(action="ignore"):
        text, inputs = native_programs.exported(eager, example, dialect)
    program = Program(read_module(text), "main")
    with tempfile.TemporaryDirectory() as folder:
        engine.build(program.module, "main", Path(folder), blas=options.blas)
        compiled = engine.load(program, Path(folder))
    difference = _difference(compiled(inputs)[0], eager(example)[0].numpy())
    ours, theirs = Stopwatch(), Stopwatch()
    for _ in range(options.rounds):
        ours.time(lambda: compiled(inputs))
        theirs.time(lambda: eager(example))
    return Figures(median(ours.seconds), median(theirs.seconds), "eager PyTorch", difference)


CASES: dict[str, Callable[[Any], Figures]] = {
    **{case: partial(stencil, case) for case in STENCILS},
    "mlp": mlp,
    **{
        f"{name}-{dialect}": partial(model, name, dialect)
        for name in ("gpt2", "resnet")
        for dialect in ("linalg", "tosa")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--devito-python", help="of an environment with devito, mpi4py and mpich")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--blas", help="as for mesh-run")
    parser.add_argument("--numpy-share", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = options.cases or [case for case in CASES if not case.endswith("-tosa")]
    if options.numpy_share:
        return _numpy_share(options.ranks, options.rounds)
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if min(options.rounds, options.ranks) < 1:
        parser.error("expected at least 1 round and 1 rank")
    if not options.devito_python and set(cases) & set(STENCILS):
        parser.error("heat and wave need --devito-python")
    print(f"{'':14} {'ours, ms':>9} {'peer, ms':>9} {'ratio':>6} {'difference':>11}  peer")
    for case in cases:
        ours, peer, name, difference = CASES[case](options)
        times = f"{1e3 * ours:9.2f} {1e3 * peer:9.2f} {ours / peer:6.2f}"
        print(f"{case:14} {times} {difference:11.0e}  {name}", flush=True)


if __name__ == "__main__":
    main()
