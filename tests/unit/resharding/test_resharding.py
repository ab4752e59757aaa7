"""The planner: its plans give the right values, and none is cheaper."""

import heapq
import json
import math
import random
from fractions import Fraction
from itertools import count, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, checked, collectives_in, resharding
from random_programs import random_sharding
from support import shared

from mesh_dialect import Axis, Mesh, Sharding, SpmdizationPass, plan_resharding
from mesh_dialect.resharding import layout_search, planner
from mesh_dialect.sharding.tiles import local_shape

FLOAT_KINDS = ["sum", "max", "min", "product", "average"]
INTEGER_KINDS = ["sum", "max", "min", "product", "bitwise_and", "bitwise_or", "bitwise_xor"]
ELEMENTS = {
    "f64": 8,
    "f32": 4,
    "bf16": 2,
    "f16": 2,
    "i64": 8,
    "i8": 1,
    "ui16": 2,
    "i1": 1,
    "index": 8,
}

meshes = st.lists(st.sampled_from([1, 2, 2, 3, 4, 6]), min_size=1, max_size=3).filter(
    lambda sizes: math.prod(sizes) <= 36
)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 5, 6, 7, 8, 10, 12, 12, 24]), max_size=3)


def tile_bytes(mesh, sharding, shape):
    return 4 * math.prod(local_shape(mesh, sharding, tuple(shape)))


@pytest.mark.slow
@settings(max_examples=300)
@given(meshes, shapes, st.sampled_from(list(ELEMENTS)), st.booleans(), st.integers(0, 2**32))
def test_any_pair_keeps_the_values_and_costs_what_was_planned(mesh, shape, element, portable, seed):
    rng, kinds = random.Random(seed), FLOAT_KINDS if "f" in element else INTEGER_KINDS
    source, target = (random_sharding(rng, mesh, len(shape), kinds) for _ in range(2))
    text = resharding(mesh, source, target, shape, element)
    run = checked(text, portable=portable)
    plan = plan_resharding(Mesh(mesh), source, target, shape, ELEMENTS[element], portable=portable)
    assert run.bytes_sent <= plan.bytes_sent
    if portable:
        assert "collective_permute" not in collectives_in(
            after(text, SpmdizationPass(portable=True))
        )


@pytest.mark.slow
@given(st.sampled_from([(2,), (3,), (2, 2), (2, 3)]), st.integers(1, 3), st.integers(0, 2**32))
def test_dynamic_sizes_and_meshes(mesh, rank, seed):
    rng = random.Random(seed)
    source, target = (random_sharding(rng, mesh, rank, ["sum", "max", "average"]) for _ in range(2))
    shape, written = (
        [rng.choice([size, "?"]) for size in sizes]
        for sizes in (rng.choices([12, 12, 0], k=rank), mesh)
    )
    checked(resharding(written, source, target, shape), mesh_shape=mesh if "?" in written else None)


@pytest.mark.slow
@given(st.integers(0, 2**32))
def test_unsplit_factors(seed):
    rng = random.Random(seed)
    digits = [Axis(0), Axis(1), Axis.unsplit(2), Axis.unsplit(3)]
    source, target = (Sharding([rng.sample(digits, rng.randint(1, 4))]) for _ in range(2))
    checked(resharding((2, 3), source, target, (36, 5)))


def cheapest_by_brute_force(mesh, source, target, shape):
    """Dijkstra over every layout of whole axes, with the basic collectives. Sizes divide evenly."""
    rank = len(shape)

    def size(axes):
        return math.prod(mesh[axis] for axis in axes)

    def orders(axes):
        return (order for n in range(1, len(axes) + 1) for order in permutations(axes, n))

    def changed(split, d, axes):
        return (*split[:d], axes, *split[d + 1 :])

    layouts = {
        (
            tuple(tuple(a for a in order if roles[a] == d) for d in range(rank)),
            frozenset(a for a in order if roles[a] == rank),
        )
        for roles in product(range(rank + 2), repeat=len(mesh))
        for order in permutations(range(len(mesh)))
    }

    def edges(split, partial):
        tile = Fraction(4 * math.prod(shape), size(sum(split, ())))
        idle = set(range(len(mesh))) - partial - set(sum(split, ()))
        for d in range(rank):
            for axes in orders(idle):
                yield 0, (changed(split, d, split[d] + axes), partial)
            for axes in orders(partial):
                yield (
                    tile - tile / size(axes),
                    (changed(split, d, split[d] + axes), partial - set(axes)),
                )
                yield 2 * (tile - tile / size(axes)), (split, partial - set(axes))
            for cut in range(len(split[d])):
                axes, rest = split[d][cut:], changed(split, d, split[d][:cut])
                yield (size(axes) - 1) * tile, (rest, partial)
                for other in set(range(rank)) - {d}:
                    yield (
                        tile - tile / size(axes),
                        (changed(rest, other, rest[other] + axes), partial),
                    )
        for other in layouts:
            if [*map(size, other[0]), size(other[1])] == [*map(size, split), size(partial)]:
                yield tile, other

    def layout(sharding):
        split = tuple(tuple(a.number for a in sharding.split_of(d)) for d in range(rank))
        return split, frozenset(a.number for a in sharding.partial)

    order, done = count(), set()
    heap = [(0, next(order), layout(source))]
    while (entry := heapq.heappop(heap))[2] != layout(target):
        if entry[2] not in done:
            done.add(entry[2])
            for cost, neighbour in edges(*entry[2]):
                heapq.heappush(heap, (entry[0] + cost, next(order), neighbour))
    return entry[0]


@settings(max_examples=100)
@given(
    st.sampled_from([(2,), (3,), (2, 2), (2, 3), (3, 3), (2, 2, 3)]),
    st.integers(1, 2),
    st.integers(0, 2**32),
)
def test_brute_force_finds_nothing_cheaper(mesh, rank, seed):
    rng, shape = random.Random(seed), (36, 72)[:rank]
    source, target = random_sharding(rng, mesh, rank, ["sum"]), random_sharding(rng, mesh, rank, [])
    plan, best = (
        plan_resharding(Mesh(mesh), source, target, shape),
        cheapest_by_brute_force(mesh, source, target, shape),
    )
    # The one move that brute force lacks is an all_to_all that rearranges axes as it goes.
    rearranges = any(
        step.name == "all_to_all" and any(a != step.axes for _, a in step.cuts + step.joins)
        for step in plan.steps
    )
    assert plan.bytes_sent <= best if rearranges else plan.bytes_sent == best


@pytest.mark.slow
@given(
    st.sampled_from([(4,), (2, 4), (6, 2), (4, 4), (2, 3, 2), (8, 8, 6), (4, 4, 4, 8, 8)]),
    st.integers(1, 4),
    st.integers(0, 2**32),
)
def test_bounded_plans_stay_within_the_larger_tile(mesh, rank, seed):
    rng, mesh = random.Random(seed), Mesh(mesh)
    source, target = (random_sharding(rng, mesh.shape, rank, ["sum"]) for _ in range(2))
    if any(
        a.clashes_with(b) and 6 in mesh.shape and a.size and b.size and a != b
        for a in source.axes
        for b in target.axes
    ):
        target = Sharding()  # 6 cut as 2x3 and as 3x2 has no atoms in common.
    shape = [mesh.size] * rank
    plan = plan_resharding(mesh, source, target, shape, bound_memory=True)
    assert plan.peak_bytes == max(tile_bytes(mesh, end, shape) for end in (source, target))


@pytest.mark.slow
def test_shared_cases_cost_no_more_than_the_best_known():
    for case in json.loads(shared("resharding/cases.json").read_text()):
        ends = Sharding(**case["source"]), Sharding(**case["target"])
        sent = plan_resharding(Mesh(case["mesh"]), *ends, case["shape"]).bytes_sent
        assert case["lower_bound"] <= math.ceil(sent) and sent <= case["best_sub_axes"], case["id"]


@pytest.mark.parametrize("kind", sorted({*FLOAT_KINDS, *INTEGER_KINDS}))
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("[[]], partial = {}[0, 1]", "[[], [1, 0]]"),
        ("[[]], partial = {}[0, 1]", "[[0], [1]]"),
        ("[[1]], partial = {}[0]", "[[1, 0]]"),
        ("[[]], partial = {}[0, 1]", "[[], [1]], partial = {}[0]"),
    ],
)
def test_partial_to_split_is_one_reduce_scatter(source, target, kind):
    element = "f32" if kind in FLOAT_KINDS else "i32"
    text = resharding((2, 3), source.format(kind), target.format(kind), (6, 12), element)
    assert collectives_in(after(text, SpmdizationPass())) == {"reduce_scatter": 1}
    checked(text)


def test_a_search_that_is_cut_short_is_still_right(monkeypatch):
    run, were_cut_short = layout_search._Search.run, []

    def watched(self, budget):
        path = run(self, budget)
        were_cut_short.append(bool(self.heap) and self.tried >= budget > planner.ESTIMATE_BUDGET)
        return path

    monkeypatch.setattr(layout_search._Search, "run", watched)
    planner.plan.cache_clear()
    source = "[[0:(1)2], [0:(2)2], [3:(2)2]], partial = sum[1, 2, 4]"
    target = "[[], [3], [0, 4]], partial = sum[1, 2]"
    checked(resharding((4, 2, 2, 4, 2), source, target, (16, 8, 8), "i32"))
    assert any(were_cut_short)


def test_the_slow_axis_carries_the_smaller_tensor():
    for bandwidths, first in (((1e9, 1e11), 0), ((1e11, 1e9), 1)):
        plan = plan_resharding(
            Mesh((4, 4), bandwidths=bandwidths), Sharding([[0], [1]]), Sharding(), (64, 64)
        )
        assert [step.axes for step in plan.steps] == [(Axis(first),), (Axis(1 - first),)]
        assert plan.seconds == pytest.approx(3 * 1024 / 1e9 + 3 * 4096 / 1e11)


def test_a_tiny_tensor_takes_few_steps():
    mesh = Mesh((4, 4), bandwidths=(1e9, 1e9), latencies=(1e-5, 1e-5))
    small, large = (
        plan_resharding(mesh, Sharding([], [0]), Sharding(), (n, n)) for n in (16, 4096)
    )
    assert (small.collectives, large.collectives) == (1, 2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Sharding([[2]]), "names axis 2"),
        (Sharding([[0], [0]]), "axis 0 twice"),
        (Sharding([[], [], [0]]), "has rank 2"),
        (Sharding([], [0], "generic"), "names no operation"),
    ],
)
def test_a_bad_sharding_is_a_value_error(source, message):
    with pytest.raises(ValueError, match=message):
        plan_resharding(Mesh((2, 2)), source, Sharding(), (4, 4))
