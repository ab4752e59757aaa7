// RUN: mesh-opt %s --convert-shard-to-mesh --split-input-file --verify-diagnostics

shard.grid @g(shape = 4)
func.func @halos_of_an_uneven_cut(%x: tensor<10xf32>) {
  %s = shard.sharding @g split_axes = [[0]] halo_sizes = [0, 1] : !shard.sharding
  // expected-error @below {{halos need an even cut, but 4 devices do not divide 10}}
  %y = shard.shard %x to %s : tensor<10xf32>
  return
}

// -----

shard.grid @g(shape = 4)
func.func @dynamic_halos(%n: i64) {
  // expected-error @below {{`halo_sizes` must be constants}}
  %s = shard.sharding @g split_axes = [[0]] halo_sizes = [0, %n] : !shard.sharding
  return
}

// -----

shard.grid @g(shape = 4)
func.func @halos_wider_than_the_rows_between(%x: tensor<4xf32>) {
  // expected-error @below {{halos of 2 and 1 rows do not fit dimension 0}}
  %y = shard.update_halo %x on @g split_axes = [[0]] halo_sizes = [2, 1] : tensor<4xf32>
  return
}

// -----

shard.grid @g(shape = 4)
func.func @offsets_of_another_size(%x: tensor<9xf32>) {
  %s = shard.sharding @g split_axes = [[0]] sharded_dims_offsets = [0, 1, 2, 3, 8] : !shard.sharding
  // expected-error @below {{must be 5 numbers that rise from 0 to 9}}
  %y = shard.shard %x to %s : tensor<9xf32>
  return
}

// -----

shard.grid @g(shape = 4)
func.func @chosen(%c: i1) -> !shard.sharding {
  %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
  // expected-error @below {{a sharding as a value is not supported, but arith.select takes one}}
  %t = arith.select %c, %s, %s : !shard.sharding
  return %t : !shard.sharding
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
func.func @neighbours_of_no_device(%i: index) {
  // expected-error @below {{expected 1 coordinates of a device, got 2}}
  %n:2 = shard.neighbors_linear_indices on @g[%i, %i] split_axes = [0] : index, index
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
func.func @wrong_result(%x: tensor<4xf32>) {
  // expected-error @below {{expected a result of shape [16], got [8]}}
  %y = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : tensor<4xf32> -> tensor<8xf32>
  return
}
