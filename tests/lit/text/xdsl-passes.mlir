// RUN: mesh-opt %s --canonicalize --cse | FileCheck %s
// RUN: mesh-opt %s -p linalg-generalize-named-ops | FileCheck %s --check-prefix=GENERIC

// CHECK-LABEL: @comparing_a_tensor_with_itself_keeps_its_type
// CHECK:       arith.cmpi eq
// CHECK-NOT:   arith.cmpi
func.func @comparing_a_tensor_with_itself_keeps_its_type(%x: tensor<3xi32>, %k: i32) -> (tensor<3xi1>, i1) {
  %0 = arith.cmpi eq, %x, %x : tensor<3xi32>
  %1 = arith.cmpi eq, %k, %k : i32
  return %0, %1 : tensor<3xi1>, i1
}

// CHECK-LABEL: @bodies_that_round_differently_stay_apart
// CHECK:       f32 to f16
// CHECK:       f32 to bf16
func.func @bodies_that_round_differently_stay_apart(%x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %0 = linalg.map ins(%x : tensor<3xf32>) outs(%x : tensor<3xf32>) (%a: f32) {
    %b = arith.truncf %a : f32 to f16
    %c = arith.extf %b : f16 to f32
    linalg.yield %c : f32
  }
  %1 = linalg.map ins(%x : tensor<3xf32>) outs(%x : tensor<3xf32>) (%a: f32) {
    %b = arith.truncf %a : f32 to bf16
    %c = arith.extf %b : bf16 to f32
    linalg.yield %c : f32
  }
  return %0, %1 : tensor<3xf32>, tensor<3xf32>
}

// CHECK-LABEL: @a_dead_op_goes_unless_it_writes_memory
// CHECK-NEXT:  linalg.fill {{.*}} memref<3xf32>
// CHECK-NEXT:  return
func.func @a_dead_op_goes_unless_it_writes_memory(%s: f32, %t: tensor<3xf32>, %m: memref<3xf32>) {
  %0 = linalg.fill ins(%s : f32) outs(%t : tensor<3xf32>) -> tensor<3xf32>
  linalg.fill ins(%s : f32) outs(%m : memref<3xf32>)
  return
}

// GENERIC-LABEL: @xdsl_lowers_an_op_that_it_lacks
// GENERIC:       linalg.generic {{.*}} ["parallel", "reduction"]
// GENERIC:       arith.extf
func.func @xdsl_lowers_an_op_that_it_lacks(%a: tensor<2x3xf16>, %x: tensor<3xf16>, %y: tensor<2xf32>) -> tensor<2xf32> {
  %0 = linalg.matvec ins(%a, %x : tensor<2x3xf16>, tensor<3xf16>) outs(%y : tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
