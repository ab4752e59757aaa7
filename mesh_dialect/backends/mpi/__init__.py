"""The MPI back end: one process per device, whose rank is the device's global id."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from xdsl.dialects.builtin import ModuleOp

    from mesh_dialect.sharding.mesh import Mesh


def run_on_mpi(
    module: "ModuleOp", entry: str, mesh: "Mesh", tiles: "Sequence[Sequence[np.ndarray]]"
) -> "Sequence[Sequence[np.ndarray]]":
    """A `Backend`. Started alone, it launches the ranks on this machine.

    Under mpiexec every rank must call it; rank 0 gets the results, and the others an empty list.
    """
    from mesh_dialect.backends.mpi.cluster import has_joined
    from mesh_dialect.diagnostics import MeshError

    if find_spec("mpi4py") is None:
        raise MeshError("the MPI back end needs mpi4py: pip install 'mesh-opt[mpi]'")
    if has_joined():
        from mesh_dialect.backends.mpi.join import join

        return join(module, entry, mesh, tiles)
    from mesh_dialect.backends.mpi.launch import launch

    return launch(module, entry, mesh, tiles)
