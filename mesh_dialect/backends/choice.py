"""The back ends by name."""

from functools import partial

from mesh_dialect.backends import Backend, llvm, mpi

ENGINES = {"llvm": llvm.ENGINE, "mpi": mpi.ENGINE}
"""Those that run on MPI's ranks."""
BACKENDS = ("sim", "xla", *ENGINES)


def backend_named(name: str, **options: object) -> Backend:
    """Any but the simulator. The `options` are for its engine's `build`."""
    if name in ENGINES:
        return partial(mpi.run_on_ranks, ENGINES[name], **options)
    from mesh_dialect.backends.xla import run_on_xla

    return run_on_xla
