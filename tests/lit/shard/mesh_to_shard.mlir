// RUN: mesh-opt %s --convert-mesh-to-shard | FileCheck %s

// CHECK:      shard.grid @m(shape = 2x3)
// CHECK-NEXT: shard.grid @line(shape = 8) {device_ids = array<i64: 7, 6, 5, 4, 3, 2, 1, 0>}
// CHECK-NEXT: shard.grid @line_2x4(shape = 2x4) {device_ids = array<i64: 7, 6, 5, 4, 3, 2, 1, 0>}
mesh.mesh @m(shape = 2x3)
mesh.mesh @line(shape = 8) {device_ids = array<i64: 7, 6, 5, 4, 3, 2, 1, 0>}

// CHECK-LABEL: @a_partial_value_inside_is_reduced_where_it_is_made
// CHECK:       %[[S:.*]] = shard.sharding @m split_axes = {{\[\[}}0]] : !shard.sharding
// CHECK-NEXT:  %p = shard.shard %y to %[[S]] : tensor<4x6xf32>
// CHECK-NEXT:  %[[T:.*]] = shard.sharding @m split_axes = {{\[\[}}0], [1]] : !shard.sharding
// CHECK-NEXT:  %r = shard.shard %p to %[[T]] annotate_for_users : tensor<4x6xf32>
func.func @a_partial_value_inside_is_reduced_where_it_is_made(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %y = arith.negf %x : tensor<4x6xf32>
  %p = mesh.shard %y to <@m, [[0]], partial = sum[1]> : tensor<4x6xf32>
  %r = mesh.shard %p to <@m, [[0], [1]]> annotate_for_users : tensor<4x6xf32>
  return %r : tensor<4x6xf32>
}

// CHECK-LABEL: @parts_of_an_axis_are_axes_of_a_finer_grid
// CHECK:       shard.sharding @line_2x4 split_axes = {{\[\[}}1], [0]]
// CHECK:       shard.sharding @line_2x4 split_axes = {{\[\[}}0, 1]]
func.func @parts_of_an_axis_are_axes_of_a_finer_grid(%x: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %a = mesh.shard %x to <@line, [[0:(2)4], [0:(1)2]]> : tensor<8x6xf32>
  %b = mesh.shard %a to <@line, [[0]]> annotate_for_users : tensor<8x6xf32>
  return %b : tensor<8x6xf32>
}

// CHECK-LABEL: @a_permute_becomes_upstreams_ops
// CHECK-NOT:   collective_permute
// CHECK:       shard.
// CHECK-NOT:   collective_permute
// CHECK:       return
func.func @a_permute_becomes_upstreams_ops(%x: tensor<6x2xf32>) -> tensor<6x2xf32> {
  %y = mesh.collective_permute %x on @m mesh_axes = [0, 1] target_axes = [1, 0] : tensor<6x2xf32>
  return %y : tensor<6x2xf32>
}

// CHECK-LABEL: @collectives_keep_their_fields
// CHECK-NEXT:  shard.all_reduce %x on @m grid_axes = [1, 0] reduction = min : tensor<6xf32> -> tensor<6xf64>
// CHECK-NEXT:  shard.broadcast %x on @m grid_axes = [0, 1] root = [1, %i]
// CHECK-NEXT:  shard.grid_shape @m : index, index
func.func @collectives_keep_their_fields(%x: tensor<6xf32>, %i: index) {
  %a = mesh.all_reduce %x on @m mesh_axes = [1, 0] reduction = <min> : tensor<6xf32> -> tensor<6xf64>
  %b = mesh.broadcast %x on @m mesh_axes = [0, 1] root = [1, %i] : (tensor<6xf32>, index) -> tensor<6xf32>
  %n:2 = mesh.mesh_shape @m : index, index
  return
}

// CHECK-LABEL: @zero_points_become_operands
// CHECK-NEXT:  %[[A:.*]] = "tosa.const"() <{values = dense<3> : tensor<1xi8>}>
// CHECK-NEXT:  %[[B:.*]] = "tosa.const"() <{values = dense<-4> : tensor<1xi8>}>
// CHECK-NEXT:  tosa.matmul %a, %b, %[[A]], %[[B]] : (
func.func @zero_points_become_operands(%a: tensor<1x2x3xi8>, %b: tensor<1x3x4xi8>) -> tensor<1x2x4xi32> {
  %c = tosa.matmul %a, %b {quantization_info = #tosa.matmul_quant<a_zp = 3, b_zp = -4>} : (tensor<1x2x3xi8>, tensor<1x3x4xi8>) -> tensor<1x2x4xi32>
  return %c : tensor<1x2x4xi32>
}

// CHECK-LABEL: @a_removed_linalg_op_becomes_a_generic
// CHECK-NEXT:  linalg.generic {{.*}} iterator_types = ["parallel", "parallel", "reduction"]
// CHECK-NOT:   matmul
func.func @a_removed_linalg_op_becomes_a_generic(%a: tensor<2x3xf32>, %b: tensor<4x3xf32>, %c: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %r = linalg.matmul_transpose_b ins(%a, %b : tensor<2x3xf32>, tensor<4x3xf32>) outs(%c : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %r : tensor<2x4xf32>
}
