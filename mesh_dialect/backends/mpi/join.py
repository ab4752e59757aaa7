"""Runs as one rank of a job that a cluster's mpiexec started."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.backends import Engine
from mesh_dialect.backends.mpi.cluster import one_voice, run_together, wait_asleep
from mesh_dialect.backends.mpi.installation import start_mpi
from mesh_dialect.backends.mpi.raw_bytes import raw, spans
from mesh_dialect.backends.scratch import scratch_folder
from mesh_dialect.backends.stopwatch import Stopwatch
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.runtime.numbers import Arrays
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.sharding.mesh import Mesh

_RESULT, _FAILED = 1, 2
_SECONDS_TO_YIELD = 0.5


def join(
    engine: Engine,
    module: ModuleOp,
    entry: str,
    mesh: Mesh,
    tiles: Sequence[Arrays],
    stopwatch: Stopwatch,
    **options: object,
) -> list[Arrays]:
    world, devices = start_mpi(), list(mesh.devices)
    # Each rank builds for itself: the machines may share neither files nor a kind of processor.
    with one_voice(), scratch_folder("mesh-run-") as folder:
        program = Program(module, entry)
        if world.size <= max(devices):
            raise MeshError(
                f"@{entry} runs on devices up to {max(devices)}, so it needs "
                f"{max(devices) + 1} ranks, but mpiexec started {world.size}",
                program.function,
            )
        run = None
        if world.rank in devices:
            engine.build(module, entry, folder, **options)
            run = partial(engine.load(program, folder), tiles[devices.index(world.rank)])
    try:
        own = run_together(run, devices, stopwatch) if run else ()
        wait_asleep(world.Ibarrier())
        if stopwatch.repeat:  # Rank 0 may be outside the mesh.
            stopwatch.seconds = world.bcast(stopwatch.seconds, devices[0])
        if world.rank == 0:
            numbers = range(len(program.result_types))
            return [
                [_receive(world, program, number, device) for number in numbers] if device else own
                for device in devices
            ]
        for number, array in enumerate(own, len(program.arguments)):
            if not program.holds(number, world.rank):
                continue
            data = raw(array)
            for part in (
                raw(np.array(array.shape, np.int64)),
                *(data[s] for s in spans(data.size)),
            ):
                world.Send(part, 0, _RESULT)
        return []
    except Exception as error:
        _abort(world, error)


def _receive(world: Any, program: Program, result: int, device: int) -> np.ndarray:
    type_ = program.result_types[result]
    if not program.holds(len(program.arguments) + result, device):
        return np.empty(0, dtype_of(element_of(type_)))
    world.Recv(raw(shape := np.empty(len(shape_of(type_)), np.int64)), device, _RESULT)
    array = np.empty(shape, dtype_of(element_of(type_)))
    for span in spans(array.nbytes):
        world.Recv(raw(array)[span], device, _RESULT)
    return array


def _abort(world: Any, error: Exception) -> NoReturn:
    """Ends all ranks, which may be waiting for this one. If several fail, the lowest says why."""
    nothing = np.empty(0, np.uint8)
    notices = [world.Isend(nothing, rank, _FAILED) for rank in range(world.rank + 1, world.size)]
    deadline, is_lowest = time.monotonic() + _SECONDS_TO_YIELD, True
    while time.monotonic() < deadline:
        notices = [notice for notice in notices if not notice.Test()]
        if is_lowest and world.Iprobe(tag=_FAILED):
            deadline, is_lowest = deadline + 10 * _SECONDS_TO_YIELD, False
        time.sleep(0.01)
    if not isinstance(error, MeshError):
        error = MeshError(f"{type(error).__name__}: {error}")
    message = MeshError(f"on device {world.rank}: {error.message}", error.position)
    print(message, file=sys.stderr, flush=True)
    time.sleep(0.1)  # mpiexec drops what it has not yet passed on.
    world.Abort(1)
    raise SystemExit(1)
