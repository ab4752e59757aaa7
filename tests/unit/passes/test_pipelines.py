"""Functions on several sub-meshes: where their ops go, and how their loops are scheduled."""

import random
from collections import Counter
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, checked, collectives_in, staged
from small_staged_programs import check_small_staged_program
from staged_programs import check_staged_program, dot, training

from mesh_dialect import (
    MeshError,
    MeshWarning,
    PartitionPass,
    check,
    print_module,
    read_module,
    simulate,
)
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.schedule import Call, Send, access_of, unroll
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.pipeline import alike
from mesh_dialect.passes.pipeline.cut import Net, cheapest_labels
from mesh_dialect.solver.solving import solve

SCHEDULES = "1f1b", "gpipe"
ROW, WEIGHT = "tensor<4x6xf32>", "tensor<6x6xf32>"
TWO = "mesh.mesh @a(shape = 2)\nmesh.mesh @b(shape = 2) {device_ids = array<i64: 2, 3>}\n"


@cache
def pipelined(*shape, schedule="1f1b", **options):
    return after(training(*shape, **options), PartitionPass(schedule=schedule))


def steps_of(module):
    return unroll(find_function(module, "main"))


def idle_share(schedule):
    """If a forward task takes 1, a backward task 2, and nothing else takes any time."""
    ready, free, busy = Counter(), Counter(), Counter()
    for step in schedule.steps:
        if isinstance(step, Call):
            name = step.callee.sym_name.data
            duration = name.endswith("forward") + 2 * name.endswith("backward")
            free[step.mesh] = max([free[step.mesh], *(ready[v] for v in step.operands)]) + duration
            busy[step.mesh] += duration
            ready.update(dict.fromkeys(step.results, free[step.mesh]))
        elif isinstance(step, Send):
            ready[step.result] = max(ready[step.operand], free[step.operand.mesh])
    return 1 - Fraction(busy.total(), len(busy) * max(free.values()))


def most_bytes_held(schedule, mesh):
    """Beside the arguments, and between the tasks."""
    held, most = set(), 0
    for step, released in zip(schedule.steps, schedule.released, strict=True):
        held |= {slot for slot in access_of(step).writes if slot.mesh == mesh}
        held -= set(released)
        most = max(most, sum(slot.tile_bytes for slot in held))
    return most


def crossings(schedule):
    sends = (step.op for step in schedule.steps if isinstance(step, Send))
    return Counter((op.source.mesh, op.target.mesh, op.global_shape) for op in sends)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("stages", "trips"), [(2, 1), (2, 8), (4, 2), (4, 3), (4, 4), (4, 9)])
def test_values_and_idle_share(stages, trips, schedule):
    module = pipelined(stages, trips, schedule=schedule)
    check(read_module(training(stages, trips)), module, "main")
    assert idle_share(steps_of(module)) == Fraction(stages - 1, trips + stages - 1)


@pytest.mark.slow
def test_1f1b_holds_no_more_for_more_microbatches():
    def held(trips, schedule):
        steps = steps_of(pipelined(4, trips, schedule=schedule))
        return [most_bytes_held(steps, f"m{s}") for s in range(4)]

    assert held(9, "1f1b") == held(40, "1f1b")
    assert all(a < b for a, b in zip(held(9, "1f1b"), held(9, "gpipe"), strict=True))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_output_does_not_grow_with_the_microbatches(schedule):
    few, many = (len(list(pipelined(4, trips, schedule=schedule).walk())) for trips in (9, 40))
    assert few == many


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_gradients_stay_partial_and_are_reduced_once(schedule):
    module = pipelined(2, 5, 2, schedule=schedule)
    calls = (step for step in steps_of(module).steps if isinstance(step, Call))
    assert sum((collectives_in(call.callee) for call in calls), Counter()).total() == 2


def test_a_shared_weight_and_its_gradient_cross_once():
    module = pipelined(3, 5, tied=True)
    check(read_module(training(3, 5, tied=True)), module, "main")
    found = crossings(steps_of(module))
    assert found.pop(("m0", "m2", (6, 6))) == found.pop(("m2", "m0", (6, 6))) == 1
    hops = ("m0", "m1"), ("m1", "m2"), ("m2", "m1"), ("m1", "m0")
    assert found == {(*hop, (4, 6)): 5 for hop in hops}


@pytest.mark.slow
def test_like_stages_are_solved_once(monkeypatch):
    solved, solve = [], alike.solve
    monkeypatch.setattr(alike, "solve", lambda problem: solved.append(problem) or solve(problem))
    checked(training(7, 3, 2))
    assert len(solved) == 3


@pytest.mark.slow
def test_the_passes_one_by_one():
    text = training(3, 4, 2, tied=True)
    module = staged(text)
    check(read_module(text), module, "main")
    assert crossings(steps_of(module)) == crossings(steps_of(after(text, PartitionPass())))
    assert print_module(after(print_module(module), PartitionPass())) == print_module(module)


@pytest.mark.slow
def test_a_memory_limit_counts_the_microbatches_in_flight():
    text = training(2, 40, 2, split="[[]]")

    def held(**options):
        module = after(text, PartitionPass(schedule="gpipe", **options), tolerated="memory limit")
        check(read_module(text), module, "main")
        return most_bytes_held(steps_of(module), "m1")

    assert held(memory_limit=6000) <= 6000 < held()


def test_under_1f1b_a_memory_limit_counts_all_stages_that_follow(monkeypatch):
    solutions = []
    monkeypatch.setattr(alike, "solve", lambda p: solutions.append(solve(p)) or solutions[-1])
    after(training(3, 9), PartitionPass(memory_limit="1MB"))
    counted = [
        sum(
            v.in_flight * v.tensor.tile_bytes(v.source(s.assignment))
            for v in s.problem.graph.values
        )
        for s in solutions
    ]
    # Each keeps its product, and the second its input too. The first slices that from the batch.
    assert counted == [2 * 96, 1 * 2 * 96, 0]


@pytest.mark.parametrize(
    ("devices", "source", "target"),
    [
        ("3, 4", "[[0]]", "[[], [0]]"),
        ("2, 0", "[[], [0]]", "[[]]"),
        ("3, 1", "[[]], partial = sum[0]", "[[0]]"),
        ("4, 3", "[[]], partial = max[0]", "[[]], partial = sum[0]"),
    ],
)
def test_one_value_moves(devices, source, target):
    text = f"""
    mesh.mesh @a(shape = 3)
    mesh.mesh @b(shape = 2) {{device_ids = array<i64: {devices}>}}
    func.func @main(%x: tensor<5x7xf32>) -> tensor<5x7xf32> {{
      %0 = mesh.shard %x to <@a, {source}> : tensor<5x7xf32>
      %1 = mesh.shard %0 to <@b, {target}> annotate_for_users : tensor<5x7xf32>
      return %1 : tensor<5x7xf32>
    }}"""
    checked(text)
    printed = print_module(after(text, PartitionPass()))
    assert printed.count("mesh.transfer") == 1 and f'results = ["5x7 <@b, {target}>"]' in printed


def on_two(body, results=ROW):
    return f"""{TWO}
    func.func @main(%input: {ROW}, %p: {WEIGHT}, %q: {WEIGHT}, %flag: i1) -> ({results}) {{
      %x = mesh.shard %input to <@a, [[0]]> : {ROW}
      %u = mesh.shard %p to <@a, [[]]> : {WEIGHT}
      %v = mesh.shard %q to <@b, [[]]> : {WEIGHT}
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %c7 = arith.constant 7 : index
      {body}
    }}"""


LAYERS = f"""
%first = {dot("%h", "%u", (1, 0), (ROW, WEIGHT, ROW))}
%second = {dot("%first", "%v", (1, 0), (ROW, WEIGHT, ROW))}
%y = math.tanh %second : {ROW}"""


@pytest.mark.parametrize(
    "loop",
    [
        f"""%r = scf.for %i = %c2 to %c7 step %c2 iter_args(%sum = %x) -> {ROW} {{
          %n = arith.index_cast %i : index to i32
          %f = arith.sitofp %n : i32 to f32
          %s = tensor.splat %f : {ROW}
          %h = arith.divf %x, %s : {ROW} {LAYERS}
          %next = arith.addf %sum, %y : {ROW}
          scf.yield %next : {ROW}
        }}""",
        f"""%r, %last = scf.while (%old = %x, %i = %c2) : ({ROW}, index) -> ({ROW}, index) {{
          %goes = arith.cmpi slt, %i, %c7 : index
          scf.condition(%goes) %old, %i : {ROW}, index
        }} do {{
        ^bb0(%sum: {ROW}, %j: index):
          %n = arith.index_cast %j : index to i32
          %f = arith.sitofp %n : i32 to f32
          %s = tensor.splat %f : {ROW}
          %h = arith.divf %x, %s : {ROW} {LAYERS}
          %next = arith.addf %sum, %y : {ROW}
          %k = arith.addi %j, %c2 : index
          scf.yield %next, %k : {ROW}, index
        }}""",
    ],
    ids=["for", "while"],
)
def test_counters_with_a_start_and_a_step(loop):
    checked(text := on_two(f"{loop} return %r : {ROW}"))
    assert crossings(steps_of(after(text, PartitionPass())))["a", "b", (4, 6)] >= 3


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_loop_with_feedback_runs_in_order(schedule):
    loop = f"%r = scf.for %i = %c0 to %c7 step %c2 iter_args(%h = %x) -> {ROW} {{ {LAYERS}"
    text = on_two(f"{loop}\nscf.yield %y : {ROW} }} return %r : {ROW}")
    module = read_module(text)
    cause = r"runs in order: @a reads the carried value %h at line 12, .* on @b at line 14"
    with pytest.warns(MeshWarning, match=cause) as warned:
        PartitionPass(schedule=schedule, memory_limit=700).apply(make_context(), module)
    assert sum("in order" in str(each.message) for each in warned) == 1
    check(read_module(text), module, "main")


def test_a_cheap_branch_leaves_the_weights_where_they_are():
    types = f"{WEIGHT}, {WEIGHT}"
    text = on_two(
        f"""%r:2 = scf.if %flag -> ({types}) {{
          %0 = math.cos %u : {WEIGHT}
          %1 = math.sin %v : {WEIGHT}
          scf.yield %0, %1 : {types}
        }} else {{ scf.yield %u, %v : {types} }}
        return %r#0, %r#1 : {types}""",
        types,
    )
    checked(text)
    assert not crossings(steps_of(after(text, PartitionPass())))


def test_a_branch_with_matmuls_runs_on_one_mesh():
    branch = f"""%h = math.cos %x : {ROW}
      %r = scf.if %flag -> {ROW} {{ {LAYERS} scf.yield %y : {ROW} }} else {{ scf.yield %x : {ROW} }}"""
    module = read_module(text := on_two(f"{branch} return %r : {ROW}"))
    with pytest.warns(MeshWarning, match="scf.if reads the weights of @a, @b on one mesh"):
        PartitionPass().apply(make_context(), module)
    check(read_module(text), module, "main")


GRADIENTS = f"""
%h = math.cos %x : {ROW} {LAYERS}
%back = {dot("%y", "%v", (1, 1), (ROW, WEIGHT, ROW))}
%gv = {dot("%first", "%y", (0, 0), (ROW, ROW, WEIGHT))}
%gu = {dot("%h", "%back", (0, 0), (ROW, ROW, WEIGHT))}"""
BOTH = f"{WEIGHT}, {WEIGHT}"
UPDATES = f"""
%new_u = arith.subf %u, %r#0 : {WEIGHT}
%new_v = arith.subf %v, %r#1 : {WEIGHT}
return %new_u, %new_v : {BOTH}"""


def waves(first, second):
    return f"""%0 = math.cos {first} : {WEIGHT}
    %1 = math.sin {second} : {WEIGHT}
    scf.yield %0, %1 : {BOTH}"""


def unless_flag(body):
    return f"scf.if %flag -> ({BOTH}) {{ {body} }} else {{ scf.yield %gu, %gv : {BOTH} }}"


def repeated(bound):
    carried = f"iter_args(%s = %gu, %t = %gv) -> ({BOTH})"
    return f"scf.for %i = %c0 to {bound} step %c2 {carried} {{ {waves('%s', '%t')} }}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [
        unless_flag(waves("%gu", "%gv")),
        unless_flag(f"%n:2 = {unless_flag(waves('%gu', '%gv'))} scf.yield %n#0, %n#1 : {BOTH}"),
        repeated("%c7"),
    ],
    ids=["branch", "nested", "loop"],
)
def test_control_flow_leaves_the_gradients_where_they_are(op):
    checked(text := on_two(f"{GRADIENTS}\n%r:2 = {op} {UPDATES}", BOTH))
    found = crossings(steps_of(after(text, PartitionPass())))
    assert found == {("a", "b", (4, 6)): 1, ("b", "a", (4, 6)): 1}


def test_a_branch_over_the_gradients_of_one_stage_stays_whole():
    branch = unless_flag(waves("%gu", "%gv")).replace("%gu", "%other")
    body = f"{GRADIENTS}\n%other = math.tanh %gv : {WEIGHT}\n%r:2 = {branch}"
    checked(text := on_two(f"{body} return %r#0, %r#1 : {BOTH}", BOTH))
    (kept,) = (op for op in after(text, PartitionPass()).walk() if op.name == "scf.if")
    assert "math.sin" in {op.name for op in kept.walk()}


def test_a_loop_that_draws_the_gradients_together_says_so():
    bound = "%n = arith.select %flag, %c2, %c7 : index"
    annotated = GRADIENTS.replace("%gv =", "%pv =").replace("%gu =", "%pu =") + (
        f"\n%gu = mesh.shard %pu to <@a, [[]]> : {WEIGHT}"
        f"\n%gv = mesh.shard %pv to <@b, [[]]> : {WEIGHT}"
    )
    text = on_two(f"{annotated}\n{bound}\n%r:2 = {repeated('%n')} {UPDATES}", BOTH)
    module = read_module(text)
    with pytest.warns(MeshWarning, match="scf.for reads the tensors of @a, @b on one mesh"):
        PartitionPass().apply(make_context(), module)
    check(read_module(text), module, "main")


def sum_of_two(element, second="%v", outer_trips=1):
    """Of `%x @ %u + %x @ second`, in 100 trips of an inner loop."""
    row = ROW.replace("f32", element)
    weight = WEIGHT.replace("f32", element)
    loops = f"""%zero = arith.constant dense<0.0> : {ROW}
    %c1 = arith.constant 1 : index
    %outer = arith.constant {outer_trips} : index
    %inner = arith.constant 100 : index
    %r = scf.for %i = %c0 to %outer step %c1 iter_args(%total = %zero) -> {ROW} {{
      %part = scf.for %j = %c0 to %inner step %c1 iter_args(%sum = %zero) -> {ROW} {{
        %trip = arith.addi %i, %j : index
        %always = arith.cmpi sge, %trip, %c0 : index
        %h = arith.select %always, %x, %zero : {ROW}
        %0 = {dot("%h", "%u", (1, 0), (row, weight, row))}
        %1 = {dot("%h", second, (1, 0), (row, weight, row))}
        %2 = {dot("%h", "%u", (1, 1), (row, weight, row))}
        %3 = arith.addf %0, %1 : {ROW}
        %4 = arith.addf %3, %2 : {ROW}
        %next = arith.addf %sum, %4 : {ROW}
        scf.yield %next : {ROW}
      }}
      %more = arith.addf %total, %part : {ROW}
      scf.yield %more : {ROW}
    }}
    return %r : {ROW}"""
    return on_two(loops).replace("f32", element)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("element", "large", "small"), [("f16", 500, 1), ("bf16", 64, 1), ("f8E5M2", 1024, 0)]
)
def test_narrow_terms_that_cancel_are_summed_wider(element, large, small):
    inputs = [np.eye(4, 6), np.full((6, 6), large), np.full((6, 6), small - 2 * large), True]
    module = after(sum_of_two(element, outer_trips=2), PartitionPass())
    (result,) = simulate(module, "main", inputs).results
    np.testing.assert_array_equal(result.astype("f"), np.full((4, 6), 200 * small))
    sent = (step.op for step in steps_of(module).steps if isinstance(step, Send))
    assert sum("f32" in str(op.result.type) for op in sent) == 2


def test_a_narrow_sum_on_one_stage_stays_as_it_is():
    assert "f32" not in print_module(after(sum_of_two("f16", "%u"), PartitionPass()))


@pytest.mark.parametrize("second", ["%u", "%v"])
def test_the_totals_of_nested_sums_cross_once(second):
    text = sum_of_two("f32", second, outer_trips=3).replace("constant 100", "constant 4")
    checked(text)
    assert crossings(steps_of(after(text, PartitionPass()))).total() == 2 * (second == "%v")


def test_reshards_after_a_transfer_wait_for_it():
    checked(f"""mesh.mesh @a(shape = 2)
    mesh.mesh @b(shape = 1) {{device_ids = array<i64: 2>}}
    func.func @main(%x: {ROW}, %y: {ROW}) -> ({ROW}, {ROW}) {{
      %own = mesh.shard %y to <@b, [[0]]> : {ROW}
      %far = mesh.shard %x to <@a, [[0]]> : {ROW}
      %made = math.cos %far : {ROW}
      %sent = mesh.shard %made to <@b, [[], [0]]> annotate_for_users : {ROW}
      return %own, %sent : {ROW}, {ROW}
    }}""")


def test_nothing_needs_to_cross():
    checked(on_two(f"return %v, %x, %flag : {WEIGHT}, {ROW}, i1", f"{WEIGHT}, {ROW}, i1"))


def test_a_stage_whose_only_annotation_is_dead():
    checked(f"""{TWO}
    func.func @main(%unused: {ROW}, %x: {ROW}) -> {ROW} {{
      %0 = mesh.shard %x to <@b, [[0]]> : {ROW}
      %1 = mesh.shard %0 to <@a, [[0]]> annotate_for_users : {ROW}
      return %0 : {ROW}
    }}""")


def test_a_manual_region_on_a_stage():
    manual, tile = "{mesh.manual = array<i16: 0>}", "tensor<2x6xf32>"
    checked(
        on_two(f"""
        %own = {dot("%v", "%v", (1, 0), (WEIGHT, WEIGHT, WEIGHT))}
        %h = {dot("%x", "%u", (1, 0), (ROW, WEIGHT, ROW))}
        %w = mesh.to_local %own <@b, [[]]> {manual} : {WEIGHT} -> {WEIGHT}
        %t = mesh.to_local %h <@b, [[0]]> {manual} : {ROW} -> {tile}
        %y = stablehlo.dot_general %t, %w, contracting_dims = [1] x [0] {manual}
          : ({tile}, {WEIGHT}) -> {tile}
        %r = mesh.to_global %y <@b, [[0]]> : {tile} -> {ROW}
        return %r : {ROW}""")
    )


def test_a_manual_region_cannot_wait_for_another_stage_halfway():
    manual, tile = "{mesh.manual = array<i16: 0>}", "tensor<2x6xf32>"
    text = on_two(f"""
        %own = {dot("%x", "%u", (1, 0), (ROW, WEIGHT, ROW))}
        %t = mesh.to_local %own <@a, [[0]]> {manual} : {ROW} -> {tile}
        %h = {dot("%own", "%v", (1, 0), (ROW, WEIGHT, ROW))}
        %s = mesh.to_local %h <@a, [[0]]> {manual} : {ROW} -> {tile}
        %y = arith.addf %t, %s {manual} : {tile}
        %r = mesh.to_global %y <@a, [[0]]> : {tile} -> {ROW}
        return %r : {ROW}""")
    with pytest.raises(MeshError, match=r":16:9: .*a manual region must lie within one task"):
        after(text, PartitionPass())


@pytest.mark.parametrize("end", ["argument", "result"])
def test_halos_in_the_signature_are_refused(end):
    halos = {end: "halo_sizes = [1, 1]"}
    text = f"""{TWO.replace("mesh.mesh", "shard.grid")}
    func.func @main(%x: {ROW}) -> {ROW} {{
      %s = shard.sharding @a split_axes = [[0]] {halos.get("argument", "")} : !shard.sharding
      %t = shard.sharding @b split_axes = [[0]] {halos.get("result", "")} : !shard.sharding
      %0 = shard.shard %x to %s : {ROW}
      %1 = shard.shard %0 to %t annotate_for_users : {ROW}
      return %1 : {ROW}
    }}"""
    with pytest.raises(MeshError, match=r":4:5: .*cannot have halos in its signature"):
        after(text, PartitionPass())


def test_options_that_do_not_fit():
    with pytest.raises(
        ValueError, match="schedule must be 1f1b, gpipe, interleaved or none, got 'zigzag'"
    ):
        PartitionPass(schedule="zigzag")
    with pytest.raises(MeshError, match="that is not portable"):
        after(training(2, 2), PartitionPass(portable=True))


def test_the_cut_finds_the_narrowest_place():
    chain = [Net((i, i + 1), weight) for i, weight in enumerate([9, 8, 2, 9, 9, 3, 9])]
    pinned = [0, None, None, None, 1, None, None, 2]
    assert cheapest_labels(pinned, chain) == [0, 0, 0, 1, 1, 1, 2, 2]
    # A value that two ops read is sent once, so that costs less than both of their results.
    fork = [Net((0, 1, 2), 5), Net((1, 3), 3), Net((2, 3), 3)]
    assert cheapest_labels([0, None, None, 1], fork) == [0, 1, 1, 1]


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_random_programs(seed):
    check_staged_program(random.Random(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_small_random_programs(seed):
    check_small_staged_program(seed)


@pytest.mark.slow
def test_more_small_random_programs():
    for seed in range(25, 200):
        check_small_staged_program(seed)
