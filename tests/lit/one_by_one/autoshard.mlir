// RUN: mesh-opt %s --mesh-autoshard="machine=cpu devices=4" -o %t 2> %t.why
// RUN: FileCheck %s < %t
// RUN: FileCheck %s --check-prefix=WHY < %t.why
// RUN: mesh-run %t --machine cpu --check
// RUN: not mesh-opt %s --mesh-autoshard="machine=cpu" 2>&1 | FileCheck %s --check-prefix=COUNT

// CHECK:      mesh.mesh @mesh(shape = 4) {axis_names = ["x"]}
// CHECK-NEXT: func.func @main
// CHECK-NEXT: mesh.shard %x to <@mesh, {{\[\[}}0]]> :
// CHECK-NEXT: mesh.shard %w to <@mesh, {{\[\[}}]]> :
// CHECK-NEXT: stablehlo.dot_general
// CHECK-NEXT: stablehlo.tanh
// CHECK-NEXT: mesh.shard {{.*}} to <@mesh, {{\[\[}}0]]> annotate_for_users
// CHECK-NEXT: return
// WHY:        @main on 4 cpu devices of {{.*}} takes mesh 4.
// WHY-NEXT:   mesh step compute waiting memory bound by
// WHY-NEXT:   4 {{.*}} compute
// COUNT:      autoshard.mlir:19:1: error: give the number of devices
func.func @main(%x: tensor<4096x24xf32>, %w: tensor<24x6xf32>) -> tensor<4096x6xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4096x24xf32>, tensor<24x6xf32>) -> tensor<4096x6xf32>
  %1 = stablehlo.tanh %0 : tensor<4096x6xf32>
  return %1 : tensor<4096x6xf32>
}
