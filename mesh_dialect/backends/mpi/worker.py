"""The process that the launcher starts for each rank. Its argument is the job's folder."""

import fcntl
import os
import shutil
import sys
import threading
from typing import Any

from mesh_dialect.backends import load_engine
from mesh_dialect.backends.mpi.cluster import run_together, wait_asleep
from mesh_dialect.backends.mpi.installation import start_mpi
from mesh_dialect.backends.mpi.job import Job
from mesh_dialect.backends.stopwatch import Stopwatch


def _end_with_launcher(job: Job) -> None:
    try:
        with open(job.lock) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        shutil.rmtree(job.folder, ignore_errors=True)
    finally:
        os._exit(1)


def _run_device(job: Job, note: dict[str, Any], device: int) -> bool:
    """Whether it succeeded. The imports are here because ranks outside the mesh need none."""
    from mesh_dialect.diagnostics import MeshError, position_of
    from mesh_dialect.dialects.context import make_context
    from mesh_dialect.dialects.elements import dtype_of
    from mesh_dialect.dialects.reader import read_module
    from mesh_dialect.ir.types import element_of
    from mesh_dialect.runtime.runnable import Program

    module = None
    try:
        ctx = make_context(allow_unregistered=True)
        module = read_module(job.program.read_text("utf-8"), str(job.program), ctx)
        program = Program(module, note["entry"])
        dtypes = [dtype_of(element_of(argument)) for argument in program.arguments]
        run = load_engine(note["engine"]).load(program, job.folder)
        arguments = job.read_arrays(f"arguments-{device}", dtypes)
        stopwatch = Stopwatch(note["repeat"])
        results = run_together(lambda: run(arguments), note["devices"], stopwatch)
        if device == note["devices"][0]:
            job.write_note("times", seconds=stopwatch.seconds)
        job.write_arrays(f"results-{device}", results)
        return True
    except MeshError as error:
        # The op's number, since the launcher knows where it stands in the user's file.
        ops = enumerate(module.walk() if module and error.position else ())
        number = next((n for n, op in ops if position_of(op) == error.position), None)
        job.write_note(f"error-{device}", message=error.message, op=number, position=error.position)
    except Exception as error:
        job.write_note(f"error-{device}", message=f"{type(error).__name__}: {error}")
    return False


def _mismatch(mpiexec: str) -> str:
    from mpi4py import MPI

    return (
        f"{mpiexec} belongs to another MPI than the {MPI.get_vendor()[0]} that mpi4py loads; "
        "start mesh-run under that MPI's mpiexec, or install a matching pair: pip install mpich"
    )


def main(folder: str) -> None:
    job = Job(folder)
    threading.Thread(target=_end_with_launcher, args=(job,), daemon=True).start()
    note = job.read_note("job")
    assert note is not None
    world = start_mpi()
    job.write_note(f"started-{world.rank}", pid=os.getpid())
    if world.size <= max(note["devices"]):
        job.write_note(f"error-{world.rank}", message=_mismatch(note["mpiexec"]))
        world.Abort(1)
    if world.rank in note["devices"] and not _run_device(job, note, world.rank):
        world.Abort(1)
    wait_asleep(world.Ibarrier())


if __name__ == "__main__":
    main(sys.argv[1])
