// RUN: mesh-opt %s --convert-shard-to-mesh --split-input-file --verify-diagnostics

shard.grid @g(shape = 4)
func.func @halos() {
  // expected-error @below {{halos are not supported}}
  %s = shard.sharding @g split_axes = [[0]] halo_sizes = [0, 1] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @dynamic_halos(%n: i64) {
  // expected-error @below {{halos are not supported}}
  %s = shard.sharding @g split_axes = [[0]] halo_sizes = [0, %n] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @halo_exchange(%x: tensor<4xf32>) {
  // expected-error @below {{halos are not supported}}
  %y = shard.update_halo %x on @g split_axes = [[0]] halo_sizes = [1, 1] : tensor<4xf32>
  return
}

// -----

shard.grid @g(shape = 4)
func.func @offsets() {
  // expected-error @below {{explicit shard offsets are not supported}}
  %s = shard.sharding @g split_axes = [[0]] sharded_dims_offsets = [0, 1, 2, 3, 8] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @returned() -> !shard.sharding {
  %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
  // expected-error @below {{a sharding as a value is not supported, but it is returned here}}
  return %s : !shard.sharding
}

// -----

shard.grid @g(shape = 4)
// expected-error @below {{a sharding as a value is not supported, but @argument takes one}}
func.func @argument(%s: !shard.sharding) {
  return
}

// -----

shard.grid @g(shape = 4)
func.func @sharding_of_a_bare_value(%x: tensor<4xf32>) {
  // expected-error @below {{needs the result of a shard.shard}}
  %s = shard.get_sharding %x : tensor<4xf32> -> !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @uneven_shape() {
  %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
  // expected-error @below {{even cuts only}}
  %n = shard.shard_shape dims = [10] sharding = %s device = [0] : index
  return
}

// -----

shard.grid @g(shape = 4)
func.func @axis_out_of_range() {
  // expected-error @below {{the sharding names axis 1, but @g has shape 4}}
  %s = shard.sharding @g split_axes = [[1]] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @unknown_grid() {
  // expected-error @below {{unknown mesh @other}}
  %s = shard.sharding @other split_axes = [[0]] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @memref(%x: memref<4xf32>) {
  // expected-error @below {{on tensors only}}
  %y = shard.all_reduce %x on @g grid_axes = [0] : memref<4xf32> -> memref<4xf32>
  return
}

// -----

shard.grid @g(shape = 4)
func.func @wrong_result(%x: tensor<4xf32>) {
  // expected-error @below {{expected a result of shape [16], got [8]}}
  %y = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : tensor<4xf32> -> tensor<8xf32>
  return
}
