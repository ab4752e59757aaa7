"""The MPI back end: one process per device, whose rank is the device's global id."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from mesh_dialect.backends import load_engine
from mesh_dialect.backends.stopwatch import Stopwatch

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from mesh_dialect.runtime.numbers import Arrays
    from mesh_dialect.sharding.mesh import Mesh

ENGINE = f"{__name__}.engine"


def run_on_ranks(
    engine: str,
    module: ModuleOp,
    entry: str,
    mesh: Mesh,
    tiles: Sequence[Arrays],
    stopwatch: Stopwatch | None = None,
    **options: object,
) -> Sequence[Arrays]:
    """With an `engine`, a `Backend`. Started alone, it launches the ranks on this machine.

    Under mpiexec every rank must call it; rank 0 gets the results, and the others an empty list.
    """
    from mesh_dialect.backends.mpi.cluster import has_joined
    from mesh_dialect.backends.mpi.installation import require_mpi4py
    from mesh_dialect.backends.mpi.join import join
    from mesh_dialect.backends.mpi.launch import launch

    require_mpi4py()
    run = join if has_joined() else launch
    return run(load_engine(engine), module, entry, mesh, tiles, stopwatch or Stopwatch(), **options)


run_on_mpi = partial(run_on_ranks, ENGINE)
