"""Assigning stages and scheduling them as passes of their own, and IR that was edited in between."""

import random
import re
import warnings
from functools import cache

import numpy as np
import pytest
from drivers import TWO_STAGES, two_stages_case
from partitioning import after
from staged_programs import training

from mesh_dialect import (
    LocalizePass,
    MeshError,
    MeshWarning,
    SpmdizationPass,
    check,
    print_module,
    read_module,
    simulate,
)
from mesh_dialect.passes.inline import InlinePass
from mesh_dialect.passes.insert_reshards import InsertReshardsPass
from mesh_dialect.passes.pipeline.assigning import AssignStagesPass
from mesh_dialect.passes.pipeline.scheduling import ScheduleStagesPass
from mesh_dialect.passes.pipeline.tables import Unit, table_for

PROGRAM = training(2, 3, devices=2, tied=True)
PASSES = {"assigned": AssignStagesPass(), "resharded": InsertReshardsPass()}


@cache
def text_of(state):
    return print_module(after(PROGRAM, PASSES[state]))


def check_values(text, *passes):
    check(read_module(PROGRAM), after(text, *passes, tolerated="runs in order"), "main")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_the_passes_one_by_one_write_the_same_driver(schedule):
    whole = after(PROGRAM, SpmdizationPass(schedule=schedule))
    last = LocalizePass(schedule="none"), ScheduleStagesPass(schedule=schedule)
    in_steps = after(PROGRAM, AssignStagesPass(), InsertReshardsPass(schedule=schedule), *last)
    assert print_module(in_steps) == print_module(whole)
    check_values(print_module(whole), ScheduleStagesPass(schedule=schedule))


def test_assigned_stages_are_a_program_for_one_device_still():
    check_values(text_of("assigned"))
    assert print_module(after(text_of("assigned"), AssignStagesPass())) == text_of("assigned")


@pytest.mark.parametrize("state", ["assigned", "resharded", "driver"])
def test_inlining_leaves_tasks_alone(state):
    text = text_of(state) if state in PASSES else print_module(after(PROGRAM, SpmdizationPass()))
    assert print_module(after(text, InlinePass())) == text


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_a_driver_of_the_users_keeps_its_values(schedule):
    module = after(TWO_STAGES.read_text(), ScheduleStagesPass(schedule=schedule))
    inputs, expected = two_stages_case()
    for result, wanted in zip(simulate(module, "main", inputs).results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("start", [0, 2])
def test_a_task_that_is_called_twice_and_a_loop_with_any_start(schedule, start):
    tile, here, there = "tensor<2xf32>", "<@a, [[]]>", "<@b, [[]]>"
    step = f"({tile}, {tile}, index) -> {tile}"
    tasks = (
        f"""func.func private @on_{mesh}(%x: {tile}, %y: {tile}, %i: index) -> {tile}
            attributes {{mesh.task = @{mesh}}} {{
          %n = arith.index_cast %i : index to i32
          %f = arith.sitofp %n : i32 to f32
          %s = tensor.splat %f : {tile}
          %p = arith.mulf %y, %s : {tile}
          %r = arith.addf %x, %p : {tile}
          return %r : {tile}
        }}"""
        for mesh in "ab"
    )
    text = f"""mesh.mesh @a(shape = 1)
    mesh.mesh @b(shape = 1) {{device_ids = array<i64: 1>}}
    {"".join(tasks)}
    func.func @main(%x: {tile}) -> {tile} attributes {{mesh.interface = {{version = 1,
        meshes = [@a, @b], arguments = ["2 {here}"], results = ["2 {here}"]}}}} {{
      %start = arith.constant {start} : index
      %one = arith.constant 1 : index
      %stop = arith.constant 5 : index
      %r = scf.for %i = %start to %stop step %one iter_args(%sum = %x) -> {tile} {{
        %0 = func.call @on_a(%x, %x, %i) : {step}
        %1 = mesh.transfer %0 shape = [2] from {here} to {there} : {tile} -> {tile}
        %2 = func.call @on_b(%1, %1, %i) : {step}
        %3 = mesh.transfer %2 shape = [2] from {there} to {here} : {tile} -> {tile}
        %4 = func.call @on_a(%0, %3, %i) : {step}
        %5 = func.call @on_a(%sum, %4, %i) : {step}
        scf.yield %5 : {tile}
      }}
      return %r : {tile}
    }}"""
    factor = 1 + sum(i * (1 + i + i * (1 + i) ** 2) for i in range(start, 5))
    module = after(text, ScheduleStagesPass(schedule=schedule))
    run = simulate(module, "main", [np.array([1, 2], "f")])
    np.testing.assert_array_equal(run.results[0], [factor, 2 * factor])
    assert (print_module(module) == print_module(read_module(text))) == bool(start)


def test_the_tables_are_the_textbooks():
    units = [Unit(0, ()), Unit(1, {0}), Unit(1, {1}), Unit(0, {0, 2})]

    def row(schedule, stage):
        table = table_for(schedule, units, 3)
        entries = (entry for number in range(9) for entry in table.round(number))
        return " ".join(f"{'FFBB'[n]}{batch}" for n, batch in entries if units[n].stage == stage)

    assert row("1f1b", 0) == "F0 F1 B0 F2 B1 B2"
    assert row("1f1b", 1) == "F0 B0 F1 B1 F2 B2"
    assert row("gpipe", 0) == row("gpipe", 1) == "F0 F1 F2 B0 B1 B2"


@pytest.mark.parametrize(
    ("state", "old", "new", "message"),
    [
        ("assigned", "stage = @m1", "stage = @main", "name one of the meshes @m0, @m1, not @main"),
        ("assigned", " {mesh.stage = @m1}", "", "this op has none"),
        ("assigned", "stages = [@m0, @m1]", "stages = [@m0]", "meshes with different devices"),
        ("assigned", "stage = [@m0, @m0, @m1]", "stage = [@m0]", "a list of meshes with 3 entries"),
        ("assigned", "stage = [@m0, @m0, @m1]", "stage = [@m1, @m0, @m1]", "puts it elsewhere"),
        ("assigned", "constant 0 : index", "constant 1 : index", "must count from 0"),
        ("assigned", "private @main_m1_forward", "@main_m1_forward", "needs a private callee"),
        ("resharded", "stage = @m1", "stage = @main", "name one of the meshes @m0, @m1, not @main"),
        ("resharded", "stage = @m1", "stage = @m0", "runs on @m0, but .* is on @m1"),
        ("resharded", "to <@m1, [[0]]>", "to <@m1, [[], [0]]>", r"its callee takes <@m1, \[\[0"),
        ("resharded", "private @main_m1_forward", "@main_m1_forward", "needs a private callee"),
    ],
)
def test_stages_that_do_not_fit_together_are_refused(state, old, new, message):
    assert old in text_of(state)
    with pytest.raises(MeshError, match=rf":\d+:\d+: .*{message}"):
        after(text_of(state).replace(old, new, 1), SpmdizationPass())


EDITS = {
    r"@m\d": ["@m0", "@m1", "@main"],
    r"\[\[[^>]*\]\](, partial = sum\[0\])?": [
        *("[[]]", "[[0]]", "[[], [0]]", "[[*2, 0]]"),
        *("[[]], partial = sum[0]", "[[]], partial = max[0]"),
    ],
    r"mesh\.(shardings|stages?|entry)\b": ["other"],
}


def check_edit(state, seed):
    """No edit of a mesh or a sharding changes what the program means."""
    pick = random.Random(seed)
    text = re.sub(r' loc\(".*"\)', "", text_of(state))
    pattern, replacements = pick.choices(list(EDITS.items()), [3, 5, 1])[0]
    # Mostly in the function itself, which comes last.
    start = text.index("func.func @main" if pick.random() < 0.7 else "func.func")
    found = pick.choice(list(re.compile(pattern).finditer(text, start)))
    text = text[: found.start()] + pick.choice(replacements) + text[found.end() :]
    try:
        with warnings.catch_warnings(action="ignore", category=MeshWarning):
            module = after(text, SpmdizationPass(), tolerated="runs in order")
    except MeshError as error:
        assert re.search(r":\d+:\d+: ", str(error))
    else:
        check(read_module(PROGRAM), module, "main")


@pytest.mark.slow
@pytest.mark.parametrize("state", PASSES)
@pytest.mark.parametrize("seed", range(12))
def test_an_edit_is_refused_or_keeps_the_values(state, seed):
    check_edit(state, seed)
