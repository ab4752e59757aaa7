"""OpSharding against jaxlib on 8 CPU devices."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import peer_module

from mesh_dialect import Axis, Mesh, OpSharding, Sharding, get_op_sharding
from mesh_dialect.sharding.tiles import tile_indices

jax = peer_module("jax")
xla = peer_module("jaxlib.xla_client")
P, NamedSharding, AxisType = jax.P, jax.sharding.NamedSharding, jax.sharding.AxisType

SHAPES = [(1,), (3,), (8,), (2, 2), (1, 4), (2, 3), (3, 2), (4, 2), (2, 1, 2), (2, 2, 2)]
SIZE = 24
KINDS = getattr(jax.sharding, "UnreducedKind", ())
SUM_METADATA = b":\x18\n\x11sdy::reduction_op\x12\x03SUM"
"""What newer releases write, and all assume."""


@st.composite
def named_shardings(draw, unreduced=True, other_kinds=False):
    """A NamedSharding on any of the devices in any order, and a rank for it."""
    shape = draw(st.sampled_from(SHAPES))
    ids = draw(st.permutations(range(8)))[: math.prod(shape)]
    names = "xyz"[: len(shape)]
    devices = np.array(jax.devices())[ids].reshape(shape)
    mesh = jax.sharding.Mesh(devices, tuple(names), axis_types=(AxisType.Explicit,) * len(shape))
    rank = draw(st.integers(0, 3))
    uses = [*range(rank), "unused", *["unreduced"] * unreduced]
    use_of = {name: draw(st.sampled_from(uses)) for name in draw(st.permutations(names))}

    def axes(use):
        return tuple(name for name in use_of if use_of[name] == use)

    spec = P(*(axes(d) or None for d in range(rank)), unreduced=set(axes("unreduced")))
    if other_kinds and spec.unreduced and KINDS:
        spec = spec.update(unreduced_kind=draw(st.sampled_from(list(KINDS))))
    return NamedSharding(mesh, spec), rank


def our_mesh(mesh):
    return Mesh(mesh.axis_sizes, mesh.device_ids.flat, mesh.axis_names)


def hlo_of(data):
    proto = xla.OpSharding()
    proto.ParseFromString(data)
    return xla.HloSharding.from_proto(proto)


def jax_slices(named, rank):
    slices = named.devices_indices_map((SIZE,) * rank)
    return {device.id: tuple(range(SIZE)[s] for s in index) for device, index in slices.items()}


def our_slices(mesh, sharding, rank):
    return {
        device: tile_indices(mesh, sharding, (SIZE,) * rank, position)
        for position, device in enumerate(mesh.devices)
    }


@pytest.mark.slow
@settings(max_examples=400)
@given(named_shardings())
def test_text_and_proto_are_jaxlibs(case):
    named, rank = case
    theirs = named._to_xla_hlo_sharding(rank)
    ours = get_op_sharding(our_mesh(named.mesh), named.spec)
    ids = [device.id for device in named._device_assignment]
    assert list(ours.device_assignment) == ids
    assert hlo_of(ours.to_bytes()) == theirs
    assert xla.HloSharding.from_string(ours.to_hlo()) == theirs
    if len(ids) > 1:
        assert ours.to_hlo() == str(theirs)
        assert ours.to_bytes() == theirs.to_proto().SerializeToString().replace(SUM_METADATA, b"")
    assert OpSharding.from_hlo(str(theirs), ids) == ours
    assert OpSharding(theirs.to_proto(), device_assignment=ids) == ours
    assert OpSharding.from_jax(named, rank) == ours


@pytest.mark.slow
@settings(max_examples=300)
@given(named_shardings(unreduced=False))
def test_each_global_device_holds_the_slice_that_jax_gives_it(case):
    named, rank = case
    ours, expected = OpSharding.from_jax(named, rank), jax_slices(named, rank)
    if sizes := ours.tile_assignment_dimensions:
        for index, device in zip(np.ndindex(sizes), ours.global_tile_assignment, strict=True):
            lengths = [SIZE // count for count in sizes[:rank]]
            tile = [range(i * n, (i + 1) * n) for i, n in zip(index, lengths, strict=False)]
            assert tuple(tile) == expected[device]
    bare = OpSharding(ours.proto, ours.global_tile_assignment)
    line = Mesh([len(expected)], ours.device_assignment)
    assert our_slices(*bare.to_mesh(), rank) == expected
    assert our_slices(line, bare.to_sharding(line), rank) == expected
    assert jax_slices(bare.to_jax(), rank) == expected


@pytest.mark.slow
@settings(max_examples=200)
@given(named_shardings(other_kinds=True))
def test_named_shardings_come_back_the_same(case):
    named, rank = case
    ours = OpSharding.from_jax(named, rank)
    theirs = named._to_xla_hlo_sharding(rank)
    assert OpSharding(theirs.to_proto(), device_assignment=ours.device_assignment) == ours
    assert hlo_of(ours.to_bytes()) == xla.HloSharding.from_string(ours.to_hlo()) == theirs
    for back in ours.to_jax(), ours.to_jax(named.mesh):
        assert back.mesh.axis_names == named.mesh.axis_names
        assert back._device_assignment == named._device_assignment
        assert back._to_xla_hlo_sharding(rank) == theirs
        assert not KINDS or back.spec.unreduced_kind in (None, named.spec.unreduced_kind)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_a_partial_extreme_never_becomes_a_sum(kind):
    text = f'{{unreduced metadata={{op_type="sdy::reduction_op" op_name="{kind.upper()}"}}}}'
    ours = OpSharding.from_hlo(text, [2, 3])
    assert ours.to_mesh()[1] == Sharding([], [0], kind)
    assert ours == OpSharding.from_bytes(ours.to_bytes(), [2, 3])
    assert ours != OpSharding.from_hlo("{unreduced}", [2, 3]) and ours.to_hlo() == text
    if KINDS:
        assert ours.to_jax().spec.unreduced_kind is KINDS[kind]
        assert OpSharding.from_jax(ours.to_jax()) == ours
    else:
        with pytest.raises(ValueError, match=f"has no partial {kind}"):
            ours.to_jax()
    with pytest.raises(ValueError, match="one of SUM, MAX and MIN"):
        OpSharding.from_hlo(text.replace(kind.upper(), "MEAN"))


@pytest.mark.slow
@settings(max_examples=200)
@given(named_shardings())
def test_parts_of_one_axis_are_the_axes_of_a_finer_mesh(case):
    named, rank = case
    fine, sharding = OpSharding.from_jax(named, rank).to_mesh()
    line = Mesh([fine.size], fine.devices)

    def parts(axes):
        return [Axis(0, math.prod(fine.shape[: a.number]), fine.shape[a.number]) for a in axes]

    on_line = Sharding(map(parts, sharding.split), parts(sharding.partial))
    ours = get_op_sharding(line, on_line, rank)
    assert hlo_of(ours.to_bytes()) == named._to_xla_hlo_sharding(rank)
    assert ours.to_sharding(line) == on_line.normalized(line)
    assert ours.to_jax()._to_xla_hlo_sharding(rank) == named._to_xla_hlo_sharding(rank)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.sampled_from([(2, 2, 1), (2, 1, 2), (1, 3, 2), (2, 2, 2), (3, 2, 1)]), st.data())
def test_any_list_of_devices_has_a_mesh_that_fits(sizes, data):
    count = math.prod(sizes)
    order = ",".join(map(str, data.draw(st.permutations(range(count)))))
    ids = data.draw(st.permutations(range(8)))[:count]
    text = f"{{devices=[{','.join(map(str, sizes))}]{order} last_tile_dim_replicate}}"
    ours, theirs = OpSharding.from_hlo(text, ids), xla.HloSharding.from_string(text)
    assert ours == OpSharding(theirs.to_proto(), device_assignment=ids)
    gspmd = jax._src.sharding_impls.GSPMDSharding([jax.devices()[i] for i in ids], theirs)
    assert our_slices(*ours.to_mesh(), 2) == jax_slices(gspmd, 2)


def test_an_array_lands_on_the_sub_mesh():
    sharding = get_op_sharding(Mesh((2, 2), [7, 5, 3, 1], "xy"), ("y", "x"))
    array = jax.device_put(np.arange(4).reshape(2, 2), sharding.to_jax())
    held = {shard.data.item(): shard.device.id for shard in array.addressable_shards}
    assert tuple(held[tile] for tile in range(4)) == sharding.global_tile_assignment == (7, 3, 5, 1)


def test_manual_axes_abstract_meshes_and_single_devices():
    kinds = (AxisType.Manual, AxisType.Auto, AxisType.Auto)
    named = NamedSharding(jax.sharding.AbstractMesh((2, 3, 2), tuple("xyz"), kinds), P("z"))
    assert OpSharding.from_jax(named, 2).to_hlo() == str(named._to_xla_hlo_sharding(2))
    single = OpSharding.from_jax(jax.device_put(0, jax.devices()[5]).sharding)
    assert (single.to_hlo(), single.device_assignment) == ("{maximal device=0}", (5,))


def test_what_jax_cannot_hold_says_why():
    with pytest.raises(ValueError, match="JAX has no device 9"):
        get_op_sharding(Mesh([2], [0, 9]), (0,)).to_jax()
    with pytest.raises(ValueError, match="cannot name the part"):
        get_op_sharding(Mesh([2, 2]), (0,)).to_jax(Mesh([4]))
    with pytest.raises(ValueError, match="not UNCONSTRAINED"):
        get_op_sharding(Mesh([2]), P(P.UNCONSTRAINED))
