"""mesh-run: runs a program on a mesh of devices, and checks it against the original."""

import argparse
import re
import sys
from collections.abc import Sequence

from mesh_dialect.tools.cli import (
    add_input_flags,
    add_partition_flags,
    guarded_main,
    keep_freed_memory,
    path,
    positive_number,
    set_threads,
    whole_number,
)


def _mesh_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    match = re.fullmatch(r"(?:@?([^=]+)=)?([1-9][0-9]*(?:[x,][1-9][0-9]*)*)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a shape such as 2x4 or mesh=2x4, got {text!r}")
    return match[1], tuple(map(int, re.split("[x,]", match[2])))


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mesh-run",
        description="Runs an MLIR program on a mesh of devices. "
        "An annotated program is partitioned first.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "file",
        type=path,
        metavar="FILE",
        help="annotated or already partitioned; - is standard input",
    )
    add_input_flags(parser)
    add(
        "--entry",
        metavar="NAME",
        help="default: the only public function, or @main; with --check, every public function",
    )
    add(
        "--inputs",
        type=path,
        metavar="IN.npz",
        help="global arrays arg0, arg1, ...; default: seeded random",
    )
    add(
        "--output",
        "-o",
        type=path,
        metavar="OUT.npz",
        help="gets global arrays result0, result1, ..., and argN for a buffer that is written",
    )
    add("--check", action="store_true", help="compare with the original, run on one device")
    add("--backend", choices=("sim", "mpi", "llvm", "xla"), default="sim", help="default: sim")
    add(
        "--mesh-shape",
        metavar="[MESH=]2x4",
        type=_mesh_shape,
        action="append",
        default=[],
        help="sizes for the `?` axes of every mesh that this fits, or of one mesh; repeatable",
    )
    add(
        "--per-device",
        action="store_true",
        help="arrays have a leading dimension over devices; for hand-written per-device programs",
    )
    add(
        "--seed",
        type=whole_number,
        default=0,
        help="for random inputs and partial pieces; default: 0",
    )
    add("--replica-groups", action="store_true", help="list the groups of each collective")
    add(
        "--repeat",
        type=positive_number,
        metavar="N",
        help="time N further calls, and print the median; with --machine, also the estimate",
    )
    add(
        "--threads",
        type=positive_number,
        metavar="N",
        help="for each rank's BLAS; default: a share of the cores, or 1 under mpiexec",
    )
    add(
        "--blocking",
        action="store_true",
        help="on MPI, finish each collective where it stands, and not at its first reader",
    )
    add = parser.add_argument_group("options of --backend llvm").add_argument
    add(
        "--blas",
        type=path,
        metavar="LIBRARY",
        help="a shared library with CBLAS, or none for our own kernel; default: scipy-openblas32",
    )
    add(
        "--llvm-pipeline",
        metavar="PASSES",
        help="passes for mlir-opt, down to the llvm dialect, in place of ours",
    )
    add_partition_flags(parser)
    return parser


def _run(argv: Sequence[str]) -> int:
    parser = _argument_parser()
    options = parser.parse_args(argv)
    if options.replica_groups and options.backend != "sim":
        parser.error("--replica-groups needs --backend sim")
    if options.backend != "llvm" and (options.blas or options.llvm_pipeline is not None):
        parser.error("--blas and --llvm-pipeline need --backend llvm")
    if options.blas and options.llvm_pipeline is not None:
        parser.error("--llvm-pipeline compiles the contractions itself, so it takes no --blas")
    if options.backend not in ("llvm", "mpi") and (options.threads or options.blocking):
        parser.error("--threads and --blocking need --backend llvm or mpi")
    if options.threads:
        set_threads(options.threads)
    if options.backend == "xla" and options.repeat:
        keep_freed_memory()
    from mesh_dialect.tools.runner import run

    return run(options)


def main(argv: Sequence[str] | None = None) -> int:
    return guarded_main(lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
