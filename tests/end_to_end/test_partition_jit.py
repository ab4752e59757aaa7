"""`partition_jit` where a user had `jax.jit`."""

import os
import re
import socket
import subprocess
import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from jax_support import assert_same_values, jax
from partitioning import collectives_in
from support import ROOT

from mesh_dialect import MeshError, partition_jit
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.dialects.properties import integer
from mesh_dialect.ir.types import shape_of

pytestmark = pytest.mark.slow

jnp, P = jax.numpy, jax.P
MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
ROWS, COLUMNS = jax.NamedSharding(MESH, P("x")), jax.NamedSharding(MESH, P(None, "x"))
X, W = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in ((8, 16), (16, 4)))


def product():
    return partition_jit(jnp.matmul, in_shardings=(COLUMNS, ROWS), out_shardings=ROWS)


def test_a_decorator_that_partitions_once_for_each_shape_and_sharding():
    @partition_jit(static_argnames="power", donate_argnums=0, memory_limit="1GB")
    def column_sums(x, power):
        """Sums."""
        return x * 2, (x**power).sum(0)

    modules = []
    for rows, sharding, power in ((8, ROWS, 2), (4, ROWS, 2), (8, COLUMNS, 3), (8, ROWS, 2)):
        x = jax.device_put(X[:rows].copy(), sharding)
        assert_same_values(column_sums(x, power=power)[1:], [(X[:rows] ** power).sum(0)])
        assert x.is_deleted()
        modules.append(column_sums.module)
    assert modules[0] is modules[3] and len(set(modules)) == 3
    assert not collectives_in(modules[2])
    assert (column_sums.__name__, column_sums.__doc__) == ("column_sums", "Sums.")


def test_with_examples_an_array_with_another_sharding_is_moved():
    function = partition_jit(jnp.negative, jax.device_put(X, ROWS))
    assert function(jax.device_put(X, COLUMNS)).sharding.is_equivalent_to(ROWS, 2)


def test_arguments_and_results_on_meshes_that_fit_no_single_one():
    def tiles(shape, names):
        devices = np.array(jax.devices()[:6]).reshape(shape)
        return jax.NamedSharding(jax.sharding.Mesh(devices, names), P(*names))

    wide, tall = tiles((2, 3), ("a", "b")), tiles((3, 2), ("c", "d"))
    x, y = jax.device_put(X[:6, :6], wide), jax.device_put(X[2:, 10:], tall)
    jitted = jax.jit(lambda x, y: (x @ y, x + 1, y * 2), out_shardings=(None, tall, wide))
    ours = partition_jit(jitted, x, y)
    assert_same_values(ours(x, y), jitted(x, y))
    assert_same_values(jax.jit(ours, out_shardings=tall)(x, y), jitted(x, y))
    assert [result.sharding for result in ours(x, y)[1:]] == [tall, wide]
    unspecified = jax.jit(lambda x, y: (x + y, y * 2, y @ x))
    assert_same_values(partition_jit(unspecified)(x, y), unspecified(x, y))


def test_inside_jit_and_eval_shape():
    inner = product()
    outer = jax.jit(lambda x, w: inner(x + 1, w) * 2)
    assert_same_values([outer(X, W)], [(X + 1) @ W * 2])
    assert "stablehlo.reduce_scatter" in outer.lower(X, W).as_text()
    assert_same_values([partition_jit(outer)(X, W)], [(X + 1) @ W * 2])
    assert jax.eval_shape(inner, X, W).shape == inner.eval_shape(X, W).shape == (8, 4)


def test_grad_and_vmap_say_what_to_do():
    with pytest.raises(MeshError, match=r"partition_jit\(jax.grad\(f\)\)"):
        jax.grad(lambda x: product()(x, W).sum())(X)
    with pytest.raises(MeshError, match=r"partition_jit\(jax.vmap\(f\)\)"):
        jax.vmap(product(), (0, None))(X[None], W)


def test_shardings_memory_the_report_and_scope_names():
    def scoped(x, w):
        with jax.named_scope("attention"):
            return x @ w

    function = partition_jit(scoped, in_shardings=(COLUMNS, ROWS), out_shardings=ROWS)
    assert "attention" in function.lower(X, W).compile().as_text()
    assert function.input_shardings == ((COLUMNS, ROWS), {})
    assert function.output_shardings == ROWS
    assert function.memory_analysis().argument_size_in_bytes == (X.nbytes + W.nbytes) // 4
    assert "1 reduce_scatter" in function.report()


def test_compiler_options_reach_xla():
    with pytest.raises(Exception, match="no_such_option"):
        partition_jit(jnp.negative, in_shardings=ROWS, compiler_options={"no_such_option": 1})(X)


def test_a_machine_is_passed_on():
    function = partition_jit(jnp.matmul, in_shardings=(COLUMNS, ROWS), machine="cpu")
    assert_same_values([function(X, W)], [X @ W])
    assert "cpu" in function.report().lower()


def test_the_name_of_an_option_means_the_option_whatever_the_function_calls_its_arguments():
    x = jax.device_put(X, ROWS)
    jitted = jax.jit(lambda x, machine, inline, shift: x * machine * inline + shift)
    scaled = partition_jit(jitted, x, 2.0, 1.0, shift=0.0, machine="cpu", inline=False)
    assert_same_values([scaled(x, 3.0, 2.0, shift=1.0)], [X * 6 + 1])
    assert "cpu" in scaled.report().lower()


def test_a_token_among_the_results():
    function = partition_jit(lambda x: (x * 2, jax.lax.create_token()), in_shardings=ROWS)
    assert_same_values(function(X)[:1], [X * 2])


def test_callbacks_run_once_also_inside_another_jit():
    seen = []

    def doubled(x):
        jax.debug.callback(lambda total: seen.append(float(total)), x.sum())
        return jax.experimental.io_callback(lambda x: x * 2, jax.typeof(X), x)

    def outer(x):
        jax.debug.callback(lambda: seen.append(0.0))
        return function(x)

    function = partition_jit(doubled, in_shardings=ROWS)
    assert_same_values([function(X), jax.jit(outer)(X)], [X * 2] * 2)
    jax.effects_barrier()
    assert_same_values([np.sort(np.abs(seen))], [np.abs([0, X.sum(), X.sum()]).astype(float)], 1e-4)


def test_custom_partitioning_gets_our_shardings():
    from jax.experimental.custom_partitioning import custom_partitioning

    asked = []

    def partition(mesh, operands, result):
        asked.append(operands[0].sharding.spec)
        return mesh, lambda x: jnp.cumsum(x, 1), result.sharding, (operands[0].sharding,)

    running = custom_partitioning(lambda x: jnp.cumsum(x, 1))
    running.def_partition(partition, sharding_rule="i j -> i j", need_replication_factors=("j",))
    function = partition_jit(lambda x: running(x * 2) + 1, in_shardings=ROWS)
    assert_same_values([function(X)], [np.cumsum(X * 2, 1) + 1])
    assert asked == [P("x")] and not collectives_in(function.module)


def test_each_custom_partitioning_gets_shardings_of_its_own():
    from jax.experimental.custom_partitioning import custom_partitioning

    def local_op(function, **rule):
        def partition(mesh, operands, _):
            return mesh, function, operands[0].sharding, (operands[0].sharding,)

        op = custom_partitioning(function)
        op.def_partition(partition, sharding_rule="i j -> i j", **rule)
        return op

    down = local_op(lambda x: jnp.cumsum(x, 0), need_replication_factors=("i",))
    across = local_op(lambda x: jnp.cumsum(x, 1), need_replication_factors=("j",))
    function = partition_jit(
        lambda a, b: (down(a), jax.jit(across)(b)), in_shardings=(COLUMNS, ROWS)
    )
    assert_same_values(function(X, X), [np.cumsum(X, 0), np.cumsum(X, 1)])
    assert not collectives_in(function.module)


def test_random_numbers_without_a_key_agree_wherever_the_program_has_one_value():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))

    def noisy(x):
        return x + jax.lax.rng_uniform(0.0, 1.0, ())

    zeros = jax.device_put(np.zeros((2, 2), "f"), jax.NamedSharding(mesh, P("x", "y")))
    assert len(np.unique(partition_jit(noisy)(zeros))) == 1
    by_row = jax.shard_map(noisy, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    rows = np.asarray(partition_jit(by_row)(zeros))
    assert np.array_equal(rows[:, 0], rows[:, 1])


def test_calls_and_collectives_keep_their_frontend_attributes():
    from jax.experimental.scheduling_groups import scheduling_group
    from jax.experimental.xla_metadata import set_xla_metadata

    @partial(jax.shard_map, mesh=MESH, in_specs=P("x"), out_specs=P())
    def total(x):
        with set_xla_metadata(stream="2"):
            return jax.lax.psum(x, "x")

    flipped = scheduling_group("g")(lambda x: x[::-1])  # Without it, the call would be inlined.
    function = partition_jit(lambda x: (flipped(x)[1:], total(x)), in_shardings=ROWS)
    assert_same_values(function(X), [X[::-1][1:], X.reshape(4, 2, 16).sum(0)])
    assert re.search(r'call @.*scheduling_group = "g"', function.stablehlo)
    assert re.search(r'stablehlo.all_.*stream = "2"', function.stablehlo)


@pytest.mark.parametrize("count, spec", [(8, P("x")), (8, P()), (7, P("x"))])
def test_promises_about_indices_are_kept_unless_there_is_padding(count, spec):
    hints = {"indices_are_sorted": True, "unique_indices": True, "mode": "promise_in_bounds"}
    table = jax.NamedSharding(MESH, P() if spec else P("x"))

    def function(table, indices):
        indices = jax.lax.with_sharding_constraint(indices, jax.NamedSharding(MESH, spec))
        rows = table.at[indices].get(**hints)
        return rows, table.at[indices].add(rows, **hints)

    arguments = X.T, np.arange(count, dtype=np.int32) * 2
    ours = partition_jit(function, in_shardings=(table, None))
    assert_same_values(ours(*arguments), jax.jit(function)(*arguments))
    ops = {op.name: op for op in ours.module.walk()}
    for name, promise in (
        ("stablehlo.gather", "indices_are_sorted"),
        ("stablehlo.scatter", "indices_are_sorted"),
        ("stablehlo.scatter", "unique_indices"),
    ):
        is_padded = shape_of(ops[name].operands[1])[0] not in (count, count / 4)
        assert integer(ops[name], promise) != is_padded


def mapped(body, shape, spec, ids=None):
    devices = np.array(jax.devices())[ids or slice(np.prod(shape))].reshape(shape)
    mesh = jax.sharding.Mesh(devices, ("a", "b")[: len(shape)])
    return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), mesh


def test_collectives_on_a_mesh_of_one_device():
    def body(x):
        moved = [jax.lax.ppermute(x, "a", pairs) for pairs in ([], [(0, 0)])]
        whole = jax.lax.all_gather(x, "a"), jax.lax.all_to_all(x, "a", 1, 0, tiled=True)
        sums = jax.lax.psum(x, "a"), jax.lax.psum_scatter(x, "a", tiled=True)
        return [*moved, *whole, *sums, x + jax.lax.axis_index("a")]

    function, mesh = mapped(body, (1,), P("a"), [5])
    x = jax.device_put(X, jax.NamedSharding(mesh, P("a")))
    assert_same_values(partition_jit(function)(x), jax.jit(function)(x))


@pytest.mark.parametrize(
    "shape, axis, groups",
    [((8,), "a", [[0, 5, 2], [3, 4, 1, 6], [7]]), ((2, 4), "b", [[0], [1, 2, 3]])],
)
def test_reductions_over_groups_of_unequal_sizes(shape, axis, groups):
    def body(x):
        pairs = (jax.lax.psum, x), (jax.lax.pmax, -abs(x)), (jax.lax.pmin, (x * 9).astype("u1"))
        return [reduce(value, axis, axis_index_groups=groups) for reduce, value in pairs]

    function, _ = mapped(body, shape, P(("a", "b")[: len(shape)]))
    assert_same_values(partition_jit(function)(abs(X)), jax.jit(function)(abs(X)))


def test_a_shard_map_on_a_mesh_that_does_not_fit_that_of_the_arguments():
    function, _ = mapped(
        lambda x: jax.lax.psum(x, "a") * jax.lax.axis_index("b"), (3, 2), P("a", "b")
    )
    wide = jax.sharding.Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("c", "d"))
    x = jax.device_put(X[:6, :6], jax.NamedSharding(wide, P("c", "d")))
    assert_same_values([partition_jit(function)(x)], [jax.jit(function)(X[:6, :6])])


def ring_attention(q, k, v):
    """Causal. Each device holds a stretch of the sequence, and keys and values go round."""
    me, length = jax.lax.axis_index("seq"), q.shape[1]
    rows = me * length + jnp.arange(length)

    def step(carry, turn):
        k, v, top, total, out = carry
        columns = (me - turn) % 4 * length + jnp.arange(length)
        scores = jnp.where(rows[:, None] >= columns, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
        new_top = jax.lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        out = out * decay + jnp.einsum("bhqk,bkhd->bhqd", weights, v)
        k, v = jax.lax.ppermute((k, v), "seq", [(i, (i + 1) % 4) for i in range(4)])
        return (k, v, new_top, total * decay + weights.sum(-1, keepdims=True), out), None

    out = jnp.zeros_like(q).swapaxes(1, 2)
    start = k, v, out[..., :1] - 1e9, out[..., :1], out
    *_, total, out = jax.lax.scan(step, start, jnp.arange(4))[0]
    return (out / total).swapaxes(1, 2)


def test_a_llama_step_with_ring_attention_sends_no_more_than_xla(monkeypatch):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("data", "seq"))
    spec = P("data", "seq")
    attend = jax.shard_map(ring_attention, mesh=mesh, in_specs=spec, out_specs=spec)

    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def rotary(x):
        angles = (jnp.arange(32)[:, None] * 0.1 ** jnp.arange(4))[:, None]
        a, b, cos, sin = x[..., :4], x[..., 4:], jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def loss(p, ids):
        x = p["embed"][ids]
        q, k, v = ((norm(x) @ p[name]).reshape(4, 32, 2, 8) for name in "qkv")
        x += attend(rotary(q), rotary(k), v).reshape(x.shape) @ p["o"]
        x += (jax.nn.silu(norm(x) @ p["gate"]) * (norm(x) @ p["up"])) @ p["down"]
        return -(jax.nn.log_softmax(norm(x) @ p["head"]) * jax.nn.one_hot(ids, 24)).mean()

    def step(p, ids):
        return jax.tree.map(lambda w, g: w - g, p, jax.grad(loss)(p, ids))

    shapes = dict.fromkeys("qkvo", (16, 16)) | {"gate": (16, 40), "up": (16, 40), "down": (40, 16)}
    shapes |= {"embed": (24, 16), "head": (16, 24)}
    rng, whole = np.random.default_rng(0), jax.NamedSharding(mesh, P())
    params = {name: rng.normal(size=shape).astype("f4") / 4 for name, shape in shapes.items()}
    ids = rng.integers(24, size=(4, 32), dtype=np.int32)
    options = {"in_shardings": (whole, jax.NamedSharding(mesh, spec)), "out_shardings": whole}
    ours, theirs = partition_jit(step, **options), jax.jit(step, **options)
    assert_same_values(*(jax.tree.leaves(f(params, ids)) for f in (ours, theirs)))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    traffic = import_module("peers.xla").traffic(theirs.lower(params, ids).as_text(), 8)
    assert summarize(ours.module, "main").bytes_sent <= traffic.credited


TWO_PROCESSES = """
import sys, jax, numpy as np
from mesh_dialect import partition_jit
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
values = np.arange(24, dtype=np.float32).reshape(8, 3)
x = jax.make_array_from_callback((8, 3), jax.NamedSharding(mesh, jax.P("x")), values.__getitem__)
gram = partition_jit(lambda x: x.T @ x, out_shardings=jax.NamedSharding(mesh, jax.P()))
np.testing.assert_array_equal(gram(x).addressable_data(0), values.T @ values)
"""


def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {
        k: v for k, v in os.environ.items() if k != "XLA_FLAGS" and "proxy" not in k.lower()
    }
    command = [sys.executable, "-c", TWO_PROCESSES, address]
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
