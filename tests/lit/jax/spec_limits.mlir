// RUN: mesh-opt %s --mesh-partition | filecheck %s
// RUN: mesh-run %s --check --entry an_uneven_result_is_gathered
mesh.mesh @m(shape = 4)

// CHECK-LABEL: @an_uneven_result_is_gathered
// CHECK-SAME:    results = ["7x3 <@m, {{\[\[}}]]>"]
// CHECK:       mesh.all_gather
func.func @an_uneven_result_is_gathered(%x: tensor<7x3xf32>) -> (tensor<7x3xf32> {mesh.spec_limits = {dimensions = 2, mesh = array<i64>}}) {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<7x3xf32>
  return %0 : tensor<7x3xf32>
}

// CHECK-LABEL: @the_words_of_a_key_stay_together
// CHECK-SAME:    arguments = ["4 <@m, {{\[\[}}]]>"]
// CHECK:       mesh.all_slice
func.func @the_words_of_a_key_stay_together(%x: tensor<4xui32> {mesh.spec_limits = {dimensions = 0, mesh = array<i64>}}) -> tensor<4xui32> {
  %0 = stablehlo.not %x : tensor<4xui32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<4xui32>
  return %1 : tensor<4xui32>
}
