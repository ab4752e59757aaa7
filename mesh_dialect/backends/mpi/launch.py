"""Starts the ranks on this machine, waits for them, and leaves nothing behind."""

import fcntl
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.calls import find_function
from mesh_dialect.backends import Engine
from mesh_dialect.backends.mpi.installation import find_mpiexec
from mesh_dialect.backends.mpi.job import Job
from mesh_dialect.backends.scratch import scratch_folder
from mesh_dialect.backends.stopwatch import Stopwatch
from mesh_dialect.diagnostics import MeshError, Position
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.ir.types import element_of
from mesh_dialect.limits import MAX_LOCAL_RANKS
from mesh_dialect.runtime.numbers import Arrays
from mesh_dialect.sharding.mesh import Mesh

_SECONDS_TO_END = 5
_MOST_LOG_LINES = 25
# By these, mpiexec finds a batch system's allocation or a list of hosts, and starts ranks there.
_CLUSTER_VARIABLE = re.compile(
    r"(SLURM|PBS|LSB|LSF|LOADL|SGE|COBALT|FLUX)_|PE_HOSTFILE"
    r"|(I_MPI_)?HYDRA_(HOST_FILE|BOOTSTRAP|LAUNCHER|RMK)"
    r"|(OMPI|PRTE)_MCA_(plm|ras|\w*hostfile|\w*dash_host)"
)
_OPEN_MPI_DEATH = re.compile(r"process rank (\d+) with PID .*?(signal \d+)", re.DOTALL)
# Open MPI 4 and 5 would refuse more ranks than cores, and tie each to one core.
_OPEN_MPI_SETTINGS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def launch(
    engine: Engine,
    module: ModuleOp,
    entry: str,
    mesh: Mesh,
    tiles: Sequence[Arrays],
    stopwatch: Stopwatch,
    **options: object,
) -> list[Arrays]:
    function, ranks = find_function(module, entry), max(mesh.devices) + 1
    if ranks > MAX_LOCAL_RANKS:
        raise MeshError(
            f"@{entry} needs {ranks} ranks, and the limit on one machine is {MAX_LOCAL_RANKS} "
            "(MAX_LOCAL_RANKS); start mesh-run under your cluster's mpiexec",
            function,
        )
    with _new_job() as job:
        engine.build(module, entry, job.folder, **options)
        job.program.write_text(print_module(module), "utf-8")
        mpiexec = find_mpiexec()
        job.write_note(
            "job",
            engine=engine.__name__,
            mpiexec=mpiexec,
            entry=entry,
            devices=list(mesh.devices),
            repeat=stopwatch.repeat,
        )
        for position, device in enumerate(mesh.devices):
            job.write_arrays(f"arguments-{device}", tiles[position])
        if status := _run_ranks(mpiexec, ranks, job):
            raise _failure(module, job, ranks, status)
        if times := job.read_note("times"):
            stopwatch.seconds = times["seconds"]
        dtypes = [dtype_of(element_of(type_)) for type_ in function.function_type.outputs]
        return [job.read_arrays(f"results-{device}", dtypes) for device in mesh.devices]


@contextmanager
def _new_job() -> Iterator[Job]:
    with scratch_folder("mesh-run-") as folder:
        job = Job(folder)
        with open(job.lock, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield job


def _environment(ranks: int) -> dict[str, str]:
    threads = max(1, (os.cpu_count() or 1) // ranks)
    own = {name: text for name, text in os.environ.items() if not _CLUSTER_VARIABLE.match(name)}
    return {"OMP_NUM_THREADS": str(threads), **_OPEN_MPI_SETTINGS, **own}


def _run_ranks(mpiexec: str, ranks: int, job: Job) -> int:
    # -P keeps a file in the working directory from standing in for a module.
    worker = [sys.executable, "-P", "-m", f"{__package__}.worker", str(job.folder)]
    with open(job.log, "wb") as log:
        process = subprocess.Popen(
            [mpiexec, "-host", "localhost", "-n", str(ranks), *worker],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_environment(ranks),
            start_new_session=True,
        )
        try:
            return process.wait()
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _cause_in_mpich_log(log: str) -> str | None:
    """Its exit code may be a signal's number. A later line then says so."""
    code = re.search(r"EXIT CODE: (\d+)", log)
    if code is None:
        return None
    number = int(code[1]) % 128  # A core dump adds 128.
    named = re.search(rf"EXIT STRING: (.*) \(signal {number}\)", log)
    return f"signal {number}, {named[1].lower()}" if named else f"exit code {code[1]}"


def _failure(module: ModuleOp, job: Job, ranks: int, status: int) -> MeshError:
    for rank in range(ranks):
        if note := job.read_note(f"error-{rank}"):
            place = note.get("position") and Position(*note["position"])
            if note.get("op") is not None:
                place = next(islice(module.walk(), note["op"], None), None)
            return MeshError(f"on device {rank}: {note['message']}", place)
    log = job.log.read_text(errors="replace")
    if death := re.search(r"PID (\d+) RUNNING AT", log):
        for rank in range(ranks):
            if job.read_note(f"started-{rank}") == {"pid": int(death[1])}:
                cause = _cause_in_mpich_log(log)
                detail = f" ({cause})" if cause else ""
                return MeshError(f"MPI rank {rank} died{detail}, so all ranks were stopped")
    if death := _OPEN_MPI_DEATH.search(log):
        rank, cause = death.groups()
        return MeshError(f"MPI rank {rank} died ({cause.lower()}), so all ranks were stopped")
    lines = list(dict.fromkeys(line for line in log.splitlines() if line.strip("=-* ")))
    if len(lines) > _MOST_LOG_LINES:
        lines[_MOST_LOG_LINES - 5 : -5] = ["..."]
    message = f"an MPI rank died or did not start; mpiexec gave status {status}"
    return MeshError("\n  ".join([message, *lines]))
