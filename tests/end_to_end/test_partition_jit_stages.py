"""`partition_jit` with a plan, and with arrays on sub-meshes."""

import numpy as np
import pytest
from jax_support import assert_same_values, jax

from mesh_dialect import MeshError, partition_jit

jnp, P = jax.numpy, jax.P
RNG = np.random.default_rng(0)
X, W, V = (RNG.normal(size=s).astype(np.float32) for s in ((8, 6), (6, 12), (12, 5)))


def on(ids, *spec):
    mesh = jax.sharding.Mesh(np.array([jax.devices()[i] for i in ids]), ("x",))
    return jax.NamedSharding(mesh, P(*spec))


def ids_of(array):
    return sorted(device.id for device in array.devices())


def layers(weights, x, scale=1.0):
    return {"y": jnp.tanh(x @ weights["w"]) @ weights["v"] * scale}


def plan_file(folder, text):
    (folder / "plan.toml").write_text(text)
    return folder / "plan.toml"


ONE_MESH = """
mesh = {shape = [2], device_ids = [5, 3]}
argument = [{name = "*'w'*", sharding = [[], [0]]}]
"""


def test_a_plan_on_one_mesh_names_jaxs_arguments(tmp_path):
    function = partition_jit(layers, plan=plan_file(tmp_path, ONE_MESH))
    result = function({"w": W, "v": V}, X, scale=2.0)["y"]
    assert_same_values([result], [layers({"w": W, "v": V}, X, 2.0)["y"]])
    assert ids_of(result) == [3, 5]
    assert function.input_shardings[0][0]["w"].shard_shape(W.shape) == (6, 6)
    first = function.module
    function(jax.device_put({"w": W, "v": V}, on([0, 1])), X, scale=3.0)
    assert function.module is first


def test_what_jax_cannot_do_with_a_plan_is_refused(tmp_path):
    plan, weights = plan_file(tmp_path, ONE_MESH), {"w": W, "v": V}
    with pytest.raises(MeshError, match="call it directly"):
        jax.jit(partition_jit(layers, plan=plan))(weights, X)
    with pytest.raises(MeshError, match="call it directly"):
        partition_jit(layers, plan=plan).lower(weights, X)
    with pytest.raises(MeshError, match="must be cut evenly"):
        partition_jit(layers, plan=plan)({"w": W[:, :11], "v": V[:11]}, X)
    with pytest.raises(MeshError, match="callbacks"):
        partition_jit(lambda weights: jax.debug.print("{}", weights["w"]), plan=plan)(weights)
    with pytest.raises(MeshError, match="inside this function"):
        partition_jit(lambda p: jax.lax.with_sharding_constraint(p, on([0, 1])), plan=plan)(weights)
    with pytest.raises(MeshError, match="needs device 50"):
        partition_jit(layers, plan=plan_file(tmp_path, ONE_MESH.replace("5", "50")))(weights, X)
