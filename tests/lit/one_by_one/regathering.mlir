// RUN: mesh-opt %s --mesh-insert-reshards | FileCheck %s --check-prefixes=CHECK,KEPT
// RUN: mesh-opt %s --mesh-insert-reshards=memory-limit=8000 | FileCheck %s --check-prefixes=CHECK,AGAIN
// RUN: mesh-opt %s --mesh-insert-reshards=memory-limit=8000 -o %t.global.mlir && mesh-run %t.global.mlir --check
// RUN: mesh-opt %s --mesh-partition=memory-limit=8000 -o %t.mlir
// RUN: FileCheck %s --check-prefix=LOCAL < %t.mlir
mesh.mesh @m(shape = 4)

// CHECK-LABEL: @a_weight_is_gathered_again_for_its_second_use
// CHECK:       mesh.reshard %a
// CHECK:       mesh.reshard %b
// KEPT-NOT:    mesh.reshard
// AGAIN:       mesh.reshard %a to <@m, {{\[\[}}]]> {regathered = 0 : i64}
// LOCAL:       mesh.all_gather %a {{.*}} {regathered = 0 : i64}
// CHECK:       return
func.func @a_weight_is_gathered_again_for_its_second_use(%x: tensor<1x4x32xf32>, %a: tensor<1x32x32xf32>, %b: tensor<1x32x32xf32>) -> tensor<1x4x32xf32> {
  %xs = mesh.shard %x to <@m, [[], [0]]> : tensor<1x4x32xf32>
  %as = mesh.shard %a to <@m, [[], [0]]> : tensor<1x32x32xf32>
  %bs = mesh.shard %b to <@m, [[], [0]]> : tensor<1x32x32xf32>
  %aw = mesh.shard %as to <@m, [[]]> annotate_for_users : tensor<1x32x32xf32>
  %0 = tosa.matmul %xs, %aw : (tensor<1x4x32xf32>, tensor<1x32x32xf32>) -> tensor<1x4x32xf32>
  %bw = mesh.shard %bs to <@m, [[]]> annotate_for_users : tensor<1x32x32xf32>
  %1 = tosa.matmul %0, %bw : (tensor<1x4x32xf32>, tensor<1x32x32xf32>) -> tensor<1x4x32xf32>
  %2 = tosa.matmul %1, %aw : (tensor<1x4x32xf32>, tensor<1x32x32xf32>) -> tensor<1x4x32xf32>
  return %2 : tensor<1x4x32xf32>
}

// CHECK-LABEL: @weights_are_gathered_in_each_trip
// KEPT:        mesh.reshard %b
// CHECK:       scf.for
// KEPT-NOT:    mesh.reshard
// AGAIN-NEXT:  mesh.reshard %a
// AGAIN:       mesh.reshard %b
// CHECK:       return
func.func @weights_are_gathered_in_each_trip(%x: tensor<1x4x32xf32>, %a: tensor<1x32x32xf32>, %b: tensor<1x32x32xf32>) -> tensor<1x4x32xf32> {
  %xs = mesh.shard %x to <@m, [[], [0]]> : tensor<1x4x32xf32>
  %as = mesh.shard %a to <@m, [[], [0]]> : tensor<1x32x32xf32>
  %bs = mesh.shard %b to <@m, [[], [0]]> : tensor<1x32x32xf32>
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %last = scf.for %i = %zero to %three step %one iter_args(%carry = %xs) -> tensor<1x4x32xf32> {
    %aw = mesh.shard %as to <@m, [[]]> annotate_for_users : tensor<1x32x32xf32>
    %0 = tosa.matmul %carry, %aw : (tensor<1x4x32xf32>, tensor<1x32x32xf32>) -> tensor<1x4x32xf32>
    %bw = mesh.shard %bs to <@m, [[]]> annotate_for_users : tensor<1x32x32xf32>
    %1 = tosa.matmul %0, %bw : (tensor<1x4x32xf32>, tensor<1x32x32xf32>) -> tensor<1x4x32xf32>
    scf.yield %1 : tensor<1x4x32xf32>
  }
  return %last : tensor<1x4x32xf32>
}
