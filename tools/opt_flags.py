"""mesh-opt's command line, which takes mlir-opt's spellings and xdsl-opt's."""

import argparse
from collections.abc import Sequence
from difflib import get_close_matches

from xdsl.passes import ModulePass

from mesh_dialect.passes.registry import MLIR_PASSES, PASSES
from mesh_dialect.tools.cli import path, whole_number
from mesh_dialect.tools.pass_pipeline import (
    available_passes,
    check_pass_name,
    make_pass,
    parse_pass_pipeline,
)

SPLIT_MARKER = "// -----"

_SWITCHES = {
    "--split-input-file": f"treat the pieces between `{SPLIT_MARKER}` lines as separate files",
    "--verify-diagnostics": "check diagnostics against `expected-error {{...}}` comments",
    "--verify-each": "verify the module after each pass; on unless it is set to false",
    "--allow-unregistered-dialect": "accept unknown ops in generic form",
    "--print-as-mlir-opt": "print as mlir-opt does: its names and forms, and no mesh.interface",
    "--mlir-print-local-scope": "write affine maps out, in place of aliases",
    "--mlir-print-op-generic --print-op-generic": "print every op in generic form",
    "--mlir-print-debuginfo --print-debuginfo": "print every op's location",
    "--mlir-print-ir-before-all": "print the module to standard error before each pass",
    "--mlir-print-ir-after-all": "print the module to standard error after each pass",
    "--mlir-pass-statistics": "print to standard error how each pass changed the counts of ops",
    "--mlir-timing --time-passes": "print the time of each pass to standard error",
    "--mlir-disable-threading": "accepted; passes always run on one thread",
    "--emit-object": "compile the output of convert-mesh-to-mpi into an object file",
    "--blas": "with --emit-object: call cblas_sgemm and cblas_dgemm, which you link in",
    "--mpi-adapter": "print the path of the C file that links native code with any MPI",
    "--list-passes": "list all passes, xDSL's included",
    "--version": "print the version",
}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Only now are the passes imported."""
        from mesh_dialect.tools.pass_help import describe_passes

        title = 'passes, which run in the order given, as --PASS or --PASS="OPTION=VALUE ...":'
        return "\n".join([super().format_help(), title, *describe_passes(PASSES | MLIR_PASSES), ""])


def _pass_names(text: str) -> list[str]:
    try:
        return list(map(check_pass_name, text.split(",")))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _argument_parser() -> tuple[_Parser, dict[str, argparse.Action]]:
    """Also the action behind each flag."""
    parser = _Parser(
        prog="mesh-opt",
        usage="mesh-opt [FILE] [-o OUT] [--PASS[=OPTIONS] ...] [flags]",
        description="Partitions MLIR programs over a mesh of devices.",
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    actions = [
        add("file", type=path, nargs="?", metavar="FILE", help="default: standard input"),
        add("-h", "--help", action="help", help="print this text"),
        add("-o", "--output-file", type=path, metavar="OUT", help="default: standard output"),
        add(
            *("-p", "--passes", "--pass-pipeline"),
            action="append",
            default=[],
            metavar="PASS_PIPELINE",
            help="like 'a,b{x=1}' or 'builtin.module(func.func(a,b{x=1}))'",
        ),
        *(add(*names.split(), action="store_true", help=text) for names, text in _SWITCHES.items()),
        *(
            add(
                f"--mlir-print-ir-{when}",
                type=_pass_names,
                action="extend",
                default=[],
                metavar="PASSES",
                help=f"print the module to standard error {when} these, such as a,b",
            )
            for when in ("before", "after")
        ),
        add(
            "--mlir-elide-elementsattrs-if-larger",
            type=whole_number,
            metavar="N",
            help="leave out the data of constants with more than N elements",
        ),
    ]
    parser.set_defaults(verify_each=True)
    return parser, {flag: action for action in actions for flag in action.option_strings}


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, list[ModulePass]]:
    parser, flags = _argument_parser()
    words, pass_flags, switches = [], {}, {}
    for word in argv:
        name, _, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in available_passes():
            # Stands in the list of pass pipelines, so that the order of all passes is kept.
            pass_flags[word] = (name, value)
            word = f"--passes={word}"
        elif word.startswith("-") and (action := flags.get(f"--{name}")):
            word = "--" + word.lstrip("-")  # mlir-opt takes one dash as well as two
            if action.const is True and value.lower() in _TRUTHS:
                switches[action.dest] = _TRUTHS[value.lower()]
                continue
        words.append(word)
    arguments, unknown = parser.parse_known_args(words)
    vars(arguments).update(switches)
    for word in unknown:
        known = [*flags, *available_passes()]
        close = get_close_matches(word.partition("=")[0], known, 1, 0.75)
        advice = f"did you mean {close[0]}?" if close else "see --help and --list-passes"
        parser.error(f"unrecognized argument: {word}; {advice}")
    if arguments.emit_object and arguments.split_input_file:
        parser.error("--emit-object writes one module, so it cannot go with --split-input-file")
    if arguments.blas and not arguments.emit_object:
        parser.error("--blas needs --emit-object")
    passes: list[ModulePass] = []
    try:
        for text in arguments.passes:
            if text in pass_flags:
                passes.append(make_pass(*pass_flags[text]))
            else:
                passes += parse_pass_pipeline(text)
    except ValueError as error:
        parser.error(str(error))
    return arguments, passes
