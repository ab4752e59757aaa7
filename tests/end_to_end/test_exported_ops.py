"""Ops that only exporters write, against JAX's and XLA's values."""

import numpy as np
import pytest
from jax_support import assert_same_values, jax, run_reference
from partitioning import after, checked, collectives_in

from mesh_dialect import PartitionPass

jnp, lax, P = jax.numpy, jax.lax, jax.P
MESH = jax.sharding.Mesh(np.array(jax.devices()[:8]).reshape(4, 2), ("x", "y"))


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def jitted(function, *specs):
    return jax.jit(function, in_shardings=[jax.NamedSharding(MESH, spec) for spec in specs])


@pytest.mark.slow
@pytest.mark.parametrize(
    "specs",
    [
        (P(), P("x")),
        (P("x"), P(None, None, "y")),
        (P("y"), P("x")),
        (P("x", "y"), P(None, "y")),
    ],
)
@pytest.mark.parametrize("sizes", [(3, 0, 9, 1, 0, 2, 5, 4), (0, 0, 0, 17, 0, 0, 0, 1)])
def test_ragged_dot_and_its_gradients(specs, sizes):
    def experts(tokens, weights, sizes):
        result, backward = jax.vjp(lambda t, w: lax.ragged_dot(t, w, sizes), tokens, weights)
        return result, *backward(result)

    inputs = normal(24, 6), normal(8, 6, 10), np.array(sizes, np.int32)
    traced = jitted(experts, *specs, P()).trace(*inputs)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("chlo.ragged_dot<") == 3
    assert_same_values(checked(text, inputs=inputs).results, experts(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 12])
def test_a_symbolic_batch_stays_split(rows):
    def model(ids, table):
        hidden = table[ids].reshape(ids.shape[0], -1) + jnp.arange(ids.shape[0])[:, None]
        return jax.nn.softmax(hidden.reshape(-1, 6, 5))

    shape = jax.export.symbolic_shape("4*b, 3")
    ids, table = np.arange(rows * 3, dtype=np.int32).reshape(rows, 3) % 7, normal(7, 10)
    exported = jax.export.export(jitted(model, P("x"), P()))(
        jax.ShapeDtypeStruct(shape, ids.dtype), table
    )
    run = checked(exported.mlir_module(), inputs=[ids, table])
    assert_same_values(run.results, [model(ids, table)])
    assert run.bytes_sent == 0


def test_symbolic_slices_and_pads():
    def shifted(x):
        return jnp.pad(
            lax.slice(x, (1, 0), (x.shape[0], 3), (2, 1)),
            ((x.shape[0], 1), (0, 2)),
            constant_values=7,
        )

    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4*b, 6"), np.float32)
    text = jax.export.export(jitted(shifted, P("x")))(example).mlir_module()
    assert "real_dynamic_slice" in text and "dynamic_pad" in text
    assert_same_values(checked(text, inputs=[normal(8, 6)]).results, [shifted(normal(8, 6))])


def test_a_label_for_each_row_is_looked_up_in_place():
    def picked(logits, labels):
        return logits[jnp.arange(8), labels]

    inputs = normal(8, 5), np.arange(8, dtype=np.int32) % 7 - 2
    run = checked(jitted(picked, P("x"), P("x")).lower(*inputs).as_text(), inputs=inputs)
    assert_same_values(run.results, [jax.jit(picked)(*inputs)])
    assert run.bytes_sent == 0


def test_random_bits_do_not_depend_on_the_mesh():
    def bits(state):
        new, bits = lax.rng_bit_generator(state, (8, 6))
        return new, lax.with_sharding_constraint(bits, jax.NamedSharding(MESH, P("x")))

    state = np.arange(4, dtype=np.uint32)
    run = checked(jitted(bits, P("y")).lower(state).as_text(), inputs=[state])
    assert_same_values(run.results, lax.rng_bit_generator(state, (8, 6)))


@pytest.mark.slow
def test_batch_norms_reduce_their_statistics():
    x, v = "tensor<8x3x5xf32>", "tensor<3xf32>"
    fields = "<{epsilon = 0.125 : f32, feature_index = 1 : i64}>"
    text = f"""module attributes {{mhlo.num_partitions = 8 : i32}} {{
sdy.mesh @m = <["x"=8]>
func.func @main(%x: {x} {{sdy.sharding = #sdy.sharding<@m, [{{"x"}}, {{}}, {{}}]>}}, %s: {v}, %o: {v})
    -> ({x}, {x}, {x}, {v}, {v}) {{
  %y, %m, %v = "stablehlo.batch_norm_training"(%x, %s, %o) {fields} : ({x}, {v}, {v}) -> ({x}, {v}, {v})
  %i = "stablehlo.batch_norm_inference"(%y, %o, %s, %m, %v) {fields} : ({x}, {v}, {v}, {v}, {v}) -> {x}
  %g:3 = "stablehlo.batch_norm_grad"(%x, %s, %m, %v, %i) {fields} : ({x}, {v}, {v}, {v}, {x}) -> ({x}, {v}, {v})
  return %y, %i, %g#0, %g#1, %g#2 : {x}, {x}, {x}, {v}, {v}
}}}}"""
    inputs = normal(8, 3, 5), normal(3), normal(3, 2)[:, 0]
    assert_same_values(checked(text, inputs=inputs).results, run_reference(text, inputs))
    assert set(collectives_in(after(text, PartitionPass()))) == {"all_reduce"}
