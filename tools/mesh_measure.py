"""mesh-measure: times a cluster's kernels and collectives, and writes its machine file."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mesh_dialect.diagnostics import MeshError, warn
from mesh_dialect.tools.cli import (
    flag_type,
    guarded_main,
    keep_freed_memory,
    path,
    positive_number,
    set_threads,
)
from mesh_dialect.tools.files import read_source, write_output
from mesh_dialect.units import parse_bytes

if TYPE_CHECKING:
    from mesh_dialect.machine.calibration import TimedCollective
    from mesh_dialect.machine.machine import Machine
    from mesh_dialect.tools.measuring import Devices

_MIB = 2**20
_POOR_FIT = 1.5


def _largest(text: str) -> int:
    if (size := parse_bytes(text)) < _MIB // 16:
        raise ValueError("it must be at least 64KiB")
    return size


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mesh-measure",
        description="Times kernels and collectives, and writes a machine file. It measures the "
        "ranks of mpiexec or torchrun if one of them starts it, and otherwise JAX's devices.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--output", "-o", type=path, metavar="FILE.toml", help="default: standard output")
    add("--nccl-tests", type=path, nargs="+", metavar="FILE", help="read links from these logs")
    add("--base", type=path, metavar="NAME", help="a machine for all that is not measured")
    add("--node-size", type=positive_number, metavar="N", help="default: the devices of a host")
    add(
        "--largest",
        type=flag_type(_largest),
        metavar="SIZE",
        help="of a collective or a vector; default: 32MiB on CPUs, otherwise 512MiB",
    )
    add("--threads", type=positive_number, metavar="N", help="for each rank's BLAS; default: 1")
    add = parser.add_argument_group("options for JAX").add_argument
    add("--devices", type=positive_number, metavar="N", help="the first N; default: all, or 8 CPUs")
    add("--multi-host", action="store_true", help="call jax.distributed.initialize() first")
    return parser


def _devices(options: argparse.Namespace) -> Devices:
    from mesh_dialect.backends.mpi.cluster import has_joined

    if "TORCHELASTIC_RUN_ID" in os.environ:
        from mesh_dialect.tools.measuring_torch import TorchDevices

        return TorchDevices()
    if has_joined() and not options.multi_host:
        from mesh_dialect.tools.measuring_mpi import MpiDevices

        return MpiDevices()
    from mesh_dialect.backends.xla.executable import import_jax

    keep_freed_memory()
    jax = import_jax(options.devices or 1, is_distributed=options.multi_host)
    if (options.devices or 0) > jax.device_count():
        raise MeshError(f"--devices is {options.devices}, but JAX has {jax.device_count()}")
    from mesh_dialect.tools.measuring_jax import JaxDevices

    return JaxDevices(options.devices)


def _from_logs(options: argparse.Namespace, base: Machine) -> tuple[Machine, list[TimedCollective]]:
    from mesh_dialect.machine.calibration import with_fitted_links
    from mesh_dialect.machine.nccl_tests import read_nccl_tests
    from mesh_dialect.tools.measuring import with_nodes

    timings = []
    for file in options.nccl_tests:
        name, text = read_source(file)
        timings += read_nccl_tests(text, name)
    fullest = max(each.devices // each.nodes for each in timings)
    node_size = options.node_size or max(base.links[0].devices or 2, fullest)
    if node_size < max(fullest, 2):
        raise MeshError(f"--node-size must be at least {max(fullest, 2)} for these runs")
    machine = with_nodes(base, node_size)
    return with_fitted_links(machine, timings), timings


def _fit_comments(machine: Machine, timings: Sequence[TimedCollective]) -> Iterator[str]:
    """Warns of each collective that the links do not explain."""
    import numpy as np

    from mesh_dialect.machine.calibration import collective_seconds

    for name in dict.fromkeys(each.collective for each in timings):
        own = [each for each in timings if each.collective == name]
        ratios = collective_seconds(machine, own) / [each.seconds for each in own]
        factor = np.exp(np.median(abs(np.log(ratios))))
        error = f"{name} is off by {factor:.2f}x in the median"
        if factor > _POOR_FIT:
            warn(f"no links explain all of the timings: the estimate of {error}")
        yield f"# On its own timings, {error}.\n"


def _run(argv: Sequence[str]) -> int:
    parser = _argument_parser()
    options = parser.parse_args(argv)
    if options.nccl_tests and not options.base:
        parser.error("--nccl-tests needs --base, such as h100-80gb, for the devices themselves")
    if options.threads or (not options.nccl_tests and "OMP_NUM_THREADS" not in os.environ):
        set_threads(options.threads or 1)
    from mesh_dialect.machine.machine import Machine
    from mesh_dialect.machine.printing import machine_text
    from mesh_dialect.machine.toml_files import preset_for
    from mesh_dialect.progress import Progress
    from mesh_dialect.tools.measuring import measure

    base = Machine.load(options.base) if options.base else None
    if options.nccl_tests and base:
        machine, timings = _from_logs(options, base)
    else:
        devices = _devices(options)
        is_cpu = devices.kind == "cpu"
        if base is None and not is_cpu and (preset := preset_for(devices.kind)):
            base = Machine.load(preset)
        largest = options.largest or (32 if is_cpu else 512) * _MIB
        with Progress(devices.is_leader).showing("measuring"):
            machine, timings = measure(devices, base, options.node_size, largest)
        if not devices.is_leader:
            return 0
    heading = "".join(["# Written by mesh-measure.\n", *_fit_comments(machine, timings)])
    write_output(options.output, heading + machine_text(machine))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return guarded_main(lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
