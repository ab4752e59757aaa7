// RUN: mesh-opt --mesh-assign-stages %s | filecheck %s

// Each stage sums its own term of a tied weight's gradient, so only one total crosses.
// The scale is split in two: a part for the terms, and a part for the total.
mesh.mesh @first(shape = 1) {device_ids = array<i64: 0>}
mesh.mesh @second(shape = 1) {device_ids = array<i64: 1>}
!t = tensor<8x8xf32>
!row = tensor<1x8xf32>

func.func @main(%u: !t, %v: !t, %scale: tensor<f32>, %start: !t, %batch: tensor<4x8xf32>) -> !t {
  %a = mesh.shard %u to <@first, [[]]> : !t
  %b = mesh.shard %v to <@second, [[]]> : !t
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %total = scf.for %i = %c0 to %c4 step %c1 iter_args(%sum = %start) -> !t {
    %x = tensor.extract_slice %batch[%i, 0] [1, 8] [1, 1] : tensor<4x8xf32> to !row
    %h = stablehlo.dot_general %x, %a, contracting_dims = [1] x [0] : (!row, !t) -> !row
    %y = stablehlo.dot_general %h, %b, contracting_dims = [1] x [0] : (!row, !t) -> !row
    %ga = stablehlo.dot_general %x, %h, contracting_dims = [0] x [0] : (!row, !row) -> !t
    %outer = stablehlo.dot_general %h, %y, contracting_dims = [0] x [0] : (!row, !row) -> !t
    %gb = stablehlo.dot_general %outer, %b, contracting_dims = [1] x [0] : (!t, !t) -> !t
    %g = arith.addf %ga, %gb : !t
    %s = stablehlo.broadcast_in_dim %scale, dims = [] : (tensor<f32>) -> !t
    %unscaled = arith.divf %g, %s : !t
    %next = arith.addf %sum, %unscaled : !t
    scf.yield %next : !t
  }
  %result = mesh.shard %total to <@first, [[]]> annotate_for_users : !t
  return %result : !t
}

// CHECK-LABEL: func.func private @main_first(
// CHECK:         math.absf
// CHECK-COUNT-2: arith.select
// CHECK-LABEL: func.func private @main_first_1(
// CHECK:         arith.divf %ga,
// CHECK-LABEL: func.func private @main_second_1(
// CHECK:         arith.divf %gb,
// CHECK-LABEL: func.func private @main_first_2(
// CHECK:         [[TOTAL:%.*]] = arith.addf %total, %total_1
// CHECK:         [[SCALED:%.*]] = arith.divf [[TOTAL]],
// CHECK:         arith.addf %start, [[SCALED]]
// CHECK-LABEL: func.func @main(
// CHECK:         scf.for
// CHECK-NEXT:    %h, %{{.*}} = func.call @main_first_1
// CHECK-NEXT:    func.call @main_second_1(%h,
// CHECK-NEXT:    scf.yield
