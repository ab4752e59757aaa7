// RUN: mesh-opt %s --mesh-partition=schedule=interleaved | filecheck %s
// RUN: mesh-run %s --check --schedule interleaved | filecheck %s --check-prefix=VALUES

// Four layers go around two stages twice. Two microbatches take the first lap before either takes
// the second, so a trip of the loop has two microbatches.
// CHECK-LABEL: func.func @main(
// CHECK:       call @[[A1:main_a_forward]](
// CHECK:       call @[[A1]](
// CHECK:       call @[[B1:main_b_forward]](
// CHECK:       call @[[A2:main_a_backward]](
// CHECK:       call @[[B1]](
// CHECK:       scf.for
// CHECK:         arith.muli
// CHECK:         call @[[A2]](
// CHECK:         call @[[B2:main_b_backward]](
// CHECK:         call @[[A1]](
// CHECK:         call @[[B2]](
// CHECK:         call @[[A1]](
// CHECK:         call @[[B1]](
// CHECK:         call @[[A2]](
// CHECK:         call @[[B1]](
// CHECK-NOT:     call
// CHECK:         scf.yield
// VALUES: check passed
!row = tensor<2x3xf32>
!weight = tensor<3x3xf32>
mesh.mesh @a(shape = 1)
mesh.mesh @b(shape = 1) {device_ids = array<i64: 1>}
func.func @main(%xs: tensor<8x2x3xf32>, %p0: !weight, %p1: !weight, %p2: !weight, %p3: !weight) -> !row {
  %w0 = mesh.shard %p0 to <@a, [[]]> : !weight
  %w1 = mesh.shard %p1 to <@b, [[]]> : !weight
  %w2 = mesh.shard %p2 to <@a, [[]]> : !weight
  %w3 = mesh.shard %p3 to <@b, [[]]> : !weight
  %zero = arith.constant dense<0.0> : !row
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %total = scf.for %i = %c0 to %c8 step %c1 iter_args(%sum = %zero) -> !row {
    %h0 = tensor.extract_slice %xs[%i, 0, 0] [1, 2, 3] [1, 1, 1] : tensor<8x2x3xf32> to !row
    %h1 = stablehlo.dot_general %h0, %w0, contracting_dims = [1] x [0] : (!row, !weight) -> !row
    %h2 = stablehlo.dot_general %h1, %w1, contracting_dims = [1] x [0] : (!row, !weight) -> !row
    %h3 = stablehlo.dot_general %h2, %w2, contracting_dims = [1] x [0] : (!row, !weight) -> !row
    %h4 = stablehlo.dot_general %h3, %w3, contracting_dims = [1] x [0] : (!row, !weight) -> !row
    %next = arith.addf %sum, %h4 : !row
    scf.yield %next : !row
  }
  return %total : !row
}
