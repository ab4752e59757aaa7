"""Functions on several sub-meshes: where their ops go, and how their loops are scheduled."""

import random
from collections import Counter
from fractions import Fraction
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, checked, collectives_in, staged
from staged_programs import check_staged_program, dot

from mesh_dialect import MeshError, MeshWarning, PartitionPass, check, print_module, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.schedule import Call, Send, access_of, unroll
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.pipeline import alike
from mesh_dialect.passes.pipeline.cut import Net, cheapest_labels
from mesh_dialect.passes.pipeline.in_flight import InFlight

SCHEDULES = "1f1b", "gpipe"
ROW, WEIGHT = "tensor<4x6xf32>", "tensor<6x6xf32>"
TWO = "mesh.mesh @a(shape = 2)\nmesh.mesh @b(shape = 2) {device_ids = array<i64: 2, 3>}\n"


def training(stages, trips, devices=1, tied=False, split="[[], [0]]"):
    """Sums of gradients, with a layer on each stage. `tied` applies the first weight again."""
    batch, homes = f"tensor<{trips}x4x6xf32>", list(range(stages))
    uses, types = homes + [0] * tied, ", ".join([WEIGHT] * stages)
    lines = [
        f"mesh.mesh @m{s}(shape = {devices}) "
        f"{{device_ids = array<i64: {str([*range(s * devices, (s + 1) * devices)])[1:-1]}>}}"
        for s in homes
    ]
    lines += [
        f"func.func @main(%batch: {batch}, {', '.join(f'%p{s}: {WEIGHT}' for s in homes)})"
        f" -> ({types}) {{",
        f"%xs = mesh.shard %batch to <@m0, {split}> : {batch}",
        *(f"%w{s} = mesh.shard %p{s} to <@m{s}, [[]]> : {WEIGHT}" for s in homes),
        f"%zero = arith.constant dense<0.0> : {WEIGHT}",
        *(
            f"%c{name} = arith.constant {n} : index"
            for name, n in (("0", 0), ("1", 1), ("m", trips))
        ),
        f"%r:{stages} = scf.for %i = %c0 to %cm step %c1 "
        f"iter_args({', '.join(f'%s{s} = %zero' for s in homes)}) -> ({types}) {{",
        f"%h0 = tensor.extract_slice %xs[%i, 0, 0] [1, 4, 6] [1, 1, 1] : {batch} to {ROW}",
    ]
    for n, s in enumerate(uses):
        lines.append(f"%z{n} = {dot(f'%h{n}', f'%w{s}', (1, 0), (ROW, WEIGHT, ROW))}")
        lines.append(f"%h{n + 1} = math.tanh %z{n} : {ROW}")
    d, sums = f"%h{len(uses)}", [f"%s{s}" for s in homes]
    for n, s in reversed(list(enumerate(uses))):
        lines.append(f"%e{n} = arith.mulf {d}, %z{n} : {ROW}")
        lines.append(f"%g{n} = {dot(f'%h{n}', f'%e{n}', (0, 0), (ROW, ROW, WEIGHT))}")
        lines.append(f"%d{n} = {dot(f'%e{n}', f'%w{s}', (1, 1), (ROW, WEIGHT, ROW))}")
        lines.append(f"%t{n} = arith.addf {sums[s]}, %g{n} : {WEIGHT}")
        d, sums[s] = f"%d{n}", f"%t{n}"
    lines.append(f"scf.yield {', '.join(sums)} : {types}\n}}")
    return "\n".join([*lines, f"return {', '.join(f'%r#{s}' for s in homes)} : {types}\n}}"])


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


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("stages", "trips"), [(2, 1), (2, 8), (4, 2), (4, 3), (4, 4), (4, 9)])
def test_values_and_idle_share(stages, trips, schedule):
    module = pipelined(stages, trips, schedule=schedule)
    check(read_module(training(stages, trips)), module, "main")
    assert idle_share(steps_of(module)) == Fraction(stages - 1, trips + stages - 1)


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


def test_like_stages_are_solved_once(monkeypatch):
    solved, solve = [], alike.solve
    monkeypatch.setattr(alike, "solve", lambda problem: solved.append(problem) or solve(problem))
    checked(training(7, 3, 2))
    assert len(solved) == 3


def test_the_stages_one_by_one():
    text = training(3, 4, 2, tied=True)
    module = staged(text)
    check(read_module(text), module, "main")
    assert crossings(steps_of(module)) == crossings(steps_of(after(text, PartitionPass())))
    assert print_module(after(print_module(module), PartitionPass())) == print_module(module)


def test_a_memory_limit_counts_the_microbatches_in_flight():
    text = training(2, 40, 2, split="[[]]")

    def held(**options):
        module = after(text, PartitionPass(schedule="gpipe", **options), tolerated="memory limit")
        check(read_module(text), module, "main")
        return most_bytes_held(steps_of(module), "m1")

    assert held(memory_limit=6000) <= 6000 < held()


def test_under_1f1b_a_memory_limit_counts_all_stages_that_follow(monkeypatch):
    counted, extra_bytes = [], InFlight.extra_bytes
    monkeypatch.setattr(
        InFlight, "extra_bytes", lambda *given: counted.append(extra_bytes(*given)) or counted[-1]
    )
    after(training(3, 9), PartitionPass())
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
    with pytest.raises(ValueError, match="schedule must be 1f1b, gpipe or none, got 'zigzag'"):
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


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_random_programs(seed):
    check_staged_program(random.Random(seed))
