"""JAX programs, partitioned by us and held against what XLA computes on one device."""

import json
import sys

import numpy as np
import pytest
from partitioning import after, collectives_in
from support import ROOT, peer_module, shared

from mesh_dialect import MeshWarning, PartitionPass, partition_jit, simulate
from mesh_dialect.analysis.summary import summarize

jax = peer_module("jax")
sys.path.append(str(ROOT / "benchmarks"))

import jax.numpy as jnp
import models
from jax import lax
from jax_support import (
    assert_same_values,
    lowered_text,
    model_inputs,
    model_text,
    run_reference,
    seeded_inputs,
)

MODELS = [
    "megatron_mlp",
    "megatron_block_sp",
    "gpt_dp",
    "gpt_fsdp",
    "gpt_fsdp_tp",
    "gpt_zero1",
    "gpt_scan_dp",
    "gpt_scan_fsdp",
    "gpt_scan_fsdp_tp",
    "gpt_scan_zero1",
    "moe_ep",
    "convnet_dp",
    "decode_kv",
]


def agrees_with_xla(text, inputs, tolerance=None, **options):
    partitioned = after(text, PartitionPass(**options))
    run = simulate(partitioned, "main", inputs)
    assert_same_values(run.results, run_reference(text, inputs), tolerance)
    return partitioned, run


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_shared_model(name):
    peer = json.loads(shared("models/peers.json").read_text())[name]
    partitioned, run = agrees_with_xla(model_text(name), model_inputs(name), 2e-4)
    summary = summarize(partitioned, "main")
    assert run.bytes_sent == summary.bytes_sent <= peer["xla_fused_merged"]
    assert summary.dot_flops <= 1.05 * peer["dot_flops_per_device"]
    whole = summarize(after(model_text(name)), "main")
    assert 8 * summary.convolution_flops == whole.convolution_flops


@pytest.mark.slow
def test_flax_step_with_dropout_in_bf16():
    peer_module("flax")
    step = models.flax_step()
    agrees_with_xla(step.text(), jax.tree.leaves(step.inputs()), 3e-2)


def split(x, *spec):
    """A constraint takes uneven sizes, which an argument's sharding does not."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def ties(x):
    return jnp.round(8 * x)


def image(x):
    return jnp.broadcast_to(x[:, None, None, :], (x.shape[0], 5, 5, 6)) * jnp.arange(5.0)[:, None]


def pool(x, size, stride):
    return lax.reduce_window(x, -jnp.inf, lax.max, (size, size), (stride, stride), "SAME")


def convolve(x, groups):
    filters = jnp.arange(9.0 * 36 / groups).reshape(3, 3, 6 // groups, 6) % 7
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image(x), filters, (1, 2), "SAME", None, None, numbers, groups)


TRAPS = {
    "slice past the end": lambda x, i: lax.dynamic_slice(x, (i[0] + 90, i[1]), (2, 3)),
    "slice before the start": lambda x, i: lax.dynamic_slice(x, (i[0] - 90, i[1]), (2, 6)),
    "slice across tiles": lambda x, i: lax.dynamic_slice_in_dim(x, i[2] % 2, len(x) - 1),
    "update past the end": lambda x, i: lax.dynamic_update_slice(x, jnp.ones((2, 2)), (i[0] + 90, i[1])),
    "update across tiles": lambda x, i: lax.dynamic_update_slice(x, -x[1:], (i[2] % 2, 0)),
    "argmax": lambda x, i: (jnp.argmax(x, 0), jnp.argmin(x, 1), jnp.argmax(x)),
    "argmax with ties": lambda x, i: (jnp.argmax(ties(x), 0), jnp.argmin(ties(x).astype(int), 0)),
    "argmax of NaN and -inf": lambda x, i: (jnp.argmax(jnp.log(x), 0), jnp.argmax(x - jnp.inf, 0)),
    "running sum": lambda x, i: (jnp.cumsum(x, 0), lax.cummax(x, 0, reverse=True)),
    "sort": lambda x, i: (jnp.sort(x, 0), jnp.argsort(ties(x), 0), lax.top_k(x.T, 2)),
    "roll": lambda x, i: (jnp.roll(x, 1, 0), jnp.roll(x, len(x) // 2 + 1, 0), jnp.roll(x, i[0], 0)),
    "pad": lambda x, i: (jnp.pad(x, ((9, 7), (0, 1)), constant_values=3), jnp.pad(x, 2, "reflect")),
    "reverse and stride": lambda x, i: (x[::-1], x[::2], x[1::2, ::3]),
    "mean": lambda x, i: (x.mean(), x.mean(0), x.var(0), (x + 1).prod(0), (x > 0).any(0), (x > 0).all(0)),
    "softmax": lambda x, i: (jax.nn.softmax(x, 0), jax.nn.standardize(x, 0), jax.nn.logsumexp(x)),
    "lookup": lambda x, i: (x[split(i, "a")], jnp.take(x, split(i - 3, "a"), 0, mode="fill", fill_value=9)),
    "lookup along a row": lambda x, i: jnp.take_along_axis(x, (ties(x) % 6).astype(int), 1),
    "scatter": lambda x, i: (x.at[split(i, "a")].add(1.0), x.at[i].max(0.1), x.at[i[0]].set(5.0)),
    "segment sum": lambda x, i: jax.ops.segment_sum(x, (ties(x[:, 0]) % 3).astype(int), 3),
    "random bits": lambda x, i: x + jax.random.bernoulli(jax.random.key(i[0]), 0.5, x.shape),
    "branches": lambda x, i: lax.switch(i[0] % 3, [jnp.sin, lambda v: v - v.sum(0), jnp.abs], x),
    "while": lambda x, i: lax.while_loop(lambda v: jnp.abs(v).sum() < 99, lambda v: 2 * v, x),
    "scan": lambda x, i: lax.scan(lambda c, row: (c + row, c * row), x[0], x),
    "pooling": lambda x, i: (pool(x, 3, 2), pool(x, 7, 1), jax.grad(lambda v: pool(v, 2, 2).sum())(x)),
    "blur": lambda x, i: jax.scipy.signal.convolve(x, jnp.arange(6.0).reshape(3, 2), "full"),
    "barrier": lambda x, i: lax.optimization_barrier((x.T @ x, x)),
    "convolution": lambda x, i: [convolve(x, groups) for groups in (1, 2, 6)],
    "convolution gradient": lambda x, i: jax.grad(lambda v: jnp.square(convolve(v, 2)).sum())(x),
    "bits": lambda x, i: (lax.bitcast_convert_type(x, jnp.uint32).max(0), lax.bitcast_convert_type(x, jnp.uint8)),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, 10, 3], ids=["even", "uneven", "empty tiles"])
@pytest.mark.parametrize("trap", TRAPS)
def test_faults_of_other_partitioners(trap, rows):
    def program(x, i):
        results = jax.tree.leaves(TRAPS[trap](split(x, "a", "b"), i))
        return [split(r, "a") if r.ndim and len(r) >= rows else r for r in results]

    text = lowered_text(program, np.zeros((rows, 6), "f4"), np.zeros(5, "i4"))
    agrees_with_xla(text, seeded_inputs(text), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "most_bytes"),
    [
        (lambda x: (jnp.sort(x, 1), lax.top_k(x, 3), jnp.cumsum(x, 1)), 0),
        (lambda x: lax.dynamic_update_slice(x, jnp.ones((3, 64)), (jnp.int32(9), 0)), 0),
        (lambda x: split(jax.nn.softmax(x, 0), "a"), 2 * 1.5 * 256),
        (lambda x: jnp.argmax(x, 0), 2 * 3 * 256),
        (lambda x: split(x[::-1], "a"), 64 * 256),
        (lambda x: jax.value_and_grad(lambda v: pool(v, 2, 2).max(1)[0])(x)[1], 2 * 256),
        (lambda x: split(pool(x, 3, 1), "a"), 2 * 256),
        (lambda x: split(jax.scipy.signal.convolve(x, jnp.ones((3, 3)), "same"), "a"), 2 * 256),
        (lambda x: split(jnp.roll(x, 1, 0), "a"), 256),
        (lambda x: split(jnp.roll(x, -5, 0), "a"), 5 * 256),
    ],
)
def test_rows_stay_where_they_are(program, most_bytes):
    text = lowered_text(lambda x: program(split(x, "a")), np.zeros((256, 64), "f4"))
    assert agrees_with_xla(text, seeded_inputs(text))[1].bytes_sent <= most_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [jnp.linalg.inv, jnp.linalg.cholesky, lambda x: lax.approx_max_k(x, 2)]
)
def test_library_calls_split_their_batch(program):
    x = (np.eye(4) * np.arange(2, 10)[:, None, None] + np.arange(4) / 16).astype("f4")
    jitted = jax.jit(lambda x: program(split(x, ("a", "b"))))
    ours = partition_jit(jitted, x)
    assert not collectives_in(ours.module)
    assert_same_values(jax.tree.leaves(ours(x)), jax.tree.leaves(jitted(x)))


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_a_memory_limit_gathers_again(scan):
    step = models.gpt_step("fsdp", 4, 64, 128, scan=scan, length=4, vocabulary=64)
    text = step.text()
    free = summarize(after(text, PartitionPass()), "main")
    limit = free.peak_bytes - (1 + 3 * scan) * 4 * 12 * 64 * 64
    partitioned, run = agrees_with_xla(
        text, jax.tree.leaves(step.inputs()), 2e-4, memory_limit=limit
    )
    assert summarize(partitioned, "main").peak_bytes <= limit
    assert run.bytes_sent > free.bytes_sent


@pytest.mark.slow
def test_a_missed_memory_limit_says_by_how_much():
    with pytest.raises(
        MeshWarning, match=r"needs \d+ bytes per device, \d+ more than the memory limit of 1000"
    ):
        after(models.gpt_step("fsdp", 1).text(), PartitionPass(memory_limit=1000))


@pytest.mark.slow
def test_sequence_parallelism_has_no_all_reduce():
    mesh = models.make_mesh(model=8)

    def blocks(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return x

    def array(shape, *spec):
        return jax.ShapeDtypeStruct(shape, "f4", sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    x, layer = (
        array((2, 2048, 4096), None, "model"),
        [array((4096, 16384), None, "model"), array((16384, 4096), "model")],
    )
    text = lowered_text(blocks, x, *layer * 3, out_shardings=x.sharding)
    assert collectives_in(after(text, PartitionPass())) == {"all_gather": 3, "reduce_scatter": 3}
