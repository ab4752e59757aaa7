// RUN: mesh-opt %s --sharding-propagation | FileCheck %s
// RUN: mesh-run %s --check
mesh.mesh @m(shape = 2x4)

// CHECK-LABEL: @backward_from_a_partial_result
// CHECK-NEXT:  mesh.shard %a to <@m, {{\[\[}}], [1], [0]]> :
// CHECK-NEXT:  mesh.shard %b to <@m, {{\[\[}}], [0]]> :
func.func @backward_from_a_partial_result(%a: tensor<1x16x8xf32>, %b: tensor<1x8x32xf32>) -> tensor<1x16x32xf32> {
  %0 = tosa.matmul %a, %b : (tensor<1x16x8xf32>, tensor<1x8x32xf32>) -> tensor<1x16x32xf32>
  %1 = mesh.shard %0 to <@m, [[], [1]], partial = sum[0]> : tensor<1x16x32xf32>
  return %1 : tensor<1x16x32xf32>
}

// Moving the condition, which is narrower, would send less.
// CHECK-LABEL: @users_get_what_the_annotation_says
// CHECK:       %[[WANTED:.*]] = mesh.shard {{.*}} to <@m, {{\[\[}}], [1]]> annotate_for_users : tensor<8x8xi1>
// CHECK:       arith.select %[[WANTED]],
func.func @users_get_what_the_annotation_says(%c: tensor<8x8xi1>, %x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %wanted = mesh.shard %c to <@m, [[], [1]]> annotate_for_users : tensor<8x8xi1>
  %rows = mesh.shard %x to <@m, [[1]]> : tensor<8x8xf32>
  %negated = arith.negf %rows : tensor<8x8xf32>
  %0 = arith.select %wanted, %rows, %negated : tensor<8x8xi1>, tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}

// CHECK-LABEL: @an_open_dimension_takes_more_axes
// CHECK-NOT:   {{\[\[}}0]]
// CHECK:       return
func.func @an_open_dimension_takes_more_axes(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = mesh.shard %x to <@m, [[0, 1]]> : tensor<8xf32>
  %1 = math.exp %0 : tensor<8xf32>
  %2 = mesh.shard %1 to <@m, [[0]]> {open_dims = array<i64: 0>} : tensor<8xf32>
  return %2 : tensor<8xf32>
}

// CHECK-LABEL: @without_annotations
// CHECK-NEXT:  math.exp %x
func.func @without_annotations(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = math.exp %x : tensor<8xf32>
  return %0 : tensor<8xf32>
}
