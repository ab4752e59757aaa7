// RUN: mesh-opt %s --convert-shard-to-mesh | FileCheck %s
// RUN: mesh-opt %s --mlir-print-op-generic | mesh-opt --convert-shard-to-mesh | FileCheck %s

// CHECK: mesh.mesh @g(shape = 2x3) {device_ids = array<i64: 7, 6, 5, 4, 3, 2>}
shard.grid @g(shape = 2x3) {device_ids = array<i64: 7, 6, 5, 4, 3, 2>}

// CHECK-LABEL: @sharding_values_become_attributes
// CHECK-NEXT:  %a = mesh.shard %x to <@g, {{\[\[}}], [1, 0]]> : tensor<4x12xf32>
// CHECK-NEXT:  %b = mesh.shard %a to <@g, {{\[\[}}]]> annotate_for_users : tensor<4x12xf32>
// CHECK-NEXT:  %c = mesh.shard %y to <@g, {{\[\[}}], [1, 0]]> : tensor<4x12xf32>
// CHECK-NEXT:  return
func.func @sharding_values_become_attributes(%x: tensor<4x12xf32>, %y: tensor<4x12xf32>) {
  %columns = shard.sharding @g split_axes = [[], [1, 0]] : !shard.sharding
  %whole = shard.sharding @g split_axes = [[]] : !shard.sharding
  %a = shard.shard %x to %columns : tensor<4x12xf32>
  %b = shard.shard %a to %whole annotate_for_users : tensor<4x12xf32>
  %like_a = shard.get_sharding %a : tensor<4x12xf32> -> !shard.sharding
  %c = shard.shard %y to %like_a : tensor<4x12xf32>
  return
}

// CHECK-LABEL: @a_halo_of_zero_is_none
// CHECK-NEXT:  mesh.shard %x to <@g, {{\[\[}}0]]> : tensor<4xf32>
func.func @a_halo_of_zero_is_none(%x: tensor<4xf32>) {
  %s = shard.sharding @g split_axes = [[0]] halo_sizes = [0, 0] : !shard.sharding
  %a = shard.shard %x to %s : tensor<4xf32>
  return
}

// CHECK-LABEL: @the_shape_of_an_even_tile_is_constant
// CHECK-NEXT:  %[[COLUMNS:.*]] = arith.constant 4 : index
// CHECK-NEXT:  return %i, %[[COLUMNS]]
func.func @the_shape_of_an_even_tile_is_constant(%i: index, %j: index) -> (index, index) {
  %s = shard.sharding @g split_axes = [[], [1]] : !shard.sharding
  %n:2 = shard.shard_shape dims = [%i, 12] sharding = %s device = [%j, 1] : index, index
  return %n#0, %n#1 : index, index
}

// CHECK-LABEL: @collectives_keep_their_fields
// CHECK-NEXT:  mesh.reduce_scatter %x on @g mesh_axes = [1] reduction = <max> scatter_axis = 0
// CHECK-NEXT:  mesh.shift %x on @g mesh_axes = [1] shift_axis = 1 offset = -1 : tensor
// CHECK-NEXT:  mesh.recv %x on @g mesh_axes = [0] : (
// CHECK-NEXT:  mesh.mesh_shape @g axes = [1] : index
func.func @collectives_keep_their_fields(%x: tensor<6xf32>) {
  %a = shard.reduce_scatter %x on @g grid_axes = [1] reduction = max scatter_axis = 0 : tensor<6xf32> -> tensor<2xf32>
  %b = shard.shift %x on @g grid_axes = [1] shift_axis = 1 offset = -1 : tensor<6xf32> -> tensor<6xf32>
  %c = shard.recv %x on @g grid_axes = [0] : (tensor<6xf32>) -> tensor<6xf32>
  %n = shard.grid_shape @g axes = [1] : index
  return
}
