"""mesh-report: what a sharding costs each device, and why."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.progress import Progress
from mesh_dialect.tools import cli
from mesh_dialect.tools.files import write_output
from mesh_dialect.tools.report.build import Options, build_report
from mesh_dialect.tools.report.figures import paired
from mesh_dialect.tools.report.model import Report, Value
from mesh_dialect.units import parse_bandwidth, parse_bytes, parse_seconds


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="mesh-report",
        description="Shows what a sharding costs each device, and why. An annotated file is "
        "partitioned first.",
        allow_abbrev=False,
    )
    size: dict[str, Any] = {"type": cli.flag_type(parse_bytes), "metavar": "SIZE"}
    add = parser.add_argument
    add("file", type=cli.path, metavar="FILE", help="annotated or partitioned; - is standard input")
    add(
        "other",
        type=cli.path,
        metavar="OTHER",
        nargs="?",
        help="a second file, to compare with the first",
    )
    add("--entry", metavar="NAME", help="one function; default: all public ones")
    cli.add_input_flags(parser)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON in place of text")
    add("--html", type=cli.path, metavar="OUT", help="also write one self-contained page")
    add(
        "--value",
        metavar="NAME",
        action="append",
        default=[],
        help="draw the tiles of a value, such as %%w or @main:%%0, in place of the costs",
    )
    add("--top", type=int, default=10, metavar="N", help="collectives to list (10); 0 is all")
    add = parser.add_argument_group("links: one entry for all axes, or one for each").add_argument
    speeds, times = cli.flag_type(parse_bandwidth, True), cli.flag_type(parse_seconds, True)
    add("--bandwidth", type=speeds, default=(), metavar="SPEEDS", help="such as 25GB/s,300GB/s")
    add("--latency", type=times, default=(), metavar="TIMES", help="such as 5us")
    add = parser.add_argument_group("budgets: exit 1 if one is exceeded").add_argument
    add("--max-bytes", **size, help="that a device may send, such as 64MiB")
    add("--max-memory", **size, help="that a device may hold at once")
    cli.add_partition_flags(parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.top < 0:
        parser.error("--top cannot be negative")
    if arguments.file == arguments.other == "-":
        parser.error("only one file can be standard input")
    if arguments.json and arguments.html == "-":
        parser.error("--json and --html - would both write to standard output")
    return arguments


def _find_values(report: Report, wanted: str) -> list[Value]:
    """A bare name means the entries' values, and failing those any function's."""
    function, _, name = wanted.rpartition(":")
    name, function = "%" + name.removeprefix("%"), function.removeprefix("@")
    scope = [value for value in report.values if function in ("", value.function)]
    found = [value for value in scope if name in (value.name, value.name.partition("#")[0])]
    entries = {entry.name for entry in report.entries}
    if found:
        return [value for value in found if value.function in entries] or found
    close = get_close_matches(name, dict.fromkeys(value.name for value in scope), 1)
    advice = f"; did you mean {close[0]}?" if close else ""
    if any(name == unplaced for unplaced, _ in report.unplaced):
        advice = "; it is no tensor, is not needed, is inside a chain, or is not partitioned"
    if report.came_partitioned:
        advice = "; a partitioned file records only its arguments and results"
    raise MeshError(f"{report.file} has no tensor {wanted} with a sharding{advice}")


def _over_budget(report: Report, arguments: argparse.Namespace) -> Iterator[MeshError]:
    budgets = (
        ("bytes_sent", "sends", "--max-bytes", arguments.max_bytes),
        ("peak_bytes", "holds up to", "--max-memory", arguments.max_memory),
    )
    for function in report.entries:
        for figure, verb, flag, budget in budgets:
            if budget is None:
                continue
            amount = function.summary.figures()[figure]
            fact = f"@{function.name} {verb} {amount:,} bytes per device"
            if amount > budget:
                yield MeshError(f"{fact}, over {flag} of {budget:,}", function.position)
            elif figure in function.summary.inexact:
                reason = f"sizes or trip counts are missing, so {flag} cannot be checked"
                yield MeshError(f"{fact} or more: {reason}", function.position)


def _run(argv: Sequence[str]) -> int:
    arguments = _parse_arguments(argv)
    options = Options(
        cli.partition_pass(arguments),
        arguments.entry,
        arguments.bandwidth,
        arguments.latency,
        with_values=bool(arguments.value or arguments.html),
        allow_unregistered=arguments.allow_unregistered_dialect,
        plan=arguments.plan,
    )
    paths = [path for path in (arguments.file, arguments.other) if path is not None]
    progress = Progress()
    reports = [build_report(path, options, progress) for path in paths]
    values = [[v for name in arguments.value for v in _find_values(r, name)] for r in reports]
    if len(reports) == 2 and not paired(*reports):
        raise MeshError(f"{paths[0]} and {paths[1]} have no public function of the same name")
    if arguments.html:
        from mesh_dialect.tools.report.page import render_page

        write_output(arguments.html, render_page(reports))
    if arguments.json:
        from mesh_dialect.tools.report.as_json import render_json

        write_output(None, render_json(reports, values))
    elif arguments.html != "-":
        from mesh_dialect.tools.report.terminal import render_text

        write_output(None, render_text(reports, values, arguments.top))
    failures = [error for report in reports for error in _over_budget(report, arguments)]
    for error in failures:
        cli.report(error)
    return int(bool(failures))


def main(argv: Sequence[str] | None = None) -> int:
    return cli.guarded_main(lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
