// RUN: mesh-opt %s --mesh-annotate=plan=%S/Inputs/stacks.toml | filecheck %s
// RUN: mesh-opt %s --mesh-annotate=plan=%S/Inputs/stacks.toml | mesh-run - --check | filecheck %s --check-prefix=VALUES

// The scan becomes a loop for each run. The decay has no entry, and is cut since it shares the rows.
// CHECK-LABEL: func.func @main(
// CHECK-SAME:  %w_from0: tensor<2x3x3xf32> {jax.arg_info = "w[0:2]"}, %w_from2: tensor<3x3x3xf32> {jax.arg_info = "w[2:5]", mesh.continues_stack}
// CHECK-SAME:  %decay_from0: tensor<2x3x3xf32>
// CHECK-SAME:  %decay_from2: tensor<3x3x3xf32>
// CHECK:       %[[FIRST:.*]] = mesh.shard %w_from0 to <@stage0,
// CHECK:       %[[SECOND:.*]] = mesh.shard %w_from2 to <@stage1,
// CHECK-NOT:   tensor.concat
// CHECK:       %[[H:.*]] = scf.for {{.*}} = %x)
// CHECK-NEXT:    tensor.extract_slice %[[FIRST]]
// CHECK:       scf.for {{.*}} = %[[H]])
// CHECK-NEXT:    tensor.extract_slice %[[SECOND]]
// CHECK:       arith.mulf %[[FIRST]], %decay_from0
// CHECK-NEXT:  arith.mulf %[[SECOND]], %decay_from2
// CHECK-NEXT:  return {{.*}} : tensor<4x3xf32>, tensor<2x3x3xf32>, tensor<3x3x3xf32>
// VALUES: check passed
!row = tensor<4x3xf32>
!stack = tensor<5x3x3xf32>
func.func @main(%x: !row, %w: !stack, %decay: !stack) -> (!row, !stack) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %y = scf.for %i = %c0 to %c5 step %c1 iter_args(%h = %x) -> !row {
    %layer = tensor.extract_slice %w[%i, 0, 0] [1, 3, 3] [1, 1, 1] : !stack to tensor<3x3xf32>
    %next = stablehlo.dot_general %h, %layer, contracting_dims = [1] x [0] : (!row, tensor<3x3xf32>) -> !row
    scf.yield %next : !row
  }
  %new = arith.mulf %w, %decay : !stack
  return %y, %new : !row, !stack
}
