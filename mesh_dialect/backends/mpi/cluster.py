"""Being one of the processes that someone else's mpiexec started."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mesh_dialect.backends.mpi.installation import start_mpi
from mesh_dialect.backends.stopwatch import Stopwatch

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def _rank() -> str | None:
    """From the launcher's variables: asking MPI would start it."""
    return next(filter(None, map(os.environ.get, _RANK_VARIABLES)), None)


def has_joined() -> bool:
    return _rank() is not None


def is_follower() -> bool:
    return _rank() not in (None, "0")


def wait_asleep(request: Any) -> None:
    """MPI's own wait spins, and takes a core from the ranks that work."""
    while not request.Test():
        time.sleep(0.005)


def run_together(call: Callable[[], Any], devices: list[int], stopwatch: Stopwatch) -> Any:
    """`call` on each of the ranks `devices`, which time their repetitions together."""
    if not stopwatch.repeat:
        return call()
    world = start_mpi()
    return stopwatch.run(call, world.Create_group(world.Get_group().Incl(devices)).Barrier)


@contextmanager
def one_voice() -> Iterator[None]:
    """For work that every rank repeats. If it fails on any, all stop, and one says why."""
    if not has_joined():
        yield
        return
    world, failure = start_mpi(), None
    try:
        with warnings.catch_warnings():
            if world.rank:
                warnings.simplefilter("ignore")
            yield
    except Exception as error:
        failure = error
    own, failed = np.array([failure is not None], np.uint8), np.empty(world.size, np.uint8)
    wait_asleep(world.Iallgather(own, failed))
    if failure is not None and failed.argmax() == world.rank:
        raise failure
    if failed.any():
        raise SystemExit(1)
