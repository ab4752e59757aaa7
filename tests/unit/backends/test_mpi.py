"""The MPI back end against the simulator, and the life of ranks, which the LLVM back end shares."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from drivers import TWO_STAGES
from rank_programs import PROGRAMS, all_programs, assert_agrees, every_collective, under_mpiexec
from support import BIN, peer_module, peer_tool, run_tool

from mesh_dialect.backends.mpi import launch, run_on_mpi
from mesh_dialect.backends.mpi.job import Job
from mesh_dialect.tools.mesh_run import main

peer_module("mpi4py")


@pytest.fixture(params=["mpi", "llvm"])
def backend(request):
    if request.param == "llvm":
        peer_tool("mlir-runner-22")
    return f"--backend={request.param}"


@pytest.mark.slow
def test_every_collective_kind_and_type_gives_the_simulators_values():
    """Between them they take more user-defined ops than MPI has room for at once."""
    assert_agrees(run_on_mpi, *every_collective())


@pytest.mark.slow
def test_large_buffers_go_in_several_rounds():
    result = under_mpiexec(4, sys.executable, __file__)
    assert (result.returncode, result.stdout) == (0, "all agree\n"), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", ["(shape = 2)", "(shape = 4)", "(shape = 2) {device_ids = array<i64: 3, 1>}"]
)
def test_programs_give_the_simulators_values(mesh, tmp_path, capsys):
    file = tmp_path / "program.mlir"
    file.write_text(all_programs(mesh))
    for backend in ("sim", "mpi"):
        assert (
            main([str(file), "--check", f"--backend={backend}", f"--output={tmp_path / backend}"])
            == 0
        )
    assert "ran on devices" in capsys.readouterr().out
    simulated, actual = np.load(tmp_path / "sim"), np.load(tmp_path / "mpi")
    assert actual.files == simulated.files
    for key in simulated.files:
        np.testing.assert_allclose(actual[key], simulated[key], 1e-5, 1e-6)


def joined(ranks, *arguments, **options):
    return under_mpiexec(ranks, BIN / "mesh-run", *arguments, **options)


@pytest.mark.slow
def test_it_joins_a_running_mpiexec_in_which_rank_0_is_idle(backend, tmp_path):
    file, output = tmp_path / "uneven.mlir", tmp_path / "out.npz"
    sub_mesh = "(shape = 2) {device_ids = array<i64: 2, 1>}"
    file.write_text((PROGRAMS / "uneven.mlir").read_text().replace("(shape = 4)", sub_mesh))
    result = joined(3, file, backend, "--check", "--output", output)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("check passed") == 1 and np.load(output).files
    result = joined(2, file, backend)
    assert result.returncode == 1
    assert (
        result.stderr.count("error:")
        == result.stderr.count("needs 3 ranks, but mpiexec started 2")
        == 1
    )


def troubled(tmp_path, trouble):
    """Device 1 runs `trouble`, while device 0 waits for it."""
    file = tmp_path / "troubled.mlir"
    file.write_text(f"""mesh.mesh @m(shape = 2)
        func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {{
          %me = mesh.process_linear_index on @m : index
          %zero = arith.constant 0 : index
          %first = arith.cmpi eq, %me, %zero : index
          {trouble}
          %r = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<4xf32> -> tensor<4xf32>
          return %r : tensor<4xf32>
        }}""")
    return [file, "--per-device", "--output", tmp_path / "out.npz"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [lambda a: run_tool("mesh-run", *a, timeout=120), lambda a: joined(2, *a)]
)
def test_a_failing_rank_ends_all_with_one_message(start, backend, tmp_path):
    result = start([backend, *troubled(tmp_path, 'cf.assert %first, "only the first"')])
    assert result.returncode == 1 and result.stderr.count("error:") == 1
    assert (
        "troubled.mlir:6:11: error: on device 1: cf.assert: failed: only the first" in result.stderr
    )
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.slow
def test_a_receive_that_nobody_answers_does_not_hang(tmp_path):
    receive = (
        "%y = mesh.recv %x on @m mesh_axes = [0] source = [0] : (tensor<4xf32>) -> tensor<4xf32>"
    )
    result = run_tool("mesh-run", "--backend=mpi", *troubled(tmp_path, receive), timeout=120)
    assert result.returncode == 1 and "deadlock" in result.stderr


@pytest.mark.slow
def test_the_mpiexec_of_another_mpi_is_named(tmp_path, monkeypatch, capsys):
    """Under it, each rank believes that it is alone."""
    (mpiexec := tmp_path / "mpiexec").write_text('#!/bin/sh\nshift 4\nexec "$@"\n')
    mpiexec.chmod(0o755)
    monkeypatch.setattr(launch, "find_mpiexec", lambda: str(mpiexec))
    assert main(["--backend=mpi", *map(str, troubled(tmp_path, ""))]) == 1
    errors = capsys.readouterr().err
    assert f"{mpiexec} belongs to another MPI" in errors and "under that MPI's mpiexec" in errors


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "backend"),
    [
        ("rank", signal.SIGKILL, "mpi"),
        ("launcher", signal.SIGINT, "mpi"),
        ("launcher", signal.SIGKILL, "mpi"),
        ("launcher", signal.SIGTERM, "mpi"),
        ("rank", signal.SIGKILL, "llvm"),
        ("launcher", signal.SIGKILL, "llvm"),
    ],
    indirect=["backend"],
)
def test_a_death_leaves_no_process_and_no_file(victim, number, backend, tmp_path):
    endless = """%always = arith.constant true
        scf.while : () -> () { scf.condition(%always) } do {
          %y = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<4xf32> -> tensor<4xf32>
          scf.yield
        }"""
    jobs = tmp_path / "jobs"
    jobs.mkdir()
    command = [BIN / "mesh-run", backend, *troubled(tmp_path, endless)]
    environment = {**os.environ, "TMPDIR": str(jobs)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as launcher:
        try:
            eventually(lambda: len(list(jobs.glob("mesh-run-*/started-*.json"))) == 2)
            job = Job(next(jobs.glob("mesh-run-*")))
            ranks = [job.read_note(f"started-{rank}")["pid"] for rank in range(2)]
            os.kill(ranks[1] if victim == "rank" else launcher.pid, number)
            _, errors = launcher.communicate(timeout=90)
        finally:
            launcher.kill()
    if victim == "rank":
        assert launcher.returncode == 1
        assert errors.startswith("error: MPI rank 1 died") and errors.count("\n") == 1
        assert "(signal 9" in errors
    eventually(lambda: not any(map(is_running, ranks)) and not list(jobs.glob("mesh-run-*")))
    assert not (tmp_path / "out.npz").exists()


NARROW = """mesh.mesh @m(shape = 2)
func.func @f(%x: tensor<256xi8>, %y: tensor<256xui16>) -> (tensor<256xi8>, tensor<256xui16>, tensor<256xi8>) {
  %a = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<256xi8> -> tensor<256xi8>
  %b = mesh.all_reduce %y on @m mesh_axes = [0] : tensor<256xui16> -> tensor<256xui16>
  %c = mesh.all_reduce %x on @m mesh_axes = [0] reduction = <product> : tensor<256xi8> -> tensor<256xi8>
  return %a, %b, %c : tensor<256xi8>, tensor<256xui16>, tensor<256xi8>
}"""


@pytest.mark.slow
def test_under_open_mpis_mpiexec_narrow_sums_wrap_around(backend, tmp_path):
    """Also where MPICH is installed beside Python."""
    (file := tmp_path / "narrow.mlir").write_text(NARROW)
    np.savez(tmp_path / "in.npz", arg0=np.full((2, 256), 100), arg1=np.full((2, 256), 40000))
    files = "--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"
    result = joined(2, file, backend, "--per-device", *files, mpiexec=peer_tool("mpiexec.openmpi"))
    assert result.returncode == 0, result.stderr
    results = np.load(tmp_path / "out.npz").values()
    assert [np.unique(each).tolist() for each in results] == [[-56], [14464], [16]]


# Rank 0 posts 200 sends while rank 1 sleeps, and prints the most arrays that were alive at once.
RUNS_AHEAD = """
import time, weakref, numpy as np
from mpi4py import MPI
from mesh_dialect.backends.mpi.transport import Courier
from mesh_dialect.runtime.driver import Phase, Post
courier, sent, most = Courier(MPI.COMM_WORLD, [0, 1], most_posts=2), [], 0
time.sleep(0.5 * MPI.COMM_WORLD.rank)
for number in range(200):
    phase, array = Phase(number, False), np.full(8, number - 999 * MPI.COMM_WORLD.rank)
    if MPI.COMM_WORLD.rank:
        courier.post(Post(phase, [], [(0, array)]))
        courier.wait(phase)
        assert (array == number).all()
    else:
        courier.post(Post(phase, [(1, array)], []))
        sent.append(weakref.ref(array))
        most = max(most, sum(each() is not None for each in sent))
courier.close()
print(most or "", end="")
"""


@pytest.mark.slow
def test_a_fast_stage_keeps_only_a_few_tiles_for_a_slow_one():
    result = under_mpiexec(2, sys.executable, "-c", RUNS_AHEAD)
    assert result.returncode == 0 and int(result.stdout) <= 3, result.stderr


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_the_ranks_of_a_job_share_no_temporary_folder(tmp_path):
    peer_tool("mlir-runner-22")
    host = script(tmp_path / "host", f'export TMPDIR=$(mktemp -d -p {tmp_path}); exec "$@"')
    command = BIN / "mesh-run", TWO_STAGES, "--backend=llvm", "--check"
    result = under_mpiexec(4, host, *command)
    assert result.returncode == 0 and "the simulator gives the same" in result.stdout, result.stderr
    assert [list(folder.glob("mesh-*")) for folder in tmp_path.glob("tmp.*")] == [[]] * 4


@pytest.mark.slow
def test_inside_a_slurm_allocation_the_ranks_start_here(tmp_path, monkeypatch):
    script(tmp_path / "srun", f"touch {tmp_path}/called; kill -9 $PPID")
    nodes = f"localhost,{socket.gethostname()}"
    allocation = {"JOBID": "1", "JOB_ID": "1", "NODELIST": nodes, "NNODES": "2"}
    for name, value in (allocation | {"TASKS_PER_NODE": "1(x2)"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("HYDRA_BOOTSTRAP", "slurm")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert main(["--backend=mpi", *map(str, troubled(tmp_path, ""))]) == 0
    assert not (tmp_path / "called").exists()


def test_a_failed_launch_says_all_that_mpiexec_said(tmp_path, monkeypatch, capsys):
    said = "-----\nThere are not enough slots\nfor this\nlaunch.\n-----"
    mpiexec = script(tmp_path / "mpiexec", f'echo "{said}"; exit 3')
    monkeypatch.setattr(launch, "find_mpiexec", lambda: str(mpiexec))
    assert main(["--backend=mpi", *map(str, troubled(tmp_path, ""))]) == 1
    assert "status 3 There are not enough slots for this launch." in " ".join(
        capsys.readouterr().err.split()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["mesh-run", "--backend=llvm"],
        ["mesh-opt", "--mesh-partition", "--convert-mesh-to-mpi", "--emit-object"],
    ],
    ids=["mesh-run", "mesh-opt"],
)
def test_sigterm_during_compilation_leaves_no_folder(command, tmp_path):
    real = peer_tool("mlir-opt-22")
    stall = f'case "$1" in --pass*) touch {tmp_path}/compiling; exec sleep 100;; esac'
    script(tmp_path / "mlir-opt-22", f'{stall}; exec {real} "$@"')
    (scratch := tmp_path / "scratch").mkdir()
    variables = {"TMPDIR": str(scratch), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    arguments = [BIN / command[0], *command[1:], PROGRAMS / "mlp.mlir"]
    with subprocess.Popen(arguments, env=os.environ | variables) as tool:
        try:
            eventually((tmp_path / "compiling").exists)
            assert any(scratch.iterdir())
        finally:
            tool.terminate()
    assert tool.returncode == -signal.SIGTERM and not any(scratch.iterdir())


if __name__ == "__main__":
    from mesh_dialect.backends.mpi import raw_bytes

    raw_bytes.MOST_BYTES = 48
    assert_agrees(run_on_mpi, *every_collective(["f32", "bf16", "complex<f64>"]))
