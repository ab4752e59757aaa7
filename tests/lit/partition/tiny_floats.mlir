// RUN: mesh-opt %s --mesh-partition | FileCheck %s
// RUN: mesh-run %s --check
mesh.mesh @m(shape = 2)

// CHECK-LABEL: @a_split_contraction_is_reduced_in_f32
// CHECK:       stablehlo.dot_general {{.*}} : (tensor<2x32xf8E4M3FN>, tensor<32x3xf8E4M3FN>) -> tensor<2x3xf32>
// CHECK-NEXT:  mesh.reduce_scatter {{.*}} : tensor<2x3xf32> -> tensor<1x3xf32>
// CHECK-NEXT:  stablehlo.convert {{.*}} -> tensor<1x3xf8E4M3FN>
// CHECK-NEXT:  return
func.func @a_split_contraction_is_reduced_in_f32(%a: tensor<2x64xf8E4M3FN>, %b: tensor<64x3xf8E4M3FN>) -> tensor<2x3xf8E4M3FN> {
  %0 = mesh.shard %a to <@m, [[], [0]]> : tensor<2x64xf8E4M3FN>
  %1 = mesh.shard %b to <@m, [[0]]> : tensor<64x3xf8E4M3FN>
  %2 = stablehlo.dot_general %0, %1, contracting_dims = [1] x [0] : (tensor<2x64xf8E4M3FN>, tensor<64x3xf8E4M3FN>) -> tensor<2x3xf8E4M3FN>
  %3 = mesh.shard %2 to <@m, [[0]]> annotate_for_users : tensor<2x3xf8E4M3FN>
  return %3 : tensor<2x3xf8E4M3FN>
}

// CHECK-LABEL: @a_named_op_gets_a_wide_accumulator
// CHECK:       linalg.generic {{.*}} outs(%{{.*}} : tensor<2x3xf32>)
// CHECK:       arith.mulf {{.*}} : f32
// CHECK:       mesh.reduce_scatter {{.*}} : tensor<2x3xf32> -> tensor<1x3xf32>
// CHECK-NEXT:  arith.truncf
func.func @a_named_op_gets_a_wide_accumulator(%a: tensor<2x64xf8E5M2>, %b: tensor<64x3xf8E5M2>) -> tensor<2x3xf8E5M2> {
  %0 = mesh.shard %a to <@m, [[], [0]]> : tensor<2x64xf8E5M2>
  %1 = mesh.shard %b to <@m, [[0]]> : tensor<64x3xf8E5M2>
  %zero = arith.constant 0.0 : f8E5M2
  %empty = tensor.empty() : tensor<2x3xf8E5M2>
  %zeros = linalg.fill ins(%zero : f8E5M2) outs(%empty : tensor<2x3xf8E5M2>) -> tensor<2x3xf8E5M2>
  %2 = linalg.matmul ins(%0, %1 : tensor<2x64xf8E5M2>, tensor<64x3xf8E5M2>) outs(%zeros : tensor<2x3xf8E5M2>) -> tensor<2x3xf8E5M2>
  %3 = mesh.shard %2 to <@m, [[0]]> annotate_for_users : tensor<2x3xf8E5M2>
  return %3 : tensor<2x3xf8E5M2>
}

// CHECK-LABEL: @partial_arguments_are_reduced_before_they_are_added
// CHECK-COUNT-2: mesh.{{all_reduce|reduce_scatter}}
// CHECK:       arith.addf
func.func @partial_arguments_are_reduced_before_they_are_added(%a: tensor<4xf8E4M3FN>, %b: tensor<4xf8E4M3FN>) -> tensor<4xf8E4M3FN> {
  %0 = mesh.shard %a to <@m, [[]], partial = sum[0]> : tensor<4xf8E4M3FN>
  %1 = mesh.shard %b to <@m, [[]], partial = sum[0]> : tensor<4xf8E4M3FN>
  %2 = arith.addf %0, %1 : tensor<4xf8E4M3FN>
  return %2 : tensor<4xf8E4M3FN>
}

// CHECK-LABEL: @a_function_without_annotations_stays
// CHECK-NOT:   f32
// CHECK:       return
func.func @a_function_without_annotations_stays(%a: tensor<2x4xf8E4M3FN>, %b: tensor<4x3xf8E4M3FN>) -> tensor<2x3xf8E4M3FN> {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (tensor<2x4xf8E4M3FN>, tensor<4x3xf8E4M3FN>) -> tensor<2x3xf8E4M3FN>
  return %0 : tensor<2x3xf8E4M3FN>
}
