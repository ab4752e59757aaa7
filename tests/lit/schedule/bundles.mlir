// RUN: mesh-opt %s --mesh-schedule=machine=%S/Inputs/slow_links.toml | filecheck %s
// RUN: not mesh-opt %s --mesh-schedule 2>&1 | filecheck %s --check-prefix=ALONE

// ALONE: error: mesh-schedule needs a machine

mesh.mesh @m(shape = 2x2)

// Another reduction, axis or element type is another kind.
// CHECK-LABEL: func.func @sums
// CHECK:         %[[A:.*]] = tensor.collapse_shape %a
// CHECK-NEXT:    %[[BOTH:.*]] = tensor.concat dim(0) %[[A]], %b
// CHECK-NEXT:    %[[SUMS:.*]] = mesh.all_reduce %[[BOTH]] on @m mesh_axes = [0] : tensor<11xf32>
// CHECK-DAG:     mesh.all_reduce %b on @m mesh_axes = [0] reduction = <max>
// CHECK-DAG:     mesh.all_reduce %b on @m mesh_axes = [1]
// CHECK-DAG:     tensor.extract_slice %[[SUMS]][0] [6] [1]
// CHECK-DAG:     tensor.extract_slice %[[SUMS]][6] [5] [1]
func.func @sums(%a: tensor<2x3xf32>, %b: tensor<5xf32>) -> (tensor<2x3xf32>, tensor<5xf32>, tensor<5xf32>, tensor<5xf32>) {
  %0 = mesh.all_reduce %a on @m mesh_axes = [0] : tensor<2x3xf32> -> tensor<2x3xf32>
  %1 = mesh.all_reduce %b on @m mesh_axes = [0] : tensor<5xf32> -> tensor<5xf32>
  %2 = mesh.all_reduce %b on @m mesh_axes = [0] reduction = <max> : tensor<5xf32> -> tensor<5xf32>
  %3 = mesh.all_reduce %b on @m mesh_axes = [1] : tensor<5xf32> -> tensor<5xf32>
  return %0, %1, %2, %3 : tensor<2x3xf32>, tensor<5xf32>, tensor<5xf32>, tensor<5xf32>
}

// The packed tensor has a row for each device, whichever dimension a member joins.
// CHECK-LABEL: func.func @gathers
// CHECK:         mesh.all_gather {{.*}} gather_axis = 0 : tensor<12xf32> -> tensor<24xf32>
// CHECK-NOT:     mesh.all_gather
// CHECK:         linalg.transpose
// CHECK-NOT:     mesh.all_gather
func.func @gathers(%a: tensor<2x3xf32>) -> (tensor<4x3xf32>, tensor<2x6xf32>) {
  %0 = mesh.all_gather %a on @m mesh_axes = [0] gather_axis = 0 : tensor<2x3xf32> -> tensor<4x3xf32>
  %1 = mesh.all_gather %a on @m mesh_axes = [0] gather_axis = 1 : tensor<2x3xf32> -> tensor<2x6xf32>
  return %0, %1 : tensor<4x3xf32>, tensor<2x6xf32>
}

// CHECK-LABEL: func.func @dependent
// CHECK-NOT:     tensor.concat
func.func @dependent(%a: tensor<5xf32>) -> tensor<5xf32> {
  %0 = mesh.all_reduce %a on @m mesh_axes = [0] : tensor<5xf32> -> tensor<5xf32>
  %1 = math.exp %0 : tensor<5xf32>
  %2 = mesh.all_reduce %1 on @m mesh_axes = [0] : tensor<5xf32> -> tensor<5xf32>
  return %2 : tensor<5xf32>
}

// CHECK-LABEL: func.func @large
// CHECK-NOT:     tensor.concat
func.func @large(%a: tensor<1000000xf32>, %b: tensor<1000000xf32>) -> (tensor<1000000xf32>, tensor<1000000xf32>) {
  %0 = mesh.all_reduce %a on @m mesh_axes = [0] : tensor<1000000xf32> -> tensor<1000000xf32>
  %1 = mesh.all_reduce %b on @m mesh_axes = [0] : tensor<1000000xf32> -> tensor<1000000xf32>
  return %0, %1 : tensor<1000000xf32>, tensor<1000000xf32>
}

// CHECK-LABEL: func.func @around_an_effect
// CHECK-NEXT:    mesh.all_reduce %a
// CHECK-NEXT:    cf.assert
// CHECK-NEXT:    mesh.all_reduce %b
func.func @around_an_effect(%a: tensor<5xf32>, %b: tensor<5xf32>, %ok: i1) -> (tensor<5xf32>, tensor<5xf32>) {
  %0 = mesh.all_reduce %a on @m mesh_axes = [0] : tensor<5xf32> -> tensor<5xf32>
  cf.assert %ok, "not ok"
  %1 = mesh.all_reduce %b on @m mesh_axes = [0] : tensor<5xf32> -> tensor<5xf32>
  return %0, %1 : tensor<5xf32>, tensor<5xf32>
}
