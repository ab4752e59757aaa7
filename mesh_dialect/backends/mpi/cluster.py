"""Being one of the processes that someone else's mpiexec started."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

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


@contextmanager
def one_voice() -> Iterator[None]:
    """For work that every rank repeats. If it fails on any, all stop, and one says why."""
    if not has_joined() or find_spec("mpi4py") is None:
        yield
        return
    from array import array

    from mpi4py import MPI

    world, failure = MPI.COMM_WORLD, None
    try:
        with warnings.catch_warnings():
            if world.rank:
                warnings.simplefilter("ignore")
            yield
    except Exception as error:
        failure = error
    first = array("i", [world.size if failure is None else world.rank])
    wait_asleep(world.Iallreduce(MPI.IN_PLACE, first, MPI.MIN))
    if failure is not None and first[0] == world.rank:
        raise failure
    if first[0] < world.size:
        raise SystemExit(1)
