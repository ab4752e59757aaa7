"""Machines: their files, and the speeds that their links give a mesh."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_dialect import Axis, Machine, Mesh, MeshError, Sharding, plan_resharding
from mesh_dialect.cost.links import seconds_taken
from mesh_dialect.machine.machine import FUSED, MatrixShape
from mesh_dialect.machine.network import torus_sides
from mesh_dialect.machine.toml_files import preset_for, preset_names

NODES = """\
memory = "16GiB"
memory_bandwidth = "1TB/s"
kernel_latency = "2us"

[matrix_flops]
f32 = "10TFLOP/s"
bf16 = 1e14

[[links]]
devices = 4
bandwidth = "100GB/s"
latency = "1us"

[[links]]
bandwidth = "10GB/s"
latency = "7us"
"""
TORUS = NODES.replace("devices = 4", "devices = 64\ntorus = 2\nwraps = 8")


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "m.toml").write_text(text)
        return Machine.load(tmp_path / "m.toml")

    return from_text


def test_a_file_gives_an_equal_and_hashable_value(load):
    assert len({load(NODES), load(NODES), load(TORUS)}) == 2
    assert load(NODES).memory_bytes == 16 * 2**30


def test_a_kernel_pays_for_its_start_its_flops_and_its_bytes(load):
    machine = load(NODES)
    assert machine.kernel_seconds(1e14, 0, "bf16", 0) == pytest.approx(1 + 2e-6)
    assert machine.kernel_seconds(1e14, 0, "f64", 0) == pytest.approx(10 + 2e-6)
    assert machine.kernel_seconds(0, 1e12, "f32", 1e12) == pytest.approx(1 + 2e-6)
    assert machine.kernel_seconds(0, 0, "f32", 0) == 0


def test_a_levels_startup_is_paid_once_by_each_collective_that_crosses_it(load):
    machine = load(NODES + 'startup = "20us"')
    mesh = Mesh([4, 4])
    assert machine.link(mesh, [1], "all_gather").latency == pytest.approx((2 + 3) * 1e-6)
    assert machine.link(mesh, [0], "all_gather").latency == pytest.approx((2 + 20 + 3 * 7) * 1e-6)


def test_a_dots_loads_can_hide_behind_its_flops(load):
    machine = load("matrix_overlap = 0.75\n" + NODES)
    one_second = machine.memory_bandwidth
    assert machine.kernel_seconds(2e14, 0, "bf16", one_second) == pytest.approx(2.25 + 2e-6)
    assert machine.kernel_seconds(1e14, 0, "bf16", 2 * one_second) == pytest.approx(2.25 + 2e-6)


def test_only_a_dots_operands_move_several_times(load):
    machine = load("matrix_traffic = 3\n" + NODES)
    one_second = machine.memory_bandwidth
    seconds = machine.kernel_seconds(1e14, 0, "bf16", 3 * one_second, MatrixShape(8, 8, 8))
    assert seconds == pytest.approx(1 + 3 * 2 + 1 + 2e-6)
    assert machine.kernel_seconds(0, 1, "bf16", one_second) == pytest.approx(1 + 2e-6)


@pytest.mark.parametrize(
    "mesh, axes, collective, gigabytes, microseconds",
    [
        (Mesh([2, 4]), [1], "all_gather", 100, 2 + 3),
        (Mesh([2, 4]), [0], "all_gather", 10, 2 + 7),
        (Mesh([8]), [Axis(0, 2, 4)], "all_gather", 100, 2 + 3),
        (Mesh([8]), [Axis(0, 4, 2)], "all_gather", 100, 2 + 1),
        # Rings cross through four network cards at once, and have 6 of their 7 hops in the nodes.
        (Mesh([2, 4]), [0, 1], "all_gather", 10 * 4, 2 + 6 + 7),
        (Mesh([2, 4]), [0, 1], "all_to_all", 10 * 7 / 4, 2 + 6 + 7),
        # Along a node's chain and up a tree of 16 nodes, and back.
        (Mesh([16, 4]), [0, 1], "all_reduce", 10 * 4, 2 + 2 * (3 + 4 * 7)),
        (Mesh([8]), [0], "shift", 10, 2 + 1 + 7),
        (Mesh([4, 2], [0, 4, 1, 5, 2, 6, 3, 7]), [0], "all_gather", 100, 2 + 3),
        (Mesh([4, 2], [0, 4, 1, 5, 2, 6, 3, 7]), [1], "all_gather", 10, 2 + 7),
        (Mesh([4, 3]), [1], "shift", 10, 2 + 1 + 7),
        (Mesh([None, 4]), [0], "all_gather", 10, 2 + 7),
    ],
)
def test_axes_get_the_speed_of_the_levels_that_they_cross(
    load, mesh, axes, collective, gigabytes, microseconds
):
    link = load(NODES).link(mesh, axes, collective)
    assert link[:2] == pytest.approx((gigabytes * 1e9, microseconds * 1e-6))


@pytest.mark.parametrize(
    "shape, axes, links",
    [
        ([8, 8], [1], 2),
        ([8, 8], [0, 1], 4),
        ([4, 4], [1], 1),  # Too short to wrap.
        ([8, 2, 4], [2], 1),  # Half of a ring.
        ([8, 4, 2], [1], 1),  # A ring that two groups share.
    ],
)
def test_a_torus_gives_the_links_of_the_sides_that_a_group_spans(load, shape, axes, links):
    assert load(TORUS).link(Mesh(shape), axes).bandwidth == pytest.approx(links * 100e9)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(preset_names()), st.lists(st.integers(2, 12), min_size=1, max_size=4))
def test_every_group_has_a_speed_and_the_whole_mesh_waits_longest(name, shape):
    machine, mesh = Machine.load(name), Mesh(shape)
    whole = machine.link(mesh, range(mesh.rank))
    for axis in range(mesh.rank):
        for collective in ("all_gather", "all_to_all", "shift"):
            assert 0 < machine.link(mesh, [axis], collective).bandwidth < 1e13
    assert whole.latency >= machine.link(mesh, [mesh.rank - 1], "shift").latency / 2 > 0


def test_a_collective_takes_the_quicker_protocol(load):
    machine = load(NODES + 'bulk_latency = "100us"\nsmall_share = 0.1')
    link = machine.link(Mesh([4, 4]), [0], "all_gather")
    assert link.seconds(1e4) == pytest.approx(23e-6 + 1e4 / 1e9)
    assert link.seconds(1e9) == pytest.approx(23e-6 + 3 * 100e-6 + 1e9 / 10e9)


def test_messages_and_sums_in_the_switch_have_their_own_bandwidths(load):
    machine = load(NODES.replace('"1us"', '"1us"\nsend_share = 0.5\nswitch_share = 0.8'))
    rates = [
        machine.link(Mesh([4]), [0], c).bandwidth for c in ("shift", "all_gather", "all_reduce")
    ]
    assert rates == pytest.approx([50e9, 100e9, 1.5 * 80e9])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(preset_names()), st.sampled_from([2, 8, 64]), st.integers(2, 9))
def test_the_planner_s_choice_is_no_slower_than_one_gather(name, nodes, power):
    machine, mesh = Machine.load(name), Mesh([nodes, 8])
    shape = nodes * 8, 4**power
    plan = plan_resharding(mesh, Sharding([[0, 1]]), Sharding([]), shape, machine=machine)
    sent = (mesh.size - 1) * 4**power * 4
    assert plan.seconds <= seconds_taken(mesh, [0, 1], sent, machine, "all_gather") * 1.001


def test_a_dots_efficiency_depends_on_its_shape(load):
    def microseconds(keys, rows, columns, depth):
        shape = MatrixShape(rows, columns, depth)
        flops = 2 * rows * columns * depth
        return load(keys + "\n" + NODES).kernel_seconds(flops, 0, "bf16", 0, shape) * 1e6 - 2

    assert microseconds("", 1000, 1000, 50) == pytest.approx(1)
    assert microseconds("matrix_prologue = 100", 1000, 1000, 50) == pytest.approx(3)
    assert microseconds("matrix_tail = 500_000", 1000, 1000, 50) == pytest.approx(1.5)
    assert microseconds("matrix_tile = 100", 1000, 1000, 50) == pytest.approx(2)
    assert microseconds("matrix_tile = 50", 10, 100_000, 50) == pytest.approx(1)
    fused = load("fused_efficiency = 0.5\n" + NODES).kernel_seconds(1e14, 0, "bf16", 0, FUSED)
    assert fused == pytest.approx(2 + 2e-6)


def test_only_whole_cubes_of_tpus_close_into_rings():
    v4 = Machine.load("tpu-v4")
    links = [v4.link(Mesh([rows, 4]), [1]).bandwidth for rows in (4, 8, 16)]
    assert links == pytest.approx([36.9e9, 36.9e9, 73.8e9])
    assert torus_sides(192, 3) == [12, 4, 4]


def test_a_mesh_s_own_figures_win(load):
    mesh = Mesh([2, 4], bandwidths=[1e3, 1e6], latencies=[1, 2])
    assert seconds_taken(mesh, [0], 1000, load(NODES)) == 2


def test_the_planner_crosses_the_slow_links_with_the_small_tiles(load):
    ends = Sharding([[0], [1]]), Sharding([])
    plan = plan_resharding(Mesh([2, 4]), *ends, (4096, 4096), machine=load(NODES))
    fewest_bytes = plan_resharding(Mesh([2, 4]), *ends, (4096, 4096))
    assert fewest_bytes.seconds is None
    tile = 4096 * 4096 * 4 / 8
    assert 7 * tile / 100e9 < plan.seconds <= 9e-6 + tile / 10e9 + 5e-6 + 6 * tile / 100e9


@pytest.mark.parametrize(
    "old, new, line, cause",
    [
        ('"16GiB"', "16GiB", 1, "this is not TOML"),
        ('"16GiB"', '"16 gigs"', 1, "bad `memory`: expected a size such as"),
        ('"16GiB"', "0", 1, "bad `memory`: it must lie within"),
        ("kernel_latency", "latency", 3, "unknown key `latency`; the keys here are memory"),
        ('"10GB/s"', "-1", 15, "bad `bandwidth`"),
        ('"7us"', "nan", 16, "bad `latency`"),
        ('bandwidth = "10GB/s"', "", 14, "`bandwidth` is missing"),
        ("devices = 4", "devices = true", 10, "expected an integer"),
        ('"7us"', '"7us"\ndevices = 8', 17, "joins all devices"),
        ('kernel_latency = "2us"', 'memory_reserved = "16GiB"', 3, "less than `memory`"),
        ("f32 =", "f16 =", 5, "`f32` is missing"),
        ("bf16", "half", 7, "`half` is no element type"),
        ("[matrix_flops]", "[[matrix_flops]]", 5, r"expected a table \[matrix_flops\]"),
    ],
)
def test_a_bad_file_gets_its_line_and_the_cause(load, old, new, line, cause):
    with pytest.raises(MeshError, match=rf"m\.toml:{line}:\d+: error: .*{cause}"):
        load(NODES.replace(old, new))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(MeshError, match=r"unknown machine 'h100'.*a100-80gb, b200, cpu, h100-80gb"):
        Machine.load("h100")
    with pytest.raises(MeshError, match=r"cannot read the machine file no\.toml: No such file"):
        Machine.load("no.toml")


def test_device_kinds_find_their_presets():
    kinds = ["cpu", "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "TPU v5 lite", "TPU v5"]
    assert list(map(preset_for, kinds)) == ["cpu", "h100-80gb", "a100-80gb", "tpu-v5e", "tpu-v5p"]
    assert list(map(preset_for, ["NVIDIA H200", "NVIDIA B200"])) == ["h200", "b200"]
    assert preset_for("NVIDIA A100-SXM4-40GB") is None
