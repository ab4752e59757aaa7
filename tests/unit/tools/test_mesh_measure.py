"""mesh-measure finds the figures of a machine from its timings."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from rank_programs import under_mpiexec
from support import peer_module

from mesh_dialect import Machine, Mesh, MeshError
from mesh_dialect.machine.calibration import TimedCollective, collective_seconds
from mesh_dialect.machine.machine import MatrixShape
from mesh_dialect.machine.nccl_tests import read_nccl_tests
from mesh_dialect.machine.printing import machine_text
from mesh_dialect.machine.toml_files import preset_names
from mesh_dialect.tools.measuring import measure, node_size_of
from mesh_dialect.tools.mesh_measure import main

H100 = Machine.load("h100-80gb")
NVLINK, NETWORK = H100.links
SLOW_NETWORK = replace(H100, links=(NVLINK, replace(NETWORK, bandwidth=9e9, latency=20e-6)))
HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"
COMMAND = ["-m", "mesh_dialect.tools.mesh_measure", "--largest", "64KiB", "-o"]


def ranks(devices, nodes):
    return "".join(
        f"#  Rank {n:2} Group  0 Pid 77 on node{n * nodes // devices} device  0 [0x1b] NVIDIA H100\n"
        for n in range(devices)
    )


def log_of(machine, collective, devices, nodes):
    timings = [TimedCollective(collective, devices, nodes, 4**n, 0) for n in range(5, 17)]
    rows = (
        f"  {each.size} {each.size // 4} float sum -1 {seconds * 1e6:.2f} 1.0 1.0 0 9.9 1.0 1.0 0\n"
        for each, seconds in zip(timings, collective_seconds(machine, timings), strict=True)
    )
    start = f"# Collective test starting: {collective}_perf\n"
    return start + ranks(devices, nodes) + HEADER + "".join(rows)


@pytest.mark.parametrize("name", preset_names())
def test_a_printed_machine_reads_back(name, tmp_path):
    machine = Machine.load(name)
    (file := tmp_path / "m.toml").write_text(machine_text(machine))
    again = Machine.load(file)
    assert again.usable_bytes == machine.usable_bytes
    kernel = 2e9, 1e6, "bf16", 1e6, MatrixShape(1000, 1000, 1000)
    assert again.kernel_seconds(*kernel) == pytest.approx(machine.kernel_seconds(*kernel), rel=0.01)
    for size in (1e3, 1e9):
        ours, theirs = (m.link(Mesh([4, 8]), [0, 1]).seconds(size) for m in (again, machine))
        assert ours == pytest.approx(theirs, rel=0.01)


def test_logs_of_two_nodes_give_the_times_of_eight(tmp_path):
    logs = [log_of(SLOW_NETWORK, name, 16, 2) for name in ("all_reduce", "all_gather")]
    (log := tmp_path / "job.out").write_text("a line of the scheduler\n".join(logs))
    file = tmp_path / "m.toml"
    assert main(["--nccl-tests", str(log), "--base", "h100-80gb", "-o", str(file)]) == 0
    unseen = [TimedCollective("reduce_scatter", 64, 8, 4**n, 0) for n in range(8, 16)]
    ours, theirs = (collective_seconds(m, unseen) for m in (Machine.load(file), SLOW_NETWORK))
    assert ours == pytest.approx(theirs, rel=0.2)
    assert Machine.load(file).matrix_rate("bf16") == pytest.approx(H100.matrix_rate("bf16"))


@pytest.mark.parametrize("jobs", [[(16, 2)], [(8, 1), (16, 2)]])
def test_a_slow_network_is_not_blamed_on_the_links_of_a_node(jobs, tmp_path, capsys):
    logs = (log_of(SLOW_NETWORK, "all_gather", *job) for job in jobs)
    (log := tmp_path / "job.out").write_text("".join(logs))
    file = tmp_path / "m.toml"
    assert main(["--nccl-tests", str(log), "--base", "h200", "-o", str(file)]) == 0
    bandwidths = [level.bandwidth for level in Machine.load(file).links]
    assert bandwidths == pytest.approx([NVLINK.bandwidth, 9e9], rel=0.05)
    assert not capsys.readouterr().err


def test_timings_that_contradict_each_other_get_a_warning(tmp_path, capsys):
    logs = 2 * log_of(H100, "all_gather", 16, 2) + log_of(SLOW_NETWORK, "reduce_scatter", 16, 2)
    (log := tmp_path / "job.out").write_text(logs)
    assert main(["--nccl-tests", str(log), "--base", "h100-80gb"]) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert "warning: " in warning and "reduce_scatter is off by" in warning


@pytest.mark.parametrize(
    "header, row",
    [
        (HEADER, "[1,0]<stdout>:  1024 256 float none -1 12.5 0.08 0.04 0 13.0 0.08 0.04 N/A"),
        (
            "#  size count type redop time algbw busbw error time algbw busbw error\n",
            "  1024 256 float      12.5 0.08 0.04 0e+00 13.0 0.08 0.04 0e+00",
        ),
    ],
)
def test_the_tables_of_old_releases_and_launchers_are_read(header, row):
    text = (
        ranks(4, 2) + header + "  0 0 float sum -1 0.1 0 0 0 0.1 0 0 0\nNCCL INFO 1 2 up 3\n" + row
    )
    (timing,) = read_nccl_tests("job gpu_perf starts\n" + text, "logs/AllGather.txt")
    assert timing == ("all_gather", 4, 2, 1024, pytest.approx(12.5e-6))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("hello", "job.out:1:1: error: there is no nccl-tests table"),
        (
            log_of(H100, "all_reduce", 2, 1).partition("\n")[2],
            "job.out:4:1: error: the output does",
        ),
        (log_of(H100, "all_reduce", 3, 2), "job.out:6:1: error: expected `#  Rank` lines"),
    ],
)
def test_a_bad_log_gets_its_line_and_leaves_no_file(text, cause, tmp_path, capsys):
    (log := tmp_path / "job.out").write_text(text)
    file = tmp_path / "m.toml"
    assert main(["--nccl-tests", str(log), "--base", "h200", "-o", str(file)]) == 1
    assert cause in capsys.readouterr().err and not file.exists()


class Simulated:
    """Devices that take the time that `machine` says."""

    kind, memory_bytes, elements, is_leader = "a GPU", 10**10, ("bf16", "f32"), True

    def __init__(self, machine, hosts):
        self.machine, self.hosts = machine, hosts

    def matmul(self, element, shape):
        rows, columns, depth = shape
        moved = 2 * (rows * depth + depth * columns + rows * columns)
        return lambda n: n * self.machine.kernel_seconds(2 * prod(shape), 0, element, moved, shape)

    def add(self, count):
        return lambda n: n * self.machine.kernel_seconds(0, count, "", 12 * count)

    def collective(self, name, groups, count, beside=None):
        nodes = len({self.hosts[rank] for rank in groups[0]})
        timing = TimedCollective(name, groups.shape[1], nodes, 4 * count, 0)
        (seconds,) = collective_seconds(self.machine, [timing])
        if beside:
            seconds = self.matmul("bf16", beside)(1) + (1 - self.machine.overlap) * seconds
        return lambda n: n * seconds


def test_measuring_finds_a_machine_that_it_was_told_nothing_of():
    found, _ = measure(Simulated(SLOW_NETWORK, np.arange(32) // 8), None, None, 2**29)
    assert (found.overlap, found.links[0].devices, found.memory_bytes) == (0.8, 8, 10**10)
    assert found.memory_bandwidth == pytest.approx(H100.memory_bandwidth, rel=0.02)
    kernel = 2 * 4096**2 * 300, 0, "bf16", 1e7, MatrixShape(4096, 4096, 300)
    assert found.kernel_seconds(*kernel) == pytest.approx(H100.kernel_seconds(*kernel), rel=0.1)
    unseen = [
        TimedCollective("all_gather", devices, nodes, 4**n, 0)
        for devices, nodes in ((4, 1), (128, 16))
        for n in (6, 11, 15)
    ]
    ours, theirs = (collective_seconds(m, unseen) for m in (found, SLOW_NETWORK))
    assert ours == pytest.approx(theirs, rel=0.2)


def test_measuring_finds_that_dots_with_few_rows_are_slow():
    packing = replace(SLOW_NETWORK, matrix_traffic=4)
    found, _ = measure(Simulated(packing, np.arange(16) // 8), None, None, 2**29)
    kernel = 2 * 24 * 10_000**2, 0, "bf16", 2e8, MatrixShape(24, 10_000, 10_000)
    assert found.kernel_seconds(*kernel) == pytest.approx(packing.kernel_seconds(*kernel), rel=0.1)


def test_ranks_must_be_numbered_node_by_node():
    assert node_size_of("aabbcc") == 2
    with pytest.raises(MeshError, match="consecutive numbers; the nodes have 2, 2"):
        node_size_of("abab")


def assert_is_a_cpu(file):
    machine = Machine.load(file)
    assert 1e8 < machine.matrix_rate("f32") < 1e14
    assert 1e-7 < machine.link(Mesh([2]), [0]).seconds(1e4) < 1


@pytest.mark.slow
def test_it_measures_the_ranks_of_mpiexec(tmp_path):
    peer_module("mpi4py")
    result = under_mpiexec(2, sys.executable, *COMMAND, tmp_path / "m.toml")
    assert result.returncode == 0, result.stderr
    assert_is_a_cpu(tmp_path / "m.toml")


@pytest.mark.slow
def test_it_measures_jaxs_devices(tmp_path):
    peer_module("jax")
    subprocess.run([sys.executable, *COMMAND, tmp_path / "m.toml", "--devices", "2"], check=True)
    assert_is_a_cpu(tmp_path / "m.toml")


@pytest.mark.slow
def test_it_measures_pytorchs_processes_under_torchrun(tmp_path):
    peer_module("torch")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        _, port = free.getsockname()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*torchrun, *COMMAND, tmp_path / "m.toml"], check=True, env=environment)
    assert_is_a_cpu(tmp_path / "m.toml")
