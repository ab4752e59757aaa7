// RUN: mesh-opt %s --split-input-file --mesh-recompute | filecheck %s
// RUN: mesh-opt %s --split-input-file --mesh-recompute --convert-mesh-to-stablehlo=platform=cpu | filecheck %s --check-prefix=CPU
// RUN: mesh-opt %s --split-input-file --mesh-recompute --convert-mesh-to-stablehlo=platform=gpu | filecheck %s --check-prefix=GPU

// XLA's CPU back end drops the barrier, so there the input also passes a selection that it cannot fold.
// CPU:      stablehlo.replica_id
// CPU:      %[[HIDDEN:.*]] = stablehlo.select
// CPU:      stablehlo.optimization_barrier {{.*}}%[[HIDDEN]]
// GPU-NOT:  stablehlo.select
// GPU:      stablehlo.optimization_barrier

// The first layer keeps nothing, and runs again behind a barrier when its gradient is due.
// CHECK-LABEL: @main(
// CHECK:       %a0 = stablehlo.dot_general
// CHECK-NEXT:  stablehlo.sine
// CHECK:       %g1 = stablehlo.dot_general
// CHECK-NEXT:  stablehlo.optimization_barrier {{.*}}%g1
// CHECK:       stablehlo.cosine
// CHECK:       return
func.func @main(%h0: tensor<64x4xf32>, %w: tensor<4x4xf32>) -> tensor<64x4xf32> {
  %a0 = stablehlo.dot_general %h0, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %slope0 = stablehlo.cosine %a0 : tensor<64x4xf32>
  %h1 = stablehlo.sine %a0 : tensor<64x4xf32>
  %a1 = stablehlo.dot_general %h1, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %slope1 = stablehlo.cosine %a1 : tensor<64x4xf32>
  %h2 = stablehlo.sine %a1 : tensor<64x4xf32>
  %a2 = stablehlo.dot_general %h2, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %slope2 = stablehlo.cosine %a2 : tensor<64x4xf32>
  %h3 = stablehlo.sine %a2 : tensor<64x4xf32>
  %a3 = stablehlo.dot_general %h3, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %slope3 = stablehlo.cosine %a3 : tensor<64x4xf32>
  %h4 = stablehlo.sine %a3 : tensor<64x4xf32>
  %d3 = stablehlo.multiply %h4, %slope3 : tensor<64x4xf32>
  %e3 = stablehlo.multiply %d3, %a3 : tensor<64x4xf32>
  %g3 = stablehlo.dot_general %e3, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %d2 = stablehlo.multiply %g3, %slope2 : tensor<64x4xf32>
  %e2 = stablehlo.multiply %d2, %a2 : tensor<64x4xf32>
  %g2 = stablehlo.dot_general %e2, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %d1 = stablehlo.multiply %g2, %slope1 : tensor<64x4xf32>
  %e1 = stablehlo.multiply %d1, %a1 : tensor<64x4xf32>
  %g1 = stablehlo.dot_general %e1, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  %d0 = stablehlo.multiply %g1, %slope0 : tensor<64x4xf32>
  %e0 = stablehlo.multiply %d0, %a0 : tensor<64x4xf32>
  %g0 = stablehlo.dot_general %e0, %w, contracting_dims = [1] x [0] : (tensor<64x4xf32>, tensor<4x4xf32>) -> tensor<64x4xf32>
  return %g0 : tensor<64x4xf32>
}

// -----

// The forward loop stacks its input alone, in place of two values that follow from it.
// CHECK-LABEL: @main(
// CHECK:       scf.for {{.*}} -> (tensor<8x4xf32>, tensor<3x8x4xf32>) {
// CHECK-NOT:     math.cos
// CHECK:       scf.for
// CHECK:         math.cos
// CHECK:       return

// On the CPU the backward loop waits for %aside, which XLA would put off and keep its operands for.
// CPU:         stablehlo.while
// CPU:         {{^    }}%[[ASIDE:[0-9]+]] = stablehlo.dot_general
// CPU:         stablehlo.slice %[[ASIDE]]
// CPU:         %[[FIRST:.*]] = stablehlo.select
// CPU-NEXT:    stablehlo.while({{.*}}%[[FIRST]]
// GPU-NOT:     stablehlo.replica_id
func.func @main(%x: tensor<8x4xf32>, %w: tensor<4x4xf32>) -> (tensor<8x4xf32>, tensor<8x4xf32>) {
  %first = arith.constant 0 : index
  %one = arith.constant 1 : index
  %last = arith.constant 2 : index
  %layers = arith.constant 3 : index
  %zeros = arith.constant dense<0.0> : tensor<8x4xf32>
  %empty = arith.constant dense<0.0> : tensor<3x8x4xf32>
  %y:3 = scf.for %i = %first to %layers step %one iter_args(%h = %x, %inputs = %empty, %slopes = %empty) -> (tensor<8x4xf32>, tensor<3x8x4xf32>, tensor<3x8x4xf32>) {
    %a = linalg.matmul ins(%h, %w : tensor<8x4xf32>, tensor<4x4xf32>) outs(%zeros : tensor<8x4xf32>) -> tensor<8x4xf32>
    %slope = math.cos %a : tensor<8x4xf32>
    %next = math.sin %a : tensor<8x4xf32>
    %more_inputs = tensor.insert_slice %h into %inputs[%i, 0, 0] [1, 8, 4] [1, 1, 1] : tensor<8x4xf32> into tensor<3x8x4xf32>
    %more_slopes = tensor.insert_slice %slope into %slopes[%i, 0, 0] [1, 8, 4] [1, 1, 1] : tensor<8x4xf32> into tensor<3x8x4xf32>
    scf.yield %next, %more_inputs, %more_slopes : tensor<8x4xf32>, tensor<3x8x4xf32>, tensor<3x8x4xf32>
  }
  %aside = stablehlo.dot_general %y#0, %w, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x4xf32>) -> tensor<8x4xf32>
  %dx = scf.for %j = %first to %layers step %one iter_args(%g = %y#0) -> tensor<8x4xf32> {
    %i = arith.subi %last, %j : index
    %h = tensor.extract_slice %y#1[%i, 0, 0] [1, 8, 4] [1, 1, 1] : tensor<3x8x4xf32> to tensor<8x4xf32>
    %slope = tensor.extract_slice %y#2[%i, 0, 0] [1, 8, 4] [1, 1, 1] : tensor<3x8x4xf32> to tensor<8x4xf32>
    %d = arith.mulf %g, %slope : tensor<8x4xf32>
    %next = linalg.matmul ins(%d, %w : tensor<8x4xf32>, tensor<4x4xf32>) outs(%h : tensor<8x4xf32>) -> tensor<8x4xf32>
    scf.yield %next : tensor<8x4xf32>
  }
  return %dx, %aside : tensor<8x4xf32>, tensor<8x4xf32>
}

// -----

// The last layers do not run again. A barrier still ends the loss before their gradients go on.
// CHECK-LABEL: @main(
// CHECK:       %[[TIED:.*]] = stablehlo.optimization_barrier {mesh.recomputes = true} %d4 :
// CHECK-NEXT:  %g4 = stablehlo.dot_general %[[TIED]]
// CHECK:       stablehlo.optimization_barrier
!x = tensor<64x4xf32>
!w = tensor<4x4xf32>
func.func @main(%h0: !x, %w: !w) -> !x {
  %a0 = stablehlo.dot_general %h0, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %h1 = stablehlo.exponential %a0 : !x
  %a1 = stablehlo.dot_general %h1, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %h2 = stablehlo.exponential %a1 : !x
  %a2 = stablehlo.dot_general %h2, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %h3 = stablehlo.exponential %a2 : !x
  %a3 = stablehlo.dot_general %h3, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %h4 = stablehlo.exponential %a3 : !x
  %a4 = stablehlo.dot_general %h4, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %h5 = stablehlo.exponential %a4 : !x
  %a5 = stablehlo.dot_general %h5, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %h6 = stablehlo.exponential %a5 : !x
  %d5 = stablehlo.multiply %h6, %h6 : !x
  %g5 = stablehlo.dot_general %d5, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %d4 = stablehlo.multiply %g5, %h5 : !x
  %g4 = stablehlo.dot_general %d4, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %d3 = stablehlo.multiply %g4, %h4 : !x
  %g3 = stablehlo.dot_general %d3, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %d2 = stablehlo.multiply %g3, %h3 : !x
  %g2 = stablehlo.dot_general %d2, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %d1 = stablehlo.multiply %g2, %h2 : !x
  %g1 = stablehlo.dot_general %d1, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %d0 = stablehlo.multiply %g1, %h1 : !x
  %g0 = stablehlo.dot_general %d0, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %g0 : !x
}
