// RUN: mesh-opt %s --mesh-partition | FileCheck %s
// RUN: mesh-opt %s --sharding-propagation --mesh-spmdization | FileCheck %s
// RUN: mesh-run %s --check
mesh.mesh @m(shape = 4)

// CHECK: func.func private @square(%x: tensor<2x12xf32>)
// CHECK: func.func private @square_1(%x: tensor<8x3xf32>)
func.func private @square(%x: tensor<8x12xf32>) -> tensor<8x12xf32> {
  %y = arith.mulf %x, %x : tensor<8x12xf32>
  return %y : tensor<8x12xf32>
}

// CHECK-LABEL: @a_callee_for_each_sharding
// CHECK-NEXT:  call @square(%a)
// CHECK-NEXT:  call @square_1(%b)
// CHECK-NEXT:  call @square(
func.func @a_callee_for_each_sharding(%a: tensor<8x12xf32>, %b: tensor<8x12xf32>) -> (tensor<8x12xf32>, tensor<8x12xf32>) {
  %rows = mesh.shard %a to <@m, [[0]]> : tensor<8x12xf32>
  %columns = mesh.shard %b to <@m, [[], [0]]> : tensor<8x12xf32>
  %0 = func.call @square(%rows) : (tensor<8x12xf32>) -> tensor<8x12xf32>
  %1 = func.call @square(%columns) : (tensor<8x12xf32>) -> tensor<8x12xf32>
  %2 = func.call @square(%0) : (tensor<8x12xf32>) -> tensor<8x12xf32>
  return %2, %1 : tensor<8x12xf32>, tensor<8x12xf32>
}

// CHECK-LABEL: @what_does_not_change_moves_ahead_of_the_loop
// CHECK:       mesh.all_to_all %w
// CHECK:       scf.while
// CHECK-NOT:   mesh.
// CHECK:       func.return
func.func @what_does_not_change_moves_ahead_of_the_loop(%x: tensor<8x12xf32>, %w: tensor<8x12xf32>) -> tensor<8x12xf32> {
  %rows = mesh.shard %x to <@m, [[0]]> : tensor<8x12xf32>
  %columns = mesh.shard %w to <@m, [[], [0]]> : tensor<8x12xf32>
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %r:3 = scf.while (%i = %zero, %v = %rows, %same = %columns) : (index, tensor<8x12xf32>, tensor<8x12xf32>) -> (index, tensor<8x12xf32>, tensor<8x12xf32>) {
    %more = arith.cmpi slt, %i, %three : index
    scf.condition(%more) %i, %v, %same : index, tensor<8x12xf32>, tensor<8x12xf32>
  } do {
  ^bb0(%i: index, %v: tensor<8x12xf32>, %same: tensor<8x12xf32>):
    %wanted = mesh.shard %same to <@m, [[0]]> annotate_for_users : tensor<8x12xf32>
    %next = arith.mulf %v, %wanted : tensor<8x12xf32>
    %j = arith.addi %i, %one : index
    scf.yield %j, %next, %same : index, tensor<8x12xf32>, tensor<8x12xf32>
  }
  return %r#1 : tensor<8x12xf32>
}

// CHECK-LABEL: @one_reduction_serves_every_user
// CHECK-NEXT:  mesh.all_reduce
// CHECK-NEXT:  mesh.all_slice
// CHECK-NEXT:  return
func.func @one_reduction_serves_every_user(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) {
  %0 = mesh.shard %x to <@m, [[]], partial = sum[0]> : tensor<8xf32>
  %split = mesh.shard %0 to <@m, [[0]]> annotate_for_users : tensor<8xf32>
  %whole = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<8xf32>
  %again = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<8xf32>
  return %split, %whole, %again : tensor<8xf32>, tensor<8xf32>, tensor<8xf32>
}

// CHECK-LABEL: @only_the_branch_that_needs_it_pays
// CHECK-NEXT:  scf.if
// CHECK-NEXT:  mesh.all_gather
func.func @only_the_branch_that_needs_it_pays(%flag: i1, %x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xf32>
  %1 = mesh.shard %y to <@m, [[]]> : tensor<8xf32>
  %2 = scf.if %flag -> tensor<8xf32> {
    %whole = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<8xf32>
    scf.yield %whole : tensor<8xf32>
  } else {
    scf.yield %1 : tensor<8xf32>
  }
  %3 = mesh.shard %2 to <@m, [[]]> annotate_for_users : tensor<8xf32>
  return %3 : tensor<8xf32>
}
