// RUN: mesh-opt --print-as-mlir-opt %s \
// RUN:   --pass-pipeline="builtin.module(func.func(shard-partition,test-single-fold))" | FileCheck %s
// RUN: mesh-opt --print-as-mlir-opt %s --shard-partition --convert-mesh-to-shard | FileCheck %s
// RUN: mesh-opt %s --shard-partition | FileCheck %s --check-prefix=DEFAULT

// CHECK: shard.grid @g(shape = 3x2)
// DEFAULT: mesh.mesh @g(shape = 3x2)
shard.grid @g(shape = 3x2)

// CHECK-LABEL: func.func @a_sharding_is_returned(%arg0: tensor<4xf32>) -> !shard.sharding {
// CHECK-NEXT:  %[[S:.*]] = shard.sharding @g split_axes = {{\[\[}}0]] : !shard.sharding
// CHECK-NEXT:  return %[[S]]
// DEFAULT: @a_sharding_is_returned({{.*}} attributes {mesh.interface
func.func @a_sharding_is_returned(%x: tensor<12xf32>) -> !shard.sharding {
  %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
  %0 = shard.shard %x to %s : tensor<12xf32>
  %1 = shard.get_sharding %0 : tensor<12xf32> -> !shard.sharding
  return %1 : !shard.sharding
}

// CHECK-LABEL: func.func @halos_are_updated(%arg0: tensor<4x5xf32>) -> tensor<7x6xf32> {
// CHECK-NEXT:  %[[E:.*]] = tensor.empty() : tensor<7x6xf32>
// CHECK-NEXT:  %[[I:.*]] = tensor.insert_slice %arg0 into %[[E]][1, 0] [4, 5] [1, 1]
// CHECK-NEXT:  %[[U:.*]] = shard.update_halo %[[I]] on @g split_axes = {{\[\[}}0], [1]] halo_sizes = [1, 2, 0, 1]
// CHECK-NEXT:  return %[[U]]
func.func @halos_are_updated(%x: tensor<12x10xf32>) -> tensor<12x10xf32> {
  %s = shard.sharding @g split_axes = [[0], [1]] : !shard.sharding
  %h = shard.sharding @g split_axes = [[0], [1]] halo_sizes = [1, 2, 0, 1] : !shard.sharding
  %0 = shard.shard %x to %s : tensor<12x10xf32>
  %1 = shard.shard %0 to %h annotate_for_users : tensor<12x10xf32>
  return %1 : tensor<12x10xf32>
}

// CHECK-LABEL: func.func @filled_halos_are_computed_on(%arg0: tensor<7xf32>) -> tensor<7xf32> {
// CHECK-NEXT:  %[[A:.*]] = math.exp %arg0 : tensor<7xf32>
// CHECK-NEXT:  %[[B:.*]] = arith.mulf %[[A]], %arg0 : tensor<7xf32>
// CHECK-NEXT:  return %[[B]]
func.func @filled_halos_are_computed_on(%x: tensor<12xf32>) -> tensor<12xf32> {
  %h = shard.sharding @g split_axes = [[0]] halo_sizes = [1, 2] : !shard.sharding
  %0 = shard.shard %x to %h : tensor<12xf32>
  %1 = math.exp %0 : tensor<12xf32>
  %2 = arith.mulf %1, %0 : tensor<12xf32>
  %3 = shard.shard %2 to %h annotate_for_users : tensor<12xf32>
  return %3 : tensor<12xf32>
}

// CHECK-LABEL: func.func @the_first_device_starts_from_the_initial_value(
// CHECK:       %[[START:.*]] = scf.if %{{.*}} -> (tensor<2x5xf32>) {
// CHECK-NEXT:    scf.yield %arg2
// CHECK:         linalg.fill
// CHECK:       linalg.matmul {{.*}} outs(%[[START]] :
func.func @the_first_device_starts_from_the_initial_value(%a: tensor<2x60xf32>, %b: tensor<60x5xf32>, %c: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %s = shard.sharding @g split_axes = [[], [0]] : !shard.sharding
  %whole = shard.sharding @g split_axes = [[]] : !shard.sharding
  %0 = shard.shard %a to %s : tensor<2x60xf32>
  %1 = shard.shard %c to %whole : tensor<2x5xf32>
  %2 = linalg.matmul ins(%0, %b : tensor<2x60xf32>, tensor<60x5xf32>) outs(%1 : tensor<2x5xf32>) -> tensor<2x5xf32>
  %3 = shard.shard %2 to %whole : tensor<2x5xf32>
  return %3 : tensor<2x5xf32>
}
