"""`mesh-schedule` keeps values and the memory limit, and never slows the estimated step."""

import pytest
from collective_programs import check_schedule, slow_links
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after
from staged_programs import training
from support import ROOT

from mesh_dialect import (
    Machine,
    OptimizeCollectivesPass,
    PartitionPass,
    SchedulePass,
    SpmdizationPass,
    check,
    print_module,
    read_module,
)
from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.analysis.summary import summarize

MACHINE = Machine.load(ROOT / "tests/lit/schedule/Inputs/slow_links.toml")


@pytest.mark.parametrize("name", ["bundles", "overlap"])
def test_the_lit_cases(name):
    text = (ROOT / f"tests/lit/schedule/{name}.mlir").read_text()
    text = text.replace("512", "64").replace("256", "32").replace("%ok, ", "%true, ")
    text = text.replace("\n  cf.assert", "\n  %true = arith.constant true\n  cf.assert")
    original = read_module(text)
    scheduled = after(text, SchedulePass(machine=MACHINE))
    assert print_module(scheduled) != print_module(original)
    for function in defined_functions(original):
        check(original, scheduled, function)


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_random_programs(seed):
    check_schedule(seed)


@pytest.mark.slow
def test_many_random_programs_gain():
    pairs = [check_schedule(seed) for seed in range(60)]
    assert sum(now.collectives < before.collectives for before, now in pairs) >= 10
    assert sum(now.step_seconds < before.step_seconds for before, now in pairs) >= 30


@pytest.mark.parametrize("schedule", ["1f1b", pytest.param("gpipe", marks=pytest.mark.slow)])
def test_partitioning_for_a_machine_ends_with_it(schedule):
    text = training(2, 4, 2, tied=True)
    options = {"machine": slow_links(1), "schedule": schedule}
    passes = SpmdizationPass(**options), OptimizeCollectivesPass(), SchedulePass(**options)
    whole = after(text, PartitionPass(**options))
    assert print_module(after(text, *passes)) == print_module(whole)
    check(read_module(text), whole, "main")


def test_the_report_hides_what_the_order_does():
    text = (ROOT / "tests/lit/schedule/overlap.mlir").read_text()
    before = summarize(read_module(text), "prefetch", MACHINE).step
    now = summarize(after(text, SchedulePass(machine=MACHINE)), "prefetch", MACHINE).step
    assert before.hidden_seconds == 0
    assert now.hidden_seconds == pytest.approx(before.exposed_seconds * 2 / 3)


@pytest.mark.parametrize("spare_tiles, gains", [(0, False), (4, True)])
def test_a_shared_callee_keeps_the_limit_of_its_fullest_caller(spare_tiles, gains):
    text = (ROOT / "tests/lit/schedule/overlap.mlir").read_text()
    text = text.replace("func.func @prefetch(", "func.func private @prefetch(")
    for name, others in (("full", ", %y: !whole, %z: !whole"), ("lean", "")):
        text += f"""
func.func @{name}(%x: !whole, %a: !half, %b: !half, %c: !half{others}) -> !whole {{
  %h = call @prefetch(%x, %a, %b, %c) : (!whole, !half, !half, !half) -> !whole
  return %h : !whole
}}"""
    before = summarize(read_module(text), "full", MACHINE)
    limit = before.peak_bytes + spare_tiles * 512 * 512 * 4
    scheduled = after(text, SchedulePass(machine=MACHINE, memory_limit=limit))
    now = summarize(scheduled, "full", MACHINE)
    assert now.peak_bytes <= limit
    assert (now.peak_bytes > before.peak_bytes) == gains
