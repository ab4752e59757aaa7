// Plain xDSL knows no StableHLO. An op that it cannot check has a rule if we can read its attributes.
// RUN: python %S/Inputs/without_stablehlo.py %s | filecheck %s --match-full-lines

// CHECK: // @readable
// CHECK-NEXT: // stablehlo.tanh: ab -> ab
// CHECK-NEXT: // stablehlo.transpose: ab -> ba; passes any of %0; repeats %0
// CHECK-NEXT: // @opaque
// CHECK-NOT: {{.*}}dot_general{{.*}}
func.func @readable(%x: tensor<3x4xf32>) {
  %0 = "stablehlo.tanh"(%x) : (tensor<3x4xf32>) -> tensor<3x4xf32>
  %1 = "stablehlo.transpose"(%x) {permutation = array<i64: 1, 0>} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  return
}

func.func @opaque(%x: tensor<4x4xf32>) {
  %0 = "stablehlo.dot_general"(%x, %x) <{dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [1]>}> : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}
