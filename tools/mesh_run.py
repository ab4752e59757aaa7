"""mesh-run: runs a program on a mesh of devices, and checks it against the original."""

import argparse
import re
import sys
from collections.abc import Sequence

from mesh_dialect.tools.cli import (
    add_input_flags,
    add_partition_flags,
    guarded_main,
    path,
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
    add_partition_flags(parser)
    return parser


def _run(argv: Sequence[str]) -> int:
    parser = _argument_parser()
    options = parser.parse_args(argv)
    if options.replica_groups and options.backend != "sim":
        parser.error("--replica-groups needs --backend sim")
    from mesh_dialect.tools.runner import run

    return run(options)


def main(argv: Sequence[str] | None = None) -> int:
    return guarded_main(lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
