// RUN: python %S/Inputs/optimize.py < %s | FileCheck %s

// The root is taken once for each column, and not at each point.
// CHECK-LABEL: @a_chain_fuses_but_not_through_a_broadcast
// CHECK:       linalg.generic {{.*}} outs(%{{.*}} : tensor<6xf32>)
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  math.sqrt
// CHECK:       linalg.generic {{.*}} outs(%{{.*}} : tensor<4x6xf32>)
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  arith.divf
// CHECK-NEXT:  arith.mulf
// CHECK-NOT:   linalg.generic
func.func @a_chain_fuses_but_not_through_a_broadcast(%x: tensor<4x6xf32>, %v: tensor<6xf32>) -> tensor<4x6xf32> {
  %root = math.sqrt %v : tensor<6xf32>
  %wide = linalg.broadcast ins(%root : tensor<6xf32>) outs(%x : tensor<4x6xf32>) dimensions = [0]
  %y = arith.divf %x, %wide : tensor<4x6xf32>
  %z = arith.mulf %y, %y : tensor<4x6xf32>
  return %z : tensor<4x6xf32>
}

// CHECK-LABEL: @unknown_sizes_fuse_too
// CHECK:       math.exp
// CHECK-NEXT:  arith.negf
func.func @unknown_sizes_fuse_too(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = math.exp %x : tensor<?xf32>
  %z = arith.negf %y : tensor<?xf32>
  return %z : tensor<?xf32>
}

// CHECK-LABEL: @a_product_reads_a_transpose_in_place
// CHECK-NOT:   linalg
// CHECK:       bufferization.to_buffer %w read_only
// CHECK-NOT:   linalg
// CHECK:       func.call @mesh.product.0
// CHECK:       linalg.generic
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  arith.addf
// CHECK-NEXT:  math.tanh
func.func @a_product_reads_a_transpose_in_place(%x: tensor<16x32xf32>, %w: tensor<24x32xf32>, %c: tensor<16x24xf32>) -> tensor<16x24xf32> {
  %empty = tensor.empty() : tensor<32x24xf32>
  %t = linalg.transpose ins(%w : tensor<24x32xf32>) outs(%empty : tensor<32x24xf32>) permutation = [1, 0]
  %y = linalg.matmul ins(%x, %t : tensor<16x32xf32>, tensor<32x24xf32>) outs(%c : tensor<16x24xf32>) -> tensor<16x24xf32>
  %z = math.tanh %y : tensor<16x24xf32>
  return %z : tensor<16x24xf32>
}

// CHECK-LABEL: @only_the_sum_of_a_row_may_be_reordered
// CHECK:       scf.for {{.*}} -> (f32)
// CHECK:       arith.mulf %{{[0-9]+}}, %{{[0-9]+}} : f32
// CHECK-NEXT:  arith.addf {{.*}} fastmath<reassoc> : f32
func.func @only_the_sum_of_a_row_may_be_reordered(%w: tensor<16x32xf32>, %x: tensor<32xf32>, %c: tensor<16xf32>) -> tensor<16xf32> {
  %y = linalg.matvec ins(%w, %x : tensor<16x32xf32>, tensor<32xf32>) outs(%c : tensor<16xf32>) -> tensor<16xf32>
  return %y : tensor<16xf32>
}

// CHECK-LABEL: @columns_are_summed_side_by_side
// CHECK:       iterator_types = ["reduction", "parallel"]
func.func @columns_are_summed_side_by_side(%x: tensor<16xf32>, %w: tensor<16x32xf32>, %c: tensor<32xf32>) -> tensor<32xf32> {
  %y = linalg.vecmat ins(%x, %w : tensor<16xf32>, tensor<16x32xf32>) outs(%c : tensor<32xf32>) -> tensor<32xf32>
  return %y : tensor<32xf32>
}

// CHECK-LABEL: @a_transpose_is_tiled
// CHECK:       mesh.tile_sizes = array<i64: 16, 16>
func.func @a_transpose_is_tiled(%x: tensor<40x50xf32>, %c: tensor<50x40xf32>) -> tensor<50x40xf32> {
  %t = linalg.transpose ins(%x : tensor<40x50xf32>) outs(%c : tensor<50x40xf32>) permutation = [1, 0]
  return %t : tensor<50x40xf32>
}
