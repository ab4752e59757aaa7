"""Times posted collectives beside blocking ones, between two network namespaces. It needs root.

    python benchmarks/native_overlap.py [stencil] [fsdp] [--backend llvm] [--rounds 3] [--delay 1ms]

The link is first left fast, which gives the time of the compute. Then it gets a delay, and a rate
at which the bytes of a call take as long again. So no ratio can be much below 0.5.
"""

import argparse
import os
import re
import subprocess
import tempfile
from math import inf
from pathlib import Path

import native_programs
from common import BIN, partitioned
from delayed_link import DEVICE, Link, two_hosts

from mesh_dialect import print_module
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.backends.mpi.installation import find_mpiexec
from mesh_dialect.units import parse_seconds

# MPICH would go through shared memory.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "tcp,self"}
OVER_TCP["UCX_NET_DEVICES"] = DEVICE
CASES = {
    "stencil": lambda: native_programs.wave(ranks=2, size=256, steps=12)[0],
    "fsdp": lambda: native_programs.fully_sharded_step(layers=8, tokens=2048, width=1024),
}
# Roughly a core and the slow link, for mesh-schedule.
MACHINE = """
memory = "8GB"
memory_bandwidth = "15GB/s"
vector_flops = "20GFLOP/s"
overlap = 1.0
matrix_flops = {f32 = "80GFLOP/s"}
links = [{bandwidth = "0.06GB/s", latency = "50us"}]
"""


def seconds(link: Link, *arguments: str | Path) -> float:
    run = BIN / "mesh-run", *arguments
    ranks = [["-n", "1", "ip", "netns", "exec", host, *run] for host in link.hosts]
    command = [find_mpiexec(), *ranks[0], ":", *ranks[1]]
    output = subprocess.check_output(command, env=os.environ | OVER_TCP, text=True)
    return parse_seconds(re.findall(r"a call takes (.*?),", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--backend", choices=("llvm", "mpi"), default="llvm")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay", type=parse_seconds, default="1ms", help="in each direction")
    options = parser.parse_args()
    if set(options.cases) - set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    print(f"{'ms':8} {'fast link':>10} {'blocking':>10} {'posted':>10} {'ratio':>6}")
    with two_hosts() as link, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "program.mlir")
        machine = Path(folder, "machine.toml")
        machine.write_text(MACHINE)
        for name in options.cases or CASES:
            module = partitioned(CASES[name](), machine=str(machine))
            file.write_text(print_module(module))
            sent = float(summarize(module, "main").bytes_sent)
            flags = f"--backend={options.backend}", f"--repeat={options.rounds}", "--threads=1"
            link.delay_seconds = 0
            link.bytes_per_second = inf
            fast = seconds(link, file, *flags, "--blocking")
            link.delay_seconds = options.delay
            link.bytes_per_second = sent / fast
            # The summary counts two neighbours where a rank has one, so a trial corrects it.
            link.bytes_per_second *= seconds(link, file, *flags, "--blocking") / fast - 1
            blocking = seconds(link, file, *flags, "--blocking")
            posted = seconds(link, file, *flags)
            times = " ".join(f"{1e3 * time:10.1f}" for time in (fast, blocking, posted))
            print(f"{name:8} {times} {posted / blocking:6.2f}", flush=True)


if __name__ == "__main__":
    main()
