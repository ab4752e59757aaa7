// RUN: mesh-opt %s --mesh-partition | filecheck %s
// RUN: mesh-run %s --check --entry a_shift_keeps_both
// RUN: mesh-run %s --check --entry padding_breaks_the_order
mesh.mesh @m(shape = 4)

// CHECK-LABEL: @a_shift_keeps_both
// CHECK:       stablehlo.scatter{{.*}}indices_are_sorted = true{{.*}}unique_indices = true
// CHECK:       tensor<4xf32>, tensor<3x1xi64>
func.func @a_shift_keeps_both(%table: tensor<16xf32>, %rows: tensor<3xf32>) -> tensor<16xf32> {
  %t = mesh.shard %table to <@m, [[0]]> : tensor<16xf32>
  %i = stablehlo.constant dense<[[1], [2], [14]]> : tensor<3x1xi32>
  %0 = "stablehlo.scatter"(%t, %i, %rows) <{indices_are_sorted = true, unique_indices = true, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%old: tensor<f32>, %new: tensor<f32>):
    stablehlo.return %new : tensor<f32>
  }) : (tensor<16xf32>, tensor<3x1xi32>, tensor<3xf32>) -> tensor<16xf32>
  return %0 : tensor<16xf32>
}

// CHECK-LABEL: @padding_breaks_the_order
// CHECK:       stablehlo.gather{{.*}}indices_are_sorted = false{{.*}}tensor<2x1xi32>
func.func @padding_breaks_the_order(%table: tensor<16xf32>) -> tensor<7xf32> {
  %c = stablehlo.constant dense<[[0], [1], [1], [4], [9], [11], [15]]> : tensor<7x1xi32>
  %i = mesh.shard %c to <@m, [[0]]> annotate_for_users : tensor<7x1xi32>
  %0 = "stablehlo.gather"(%table, %i) <{indices_are_sorted = true, slice_sizes = array<i64: 1>, dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}> : (tensor<16xf32>, tensor<7x1xi32>) -> tensor<7xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<7xf32>
  return %1 : tensor<7xf32>
}

// CHECK-LABEL: @replicas_share_one_draw
// CHECK:       %[[DRAWN:.*]] = stablehlo.rng
// CHECK-NEXT:  mesh.broadcast %[[DRAWN]] on @m mesh_axes = [0] root = [0]
func.func @replicas_share_one_draw(%low: tensor<f32>, %high: tensor<f32>) -> tensor<8xf32> {
  %shape = stablehlo.constant dense<8> : tensor<1xi64>
  %0 = stablehlo.rng %low, %high, %shape, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<8xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<8xf32>
  return %1 : tensor<8xf32>
}
