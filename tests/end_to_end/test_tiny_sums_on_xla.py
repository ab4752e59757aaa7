"""JAX's sums in 8-bit floats, whose parts would overflow, against the same in f32."""

import numpy as np
import pytest
from partitioning import after
from support import peer_module

jax = peer_module("jax")
from jax import lax
from jax import numpy as jnp

from mesh_dialect import PartitionPass, partition_jit, simulate


def ones(x, *shape):
    return jnp.ones(shape, x.dtype)


def in_a_loop(x):
    def step(total, _):
        return total + x @ ones(x, 64), None

    return lax.scan(step, jnp.zeros(2, x.dtype), length=2)[0]


def in_a_manual_region(x):
    product = jax.shard_map(
        lambda x: x @ ones(x, 64), in_specs=jax.P("r"), out_specs=jax.P("r"), axis_names={"r"}
    )
    return product(x)


SUMS = {
    "dot": lambda x: x @ ones(x, 64, 3),
    "reduce": lambda x: lax.reduce(x, np.zeros((), x.dtype), lax.add, [1]),
    "scatter": lambda x: jnp.zeros(1, x.dtype).at[jnp.arange(64) // 64].add(x[0]),
    "channels": lambda x: lax.conv(x[:, :, None], ones(x, 3, 64, 1), [1], "VALID"),
    "taps": lambda x: lax.conv(x[:, None], ones(x, 1, 1, 63), [1], "VALID")[..., 0],
    "running": lambda x: lax.reduce_window(
        x, np.zeros((), x.dtype), lax.add, (1, 64), (1, 1), [(0, 0), (63, 0)]
    )[:, 61:],
    "loop": in_a_loop,
    "manual": in_a_manual_region,
}


@pytest.mark.parametrize("name", SUMS)
def test_no_part_overflows(name):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("r", "c"))
    rows = np.array([[64] * 30 + [0, 2] + [-64] * 30 + [1, 0]] * 2, np.float32)
    with jax.set_mesh(mesh):
        expected = np.asarray(jax.jit(SUMS[name])(rows))
        x = jax.device_put(rows.astype(jnp.float8_e4m3fn), jax.P(None, "c"))
        got = partition_jit(SUMS[name])(x)
        text = jax.jit(SUMS[name]).lower(x).as_text()
    (simulated,) = simulate(after(text, PartitionPass()), "main", [np.asarray(x)]).results
    assert got.dtype == simulated.dtype == x.dtype
    np.testing.assert_array_equal(np.asarray(got, np.float32), expected)
    np.testing.assert_array_equal(simulated.astype(np.float32), expected)
