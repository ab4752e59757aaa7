// RUN: mesh-opt %s --split-input-file --verify-diagnostics --mesh-partition | filecheck %s

mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 3) {device_ids = array<i64: 2, 3, 4>}

// CHECK-LABEL: func.func @only_a_move
// CHECK-NEXT:  mesh.transfer %x shape = [4, 6] from <@a, {{\[}}[0]]> to <@b, {{\[}}[], [0]]> : tensor<2x6xf32> -> tensor<4x2xf32>
// CHECK-NEXT:  return
func.func @only_a_move(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %0 = mesh.shard %x to <@a, [[0]]> : tensor<4x6xf32>
  %1 = mesh.shard %0 to <@b, [[], [0]]> annotate_for_users : tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}

// The row sums cross, and each stage makes its own iota.
// CHECK-LABEL: func.func private @narrowest_a(
// CHECK:       stablehlo.iota
// CHECK:       stablehlo.reduce
// CHECK-LABEL: func.func private @narrowest_b(
// CHECK-DAG:   stablehlo.iota
// CHECK-DAG:   stablehlo.broadcast_in_dim
// CHECK:       stablehlo.dot_general
// CHECK-LABEL: func.func @narrowest(
// CHECK-NEXT:  call @narrowest_a
// CHECK-NEXT:  mesh.transfer %{{.*}} shape = [6] from
// CHECK-NEXT:  call @narrowest_b
// CHECK-NEXT:  return
func.func @narrowest(%x: tensor<6x64xf32>, %w: tensor<64x3xf32>) -> tensor<6x3xf32> {
  %0 = mesh.shard %x to <@a, [[0]]> : tensor<6x64xf32>
  %1 = mesh.shard %w to <@b, [[]]> : tensor<64x3xf32>
  %iota = stablehlo.iota dim = 1 : tensor<6x64xf32>
  %2 = stablehlo.multiply %0, %iota : tensor<6x64xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %3 = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [1]
    : (tensor<6x64xf32>, tensor<f32>) -> tensor<6xf32>
  %4 = stablehlo.broadcast_in_dim %3, dims = [0] : (tensor<6xf32>) -> tensor<6x64xf32>
  %5 = stablehlo.add %4, %iota : tensor<6x64xf32>
  %6 = stablehlo.dot_general %5, %1, contracting_dims = [1] x [0]
    : (tensor<6x64xf32>, tensor<64x3xf32>) -> tensor<6x3xf32>
  return %6 : tensor<6x3xf32>
}

// -----

sdy.mesh @a = <["x"=2]>
sdy.mesh @b = <["x"=2], device_ids=[2, 3]>

// CHECK-LABEL: func.func @from_shardy
// CHECK-NEXT:  mesh.transfer {{.*}} from <@a, {{\[}}[0]]> to <@b, {{\[}}[]]>
func.func @from_shardy(%x: tensor<4xf32> {sdy.sharding = #sdy.sharding<@a, [{"x"}]>})
    -> (tensor<4xf32> {sdy.sharding = #sdy.sharding<@b, [{}]>}) {
  return %x : tensor<4xf32>
}

// -----

mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 2) {device_ids = array<i64: 2, 3>}
func.func @unknown_trips(%x: tensor<4xf32>, %n: index) -> tensor<4xf32> {
  // expected-error @below {{must run on one mesh, since its trip count is not a constant, but it has annotations on @a at}}
  %r = scf.for %i = %n to %n step %n iter_args(%h = %x) -> tensor<4xf32> {
    %0 = mesh.shard %h to <@a, [[0]]> : tensor<4xf32>
    %1 = mesh.shard %0 to <@b, [[0]]> annotate_for_users : tensor<4xf32>
    scf.yield %1 : tensor<4xf32>
  }
  return %r : tensor<4xf32>
}

// -----

mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 2) {device_ids = array<i64: 2, 3>}
func.func @unknown_size(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = mesh.shard %x to <@a, [[0]]> : tensor<?xf32>
  // expected-error @below {{must move from @a to @b here, but its shape is not static}}
  %1 = mesh.shard %0 to <@b, [[0]]> annotate_for_users : tensor<?xf32>
  return %1 : tensor<?xf32>
}
