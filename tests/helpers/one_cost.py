"""Holds the solver's figures against the report's.

    python one_cost.py (SEEDS | --staged SEEDS | --small-staged SEEDS | FILE...)

Each program, random or from a file, is partitioned with and without a machine and a limit. One on
several meshes is checked stage by stage, under each schedule.
"""

import random
import sys
import warnings
from pathlib import Path

import pytest
from partitioning import after
from random_programs import generate
from small_staged_programs import small_staged_program
from staged_programs import random_staged_program

from mesh_dialect import Machine, MeshWarning, PartitionPass, read_module
from mesh_dialect.analysis.calls import entry_functions
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.cost.scheduler import Scheduler
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.tasks import STAGES
from mesh_dialect.passes import insert_reshards
from mesh_dialect.passes.pipeline.alike import AlikeStages
from mesh_dialect.passes.pipeline.assigning import AssignStagesPass

MACHINE = Machine.load("tpu-v5e")
PEAK_TOLERANCE = 0.05
TIME_TOLERANCE = 0.1
STAGED_PROGRAMS = {"--staged": random_staged_program, "--small-staged": small_staged_program}


def _expected(solution, machine):
    """The solver's peak and step time."""
    if machine:
        return solution.arrangement.peak_bytes, solution.step.seconds
    return solution.peak_bytes, Scheduler(MACHINE).step(solution.measurement.listing).seconds


def reported(text, **options):
    """The report's summary of each function, which must agree with what the solver expected."""
    ctx = make_context()
    module = read_module(text, ctx=ctx)
    figures = {}
    write = insert_reshards.write_reshards

    def watched(inner, solutions, placements):
        for solution in solutions:
            name = solution.problem.graph.root.function.sym_name.data
            figures[name] = _expected(solution, options.get("machine"))
        write(inner, solutions, placements)

    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(action="ignore", category=MeshWarning),
    ):
        patch.setattr(insert_reshards, "write_reshards", watched)
        PartitionPass(**options).partition(ctx, module)
    assert figures, "the solver saw no function"
    summaries = {}
    for name, (peak, seconds) in figures.items():
        summary = summaries[name] = summarize(module, name, MACHINE)
        where = f"@{name} with {[*options]}"
        assert peak == pytest.approx(summary.peak_bytes, rel=PEAK_TOLERANCE), (
            f"{where}: {peak} bytes, reported as {summary.peak_bytes}"
        )
        assert seconds == pytest.approx(summary.step_seconds, rel=TIME_TOLERANCE), (
            f"{where}: {seconds} s, reported as {summary.step_seconds}"
        )
    return summaries


def _seconds_of_tasks(listings):
    return sum(Scheduler(MACHINE).step(own).seconds * task.runs for task, own in listings.items())


def reported_stages(text, **options):
    """The report's summary of a driver, whose stages must agree with what the solver expected."""
    figures = {}
    solve = AlikeStages.solve

    def watched(self, problem):
        solution = solve(self, problem)
        if "machine" in options:
            own = solution.arrangement.peak_bytes, solution.step.seconds
        else:
            own = solution.peak_bytes, _seconds_of_tasks(solution.measurement.stage.listings)
        figures[frozenset(problem.costs.mesh.devices)] = own
        return solution

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AlikeStages, "solve", watched)
        module = after(text, PartitionPass(**options), tolerated=".")
    (driver,) = entry_functions(module)
    summary = summarize(module, driver.sym_name.data, MACHINE)
    assert len(figures) > 1, "the solver saw no stages"
    for own in summary.stages:
        parts = [each for devices, each in figures.items() if own.stage.devices[0] in devices]
        peaks = [peak for peak, _ in parts]
        seconds = sum(seconds for _, seconds in parts)
        if "machine" in options:
            busy = sum(bar.busy_seconds for bar in own.summary.step.bars)
        else:
            tasks = own.stage.tasks.items()
            busy = sum(estimate_step(task, MACHINE).seconds * runs for task, runs in tasks)
        where = f"{own.stage.name} with {options | {'machine': 'machine' in options}}"
        # Where meshes overlap, a device holds the parts of several stages, which are solved apart.
        peak = min(max(own.summary.peak_bytes, *peaks), sum(peaks))
        assert peak == pytest.approx(own.summary.peak_bytes, rel=PEAK_TOLERANCE), (
            f"{where}: {peaks} bytes, reported as {own.summary.peak_bytes}"
        )
        assert seconds == pytest.approx(busy, rel=TIME_TOLERANCE), (
            f"{where}: {seconds} s, reported as {busy}"
        )
    return summary


def check_stages(text, **options):
    """As `check_one_cost`. A stage's time is that in which it does not wait for another."""
    without = reported_stages(text, **options)
    summary = reported_stages(text, machine=MACHINE, **options)
    limit = max(without.peak_bytes * 7 // 8, 1)
    reported_stages(text, memory_limit=limit, **options)
    reported_stages(text, memory_limit=limit, machine=MACHINE, **options)
    ratio = summary.step_seconds / (without.step_seconds or 1)
    assert ratio <= 1 + 1e-9, f"it is {ratio} times slower for naming the machine"


def check_one_cost(text):
    """With and without a machine and a limit. Naming the machine must not slow the step."""
    without = reported(text)
    for name, summary in reported(text, machine=MACHINE).items():
        if without[name].peak_bytes <= MACHINE.memory_bytes:
            ratio = summary.step_seconds / (without[name].step_seconds or 1)
            assert ratio <= 1 + 1e-9, f"@{name} is {ratio} times slower for naming the machine"
    peak = max((summary.peak_bytes for summary in without.values()), default=0)
    limit = max(peak * 7 // 8, 1)
    reported(text, memory_limit=limit)
    reported(text, memory_limit=limit, machine=MACHINE)


def check_any(text):
    assigned = after(text, AssignStagesPass(), tolerated=".")
    if any(STAGES in op.attributes for op in assigned.ops):
        for schedule in ("1f1b", "gpipe", "interleaved"):
            check_stages(text, schedule=schedule)
    else:
        check_one_cost(text)


if __name__ == "__main__":
    if write := STAGED_PROGRAMS.get(sys.argv[1]):
        seeds = range(int(sys.argv[2]))
        programs = ((f"seed {seed}", write(random.Random(seed))) for seed in seeds)
    elif sys.argv[1].isdigit():
        programs = ((f"seed {seed}", generate(seed)[0]) for seed in range(int(sys.argv[1])))
    else:
        programs = ((name, Path(name).read_text()) for name in sys.argv[1:])
    passed = failed = 0
    for name, text in programs:
        try:
            check_any(text)
            passed += 1
        except AssertionError as error:
            failed += 1
            print(f"{name}: {error}", flush=True)
    print(f"{passed} passed, {failed} failed")
    sys.exit(failed > 0)
