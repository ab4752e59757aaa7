"""Programs that XLA would get wrong as they stand."""

import numpy as np
import pytest
from jax_support import jax, run_reference
from partitioning import after

from mesh_dialect import PartitionPass, partition_jit, print_module
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass

jnp = jax.numpy
MOVES = {
    "pad": lambda xp, x: xp.pad(x, [(3, 1), (0, 1)]),
    "concatenate": lambda xp, x: xp.concatenate([xp.pad(x, [(0, 0), (1, 0)])[:, :3], x[:4]]),
    "select": lambda xp, x: xp.where(xp.tri(16, 4, dtype=bool), xp.pad(x, [(0, 0), (0, 1)]), 0),
}


@pytest.mark.parametrize("name", MOVES)
def test_bf16_is_chosen_as_bits(name):
    """On the way through f32, some CPUs flush subnormals, and all change a signalling NaN."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    bits = np.arange(1, 49, dtype=np.uint16).reshape(16, 3) + np.uint16([0, 0x7F80, 0x8000])
    ours = partition_jit(lambda x: MOVES[name](jnp, x), in_shardings=rows, out_shardings=rows)
    got = np.asarray(ours(bits.view(jnp.bfloat16))).view(np.uint16)
    np.testing.assert_array_equal(got, MOVES[name](np, bits))


def test_the_pass_alone_keeps_a_slice_of_a_slice_in_range():
    text = """
func.func @main(%x: tensor<9xi32>, %i: tensor<i32>, %j: tensor<i32>) -> tensor<1xi32> {
  %0 = stablehlo.dynamic_slice %x, %i, sizes = [3] : (tensor<9xi32>, tensor<i32>) -> tensor<3xi32>
  %1 = stablehlo.dynamic_slice %0, %j, sizes = [1] : (tensor<3xi32>, tensor<i32>) -> tensor<1xi32>
  return %1 : tensor<1xi32>
}"""
    written = print_module(after(text, MeshToStableHLOPass()))
    (got,) = run_reference(written, [np.arange(9, dtype=np.int32), np.int32(3), np.int32(5)])
    assert got.tolist() == [5]


def test_the_pass_alone_starts_a_sum_of_one_element_from_zero():
    text = """
func.func @main(%x: tensor<1x2xf32>) -> tensor<2xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0]
      : (tensor<1x2xf32>, tensor<f32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}"""
    written = print_module(after(text, MeshToStableHLOPass()))
    (got,) = run_reference(written, [np.full((1, 2), -0.0, np.float32)])
    assert not np.signbit(got).any()


def _on_two_replicas(text, tiles):
    from jax.extend.backend import get_compile_options

    written = print_module(after(text, PartitionPass(), MeshToStableHLOPass()))
    devices = jax.devices()[:2]
    loaded = devices[0].client.compile_and_load(written, devices, get_compile_options(2, 1))
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("x",)), jax.P())
    shards = jax.device_put(list(tiles), devices)
    array = jax.make_array_from_single_device_arrays(tiles[0].shape, everywhere, shards)
    (result,) = loaded.execute_sharded([array]).disassemble_into_single_device_arrays()
    return np.asarray(result[0])


def test_the_pass_alone_keeps_a_split_sum_of_negative_zeros():
    text = """
mesh.mesh @m(shape = 2)
func.func @main(%x: tensor<6x4xf32>) -> tensor<4xf32> {
  %rows = mesh.shard %x to <@m, [[0]]> : tensor<6x4xf32>
  %zero = stablehlo.constant dense<-0.0> : tensor<f32>
  %0 = stablehlo.reduce(%rows init: %zero) applies stablehlo.add across dimensions = [0]
      : (tensor<6x4xf32>, tensor<f32>) -> tensor<4xf32>
  %1 = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<4xf32>
  return %1 : tensor<4xf32>
}"""
    assert np.signbit(_on_two_replicas(text, np.full((2, 3, 4), -0.0, np.float32))).all()


def test_the_pass_alone_gathers_bf16_as_bits():
    text = """
mesh.mesh @m(shape = 2)
func.func @main(%x: tensor<6xbf16>) -> tensor<6xbf16> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<6xbf16>
  %1 = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<6xbf16>
  return %1 : tensor<6xbf16>
}"""
    bits = np.uint16([[0x0001, 0x7F81, 0x8002], [0xFFA5, 0x8000, 0x7FC3]])
    got = _on_two_replicas(text, bits.view(jnp.bfloat16))
    np.testing.assert_array_equal(got.view(np.uint16), bits.ravel())
