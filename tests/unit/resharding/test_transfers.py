import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from drivers import AWKWARD_MOVES, counting, moves, moving
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_dialect import Machine, Mesh, MeshError, Sharding, simulate
from mesh_dialect.resharding import move
from mesh_dialect.resharding.boxes import boxes_between, count_boxes
from mesh_dialect.resharding.route import tiles_by_device
from mesh_dialect.resharding.transfer import plan_transfer
from mesh_dialect.sharding.tiles import tile_indices


def tiles(mesh, sharding, shape):
    """By device, the numbers of the elements that it holds."""
    numbers = counting(shape, int)
    return {
        device: numbers[np.ix_(*(np.array(i, int) for i in tile_indices(mesh, sharding, shape, p)))]
        for p, device in enumerate(mesh.devices)
    }


def inside(tile, corner, shape):
    return np.ravel(
        tile[tuple(slice(a, a + n) for a, n in zip(corner, shape, strict=True))]
    ).tolist()


def check_move(case, machine=None):
    shape, plan = case[-1], plan_transfer(*case, machine=machine)
    run = simulate(moving([case], machine=machine), "main", [counting(shape)])
    np.testing.assert_allclose(run.results[0], counting(shape), atol=1e-4 * math.prod(shape))
    assert run.bytes_by_device == plan.bytes_by_device
    assert run.bytes_sent == plan.bytes_sent
    return plan


@pytest.mark.slow
@given(moves())
@settings(max_examples=100)
def test_a_move_keeps_the_values_and_costs_its_price(case):
    check_move(case)


@pytest.mark.slow
@given(moves())
def test_so_it_does_on_a_machine(case):
    assert check_move(case, "h100-80gb").seconds >= 0


@pytest.mark.parametrize("case", AWKWARD_MOVES)
def test_awkward_moves(case):
    check_move(case)


@pytest.mark.slow
@given(moves())
@settings(max_examples=150)
def test_no_element_crosses_twice_and_none_goes_where_it_is(case):
    here, _, there, _, shape = case
    plan = plan_transfer(*case)
    held, wanted = tiles(here, plan.departure, shape), tiles(there, plan.arrival, shape)
    has = {device: set(np.ravel(tile).tolist()) for device, tile in held.items()}
    needs = {device: set(np.ravel(tile).tolist()) for device, tile in wanted.items()}
    crossings, receipts = Counter(), Counter()
    for box in (*plan.route.crossing, *plan.route.relay_boxes):
        elements = inside(wanted[box.receiver], box.target, box.shape)
        receipts.update((box.receiver, element) for element in elements)
        is_between_replicas = needs.get(box.sender) == needs[box.receiver]
        crossings.update(() if is_between_replicas else elements)
    missing = {(d, element) for d, own in needs.items() for element in own - has.get(d, set())}
    assert receipts == Counter(missing)
    at_home = {element for d, own in needs.items() for element in own & has.get(d, set())}
    assert crossings == Counter(set(range(1, math.prod(shape) + 1)) - at_home)


NODES = Mesh([8]), Mesh([8], range(8, 16))


def test_replicas_share_the_sending_and_the_relaying():
    plan = plan_transfer(NODES[0], Sharding(), NODES[1], Sharding(), (64, 10))
    assert plan.bytes_by_device == {d: 320 if d < 8 else 7 * 320 for d in range(16)}


def test_a_holder_among_the_replicas_sends_each_element_once_too():
    plan = plan_transfer(Mesh([1]), Sharding(), Mesh([5]), Sharding(), (100,))
    assert plan.bytes_by_device == {0: 400, 1: 300, 2: 300, 3: 300, 4: 300}


def test_tiles_that_match_the_replicas_in_number_cross_whole():
    route = plan_transfer(NODES[0], Sharding([[0]]), NODES[1], Sharding(), (64, 10)).route
    assert [(box.sender, box.receiver) for box in route.crossing] == [(k, k + 8) for k in range(8)]


def test_a_partial_source_is_scattered_and_not_gathered():
    plan = plan_transfer(NODES[0], Sharding([], [0]), NODES[1], Sharding([[], [0]]), (16, 64))
    assert [step.name for step in plan.before.steps] == ["reduce_scatter"]
    assert len(plan.route.crossing) == 8 and plan.bytes_sent == 16 * 64 * 4


def test_receivers_relay_only_where_their_links_are_faster():
    def planned(here, there):
        return plan_transfer(here, Sharding(), there, Sharding(), (4096, 4096), machine="h100-80gb")

    between_nodes = planned(*NODES)
    assert len(between_nodes.route.relay_boxes) == 56
    one_per_node = planned(Mesh([4], [0, 1, 2, 3]), Mesh([4], [8, 16, 24, 32]))
    assert one_per_node.is_direct and not one_per_node.route.relay_boxes
    assert between_nodes.seconds < one_per_node.seconds / 3


@given(moves(devices=24, partial=False))
def test_the_time_of_a_relay_is_that_of_its_messages(case):
    route, machine = plan_transfer(*case).route, Machine.load("h100-80gb")
    listed = (
        replace(route, crossing=boxes, relay=()) for boxes in (route.crossing, route.relay_boxes)
    )
    assert route.seconds(4, machine) == pytest.approx(sum(r.seconds(4, machine) for r in listed))


def test_a_mesh_with_bandwidths_gives_a_time():
    here = Mesh([1], bandwidths=[100], latencies=[2])
    assert plan_transfer(here, Sharding(), Mesh([1], [1]), Sharding(), (75,)).seconds == 5
    assert plan_transfer(Mesh([1]), Sharding(), Mesh([1], [1]), Sharding(), (75,)).seconds is None


@pytest.mark.parametrize("mesh, shape", [(Mesh([None]), (4,)), (Mesh([2]), (None,))])
def test_unknown_sizes_are_refused(mesh, shape):
    with pytest.raises(ValueError, match=r"not `\?`"):
        plan_transfer(mesh, Sharding(), Mesh([2], [2, 3]), Sharding(), shape)


@given(moves(partial=False), st.booleans())
@settings(max_examples=60)
def test_a_stand_in_sends_the_bytes_of_its_route(case, is_direct):
    here, source, there, target, shape = case
    own = move.Move(here, source, there, target, tuple(shape), is_direct)
    ends = tiles_by_device(here, source, shape), tiles_by_device(there, target, shape)
    listed, pooled = own.route.bytes_by_device(1), move._stand_in(own, *ends).bytes_by_device(1)
    assert 0 <= sum(listed.values()) - sum(pooled.values()) < there.size
    counted = count_boxes(ends[0].values(), ends[1].values())
    assert sum(counted) == len(list(boxes_between(*ends)))


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 80, 160])
def test_the_price_of_many_messages_is_theirs(first):
    here, there = Mesh([160]), Mesh([160], range(first, first + 160))
    rows, columns = Sharding([[0]]), Sharding([[], [0]])
    plan = plan_transfer(here, rows, there, columns, (16000, 15900), machine="h100-80gb")
    assert len(plan.move.priced_route.crossing) < 320 < len(plan.route.crossing)
    assert plan.bytes_by_device == plan.route.bytes_by_device(4)
    assert plan.seconds == pytest.approx(plan.route.seconds(4, plan.machine), rel=0.06)


def test_a_price_lists_no_messages_between_large_meshes(monkeypatch):
    monkeypatch.setattr(move, "plan_route", None)
    here, there = Mesh([2048]), Mesh([2048], range(2048, 4096))
    plan = plan_transfer(here, Sharding([[0]]), there, Sharding([[], [0]]), (4096, 4096))
    assert (plan.bytes_sent, plan.move.messages) == (2 * 4096 * 4, 2048**2)


def test_too_many_messages_are_not_run():
    ends = Mesh([2048]), Sharding([[0]]), Mesh([2048], range(2048, 4096)), Sharding([[], [0]])
    with pytest.raises(MeshError, match=r"4194304 messages; .*MAX_TRANSFER_MESSAGES"):
        simulate(moving([(*ends, (2048, 2048))]), "main")
