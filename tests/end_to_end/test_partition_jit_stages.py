"""`partition_jit` with a plan, and with arrays on sub-meshes; a pipelined GPT on XLA and MPI."""

import os
from importlib import import_module

import numpy as np
import pytest
from jax_support import assert_same_values, jax
from support import peer_module, run_tool

from mesh_dialect import MeshError, MeshWarning, partition_jit

pytestmark = pytest.mark.slow

pipelines = import_module("jax_pipelines")  # It needs JAX, which `jax_support` has checked for.
gpt_step, gpt_arguments, gpt_plan = pipelines.gpt_step, pipelines.gpt_arguments, pipelines.gpt_plan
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


def test_a_warning_names_the_users_argument(tmp_path):
    def repeated(state, weights):
        return jax.lax.fori_loop(0, 3, lambda _, h: h @ weights[0] @ weights[1], state)

    plan = """
    mesh = {shape = [2], stage_axis = 0}
    argument = [{name = "weights*#*", mesh = "stage*"}]"""
    with pytest.warns(MeshWarning, match="runs in order: .* the carried value state at"):
        partition_jit(repeated, plan=plan_file(tmp_path, plan))(X, [W, W.T])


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


def test_arrays_on_different_devices_make_stages():
    weights = {
        "w": jax.device_put(W, on([0, 1], None, "x")),
        "v": jax.device_put(V, on([6, 4, 5], "x")),
    }
    function = partition_jit(layers, static_argnums=2)
    result = function(weights, X, 2.0)["y"]
    assert_same_values([result], [layers({"w": W, "v": V}, X, 2.0)["y"]])
    assert ids_of(result) == [4, 5, 6] and result.sharding.mesh == weights["v"].sharding.mesh
    assert function.stablehlo.count("func.func public @main") == len(function.memory_analysis()) > 1


def test_jits_own_shardings_make_stages_and_keys_cross():
    def noisy(w, key):
        key, own = jax.random.split(key)
        return w + jax.random.uniform(own, w.shape), key

    single = jax.device_put(0, jax.devices()[7]).sharding
    arguments = W, jax.random.key(3)
    function = partition_jit(
        noisy,
        *arguments,
        in_shardings=(on([0, 1], "x"), single),
        out_shardings=(on([2, 3]), on([4])),
    )
    (result, key), (expected, next_key) = function(*arguments), noisy(*arguments)
    assert_same_values(
        [result, jax.random.key_data(key)], [expected, jax.random.key_data(next_key)]
    )
    assert (ids_of(result), ids_of(key)) == ([2, 3], [4])


def test_a_pipelined_gpt_trains_as_under_jit(tmp_path):
    """Two steps, so the donated results of one are the arguments of the next."""
    params, batch = gpt_arguments(layers=2, microbatches=3)
    step = partition_jit(gpt_step, plan=plan_file(tmp_path, gpt_plan(2)), donate_argnums=0)
    first, _ = step(params, batch)
    results = step(first, batch)
    expected = jax.jit(gpt_step)(jax.jit(gpt_step)(params, batch)[0], batch)
    assert_same_values(jax.tree.leaves(results), jax.tree.leaves(expected), 1e-4)
    assert [ids_of(layer["up"]) for layer in results[0]["layers"]] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    overwritten = [task.alias_size_in_bytes for task in step.memory_analysis().values()]
    assert any(leaf.is_deleted() for leaf in jax.tree.leaves(first)) and overwritten[-1]


@pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="set ALL_MODELS=1")
@pytest.mark.parametrize("backend", ["mpi", "xla"])
@pytest.mark.parametrize("stages, schedule", [(2, "1f1b"), (2, "gpipe"), (4, "1f1b")])
def test_a_pipelined_gpt_gives_jaxs_values_in_mesh_run(backend, stages, schedule, tmp_path):
    """Each stage has 2x2 devices, which is more than this process's XLA has for four."""
    peer_module("mpi4py")
    arguments = gpt_arguments(layers=stages, microbatches=stages + 2)
    file, inputs, output = (tmp_path / name for name in ("gpt.mlir", "in.npz", "out.npz"))
    file.write_text(pipelines.annotated_text(gpt_step, arguments, gpt_plan(stages), tmp_path))
    np.savez(inputs, **{f"arg{i}": leaf for i, leaf in enumerate(jax.tree.leaves(arguments))})
    flags = "--backend", backend, "--schedule", schedule, "--inputs", inputs, "--output", output
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = run_tool("mesh-run", file, *flags, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"ran on devices 0..{4 * stages - 1}" in done.stdout
    expected = jax.tree.leaves(jax.jit(gpt_step)(*arguments))
    assert_same_values(
        [np.load(output)[f"result{i}"] for i in range(len(expected))], expected, 1e-4
    )
