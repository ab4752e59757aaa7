"""Estimates of training steps that others have timed, beside their times.

    python benchmarks/published.py FILE [--json | --fit] [--only PATTERN ...] [--jobs N]

FILE is JSON with `models` and `runs`; docs/machines.md lists the fields. Each run is written as a
JAX program, partitioned with the run's layout, and timed on the preset of its hardware. Nothing is
compiled or run, and the estimate never sees the published time.
"""

import argparse
import gc
import json
import math
import os
import statistics
import tomllib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.resources import files
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from published_model import training_step
from xdsl.dialects.func import FuncOp

from mesh_dialect import Machine, MeshWarning, PartitionPass
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.summary import Costs
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.mesh_schedule import schedule
from mesh_dialect.solver.options import Options

Run = dict[str, Any]
"""With its model's dimensions in place of the model's name."""
T = TypeVar("T")
EFFICIENCIES = [percent / 100 for percent in range(40, 97, 2)]
UNFITTED = 0.8
SPREAD = 0.2
"""The scale of the fit's Cauchy loss: runs that are off by far more hardly pull on it."""
FEWEST_RANKED = 4


class Estimate(NamedTuple):
    seconds: float
    exposed_seconds: float
    idle_seconds: float
    peak_bytes: int
    fits: bool


@dataclass(frozen=True)
class _PinnedPartition(PartitionPass):
    """The layout is pinned, so a search for better ways to reshard would only take time."""

    @property
    def for_solver(self) -> Options:
        return super().for_solver._replace(is_rough=True)


def machine_of(run: Run) -> Machine:
    """On a torus, a run that has `dp` beside other axes gives each replica a slice of its own."""
    machine, replicas = Machine.load(run["hardware"]), run.get("dp") or 1
    first, *others = machine.links
    if first.torus and 1 < replicas < run["devices"]:
        return replace(machine, links=(replace(first, devices=run["devices"] // replicas), *others))
    return machine


def partitioned_step(run: Run) -> FuncOp:
    module = training_step(run["model"], run)
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        # Under a bound on memory, the solver would shard what the run's layout replicates.
        _PinnedPartition(memory_limit="1PB").partition(make_context(), module)
    main = find_function(module, "main")
    machine = machine_of(run)
    schedule([main], machine, machine.memory_bytes)
    return main


def estimate(run: Run) -> Estimate:
    machine = machine_of(run)
    summary = Costs(machine).summary(partitioned_step(run))
    step, peak = summary.step, summary.peak_bytes
    assert step is not None
    times = step.seconds, step.exposed_seconds, step.idle_seconds
    return Estimate(*times, peak, peak <= machine.memory_bytes)


def seconds_of(run: Run) -> float:
    return estimate_step(partitioned_step(run), machine_of(run)).seconds


def _is_pipelined(run: Run) -> bool:
    return (run.get("pp") or 1) > 1


def _print_rankings(timed: Sequence[tuple[Run, Estimate]]) -> None:
    from scipy.stats import spearmanr  # JAX brings it.

    groups = defaultdict(list)
    for run, own in timed:
        groups[run.get("group")].append((own.seconds, run["step_time_s"]))
    for name, pairs in groups.items():
        if name and len(pairs) >= FEWEST_RANKED:
            ours, theirs = zip(*pairs, strict=True)
            print(
                f"{name}: {len(pairs)} layouts, rank correlation {spearmanr(ours, theirs)[0]:.2f}, "
                f"our first choice {min(pairs)[1] / min(theirs) - 1:.1%} slower than the best"
            )


def print_totals(results: Sequence[tuple[Run, Estimate]]) -> None:
    timed = [(run, own) for run, own in results if run.get("step_time_s")]
    for kind, is_pipelined in (("without", False), ("with", True)):
        ratios = [
            e.seconds / r["step_time_s"] for r, e in timed if _is_pipelined(r) == is_pipelined
        ]
        if ratios:
            error = statistics.median(abs(ratio - 1) for ratio in ratios)
            print(f"Median error over {len(ratios)} runs {kind} a pipeline: {error:.1%}")
    _print_rankings(timed)
    failed = [(run, own) for run, own in results if run.get("out_of_memory")]
    for kind, group in (("ran out of memory", failed), ("ran", timed)):
        if group:
            count = sum(not own.fits for _, own in group)
            print(f"Of {len(group)} layouts that {kind}, we say that {count} do not fit")


def print_errors(estimates: Iterable[tuple[Run, Estimate]]) -> None:
    print(f"{'run':44} {'published':>9} {'estimate':>9} {'error':>6} exposed  idle {'memory':>9}")
    results = []
    for run, own in estimates:
        results.append((run, own))
        seconds = run.get("step_time_s")
        published = (
            f"{seconds:.2f}s" if seconds else "no memory" if run.get("out_of_memory") else ""
        )
        error = f"{own.seconds / seconds - 1:+.0%}" if seconds else ""
        print(
            f"{run['id']:44} {published:>9} {own.seconds:8.2f}s {error:>6} "
            f"{own.exposed_seconds / own.seconds:7.0%} {own.idle_seconds / own.seconds:5.0%} "
            f"{own.peak_bytes / 1e9:6.1f} GB",
            flush=True,
        )
    print_totals(results)


def ratios_of(run: Run) -> dict[float, float]:
    """Of the estimate to the published time, for each `matrix_efficiency`."""
    function, machine = partitioned_step(run), machine_of(run)
    preset = files("mesh_dialect.machine").joinpath(f"presets/{run['hardware']}.toml")
    own = tomllib.loads(preset.read_text())["matrix_efficiency"]

    def seconds(slowness: float) -> float:
        rates = tuple((name, rate / own / slowness) for name, rate in machine.matrix_flops)
        return estimate_step(function, replace(machine, matrix_flops=rates)).seconds

    # The time is all but linear in 1 / efficiency, so a few points give the rest.
    knots = np.linspace(1 / max(EFFICIENCIES), 1 / min(EFFICIENCIES), 4)
    times = np.interp(np.reciprocal(EFFICIENCIES), knots, [*map(seconds, knots)])
    return dict(zip(EFFICIENCIES, times / run["step_time_s"], strict=True))


def _loss(ratio: float) -> float:
    return math.log1p((math.log(ratio) / SPREAD) ** 2)


def print_fit(results: Iterable[tuple[Run, dict[float, float]]]) -> None:
    """Each machine's `matrix_efficiency`, and the error on runs that the fit has not seen."""
    table = [(r["hardware"], r.get("group") or r["id"], ratios) for r, ratios in results]

    def fitted(hardware: str, without: str | None = None) -> float:
        seen = [ratios for name, group, ratios in table if name == hardware and group != without]
        misfit = {e: sum(_loss(ratios[e]) for ratios in seen) for e in EFFICIENCIES}
        return min(misfit, key=lambda e: (misfit[e], abs(e - UNFITTED)))

    for hardware in sorted({name for name, _, _ in table}):
        print(f"{hardware}: matrix_efficiency = {fitted(hardware)}")
    errors = {
        "fitted on all runs": (ratios[fitted(name)] for name, _, ratios in table),
        "each group left out": (ratios[fitted(name, group)] for name, group, ratios in table),
    }
    for title, ratios in errors.items():
        print(f"Median error, {title}: {statistics.median(abs(r - 1) for r in ratios):.1%}")


def _start_worker() -> None:
    gc.set_threshold(500_000, 20, 20)  # As in the tools: the IR lives long, and is costly to scan.


def _each(work: Callable[[Run], T], runs: Sequence[Run], jobs: int) -> Iterator[tuple[Run, T]]:
    if min(jobs, len(runs)) < 2:
        _start_worker()
        yield from zip(runs, map(work, runs), strict=True)
        return
    with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as pool:
        yield from zip(runs, pool.map(work, runs), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, metavar="FILE")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print {run id: estimated seconds}")
    output.add_argument("--fit", action="store_true", help="fit each machine's matrix_efficiency")
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="PATTERN", help="ids, as 'mpt-*'"
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), metavar="N")
    options = parser.parse_args()
    published = json.loads(options.file.read_text())
    runs = [
        run | {"model": published["models"][run["model"]]}
        for run in published["runs"]
        if any(fnmatchcase(run["id"], pattern) for pattern in options.only)
        if not options.fit or (run.get("step_time_s") and not _is_pipelined(run))
    ]
    if not runs:
        parser.error("there is no such run")
    if options.json:
        estimates = {run["id"]: seconds for run, seconds in _each(seconds_of, runs, options.jobs)}
        print(json.dumps(estimates, indent=2))
    elif options.fit:
        print_fit(_each(ratios_of, runs, options.jobs))
    else:
        print_errors(_each(estimate, runs, options.jobs))


if __name__ == "__main__":
    main()
