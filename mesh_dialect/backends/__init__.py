"""Back ends that run a per-device program: MPI, LLVM and XLA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    from xdsl.dialects.builtin import ModuleOp

    from mesh_dialect.backends.stopwatch import Stopwatch
    from mesh_dialect.runtime.numbers import Arrays
    from mesh_dialect.runtime.runnable import Program
    from mesh_dialect.sharding.mesh import Mesh


class Backend(Protocol):
    """Such as `mpi.run_on_mpi`. The caller cuts the inputs and joins the results."""

    def __call__(
        self,
        module: ModuleOp,
        entry: str,
        mesh: Mesh,
        tiles: Sequence[Sequence[np.ndarray]],
        stopwatch: Stopwatch | None = None,
    ) -> Sequence[Sequence[np.ndarray]]:
        """Runs the per-device function `entry`, and leaves `module` as it is.

        No mesh of `module` has a `?` axis. `tiles[p][i]` is argument i, padding included, of the
        device at position p of `mesh`, whose global id is `mesh.devices[p]`; `tiles[p]` may be
        cut only when it is asked for. The results are indexed alike. Fails with a MeshError.
        With a `stopwatch`, it compiles once, and times further calls.
        """
        ...


class Engine(Protocol):
    """A module that says how an MPI rank computes. Ranks import it by name."""

    __name__: str

    def build(self, module: ModuleOp, entry: str, folder: Path, **options: object) -> None:
        """Puts into `folder` what `load` needs. Several ranks may share one folder."""

    def load(self, program: Program, folder: Path) -> Callable[[Arrays], Arrays]:
        """This rank's part of the program. It does not need `folder` any more."""
        ...


def load_engine(name: str) -> Engine:
    return cast(Engine, import_module(name))
