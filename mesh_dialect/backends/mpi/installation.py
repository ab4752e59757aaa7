"""Which MPI to use. The launcher, the compiler and the library must all belong to the same one.

Under Open MPI's mpiexec it is Open MPI. Otherwise it is the one in Python's environment, such as
the `mpich` wheel, which mpi4py prefers too, or else the one on the PATH.
"""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from typing import Any

_INSTALL = "pip install 'mesh-opt[mpi]'"


def _missing(message: str) -> Exception:
    from mesh_dialect.diagnostics import MeshError  # Idle ranks do not load xDSL.

    return MeshError(message)


def _is_under_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


def _find(name: str) -> str | None:
    if _is_under_open_mpi() and (landmark := shutil.which("ompi_info")):
        folder = os.path.dirname(landmark)
        # Debian gives the plain name to any one of its MPIs.
        return shutil.which(f"{name}.openmpi", path=folder) or shutil.which(name, path=folder)
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def find_mpiexec() -> str:
    if (found := _find("mpiexec")) is None:
        raise _missing(f"starting ranks needs mpiexec: {_INSTALL}")
    return found


def find_mpicc() -> str:
    if (found := _find("mpicc")) is None:
        raise _missing(f"native code needs mpicc: {_INSTALL}")
    return found


def require_mpi4py() -> None:
    if find_spec("mpi4py") is None:
        raise _missing(f"running on MPI needs mpi4py: {_INSTALL}")


def start_mpi() -> Any:
    """Gives mpi4py's COMM_WORLD."""
    require_mpi4py()
    if _is_under_open_mpi():
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise _missing(f"mpi4py finds no MPI: {'; '.join(str(error).splitlines())}") from None
    return MPI.COMM_WORLD
