// RUN: mesh-opt %s --mesh-partition | FileCheck %s
// RUN: mesh-run %s --check
mesh.mesh @m(shape = 4)
mesh.mesh @unrelated(shape = 3)
mesh.mesh @unknown(shape = ?)

// CHECK-LABEL: @only_the_rows_that_leave_are_sent
// CHECK-NEXT:  %0 = tensor.extract_slice %x[5, 0] [3, 2]
// CHECK-NEXT:  %1 = mesh.shift %0 {{.*}} offset = 1 rotate
// CHECK-NEXT:  %2 = tensor.extract_slice %x[0, 0] [5, 2]
// CHECK-NEXT:  %3 = tensor.concat dim(0) %1, %2
// CHECK-NEXT:  return %3
func.func @only_the_rows_that_leave_are_sent(%x: tensor<32x2xi32>) -> tensor<32x2xi32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<32x2xi32>
  %tail = tensor.extract_slice %0[29, 0] [3, 2] [1, 1] : tensor<32x2xi32> to tensor<3x2xi32>
  %head = tensor.extract_slice %0[0, 0] [29, 2] [1, 1] : tensor<32x2xi32> to tensor<29x2xi32>
  %1 = tensor.concat dim(0) %tail, %head : (tensor<3x2xi32>, tensor<29x2xi32>) -> tensor<32x2xi32>
  %2 = mesh.shard %1 to <@m, [[0]]> : tensor<32x2xi32>
  return %2 : tensor<32x2xi32>
}

// CHECK-LABEL: @a_function_without_annotations_keeps_its_ops
// CHECK-NEXT:  %tail = tensor.extract_slice %x[5] [3]
// CHECK-NEXT:  %between = arith.addi
// CHECK-NEXT:  %head = tensor.extract_slice %x[0] [5]
// CHECK-NEXT:  %rolled = tensor.concat dim(0) %tail, %head
// CHECK-NEXT:  return %rolled
func.func private @a_function_without_annotations_keeps_its_ops(%x: tensor<8xi32>) -> tensor<8xi32> {
  %tail = tensor.extract_slice %x[5] [3] [1] : tensor<8xi32> to tensor<3xi32>
  %between = arith.addi %x, %x : tensor<8xi32>
  %head = tensor.extract_slice %x[0] [5] [1] : tensor<8xi32> to tensor<5xi32>
  %rolled = tensor.concat dim(0) %tail, %head : (tensor<3xi32>, tensor<5xi32>) -> tensor<8xi32>
  return %rolled : tensor<8xi32>
}
