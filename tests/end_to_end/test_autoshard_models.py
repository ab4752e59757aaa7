"""Plans that `mesh-autoshard` finds give JAX's values, and those for real sizes fit."""

import os
from importlib import import_module

import numpy as np
import pytest
from jax_support import assert_same_values, jax
from partitioning import after
from support import ROOT, shared

from mesh_dialect import AutoshardPass, Machine, PartitionPass, partition_jit, print_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.diagnostics import MeshWarning

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    models = import_module("plain_models")
SMALL = {"width": 32, "heads": 4, "groups": 2, "hidden": 48, "layers": 2, "vocabulary": 40}
TINY = {
    "llama": lambda: models.transformer("f4", **SMALL, batch=8, length=16),
    "experts": lambda: models.transformer("f4", 4, **SMALL, batch=4, length=16),
    "long-context": lambda: models.transformer("f4", **SMALL, batch=1, length=64),
    "u-net": lambda: models.unet(2, 32, 4, 1, "f4"),
    "decoding": lambda: models.decoding("f4", **SMALL, batch=4, length=16),
    "stencil": lambda: models.stencil(16, 3),
}
ALL = bool(os.environ.get("ALL_MODELS"))


@pytest.fixture
def toy(tmp_path):
    """Slow arithmetic and fast links, so that splitting pays at tiny sizes."""
    text = 'memory = "1GB"\nmemory_bandwidth = 1e8\n[matrix_flops]\nf32 = 1e8\n[[links]]\n'
    (path := tmp_path / "toy.toml").write_text(text + "bandwidth = 1e9")
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY if ALL else ["decoding", "stencil"])
def test_tiny_models_give_the_values_of_jax(name, toy):
    step = TINY[name]().plain()
    state, inputs = step.inputs()
    ours = partition_jit(step.jitted, devices=8 if ALL else 4, machine=toy)
    new, result = ours(state, inputs)
    assert_same_values(*map(jax.tree.leaves, ((new, result), step.jitted(state, inputs))))
    (wanted, _), _ = ours.input_shardings
    for array, sharding in zip(jax.tree.leaves(new), jax.tree.leaves(wanted), strict=True):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)
    assert not all(own.is_fully_replicated for own in jax.tree.leaves(wanted))
    module, _ = ours.module, ours(new, inputs)
    assert ours.module is module and "takes mesh" in ours.explanation


def test_partition_jit_keeps_a_placed_array_and_skips_an_unused_one(toy):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    x = jax.device_put(np.ones((8, 16), "f4"), jax.NamedSharding(mesh, jax.P("data")))
    w = jax.device_put(np.arange(16 * 12, dtype="f4").reshape(16, 12), jax.devices()[0])
    ours = partition_jit(lambda unused, x, w: x @ w, 1.0, x, w, devices=4, machine=toy)
    assert_same_values([ours(1.0, x, w)], [np.asarray(x) @ np.asarray(w)])
    assert ours.input_shardings[0][1].is_equivalent_to(x.sharding, 2)


def test_one_device_no_arguments_and_bad_devices():
    x = np.arange(8, dtype="f4")
    assert_same_values([partition_jit(lambda x: x * 2, devices=np.int64(1))(x)], [x * 2])
    made = partition_jit(lambda: jax.numpy.arange(8, dtype="f4"), devices=2)()
    assert_same_values([made], [x])
    assert made.sharding.num_devices == 2
    for devices in ([], "all", jax.devices()[:1] * 2):
        with pytest.raises(TypeError, match="distinct devices"):
            partition_jit(lambda x: x, x, devices=devices)


@pytest.mark.slow
def test_a_mesh_that_no_op_names_is_kept(toy):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("own",))
    x, rows = np.arange(64, dtype="f4"), jax.NamedSharding(mesh, jax.P("own"))

    def check(unused, **options):
        result = partition_jit(lambda _, x: x * 2, devices=2, machine=toy, **options)(unused, x)
        assert_same_values([result], [x * 2])
        assert result.sharding.mesh.axis_names == ("own",)

    check(jax.device_put(x, rows))
    check(x, in_shardings=(rows, None))
    with jax.set_mesh(mesh):
        check(x)
    explicit = jax.sharding.Mesh(mesh.devices, ("own",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(explicit), pytest.warns(MeshWarning, match="stay replicated"):
        check(x)


def large(name, autoshard=True, **options):
    text = shared(f"large/{name}.mlir").read_text()
    text = print_module(after(text, AutoshardPass(quiet=True, **options))) if autoshard else text
    return after(text, PartitionPass(**options))


@pytest.mark.skipif(not ALL, reason="ALL_MODELS=1 runs it")
def test_programs_at_real_sizes():
    machine = Machine.load("tpu-v5e")
    free, by_hand = (
        find_function(large(f"llama-8b-{name}", name == "free", machine=machine), "main")
        for name in ("free", "fsdp")
    )
    assert peak_bytes(free) <= machine.memory_bytes
    assert estimate_step(free, machine).seconds <= estimate_step(by_hand, machine).seconds
    module = large("free-weights", machine="a100-80gb", memory_limit="1.8GB")
    assert summarize(module, "main").peak_bytes <= 1.8e9
    matmuls = 23 * 2 * 16384 * 8192 * 8192
    assert 8 * summarize(large("idle-axis", machine="a100-80gb"), "main").dot_flops == matmuls
