"""Times a stencil in Devito's MPI modes, by default in all.

devito_steps.py heat|wave STEPS ROUNDS FOLDER [MODE ...]

It runs under mpiexec, in Devito's own Python.
FOLDER has `inputs.npz`, and gets `devito.npy` with the last grid and `devito.json` with the times.
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from devito import Eq, Function, Grid, Operator, TimeFunction, configuration
from mpi4py import MPI

MODES = "basic", "diag", "diag2", "overlap", "overlap2", "full"


def heat(start: np.ndarray) -> tuple[Eq, TimeFunction, list[np.ndarray]]:
    grid = Grid(start.shape, dtype=np.float32)
    u = TimeFunction(name="u", grid=grid, space_order=1)
    t, (x, y) = grid.stepping_dim, grid.dimensions
    mean = 0.25 * (u[t, x - 1, y] + u[t, x + 1, y] + u[t, x, y - 1] + u[t, x, y + 1])
    return Eq(u.forward, mean, subdomain=grid.interior), u, [start, start]


def wave(*fields: np.ndarray) -> tuple[Eq, TimeFunction, list[np.ndarray]]:
    *times, speed = (field[2:-2, 2:-2, 2:-2] for field in fields)  # The boundary is 0.
    grid = Grid(speed.shape, extent=tuple(size - 1.0 for size in speed.shape), dtype=np.float32)
    u = TimeFunction(name="u", grid=grid, space_order=4, time_order=2)
    c = Function(name="c", grid=grid, space_order=0)
    c.data[:] = speed
    laplacian = u.laplace.evaluate.subs(grid.spacing_map)
    return Eq(u.forward, 2 * u - u.backward + 0.12 * c * c * laplacian), u, times


def main(case: str, steps: int, rounds: int, folder: Path, modes: Sequence[str]) -> None:
    world = MPI.COMM_WORLD
    inputs = list(np.load(folder / "inputs.npz").values())
    configuration["log-level"] = "ERROR"
    seconds: dict[str, list[float]] = {}
    for mode in modes:
        configuration["mpi"] = mode
        equation, u, start = {"heat": heat, "wave": wave}[case](*inputs)
        for number, array in enumerate(start):
            u.data[number] = array
        first = len(start) - 2
        bounds = {"time_m": first, "time_M": first + steps - 1}
        operator = Operator([equation])
        operator.apply(**bounds)
        last = u.data_gather(rank=0)
        if world.rank == 0:
            np.save(folder / "devito.npy", last[(first + steps) % len(start)])
        arguments = operator.arguments(**bounds)
        values = [arguments[parameter.name] for parameter in operator.parameters]
        seconds[mode] = []
        for _ in range(rounds):
            world.Barrier()
            begin = time.perf_counter()
            operator.cfunction(*values)  # Without the Python of `apply`.
            world.Barrier()
            seconds[mode].append(time.perf_counter() - begin)
    if world.rank == 0:
        (folder / "devito.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]), sys.argv[5:] or MODES)
