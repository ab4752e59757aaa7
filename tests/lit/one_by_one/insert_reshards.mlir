// RUN: mesh-opt %s --mesh-insert-reshards | FileCheck %s
// RUN: mesh-opt %s --sharding-propagation | mesh-opt --mesh-insert-reshards | FileCheck %s
// RUN: mesh-opt %s --mesh-insert-reshards -o %t.mlir && mesh-run %t.mlir --check
mesh.mesh @m(shape = 4)

// CHECK-LABEL: @users_share_one_reshard
// CHECK-SAME:  mesh.entry = {meshes = [@m]}
// CHECK-NEXT:  %[[COLUMNS:.*]] = mesh.reshard %x to <@m, {{\[\[}}], [0]]> : tensor<8x12xf32>
// CHECK-NEXT:  arith.mulf %[[COLUMNS]], %[[COLUMNS]] {mesh.shardings = [#mesh.shard<@m, {{\[\[}}], [0]]>]} : tensor<8x12xf32>
// CHECK-NEXT:  return
func.func @users_share_one_reshard(%x: tensor<8x12xf32>) -> tensor<8x12xf32> {
  %rows = mesh.shard %x to <@m, [[0]]> : tensor<8x12xf32>
  %a = mesh.shard %rows to <@m, [[], [0]]> annotate_for_users : tensor<8x12xf32>
  %b = mesh.reshard %rows to <@m, [[], [0]]> : tensor<8x12xf32>
  %0 = arith.mulf %a, %b : tensor<8x12xf32>
  return %0 : tensor<8x12xf32>
}

// CHECK-LABEL: @a_reshard_leaves_a_loop_but_not_a_branch
// CHECK:       mesh.reshard %x
// CHECK-NEXT:  scf.for
// CHECK-NOT:   mesh.reshard
// CHECK:       scf.if
// CHECK-NEXT:  mesh.reshard %y
func.func @a_reshard_leaves_a_loop_but_not_a_branch(%x: tensor<8xf32>, %y: tensor<8xf32>, %z: tensor<8xf32>, %c: i1) -> tensor<8xf32> {
  %xs = mesh.shard %x to <@m, [[0]]> : tensor<8xf32>
  %ys = mesh.shard %y to <@m, [[0]]> : tensor<8xf32>
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %sum = scf.for %i = %zero to %three step %one iter_args(%carry = %z) -> tensor<8xf32> {
    %whole = mesh.shard %xs to <@m, [[]]> annotate_for_users : tensor<8xf32>
    %next = arith.addf %carry, %whole : tensor<8xf32>
    %kept = mesh.shard %next to <@m, [[]]> : tensor<8xf32>
    scf.yield %kept : tensor<8xf32>
  }
  %0 = scf.if %c -> tensor<8xf32> {
    %whole = mesh.shard %ys to <@m, [[]]> annotate_for_users : tensor<8xf32>
    scf.yield %whole : tensor<8xf32>
  } else {
    scf.yield %sum : tensor<8xf32>
  }
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @a_constant_is_made_in_each_sharding
// CHECK-NOT:   mesh.reshard
// CHECK:       arith.constant {mesh.shardings = [#mesh.shard<@m, {{\[\[}}0]]>]}
// CHECK-NEXT:  arith.constant {mesh.shardings = [#mesh.shard<@m, {{\[\[}}], [0]]>]}
// CHECK-NEXT:  return
func.func @a_constant_is_made_in_each_sharding() -> (tensor<8x12xf32>, tensor<8x12xf32>) {
  %c = arith.constant dense<2.0> : tensor<8x12xf32>
  %0 = mesh.shard %c to <@m, [[0]]> annotate_for_users : tensor<8x12xf32>
  %1 = mesh.shard %c to <@m, [[], [0]]> annotate_for_users : tensor<8x12xf32>
  return %0, %1 : tensor<8x12xf32>, tensor<8x12xf32>
}
