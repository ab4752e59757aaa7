"""`schedule=interleaved`: its order, its idle share, its values and its memory."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, checked
from staged_programs import training

from mesh_dialect import MeshError, PartitionPass, print_module
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.passes.pipeline.tables import Unit, table_for


def units_of(stages, runs, has_backward=True):
    """As a training step has them: the last run's two passes are one task. With their times."""
    length = stages * runs
    layers = [*range(length), *reversed(range(length - 1) if has_backward else ())]
    units = [Unit(layer % stages, {n - 1, layer} - {-1, n}) for n, layer in enumerate(layers)]
    seconds = [1 if n < length else 2 for n in range(len(units))]
    seconds[length - 1] += 2 * has_backward
    return units, seconds


def step_seconds(units, seconds, microbatches):
    """It fails if a task comes before one that it reads."""
    table = table_for("interleaved", units, microbatches)
    last = max(table.round_of(task, microbatches - 1) for task in table.starts)
    free = dict.fromkeys((unit.stage for unit in units), 0)
    done = {}
    for number in range(last + 1):
        for task, batch in table.round(number):
            stage, sources = units[task]
            start = max([free[stage], *(done[source, batch] for source in sources)])
            free[stage] = done[task, batch] = start + seconds[task]
    assert len(done) == len(units) * microbatches
    return max(free.values())


@given(st.integers(2, 5), st.integers(1, 4), st.integers(0, 14), st.booleans())
@settings(max_examples=60)
def test_the_idle_share_is_the_textbooks(p, v, more, has_backward):
    m = p + more
    units, seconds = units_of(p, v, has_backward)
    busy = sum(seconds) / p * m
    assert 1 - busy / step_seconds(units, seconds, m) == pytest.approx((p - 1) / (v * m + p - 1))


@given(st.data(), st.integers(2, 4), st.integers(2, 3), st.integers(1, 11))
@settings(max_examples=40)
def test_any_tasks_run_after_those_that_they_read(data, p, v, m):
    units, _ = units_of(p, v)
    for _ in range(data.draw(st.integers(0, 4))):
        sources = data.draw(st.sets(st.integers(0, len(units) - 1), max_size=2))
        units.append(Unit(data.draw(st.integers(0, p)), sources))
    assert step_seconds(units, [1] * len(units), m) >= m


@pytest.mark.parametrize(
    "p, v, m",
    [
        (2, 2, 9),
        *(pytest.param(*own, marks=pytest.mark.slow) for own in [(3, 2, 2), (3, 2, 16), (2, 3, 3)]),
    ],
)
def test_the_values_stay(p, v, m):
    checked(training(p, m, runs=v, tied=m % 2 == 0), schedule="interleaved")


def test_the_report_shows_the_textbooks_idle_share():
    p, v, m = 2, 2, 1001
    text = training(p, m, runs=v)
    # Nothing reads the gradient of the first layer's input, so its stage would do less.
    text = re.sub(r"(%g0 = .*%e0.*)\n(%d0 = .*)", r"\2\n\1", text).replace("%h0, %e0", "%h0, %d0")
    module = after(text, PartitionPass(schedule="interleaved"))
    shares = [stage.idle_share for stage in summarize(module, "main").stages]
    assert shares == pytest.approx([(p - 1) / (v * m + p - 1)] * p)
    assert print_module(module).count("func.call") < 100


def test_a_function_may_name_its_schedule():
    text = training(2, 4, runs=2)
    header, _, body = text.partition(") {\n%xs")

    def printed(name, **options):
        own = f'{header}) attributes {{mesh.schedule = "{name}"}} {{\n%xs{body}'
        return print_module(after(own, PartitionPass(**options)))

    assert printed("interleaved") == printed("gpipe", schedule="interleaved") != printed("1f1b")
    with pytest.raises(MeshError, match=r'`mesh.schedule` must be 1f1b, .*, got "zigzag"'):
        printed("zigzag")
