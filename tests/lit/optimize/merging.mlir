// RUN: mesh-opt %s --mesh-optimize-collectives | FileCheck %s
mesh.mesh @m(shape = 2x3x1)

// CHECK-LABEL: @summands_are_added_first
// CHECK-NEXT:  arith.addf %a, %b
// CHECK-NEXT:  arith.subf
// CHECK-NEXT:  mesh.reduce_scatter
// CHECK-NEXT:  return
func.func @summands_are_added_first(%a: tensor<6xf32>, %b: tensor<6xf32>, %c: tensor<6xf32>) -> tensor<3xf32> {
  %0 = mesh.reduce_scatter %a on @m mesh_axes = [0] scatter_axis = 0 : tensor<6xf32> -> tensor<3xf32>
  %1 = mesh.reduce_scatter %b on @m mesh_axes = [0] scatter_axis = 0 : tensor<6xf32> -> tensor<3xf32>
  %2 = mesh.reduce_scatter %c on @m mesh_axes = [0] scatter_axis = 0 : tensor<6xf32> -> tensor<3xf32>
  %3 = arith.addf %0, %1 : tensor<3xf32>
  %4 = arith.subf %2, %3 : tensor<3xf32>
  return %4 : tensor<3xf32>
}

// CHECK-LABEL: @a_product_of_sums_stays
// CHECK-COUNT-2: mesh.all_reduce
func.func @a_product_of_sums_stays(%a: tensor<6xf32>, %b: tensor<6xf32>) -> tensor<6xf32> {
  %0 = mesh.all_reduce %a on @m mesh_axes = [0] : tensor<6xf32> -> tensor<6xf32>
  %1 = mesh.all_reduce %b on @m mesh_axes = [0] : tensor<6xf32> -> tensor<6xf32>
  %2 = arith.mulf %0, %1 : tensor<6xf32>
  return %2 : tensor<6xf32>
}

// CHECK-LABEL: @scatter_and_gather_over_two_axes
// CHECK-NEXT:  mesh.all_reduce %x on @m mesh_axes = [1, 0] reduction = <min>
// CHECK-NEXT:  return
func.func @scatter_and_gather_over_two_axes(%x: tensor<12xi32>) -> tensor<12xi32> {
  %0 = mesh.reduce_scatter %x on @m mesh_axes = [1] reduction = <min> scatter_axis = 0 : tensor<12xi32> -> tensor<4xi32>
  %1 = mesh.reduce_scatter %0 on @m mesh_axes = [0] reduction = <min> scatter_axis = 0 : tensor<4xi32> -> tensor<2xi32>
  %2 = mesh.all_gather %1 on @m mesh_axes = [0] gather_axis = 0 : tensor<2xi32> -> tensor<4xi32>
  %3 = mesh.all_gather %2 on @m mesh_axes = [1] gather_axis = 0 : tensor<4xi32> -> tensor<12xi32>
  return %3 : tensor<12xi32>
}

// CHECK-LABEL: @axes_of_size_one
// CHECK-NEXT:  mesh.all_reduce %x on @m mesh_axes = [0, 1] :
// CHECK-NEXT:  return
func.func @axes_of_size_one(%x: tensor<5xf32>) -> tensor<5xf32> {
  %0 = mesh.all_reduce %x on @m mesh_axes = [2, 0] : tensor<5xf32> -> tensor<5xf32>
  %1 = mesh.all_gather %0 on @m mesh_axes = [2] gather_axis = 0 : tensor<5xf32> -> tensor<5xf32>
  %2 = mesh.all_reduce %1 on @m mesh_axes = [1] : tensor<5xf32> -> tensor<5xf32>
  return %2 : tensor<5xf32>
}
