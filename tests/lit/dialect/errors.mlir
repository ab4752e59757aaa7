// RUN: mesh-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{mesh sizes must be positive}}
mesh.mesh @m(shape = 2x0)

// -----

// expected-error @below {{device_ids has 3 entries}}
mesh.mesh @m(shape = 2) {device_ids = array<i64: 1, 2, 3>}

// -----

// expected-error @below {{repeats device 4}}
mesh.mesh @m(shape = 2) {device_ids = array<i64: 4, 4>}

// -----

// expected-error @below {{negative id -1}}
mesh.mesh @m(shape = 2) {device_ids = array<i64: 4, -1>}

// -----

// expected-error @below {{the limit is 16777216}}
mesh.mesh @m(shape = 65536x65536)

// -----

// expected-error @below {{rank 17; the limit is 16}}
mesh.mesh @m(shape = 1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1)

// -----

mesh.mesh @all(shape = 4)
// expected-error @below {{takes 3..4 of axis 0}}
mesh.mesh @m(shape = 2) {parent = @all, offsets = array<i64: 3>}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{unknown mesh @other: the meshes are @m}}
  %0 = mesh.shard %x to <@other, [[0]]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{names axis 2, but @m has shape 2x3}}
  %0 = mesh.shard %x to <@m, [[], [2]]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{uses mesh axis 0 twice}}
  %0 = mesh.shard %x to <@m, [[0]], partial = sum[0]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{splits 3 dimensions, but the tensor has rank 2}}
  %0 = mesh.shard %x to <@m, [[], [], [0]]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{the part 1:(1)2 does not divide axis 1}}
  %0 = mesh.shard %x to <@m, [[1:(1)2]]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{expected a reduction kind}}
  %0 = mesh.shard %x to <@m, [[]], partial = mean[0]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{mesh axis 1 is used twice}}
  %0 = mesh.all_reduce %x on @m mesh_axes = [1, 1] : tensor<6x12xf32> -> tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{mesh axis 5 is out of range}}
  %0 = mesh.process_multi_index on @m axes = [5] : index
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{expected 2 results}}
  %0 = mesh.mesh_shape @m : index
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{expected a result of shape [18x12], got [12x12]}}
  %0 = mesh.all_gather %x on @m mesh_axes = [1] gather_axis = 0 : tensor<6x12xf32> -> tensor<12x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{slice_axis 2 is out of range}}
  %0 = mesh.all_slice %x on @m mesh_axes = [1] slice_axis = 2 : tensor<6x12xf32> -> tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{but the result f64}}
  %0 = mesh.shift %x on @m mesh_axes = [1] shift_axis = 1 offset = 1 : tensor<6x12xf32> -> tensor<6x12xf64>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{shift_axis 0 is not among}}
  %0 = mesh.shift %x on @m mesh_axes = [1] shift_axis = 0 offset = 1 : tensor<6x12xf32> -> tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{coordinate 3 of `root` is out of range}}
  %0 = mesh.broadcast %x on @m mesh_axes = [1] root = [3] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{the same axes as mesh_axes}}
  %0 = mesh.collective_permute %x on @m mesh_axes = [0] target_axes = [1] : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{one device receives twice}}
  %0 = mesh.collective_permute %x on @m mesh_axes = [1] pairs = [[0, 1], [2, 1]] : tensor<6x12xf32>
  return
}
