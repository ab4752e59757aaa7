"""Programs that we partition and XLA runs, against JAX's own results.

Set ALL_MODELS=1 to run every shared model and every small program.
"""

import os
import re
import runpy

import numpy as np
import pytest
from jax_programs import PROGRAMS
from jax_support import MODELS, assert_same_values, jax, model_inputs, model_text, run_reference
from support import ROOT, peer_module

from mesh_dialect import partition_jit
from mesh_dialect.backends.xla import run_on_xla
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results

pytestmark = pytest.mark.slow

jnp, P = jax.numpy, jax.P
ALL = bool(os.environ.get("ALL_MODELS"))
QUICK = [*MODELS[:5], "gpt_scan_fsdp_tp"]


@pytest.fixture(autouse=True)
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", not ALL)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def assert_model_agrees(name, text):
    module, inputs = read_module(text), model_inputs(name)
    PartitionPass().apply(make_context(), module)
    program = Program(module, "main")
    tiles = run_on_xla(module, "main", program.mesh, Tiles(program, inputs))
    assert_same_values(join_results(program, tiles), run_reference(model_text(name), inputs))
    return program.mesh


@pytest.mark.parametrize("name", MODELS if ALL else QUICK)
def test_shared_model(name):
    assert assert_model_agrees(name, model_text(name)).size == 8


def test_shared_model_on_devices_4_to_7():
    mesh = '<["data"=2, "model"=2], device_ids=[4, 5, 6, 7]>'
    text = re.sub(r"(sdy.mesh @mesh = ).*", rf"\1{mesh}", model_text("megatron_block_sp"))
    assert assert_model_agrees("megatron_block_sp", text).device_ids == (4, 5, 6, 7)


@pytest.mark.skipif(not ALL, reason="XLA is slow to compile it; set ALL_MODELS=1")
def test_flax_step_with_dropout_in_bf16():
    peer_module("flax")
    step = runpy.run_path(str(ROOT / "benchmarks/models.py"))["flax_step"]()
    inputs = step.device_inputs()
    ours, theirs = partition_jit(step.jitted, *step.arguments)(*inputs), step.jitted(*inputs)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_same_values(jax.tree.leaves(ours), jax.tree.leaves(theirs), tolerance=3e-2)


def mesh_on(ids, shape=(2, 2)):
    devices = np.array([jax.devices()[i] for i in ids]).reshape(shape)
    return jax.sharding.Mesh(devices, ("x", "y")[: len(shape)])


def placed(mesh, spec, *shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return jax.device_put(values, jax.NamedSharding(mesh, spec))


def assert_like_jit(jitted, *args, **kwargs):
    function = partition_jit(jitted, *args, **kwargs)
    ours, theirs = function(*args, **kwargs), jitted(*args, **kwargs)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_same_values(jax.tree.leaves(ours), jax.tree.leaves(theirs))
    return function, ours


@pytest.mark.parametrize("ids", [(4, 5, 6, 7), (7, 1, 6, 3)])
def test_partial_to_split_is_a_reduce_scatter_on_the_given_devices(ids):
    mesh = mesh_on(ids)
    wanted = jax.NamedSharding(mesh, P("x", "y"))
    jitted = jax.jit(lambda w, x: {"y": x @ w["kernel"]}, out_shardings=wanted)
    weights = {"kernel": placed(mesh, P("y"), 64, 6), "unused": 3}
    function, result = assert_like_jit(jitted, weights, placed(mesh, P("x", "y"), 8, 64))
    assert "stablehlo.reduce_scatter" in function.stablehlo
    assert "stablehlo.all_reduce" not in function.stablehlo
    assert result["y"].sharding == wanted
    assert [shard.device.id for shard in result["y"].addressable_shards] == list(ids)


@pytest.mark.filterwarnings("ignore::mesh_dialect.MeshWarning")
@pytest.mark.parametrize("name", PROGRAMS if ALL else ["dynamic", "general_reducers", "movement"])
def test_small_program_on_uneven_tiles(name):
    function, *inputs = PROGRAMS[name]
    mesh = mesh_on(range(6), (2, 3))

    def cut(x):
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P(*"yx"[: x.ndim])))

    with jax.enable_x64(name.endswith("64") or name == "bit_generators"):
        whole = jax.device_put(inputs, jax.NamedSharding(mesh, P()))
        ours = partition_jit(jax.jit(lambda *xs: function(*map(cut, xs))), *whole)(*whole)
        assert_same_values(jax.tree.leaves(ours), jax.tree.leaves(jax.jit(function)(*inputs)))


def test_results_that_nobody_placed_become_ordinary_arrays():
    mesh = mesh_on(range(8), (2, 4))

    def outputs(x, free):
        uneven = jax.lax.with_sharding_constraint(x[:7] + free, jax.NamedSharding(mesh, P("y")))
        return uneven, x.sum(0), x.reshape(8, 2, 6), x.T, jnp.zeros(3)

    free = np.ones((7, 12), np.float32)
    assert_like_jit(jax.jit(outputs), placed(mesh, P("x", "y"), 8, 12), free)


def test_keys_scalars_keywords_and_static_arguments():
    def noisy(power, x, key, *, scale, name):
        first, second = jax.random.split(key)
        return x**power + scale * jax.random.normal(first, x.shape), second

    jitted = jax.jit(noisy, static_argnums=0, static_argnames="name")
    x, key = placed(mesh_on((4, 5, 6, 7)), P("x", "y"), 4, 6), jax.random.key(1)
    function = partition_jit(jitted, 2, x, key, scale=0.5, name="a")
    ours, theirs = (f(2, np.asarray(x), key, scale=2.0, name="a") for f in (function, jitted))
    assert_same_values(*([y, jax.random.key_data(k)] for y, k in (ours, theirs)))
    with pytest.raises(TypeError, match="static value"):
        function(3, x, key, scale=2.0, name="a")
    with pytest.raises(TypeError, match=r"is float32\[2,6\], but .* for float32\[4,6\]"):
        function(2, x[:2], key, scale=2.0, name="a")


def test_a_donated_argument_is_used_up_and_results_feed_the_next_call():
    x = placed(mesh_on((0, 1, 2, 3)), P("y", "x"), 4, 6)
    expected = np.asarray(x + 0) * 4
    x = x + 0
    double = partition_jit(jax.jit(lambda x: x * 2, donate_argnums=0), x)
    np.testing.assert_array_equal(double(double(x)), expected)
    assert x.is_deleted()


def test_explicit_axes_and_an_unreduced_result():
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        a = jax.device_put(np.arange(32, dtype=np.float32).reshape(4, 8), P("x", "y"))
        b = jax.device_put(np.ones((8, 3), np.float32), P("y"))
        jitted = jax.jit(lambda a, b: jnp.dot(a, b, out_sharding=P("x", unreduced={"y"})))
        function = partition_jit(jitted, a, b)
        assert "replica_groups" not in function.stablehlo
        total = jax.reshard(function(a, b), P())
    np.testing.assert_array_equal(total, np.asarray(a) @ np.asarray(b))


def test_unreduced_gradients_accumulate_from_call_to_call():
    def step(total, w, x):
        return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        values = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32) / 4
        w, x = jax.device_put(values, P(None, "y", reduced={"x"})), jax.device_put(values.T, P("x"))
        first = jax.jit(
            lambda x: jnp.dot(
                x.T, x[:, :1] * jnp.ones(8), out_sharding=P(None, "y", unreduced={"x"})
            )
        )(x)
        jitted = jax.jit(step)
        function = partition_jit(jitted, first, w, x)
        assert "replica_groups" not in function.stablehlo
        ours, theirs = (f(f(first, w, x), w, x) for f in (function, jitted))
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert_same_values([jax.reshard(ours, P())], [jax.reshard(theirs, P())])


@pytest.mark.skipif(not hasattr(jax.sharding, "UnreducedKind"), reason="JAX 0.10 has only sums")
@pytest.mark.parametrize("kind", ["max", "min"])
def test_an_unreduced_extreme_is_made_and_reduced(kind):
    spec = P(unreduced={"x"}, unreduced_kind=jax.sharding.UnreducedKind[kind])
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        x = placed(jax.sharding.get_mesh(), P("x"), 6, 5)
        make = jax.jit(lambda x: getattr(jax.lax, f"reduce_{kind}")(x, (0,), out_sharding=spec))
        pieces = partition_jit(make, x)(x)
        whole = partition_jit(jax.jit(lambda x: jax.reshard(x, P())), pieces)(pieces)
    np.testing.assert_array_equal(whole, getattr(np, kind)(np.asarray(x), 0))


def test_a_function_on_one_device():
    _, result = assert_like_jit(jax.jit(jnp.cumsum), jax.device_put(jnp.ones(5), jax.devices()[3]))
    assert result.devices() == {jax.devices()[3]}


def test_static_arguments_by_keyword_by_default_and_from_the_end():
    def scaled(x, y, k=2):
        return x * k + y

    x = placed(mesh_on((0, 1, 2, 3)), P("x"), 4)
    for jitted in (jax.jit(scaled, static_argnames="k"), jax.jit(scaled, static_argnums=2)):
        assert_like_jit(jitted, x, x)
        assert_like_jit(jitted, x, x, k=3)
        assert_like_jit(jitted, x=x, y=x, k=3)
    function, _ = assert_like_jit(jax.jit(scaled, static_argnums=-1), x, x, 3)
    with pytest.raises(TypeError, match="static value"):
        function(x, x, 3.0)


def test_weak_types_and_unread_arguments_must_match_the_examples():
    x = placed(mesh_on((0, 1, 2, 3)), P("x"), 4).astype(jnp.bfloat16)
    weak, _ = assert_like_jit(jax.jit(lambda x, s: x * s), x, 2.0)
    strong, _ = assert_like_jit(jax.jit(lambda x, s: x * s), x, np.float32(2))
    for function, scale in ((weak, np.float32(2)), (weak, jnp.float32(2)), (strong, 2.0)):
        with pytest.raises(TypeError, match=r"weakly typed float32\[\]"):
            function(x, scale)
    counting, _ = assert_like_jit(jax.jit(lambda unread, x: x * len(unread)), np.ones(3), x)
    with pytest.raises(TypeError, match=r"array 0 of the arguments is float32\[5\]"):
        counting(np.ones(5), x)


def test_host_memory_and_layouts_are_kept():
    from jax.experimental.layout import Format, Layout

    x = placed(mesh_on((0, 1, 2, 3)), P("x"), 4, 2)
    host, turned = x.sharding.with_memory_kind("pinned_host"), Format(Layout((1, 0)), x.sharding)
    _, result = assert_like_jit(jax.jit(lambda x: x * 2, out_shardings=turned), x)
    assert result.format.layout.major_to_minor == (1, 0)
    jitted = jax.jit(lambda x: x * 2, in_shardings=host, out_shardings=host)
    assert assert_like_jit(jitted, jax.device_put(x, host))[1].sharding == host
