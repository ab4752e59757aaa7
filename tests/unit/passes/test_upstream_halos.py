"""`halo_sizes`, `sharded_dims_offsets` and the ops that serve them, with upstream's meaning."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlir_runner import run_on_mlir_ranks
from partitioning import after, staged, tensor

from mesh_dialect import PartitionPass, check, print_module, simulate
from mesh_dialect.passes.mesh_to_shard import MeshToShardPass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass


def doubled(grid, shape, source, target):
    type_ = tensor(shape, "i32")
    return f"""
shard.grid @g(shape = {grid})
func.func @main(%x: {type_}) -> {type_} {{
  %source = shard.sharding @g split_axes = {source} : !shard.sharding
  %target = shard.sharding @g split_axes = {target} : !shard.sharding
  %0 = shard.shard %x to %source : {type_}
  %1 = arith.addi %0, %0 : {type_}
  %2 = shard.shard %1 to %target annotate_for_users : {type_}
  return %2 : {type_}
}}"""


def test_a_result_has_its_neighbours_rows_and_corners():
    text = doubled("2x3", (8, 9), "[[0], [1]]", "[[0], [1]] halo_sizes = [1, 2, 4, 0]")
    x = np.arange(72, dtype=np.int32).reshape(8, 9)
    tiles = x.reshape(2, 4, 3, 3).swapaxes(1, 2).reshape(6, 4, 3)
    (results,) = simulate(after(text, PartitionPass()), "main", [tiles], per_device=True).results
    padded = np.pad(2 * x, [(1, 2), (4, 0)], constant_values=-1)
    for result, (i, j) in zip(results, np.ndindex(2, 3), strict=True):
        expected = padded[4 * i :, 3 * j :][:7, :7]
        np.testing.assert_array_equal(result[expected >= 0], expected[expected >= 0])


def test_an_argument_is_read_from_its_offsets():
    text = doubled("3", (12,), "[[0]] sharded_dims_offsets = [0, 7, 8, 12]", "[[0]]")
    tiles = np.array([range(7), [7, *[-1] * 6], [8, 9, 10, 11, -1, -1, -1]], np.int32)
    (results,) = simulate(after(text, PartitionPass()), "main", [tiles], per_device=True).results
    np.testing.assert_array_equal(results.ravel(), 2 * np.arange(12))


CUTS = st.one_of(
    st.lists(st.integers(0, 12), min_size=3, max_size=3).map(
        lambda inner: f"sharded_dims_offsets = {[0, *sorted(inner), 12]}"
    ),
    st.lists(st.integers(0, 5), min_size=2, max_size=2).map("halo_sizes = {}".format),
)
SPLITS = st.sampled_from(["[[0, 1]]", "[[1, 0]]", "[[], [0, 1]]"])


@pytest.mark.slow
@given(SPLITS, CUTS, SPLITS, CUTS)
@settings(max_examples=30)
def test_any_cut_keeps_the_values_and_is_written_back(source, cut, target, other):
    text = doubled("2x2", (12, 12), f"{source} {cut}", f"{target} {other}")
    original, written = (
        after(text, ShardToMeshPass()),
        after(text, ShardToMeshPass(), MeshToShardPass()),
    )
    assert cut in print_module(written) or cut == "halo_sizes = [0, 0]"
    partitioned = after(print_module(written), PartitionPass())
    check(original, partitioned, "main")
    assert print_module(staged(text)).count("mesh.shift") == print_module(partitioned).count(
        "mesh.shift"
    )


@pytest.mark.parametrize("rows", [7, "?"])
def test_update_halo_fills_the_margins_but_for_the_edges_of_the_grid(rows):
    type_ = tensor((rows, 6), "i32")
    text = f"""
shard.grid @g(shape = 2x3)
func.func @main(%x: {type_}) -> {type_} {{
  %y = shard.update_halo %x on @g split_axes = [[1], [0]] halo_sizes = [2, 1, 1, 2] : {type_}
  return %y : {type_}
}}"""
    tiles = np.arange(6 * 7 * 6, dtype=np.int32).reshape(2, 3, 7, 6)
    run = simulate(
        after(text, ShardToMeshPass()), "main", [tiles.reshape(6, 7, 6)], per_device=True
    )
    tiles = tiles.copy()
    tiles[1:, :, 2:6, :1], tiles[:-1, :, 2:6, 4:] = tiles[:-1, :, 2:6, 3:4], tiles[1:, :, 2:6, 1:3]
    tiles[:, 1:, :2], tiles[:, :-1, 6:] = tiles[:, :-1, 4:6], tiles[:, 1:, 2:3]
    np.testing.assert_array_equal(run.results[0], tiles.reshape(6, 7, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "cut",
    [
        "split_axes = [[0]] halo_sizes = [1, 2]",
        "split_axes = [[0], [1]] halo_sizes = [1, 1, 1, 1]",
        "split_axes = [[1], [0]] halo_sizes = [2, 1, 1, 2]",
    ],
)
def test_update_halo_on_a_buffer_is_upstreams_own(cut, tmp_path):
    program = f"""
shard.grid @g(shape = 2x3)
func.func @update(%x: memref<7x6xi64>) {{
  %y = shard.update_halo %x on @g {cut} : memref<7x6xi64>
  return
}}"""
    tiles = np.arange(6 * 7 * 6).reshape(6, 7, 6)
    judge = f"""
func.func private @printMemrefI64(memref<*xi64>)
memref.global @tiles : memref<6x7x6xi64> = dense<{tiles.tolist()}>
func.func @judge() {{
  mpi.init
  %rank = shard.process_linear_index on @g : index
  %tiles = memref.get_global @tiles : memref<6x7x6xi64>
  %own = memref.subview %tiles[%rank, 0, 0] [1, 7, 6] [1, 1, 1]
      : memref<6x7x6xi64> to memref<7x6xi64, strided<[6, 1], offset: ?>>
  %x = memref.alloc() : memref<7x6xi64>
  memref.copy %own, %x : memref<7x6xi64, strided<[6, 1], offset: ?>> to memref<7x6xi64>
  call @update(%x) : (memref<7x6xi64>) -> ()
  %any = memref.cast %x : memref<7x6xi64> to memref<*xi64>
  call @printMemrefI64(%any) : (memref<*xi64>) -> ()
  mpi.finalize
  return
}}"""
    theirs = run_on_mlir_ranks(program + judge, 6, tmp_path)
    (ours,) = simulate(
        after(program, ShardToMeshPass()), "update", [tiles], per_device=True
    ).results
    np.testing.assert_array_equal(ours, theirs)


def test_neighbours_and_the_shapes_of_uneven_blocks():
    text = """
shard.grid @g(shape = 2x4)
func.func @main() -> (index, index, index, index, index) {
  %i:2 = shard.process_multi_index on @g : index, index
  %near:2 = shard.neighbors_linear_indices on @g[%i#0, %i#1] split_axes = [1] : index, index
  %even = shard.sharding @g split_axes = [[1], [0]] : !shard.sharding
  %n:2 = shard.shard_shape dims = [10, 6] sharding = %even device = [%i#0, %i#1] : index, index
  %given = shard.sharding @g split_axes = [[0]] sharded_dims_offsets = [0, 2, 9] : !shard.sharding
  %m = shard.shard_shape dims = [9] sharding = %given device = [%i#0, %i#1] : index
  return %near#0, %near#1, %n#0, %n#1, %m : index, index, index, index, index
}"""
    run = simulate(after(text, ShardToMeshPass()), "main", [], per_device=True)
    assert [result.tolist() for result in run.results] == [
        [-1, 0, 1, 2, -1, 4, 5, 6],
        [1, 2, 3, -1, 5, 6, 7, -1],
        [2, 2, 3, 3] * 2,
        [3] * 8,
        [2] * 4 + [7] * 4,
    ]
