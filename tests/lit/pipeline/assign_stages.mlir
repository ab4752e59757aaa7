// RUN: mesh-opt %s --mesh-assign-stages | filecheck %s
// RUN: mesh-opt %s --mesh-assign-stages | mesh-opt --mesh-assign-stages | filecheck %s

mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 3) {device_ids = array<i64: 2, 3, 4>}

// Types stay global, and nothing says yet how a value crosses.
// CHECK-LABEL: func.func private @two_layers_a(
// CHECK-NEXT:    stablehlo.dot_general
// CHECK-NEXT:    return
// CHECK-LABEL: func.func private @two_layers_b(
// CHECK-NEXT:    stablehlo.dot_general
// CHECK-NEXT:    return
// CHECK-LABEL: func.func @two_layers(
// CHECK-SAME:    {mesh.stages = [@a, @b], mesh.stage = [@a, @a, @b, unit]}
// CHECK-NEXT:    %u = mesh.shard %p to <@a,
// CHECK-NEXT:    %v = mesh.shard %q to <@b,
// CHECK-NEXT:    %h = func.call @two_layers_a(%x, %u) {mesh.stage = @a} : {{.*}} -> tensor<4x2xf32>
// CHECK-NEXT:    %y = func.call @two_layers_b(%h, %v) {mesh.stage = @b}
// CHECK-NEXT:    return %y
func.func @two_layers(%x: tensor<4x6xf32>, %p: tensor<6x2xf32>, %q: tensor<2x9xf32>, %unused: i32)
    -> tensor<4x9xf32> {
  %u = mesh.shard %p to <@a, [[0]]> : tensor<6x2xf32>
  %v = mesh.shard %q to <@b, [[], [0]]> : tensor<2x9xf32>
  %h = stablehlo.dot_general %x, %u, contracting_dims = [1] x [0]
    : (tensor<4x6xf32>, tensor<6x2xf32>) -> tensor<4x2xf32>
  %y = stablehlo.dot_general %h, %v, contracting_dims = [1] x [0]
    : (tensor<4x2xf32>, tensor<2x9xf32>) -> tensor<4x9xf32>
  return %y : tensor<4x9xf32>
}

// A sum with a term on each stage gets an accumulator on each, in f32.
// CHECK-LABEL: func.func @narrow_sum(
// CHECK:         scf.for {{.*}} -> (tensor<8x8xf32>, tensor<8x8xf32>) {
// CHECK-NEXT:      func.call @narrow_sum_a{{.*}} {mesh.stage = @a}
// CHECK-NEXT:      func.call @narrow_sum_b{{.*}} {mesh.stage = @b}
// CHECK-NEXT:      scf.yield
// CHECK-NEXT:    } {mesh.stage = [@a, @b]}
// CHECK-NEXT:    func.call {{.*}} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf16>
func.func @narrow_sum(%xs: tensor<9x8x8xf16>, %p: tensor<8x8xf16>, %q: tensor<8x8xf16>)
    -> tensor<8x8xf16> {
  %u = mesh.shard %p to <@a, [[]]> : tensor<8x8xf16>
  %v = mesh.shard %q to <@b, [[]]> : tensor<8x8xf16>
  %zero = arith.constant dense<0.0> : tensor<8x8xf16>
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %r = scf.for %i = %c0 to %c9 step %c1 iter_args(%sum = %zero) -> tensor<8x8xf16> {
    %x = tensor.extract_slice %xs[%i, 0, 0] [1, 8, 8] [1, 1, 1] : tensor<9x8x8xf16> to tensor<8x8xf16>
    %0 = stablehlo.dot_general %x, %u, contracting_dims = [1] x [0]
      : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
    %1 = stablehlo.dot_general %x, %v, contracting_dims = [1] x [0]
      : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
    %2 = arith.addf %0, %1 : tensor<8x8xf16>
    %3 = arith.addf %sum, %2 : tensor<8x8xf16>
    scf.yield %3 : tensor<8x8xf16>
  }
  return %r : tensor<8x8xf16>
}

// A branch over the results of two stages becomes a choice on each.
// CHECK-LABEL: func.func private @branch_a(
// CHECK:         math.cos
// CHECK:         scf.if
// CHECK-LABEL: func.func private @branch_b(
// CHECK:         math.sin
// CHECK:         scf.if
// CHECK-LABEL: func.func @branch(
func.func @branch(%p: tensor<4xf32>, %q: tensor<6xf32>, %x: tensor<4xf32>, %y: tensor<6xf32>, %flag: i1)
    -> (tensor<4xf32>, tensor<6xf32>) {
  %u = mesh.shard %p to <@a, [[0]]> : tensor<4xf32>
  %v = mesh.shard %q to <@b, [[0]]> : tensor<6xf32>
  %r:2 = scf.if %flag -> (tensor<4xf32>, tensor<6xf32>) {
    %0 = math.cos %x : tensor<4xf32>
    %1 = math.sin %y : tensor<6xf32>
    scf.yield %0, %1 : tensor<4xf32>, tensor<6xf32>
  } else {
    scf.yield %x, %y : tensor<4xf32>, tensor<6xf32>
  }
  %2 = arith.subf %u, %r#0 : tensor<4xf32>
  %3 = arith.subf %v, %r#1 : tensor<6xf32>
  return %2, %3 : tensor<4xf32>, tensor<6xf32>
}

// CHECK-LABEL: func.func @one_mesh(
// CHECK-NOT:     mesh.stage
// CHECK:         math.cos
func.func @one_mesh(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = mesh.shard %x to <@a, [[0]]> : tensor<4xf32>
  %1 = math.cos %0 : tensor<4xf32>
  return %1 : tensor<4xf32>
}
