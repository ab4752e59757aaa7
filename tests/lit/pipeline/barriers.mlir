// RUN: mesh-opt %s --mesh-assign-stages | filecheck %s
mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 2) {device_ids = array<i64: 2, 3>}

// CHECK-LABEL: func.func private @a_barrier_on_each_stage_a
// CHECK:       stablehlo.optimization_barrier %{{[^ ,]+}}, %{{[^ ,]+}} : tensor<8x6xf32>, tensor<8x6xf32>
// CHECK-NOT:   optimization_barrier
// CHECK-LABEL: func.func private @a_barrier_on_each_stage_b
// CHECK:       stablehlo.optimization_barrier %{{[^ ,]+}} : tensor<8x4xf32>
// CHECK-NOT:   optimization_barrier
func.func @a_barrier_on_each_stage(%v: tensor<8x6xf32>, %w: tensor<8x4xf32>)
    -> (tensor<8x6xf32>, tensor<8x4xf32>, tensor<8x6xf32>) {
  %on_a = mesh.shard %v to <@a, [[0]]> : tensor<8x6xf32>
  %on_b = mesh.shard %w to <@b, [[0]]> : tensor<8x4xf32>
  %0 = stablehlo.tanh %on_a : tensor<8x6xf32>
  %1 = stablehlo.tanh %on_b : tensor<8x4xf32>
  %2 = stablehlo.negate %on_a : tensor<8x6xf32>
  %3:3 = stablehlo.optimization_barrier %0, %1, %2 : tensor<8x6xf32>, tensor<8x4xf32>, tensor<8x6xf32>
  return %3#0, %3#1, %3#2 : tensor<8x6xf32>, tensor<8x4xf32>, tensor<8x6xf32>
}
