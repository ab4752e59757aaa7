"""An `Engine` that runs the simulator's kernels. It imports late: idle ranks need only MPI."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mesh_dialect.runtime.numbers import Arrays
    from mesh_dialect.runtime.runnable import Program


def build(*_: object) -> None:
    """The kernels need no building."""


def load(program: Program, folder: Path) -> Callable[[Arrays], Arrays]:
    from mesh_dialect.backends.mpi.rank import Rank

    return Rank(program).run
