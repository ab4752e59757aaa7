// RUN: mesh-opt %s --mesh-partition | FileCheck %s
// RUN: mesh-run %s --check

mesh.mesh @m(shape = 2x4)
// Moving the table, or reducing each row that is looked up, would send more than reducing their sums.
// CHECK-LABEL: @the_table_stays_and_the_sums_are_reduced
// CHECK-NOT:   mesh.all_to_all
// CHECK:       stablehlo.reduce
// CHECK:       mesh.reduce_scatter
// CHECK-NOT:   mesh.all_to_all
func.func @the_table_stays_and_the_sums_are_reduced(%table: tensor<8192x16xf32>, %ids: tensor<256x8x1xi32>, %valid: tensor<256x8xi1>) -> tensor<256x16xf32> {
  %t = mesh.shard %table to <@m, [[0, 1]]> : tensor<8192x16xf32>
  %i = mesh.shard %ids to <@m, [[0]]> : tensor<256x8x1xi32>
  %rows = "stablehlo.gather"(%t, %i) <{dimension_numbers = #stablehlo.gather<offset_dims = [2], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 2>, slice_sizes = array<i64: 1, 16>}> : (tensor<8192x16xf32>, tensor<256x8x1xi32>) -> tensor<256x8x16xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %zeros = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<f32>) -> tensor<256x8x16xf32>
  %mask = stablehlo.broadcast_in_dim %valid, dims = [0, 1] : (tensor<256x8xi1>) -> tensor<256x8x16xi1>
  %kept = stablehlo.select %mask, %rows, %zeros : tensor<256x8x16xi1>, tensor<256x8x16xf32>
  %sums = stablehlo.reduce(%kept init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<256x8x16xf32>, tensor<f32>) -> tensor<256x16xf32>
  %y = mesh.shard %sums to <@m, [[0]]> annotate_for_users : tensor<256x16xf32>
  return %y : tensor<256x16xf32>
}
