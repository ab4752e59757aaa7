// RUN: mesh-opt %s --canonicalize | FileCheck %s
// RUN: mesh-opt %s --test-constant-fold | FileCheck %s --check-prefixes=CHECK,FOLD
mesh.mesh @m(shape = 4x?x1)

// CHECK-LABEL: @alone_in_the_group
// CHECK-NEXT:  mesh.all_reduce %x on @m : tensor<4xf32> -> tensor<4xf64>
// CHECK-NEXT:  return
func.func @alone_in_the_group(%x: tensor<4xf32>) -> tensor<4xf64> {
  %0 = mesh.all_gather %x on @m mesh_axes = [2] gather_axis = 0 : tensor<4xf32> -> tensor<4xf32>
  %1 = mesh.shift %0 on @m mesh_axes = [0] shift_axis = 0 offset = 8 rotate : tensor<4xf32> -> tensor<4xf32>
  %2 = mesh.collective_permute %1 on @m mesh_axes = [0, 2] target_axes = [2, 0] : tensor<4xf32>
  %3 = mesh.all_reduce %2 on @m : tensor<4xf32> -> tensor<4xf64>
  return %3 : tensor<4xf64>
}

// CHECK-LABEL: @known_sizes
// CHECK-DAG:   arith.constant 4 : index
// CHECK-DAG:   mesh.mesh_shape @m axes = [1] : index
func.func @known_sizes() -> (index, index) {
  %0:2 = mesh.mesh_shape @m axes = [0, 1] : index, index
  return %0#0, %0#1 : index, index
}

// FOLD-LABEL: @casts_and_divisions
// FOLD-NEXT:  %[[N:.*]] = arith.constant 3 : index
// FOLD-NEXT:  return %x, %[[N]]
func.func @casts_and_divisions(%x: tensor<4xf32>) -> (tensor<4xf32>, index) {
  %same = tensor.cast %x : tensor<4xf32> to tensor<4xf32>
  %rows = arith.constant 13 : index
  %devices = mesh.mesh_shape @m axes = [0] : index
  %each = arith.divui %rows, %devices : index
  return %same, %each : tensor<4xf32>, index
}
