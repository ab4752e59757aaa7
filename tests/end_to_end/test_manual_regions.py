"""`jax.shard_map`, partitioned and simulated, against JAX's own run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, checked, collectives_in, staged
from support import peer_module

from mesh_dialect import PartitionPass, check, read_module, simulate

pytestmark = pytest.mark.slow

jax = peer_module("jax")
jnp, lax, P = jax.numpy, jax.lax, jax.P


def mesh_of(order=range(8)):
    return jax.sharding.Mesh(np.array(jax.devices())[list(order)].reshape(4, 2), ("x", "y"))


def over(names, body, in_specs, out_specs):
    return jax.shard_map(
        body, in_specs=in_specs, out_specs=out_specs, axis_names=set(names), check_vma=False
    )


def assert_like_jax(function, spec=("x", "y"), mesh=None, shape=(16, 8)):
    mesh, x = mesh or mesh_of(), np.random.default_rng(0).integers(-9, 9, shape).astype("f4")
    with jax.set_mesh(mesh):
        jitted = jax.jit(function, in_shardings=jax.NamedSharding(mesh, P(*spec)))
        text, expected = jitted.lower(x).as_text(), jax.tree.leaves(jitted(x))
    partitioned = after(text, PartitionPass())
    run = check(read_module(text), partitioned, "main", [x])
    by_stages = simulate(staged(text), "main", [x])
    assert (by_stages.bytes_sent, by_stages.collectives) == (run.bytes_sent, run.collectives)
    for results in (run.results, by_stages.results):
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    return run, collectives_in(partitioned)


def every_collective(t):
    return (
        lax.psum(t, "x"),
        lax.pmax(t, ("y", "x")),
        lax.pmin(t.astype(jnp.uint8), "y"),
        lax.all_gather(t, ("y", "x"), axis=1, tiled=True),
        lax.psum_scatter(t, "x", tiled=True),
        lax.all_to_all(t, "x", 1, 0, tiled=True),
        lax.ppermute(t, "x", [(i, (i + 3) % 4) for i in range(4)]),
        lax.ppermute(t, "x", [(0, 1), (1, 3)]),
        lax.ppermute(t, ("x", "y"), [(i, (i + 1) % 8) for i in range(8)]),
        lax.all_gather(t, "x", axis_index_groups=[[0, 3], [2, 1]], tiled=True),
        t * lax.axis_index("x") + lax.axis_index("y"),
    )


@pytest.mark.parametrize("order", [range(8), (3, 1, 7, 5, 0, 2, 4, 6)])
def test_every_collective(order):
    assert_like_jax(over("xy", every_collective, P("x", "y"), P("x", "y")), mesh=mesh_of(order))


def test_free_axes_stay_split_and_shrink_the_collective():
    def body(t):
        return lax.ppermute(jnp.tanh(t), "x", [(i, (i + 1) % 4) for i in range(4)])

    run, sent = assert_like_jax(over("x", body, P("x"), P("x")))
    assert sent == {"shift": 1}
    assert run.bytes_sent == 4 * 4 * 4


def test_a_free_axis_may_follow_a_manual_one_on_a_dimension():
    run, _ = assert_like_jax(over("x", jnp.sin, P("x"), P("x")), spec=[("x", "y")])
    assert run.bytes_sent == 0


def test_reshards_inside_keep_off_the_manual_axes():
    def body(t):
        turned = lax.with_sharding_constraint(t * (1 + lax.axis_index("x")), P("y"))
        return turned @ t.T, jnp.sort(t, axis=1), lax.psum(t.sum(), "x")

    assert_like_jax(over("x", body, P("x"), (P("x"), P("x"), P())))


def test_nested_regions_and_a_callee_used_at_every_depth():
    double = jax.jit(lambda t: t * t.sum())
    inner = over("y", lambda t: lax.psum(double(t), "y"), P(None, "y"), P())
    outer = over("x", lambda t: inner(double(t)) + lax.psum(double(t[:, :4]), "x"), P("x"), P("x"))
    assert_like_jax(lambda x: (outer(x / 8), double(x[:4, :4])))


def test_in_loops_with_loops_and_under_gradients():
    def ring(t):
        def step(carry, _):
            total, block = carry
            block = lax.ppermute(block, "x", [(i, (i + 1) % 4) for i in range(4)])
            return (total + jnp.tanh(t @ block.T) @ block, block), None

        return lax.scan(step, (jnp.zeros_like(t), t), length=4)[0][0]

    def loss(x):
        layer = over("x", ring, P("x"), P("x"))
        return lax.scan(lambda h, _: (layer(h) / 8, None), x / 64, length=2)[0].sum()

    assert_like_jax(jax.value_and_grad(loss))


def test_devices_may_take_different_branches():
    def body(t):
        return lax.cond(lax.axis_index("x") % 2 == 0, lambda: t @ t.T, lambda: t[:, :4] + 1)

    assert_like_jax(over("xy", body, P("x", "y"), P("x", "y")))


STEPS = {
    "psum": lambda t: t + lax.psum(t, "x"),
    "ring": lambda t: lax.ppermute(t, "x", [(i, (i + 1) % 4) for i in range(4)]),
    "exchange": lambda t: lax.all_to_all(t, "x", 1, 0, tiled=True).reshape(t.shape),
    "index": lambda t: t + lax.axis_index("x"),
    "gram": lambda t: t @ t.T @ t % 5,
    "roll": lambda t: jnp.roll(t, 1, 1) - t[::-1],
    "sums": lambda t: t.cumsum(1) + t.max(0),
}
PLACED = {"rows": P("y"), "columns": P(None, "y"), "whole": P()}


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([*STEPS, *PLACED]), min_size=2, max_size=6),
    st.sampled_from([P("x", "y"), P("y", "x"), P(("x", "y")), P()]),
)
def test_random_bodies_with_a_free_axis(names, spec):
    """`vmap` is the judge, since XLA fails on some of these."""

    def body(t, is_placed=True):
        for name in names:
            if name in STEPS:
                t = STEPS[name](t)
            elif is_placed:
                t = lax.with_sharding_constraint(t, PLACED[name])
        return t

    x = np.random.default_rng(0).integers(4, size=(24, 8), dtype=np.int32)
    expected = jax.jit(jax.vmap(lambda t: body(t, False), axis_name="x"))(x.reshape(4, 6, 8))
    with jax.set_mesh(mesh_of()):
        text = jax.jit(over("x", body, P("x"), P("x")), in_shardings=spec).lower(x).as_text()
    np.testing.assert_array_equal(checked(text, inputs=[x]).results[0], expected.reshape(24, 8))
