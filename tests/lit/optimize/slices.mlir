// RUN: mesh-opt %s --mesh-optimize-collectives | FileCheck %s
// RUN: mesh-opt %s --mesh-lower-slices | FileCheck %s --check-prefix=LOWERED
// RUN: mesh-opt %s --mesh-lower-slices --mesh-optimize-collectives | FileCheck %s
// RUN: mesh-opt %s --mesh-lower-slices --test-constant-fold --mesh-optimize-collectives | FileCheck %s
mesh.mesh @m(shape = 2x3)
mesh.mesh @any(shape = ?x2)

// LOWERED-LABEL: @own_slice
// LOWERED:       mesh.process_multi_index on @m axes = [1, 0]
// LOWERED:       mesh.mesh_shape @m axes = [1, 0]
// LOWERED:       cf.assert
// LOWERED:       tensor.extract_slice %{{.*}}[0, %{{.*}}] [5, 2] [1, 1]
// LOWERED-NOT:   mesh.all_slice

// CHECK-LABEL: @own_slice
// CHECK-NEXT:  mesh.reduce_scatter %x on @m mesh_axes = [1, 0] reduction = <max> scatter_axis = 1 : tensor<5x12xf32> -> tensor<5x2xf64>
// CHECK-NEXT:  return
func.func @own_slice(%x: tensor<5x12xf32>) -> tensor<5x2xf64> {
  %0 = mesh.all_reduce %x on @m mesh_axes = [1, 0] reduction = <max> : tensor<5x12xf32> -> tensor<5x12xf64>
  %1 = mesh.all_slice %0 on @m mesh_axes = [1, 0] slice_axis = 1 : tensor<5x12xf64> -> tensor<5x2xf64>
  return %1 : tensor<5x2xf64>
}

// CHECK-LABEL: @dynamic_mesh_and_size
// CHECK-NOT:   mesh.all_reduce
// CHECK:       mesh.reduce_scatter %x on @any mesh_axes = [0, 1] scatter_axis = 0
func.func @dynamic_mesh_and_size(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = mesh.all_reduce %x on @any mesh_axes = [0, 1] : tensor<?x?xf32> -> tensor<?x?xf32>
  %1 = mesh.all_slice %0 on @any mesh_axes = [0, 1] slice_axis = 0 : tensor<?x?xf32> -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

// CHECK-LABEL: @any_spelling_of_the_offset
// CHECK-NEXT:  mesh.reduce_scatter %x on @m mesh_axes = [1] scatter_axis = 0
// CHECK-NEXT:  return
func.func @any_spelling_of_the_offset(%x: tensor<12xf32>) -> tensor<4xf32> {
  %two = arith.constant 2 : index
  %three = arith.constant 3 : index
  %0 = mesh.all_reduce %x on @m mesh_axes = [1] : tensor<12xf32> -> tensor<12xf32>
  %device = mesh.process_linear_index on @m : index
  %column = arith.remui %device, %three : index
  %start = arith.shli %column, %two : index
  %1 = tensor.extract_slice %0[%start] [4] [1] : tensor<12xf32> to tensor<4xf32>
  return %1 : tensor<4xf32>
}

// CHECK-LABEL: @another_offset
// CHECK:       mesh.all_reduce
func.func @another_offset(%x: tensor<12xf32>) -> tensor<4xf32> {
  %four = arith.constant 4 : index
  %0 = mesh.all_reduce %x on @m mesh_axes = [1] : tensor<12xf32> -> tensor<12xf32>
  %row = mesh.process_multi_index on @m axes = [0] : index
  %start = arith.muli %row, %four : index
  %1 = tensor.extract_slice %0[%start] [4] [1] : tensor<12xf32> to tensor<4xf32>
  return %1 : tensor<4xf32>
}

// CHECK-LABEL: @axes_in_another_order
// CHECK:       mesh.all_reduce
func.func @axes_in_another_order(%x: tensor<12xf32>) -> tensor<2xf32> {
  %0 = mesh.all_reduce %x on @m mesh_axes = [0, 1] : tensor<12xf32> -> tensor<12xf32>
  %1 = mesh.all_slice %0 on @m mesh_axes = [1, 0] slice_axis = 0 : tensor<12xf32> -> tensor<2xf32>
  return %1 : tensor<2xf32>
}

// CHECK-LABEL: @the_sum_has_another_user
// CHECK:       mesh.all_reduce
func.func @the_sum_has_another_user(%x: tensor<12xf32>) -> (tensor<6xf32>, tensor<12xf32>) {
  %0 = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<12xf32> -> tensor<12xf32>
  %1 = mesh.all_slice %0 on @m mesh_axes = [0] slice_axis = 0 : tensor<12xf32> -> tensor<6xf32>
  return %1, %0 : tensor<6xf32>, tensor<12xf32>
}

// CHECK-LABEL: @gather_then_the_same_slice
// CHECK-NEXT:  return %x
func.func @gather_then_the_same_slice(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = mesh.all_gather %x on @m mesh_axes = [1] gather_axis = 0 : tensor<4xf32> -> tensor<12xf32>
  %1 = mesh.all_slice %0 on @m mesh_axes = [1] slice_axis = 0 : tensor<12xf32> -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

// CHECK-LABEL: @gather_then_another_dimension
// CHECK-NEXT:  mesh.all_to_all %x on @m mesh_axes = [1] split_axis = 1 concat_axis = 0
// CHECK-NEXT:  return
func.func @gather_then_another_dimension(%x: tensor<4x6xf32>) -> tensor<12x2xf32> {
  %0 = mesh.all_gather %x on @m mesh_axes = [1] gather_axis = 0 : tensor<4x6xf32> -> tensor<12x6xf32>
  %1 = mesh.all_slice %0 on @m mesh_axes = [1] slice_axis = 1 : tensor<12x6xf32> -> tensor<12x2xf32>
  return %1 : tensor<12x2xf32>
}
