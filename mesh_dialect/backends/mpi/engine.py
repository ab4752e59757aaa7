"""An `Engine` that runs the simulator's kernels. It imports late: idle ranks need only MPI."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mesh_dialect.runtime.numbers import Arrays
    from mesh_dialect.runtime.runnable import Program


_BLOCKING = "blocking"


def build(module: object, entry: str, folder: Path, blocking: bool = False) -> None:
    """The kernels need no building."""
    if blocking:
        (folder / _BLOCKING).touch()


def load(program: Program, folder: Path) -> Callable[[Arrays], Arrays]:
    from mesh_dialect.backends.mpi.rank import Rank

    return Rank(program, blocking=(folder / _BLOCKING).exists()).run
