"""Step time, memory and bytes of drivers, against the textbook, a full run and the simulator."""

import math
import random
import warnings
from dataclasses import replace
from functools import cache

import pytest
from drivers import TWO_STAGES, two_stages_case

from mesh_dialect import Machine, MeshError, MeshWarning, PartitionPass, read_module, simulate
from mesh_dialect.analysis import schedule
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.pipeline import Pipeline
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.dialects.context import make_context
from mesh_dialect.machine.network import Level

T, SIZE = "tensor<100x100xf32>", 40_000
# A dot takes 1 s, and all else next to nothing.
FAST_LINKS = Machine("round", 10**9, 1e18, (("f32", 2e6),), 1e18, (Level(1e18, 0),), overlap=1)
# A tensor takes 0.5 s within a pair of devices, and 2 s between pairs.
SLOW_LINKS = replace(FAST_LINKS, links=(Level(2 * SIZE, 0, 2), Level(SIZE / 2, 0)))


def dot(result, left, right):
    return f"{result} = stablehlo.dot_general {left}, {right}, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}\n"


def meshes(ids):
    return "".join(
        f"mesh.mesh @s{n}(shape = {len(own)}) {{device_ids = array<i64: {str(own)[1:-1]}>}}\n"
        for n, own in enumerate(ids)
    )


def loop(trips, carried, body, yielded, name=""):
    firsts = ", ".join(f"{own} = {first}" for own, first in carried.items())
    types = ", ".join([T] * len(carried))
    return f"""%c0{name} = arith.constant 0 : index
    %c1{name} = arith.constant 1 : index
    %trips{name} = arith.constant {trips} : index
    %r{name}:{len(carried)} = scf.for %i{name} = %c0{name} to %trips{name} step %c1{name}
        iter_args({firsts}) -> ({types}) {{
      {body} scf.yield {", ".join(yielded)} : {types}
    }}\n"""


@cache
def training(stages, microbatches, order="1f1b", limit=None):
    """Each stage has one dot forward and two backward."""
    batch, numbers = f"tensor<{microbatches}x100x100xf32>", range(stages)
    body = f"%h0 = tensor.extract_slice %xs[%i, 0, 0] [1, 100, 100] [1, 1, 1] : {batch} to {T}\n"
    for n in numbers:
        body += dot(f"%h{n + 1}", f"%h{n}", f"%w{n}")
    body += f"%d{stages} = math.tanh %h{stages} : {T}\n"
    for n in reversed(numbers):
        body += f"%e{n} = mesh.shard %d{n + 1} to <@s{n}, [[]]> annotate_for_users : {T}\n"
        body += dot(f"%d{n}", f"%e{n}", f"%w{n}") + dot(f"%g{n}", f"%h{n}", f"%e{n}")
        body += f"%t{n} = arith.addf %sum{n}, %g{n} : {T}\n"
    body += f"%t{stages} = arith.addf %sum{stages}, %d0 : {T}\n"
    sums = range(stages + 1)
    types = ", ".join([T] * len(sums))
    module = read_module(
        meshes([[n] for n in numbers])
        + f"func.func @main(%x: {batch}, {', '.join(f'%a{n}: {T}' for n in numbers)}) -> ({types}) {{\n"
        + f"%xs = mesh.shard %x to <@s0, [[]]> : {batch}\n%zero = arith.constant dense<0.0> : {T}\n"
        + "".join(f"%w{n} = mesh.shard %a{n} to <@s{n}, [[]]> : {T}\n" for n in numbers)
        + loop(microbatches, {f"%sum{n}": "%zero" for n in sums}, body, [f"%t{n}" for n in sums])
        + f"return {', '.join(f'%r#{n}' for n in sums)} : {types} }}"
    )
    PartitionPass(schedule=order, memory_limit=limit).apply(make_context(), module)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("order", ["1f1b", "gpipe"])
@pytest.mark.parametrize("p, m", [(2, 1), (2, 8), (4, 3), (4, 8), (3, 1000)])
def test_equal_stages_are_idle_as_the_textbook_says(p, m, order):
    timed, untimed = (summarize(training(p, m, order), "main", each) for each in (FAST_LINKS, None))
    assert timed.step_seconds == pytest.approx(3 * (m + p - 1))
    assert timed.compute_seconds == pytest.approx(3 * m)
    assert timed.step.idle_seconds == pytest.approx(3 * (p - 1))
    for summary in (timed, untimed):
        shares = [stage.idle_share for stage in summary.stages]
        assert shares == pytest.approx([(p - 1) / (m + p - 1)] * p)


def activations(*arguments):
    return [s.activation_bytes // SIZE for s in summarize(training(*arguments), "main").stages]


@pytest.mark.slow
def test_1f1b_holds_as_many_activations_for_any_number_of_microbatches():
    def beyond_arguments(m):
        stages = summarize(training(4, m), "main").stages
        return [stage.summary.peak_bytes - stage.argument_bytes for stage in stages]

    assert activations(4, 8) == activations(4, 40) == activations(4, 10**6)
    assert beyond_arguments(8) == beyond_arguments(40) == beyond_arguments(10**6)
    # Stage s keeps 4 - s inputs, and has room for the input and the gradient that come next.
    assert all(4 - s <= held <= 6 - s for s, held in enumerate(activations(4, 8)) if s)


def test_gpipe_holds_the_activations_of_all_microbatches():
    few, many = activations(4, 8, "gpipe"), activations(4, 40, "gpipe")
    assert all(more - less >= 32 for less, more in zip(few[1:], many[1:], strict=True))


def test_the_steps_of_an_estimate_do_not_grow_with_the_microbatches():
    few, many = (Pipeline(find_function(training(4, m), "main")) for m in (100, 10**6))
    assert len(few.schedule.steps) == len(many.schedule.steps)
    assert max(many.stages[1].tasks.values()) == 10**6


@pytest.mark.slow
def test_the_memory_limit_is_held_against_the_fullest_stage():
    summary = summarize(training(4, 8), "main")
    peak = max(stage.summary.peak_bytes for stage in summary.stages)
    assert summary.peak_bytes == peak_bytes(find_function(training(4, 8), "main")) == peak
    with warnings.catch_warnings(action="error"):
        training(4, 8, "1f1b", peak)
    with pytest.warns(MeshWarning, match=f"@main needs {peak} bytes per device"):
        training(4, 8, "1f1b", peak - 1)


def task(name, mesh, dots):
    body = "".join(dot(f"%v{n + 1}", f"%v{n}", "%w") for n in range(dots))
    return f"""func.func private @{name}(%v0: {T}, %w: {T}) -> {T} attributes {{mesh.task = @s{mesh}}} {{
    {body} return %v{dots} : {T} }}\n"""


def call(result, name, *operands):
    return f"{result} = func.call @{name}({', '.join(operands)}) : ({T}, {T}) -> {T}\n"


def send(result, value, here, there):
    ends = f"from <@s{here}, [[]]> to <@s{there}, [[]]>"
    return f"{result} = mesh.transfer {value} shape = [100, 100] {ends} : {T} -> {T}\n"


def driver(ids, tasks, body, result, mesh, donated=""):
    """It has an argument %w on each mesh."""
    numbers = range(len(ids))
    places = ", ".join(f'"100x100 <@s{n}, [[]]>"' for n in numbers)
    return read_module(f"""{meshes(ids)} {tasks}
    func.func @main({", ".join(f"%w{n}: {T} {donated}" for n in numbers)}) -> {T} attributes {{
      mesh.interface = {{version = 1, meshes = [{", ".join(f"@s{n}" for n in numbers)}],
      arguments = [{places}], results = ["100x100 <@s{mesh}, [[]]>"]}}}} {{
      {body} return {result} : {T} }}""")


def handed_over(ids, **options):
    body = call("%a", "f", "%w0", "%w0") + send("%b", "%a", 0, 1) + call("%c", "g", "%b", "%w1")
    return driver(ids, task("f", 0, 1) + task("g", 1, 3), body, "%c", 1, **options)


@pytest.mark.parametrize(
    "ids, crossing, relay",
    [([[0], [1]], 0.5, 0), ([[1], [2]], 2, 0), ([[0, 1], [2, 3]], 1, 0.25), ([[0], [2, 4]], 2, 1)],
)
def test_a_transfer_takes_the_links_between_its_own_devices(ids, crossing, relay):
    step = estimate_step(find_function(handed_over(ids), "main"), SLOW_LINKS)
    parts = step.compute_seconds, step.exposed_seconds, step.idle_seconds
    assert parts == pytest.approx((3, relay, 1 + crossing))
    assert step.seconds == pytest.approx(sum(parts))


@pytest.mark.parametrize("second, seconds, flops", [([2, 3], 3, 3), ([1, 2], 4, 4)])
def test_meshes_that_share_a_device_take_turns(second, seconds, flops):
    body = call("%a", "f", "%w0", "%w0") + call("%b", "g", "%w1", "%w1")
    module = driver([[0, 1], second], task("f", 0, 1) + task("g", 1, 3), body, "%b", 1)
    summary = summarize(module, "main", FAST_LINKS)
    assert (summary.step_seconds, summary.dot_flops) == pytest.approx((seconds, flops * 2e6))


@pytest.mark.parametrize("donated, first", [("", 3), ("{jax.buffer_donor = true}", 2)])
def test_an_argument_stays_unless_it_is_donated(donated, first):
    body = call("%a", "f", "%w0", "%w0") + call("%b", "f", "%a", "%a")
    summary = summarize(driver([[0]], task("f", 0, 1), body, "%b", 0, donated), "main")
    assert summary.peak_bytes == first * SIZE


def random_loop(pick, nest):
    """Tasks of any length on any meshes, which read values from up to three trips before.

    `nest` has the trips of each loop, from the innermost. Outer ones may swap what they carry.
    """
    ids = [pick.sample(range(5), pick.randint(1, 2)) for _ in range(3)]
    queues = {f"%q{n}_{age}": f"%w{n}" for n in range(3) for age in range(pick.randint(1, 3))}
    values = [[name for name in queues if name[2] == str(n)] for n in range(3)]
    tasks = body = ""
    for number in range(pick.randint(3, 9)):
        here, there = pick.randrange(3), number % 3
        tasks += task(f"t{number}", here, pick.randint(1, 4))
        body += call(f"%a{number}", f"t{number}", *pick.choices(values[here], k=2))
        body += send(f"%b{number}", f"%a{number}", here, there)
        values[there].append(f"%b{number}")
    yielded = [
        values[int(name[2])][-1] if name[4] == "0" else f"{name[:4]}{int(name[4]) - 1}"
        for name in queues
    ]
    for n, own in enumerate(values):
        tasks += task(f"last{n}", n, 1)
        for value in own:
            if value not in yielded:
                body += call(f"{value}_read", f"last{n}", value, value)
    carried = list(queues)
    for depth, trips in enumerate(nest):
        outer = [f"{name}_{depth}" for name in queues] if nest[depth + 1 :] else queues.values()
        body = loop(trips, dict(zip(carried, outer, strict=True)), body, yielded, f"_{depth}_")
        carried, yielded = outer, [f"%r_{depth}_#{n}" for n in range(len(queues))]
        if "%q0_1" in queues and nest[depth + 1 :] and pick.random() < 0.5:
            yielded[:2] = outer[1], outer[0]
            body += call(f"%kept{depth}", "last0", f"%r_{depth}_#0", f"%r_{depth}_#1")
    return driver(ids, tasks, body, yielded[0], 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(14))
def test_a_folded_loop_has_the_figures_of_all_its_trips(seed, monkeypatch):
    nest = [(80,), (91,), (12, 9), (1, 23), (2, 7, 8), (13, 11), (9, 1, 10)][seed % 7]
    module, machine = random_loop(random.Random(seed), nest), replace(SLOW_LINKS, overlap=0.7)
    monkeypatch.setattr(schedule, "_MOST_UNFOLDED_STEPS", 0)

    def figures():
        summary = summarize(module, "main", machine)
        return [
            figure
            for own in summary.stages
            for figure in (
                *own.summary.figures().values(),
                *(own.activation_bytes, own.duration, own.idle_share, own.summary.seconds),
            )
        ]

    assert Pipeline(find_function(module, "main")).schedule.folds
    folded = figures()
    monkeypatch.setattr(schedule, "_FEWEST_FOLDED_TRIPS", 10**9)
    monkeypatch.setattr(schedule, "_MOST_UNFOLDED_STEPS", 10**9)
    assert folded == pytest.approx(figures())


def passing_back_and_forth(*nest):
    body = call("%a", "f", "%x0", "%w0") + send("%b", "%a", 0, 1)
    body += call("%c", "g", "%b", "%w1") + send("%d", "%c", 1, 0)
    yielded = "%d"
    for depth, trips in enumerate(nest):
        first = f"%x{depth + 1}" if nest[depth + 1 :] else "%w0"
        body = loop(trips, {f"%x{depth}": first}, body, [yielded], f"_{depth}_")
        yielded = f"%r_{depth}_#0"
    return driver([[0], [1]], task("f", 0, 1) + task("g", 1, 2), body, yielded, 0)


@pytest.mark.parametrize("nest", [(32, 1000), (1000, 10**6), (40, 50, 60)])
def test_nested_loops_are_folded(nest):
    module = passing_back_and_forth(*nest)
    assert len(Pipeline(find_function(module, "main")).schedule.steps) < 8000
    assert summarize(module, "main", FAST_LINKS).step_seconds == pytest.approx(3 * math.prod(nest))


@pytest.mark.parametrize("nest", [(10**7,), (10**5, 10**3), (2,) * 22, (2**62,)])
def test_too_many_trips_are_refused_before_the_first(nest, monkeypatch):
    monkeypatch.setattr(schedule, "Call", None)
    with pytest.raises(MeshError, match="MAX_OPS_THROUGH_CALLS"):
        schedule.unroll(find_function(passing_back_and_forth(*nest), "main"))


def test_bytes_and_collectives_are_the_simulators():
    module = read_module(TWO_STAGES.read_text())
    run, summary = simulate(module, "main", two_stages_case()[0]), summarize(module, "main")
    assert (summary.bytes_sent, summary.collectives) == (run.bytes_sent, run.collectives)
    for own in summary.stages:
        assert own.summary.bytes_sent == max(map(run.bytes_by_device.get, own.stage.devices))
