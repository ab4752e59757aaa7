"""Engines that run a per-device program: MPI and XLA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from xdsl.dialects.builtin import ModuleOp

    from mesh_dialect.sharding.mesh import Mesh


class Backend(Protocol):
    """`mpi.run_on_mpi` and `xla.run_on_xla`. The caller cuts the inputs and joins the results."""

    def __call__(
        self, module: ModuleOp, entry: str, mesh: Mesh, tiles: Sequence[Sequence[np.ndarray]]
    ) -> Sequence[Sequence[np.ndarray]]:
        """Runs the per-device function `entry`, and leaves `module` as it is.

        No mesh of `module` has a `?` axis. `tiles[p][i]` is argument i, padding included, of the
        device at position p of `mesh`, whose global id is `mesh.devices[p]`; `tiles[p]` may be
        cut only when it is asked for. The results are indexed alike. Fails with a MeshError.
        """
        ...
