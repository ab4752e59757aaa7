// RUN: mesh-opt %s --mlir-print-op-generic | mesh-opt | FileCheck %s
// RUN: xdsl-opt %s | FileCheck %s
// RUN: %if mlir-opt-19 %{ mesh-opt %s | mlir-opt-19 --mlir-print-op-generic | mesh-opt | FileCheck %s %}
// RUN: %if mlir-opt-19 %{ mesh-opt %s --mlir-print-op-generic | mlir-opt-19 | mesh-opt | FileCheck %s %}

// CHECK: mesh.mesh @m(shape = 2x3) {device_ids = array<i64: 7, 5, 3, 1, 0, 9>}
mesh.mesh @m(shape = 2x3) {device_ids = array<i64: 7, 5, 3, 1, 0, 9>}
// CHECK: mesh.mesh @any(shape = ?x2)
mesh.mesh @any(shape = ?x2)
#rows = #mesh.shard<@m, [[1, 0], []]>

func.func @annotations_and_queries(%x: tensor<6x12xf32>) {
  // CHECK: mesh.shard %{{.*}} to <@m, {{\[\[}}], [1]], partial = max[0]> : tensor<6x12xf32>
  %a = mesh.shard %x to <@m, [[], [1]], partial = max[0]> : tensor<6x12xf32>
  // CHECK: mesh.shard %{{.*}} to <@m, {{\[\[}}1, 0], []]> annotate_for_users {note} : tensor<6x12xf32>
  %b = mesh.shard %a to #rows annotate_for_users {note} : tensor<6x12xf32>
  // CHECK: mesh.mesh_shape @m axes = [1, 0] : index, index
  %d:2 = mesh.mesh_shape @m axes = [1, 0] : index, index
  // CHECK: mesh.process_multi_index on @any : index, index
  %p:2 = mesh.process_multi_index on @any : index, index
  // CHECK: mesh.process_linear_index on @m : index
  %l = mesh.process_linear_index on @m : index
  return
}

func.func @collectives(%x: tensor<6x12xf32>, %i: index) {
  // CHECK: on @any mesh_axes = [0] gather_axis = 1 : tensor<6x12xf32> -> tensor<6x?xf32>
  %0 = mesh.all_gather %x on @any mesh_axes = [0] gather_axis = 1 : tensor<6x12xf32> -> tensor<6x?xf32>
  // CHECK: on @m mesh_axes = [1, 0] slice_axis = 1 : tensor<6x12xf32> -> tensor<6x2xf32>
  %1 = mesh.all_slice %x on @m mesh_axes = [1, 0] slice_axis = 1 : tensor<6x12xf32> -> tensor<6x2xf32>
  // CHECK: on @m mesh_axes = [0] split_axis = 1 concat_axis = 0 : tensor<6x12xf32> -> tensor<12x6xf32>
  %2 = mesh.all_to_all %x on @m mesh_axes = [0] split_axis = 1 concat_axis = 0 : tensor<6x12xf32> -> tensor<12x6xf32>
  // CHECK: mesh.all_reduce %{{.*}} on @m : tensor<6x12xf32> -> tensor<6x12xf64>
  %3 = mesh.all_reduce %x on @m reduction = <sum> : tensor<6x12xf32> -> tensor<6x12xf64>
  // CHECK: on @m mesh_axes = [1] reduction = <max> scatter_axis = 0 : tensor<6x12xf32> -> tensor<2x12xf32>
  %4 = mesh.reduce_scatter %x on @m mesh_axes = [1] reduction = <max> scatter_axis = 0 : tensor<6x12xf32> -> tensor<2x12xf32>
  // CHECK: mesh_axes = [0, 1] root = [1, %{{.*}}] : (tensor<6x12xf32>, index) -> tensor<6x12xf32>
  %5 = mesh.broadcast %x on @m mesh_axes = [0, 1] root = [1, %i] : (tensor<6x12xf32>, index) -> tensor<6x12xf32>
  // CHECK: mesh_axes = [0] gather_axis = 1 root = [0] : (tensor<6x12xf32>) -> tensor<6x24xf32>
  %6 = mesh.gather %x on @m mesh_axes = [0] gather_axis = 1 root = [0] : (tensor<6x12xf32>) -> tensor<6x24xf32>
  // CHECK: mesh_axes = [1] scatter_axis = 1 root = [2] : (tensor<6x12xf32>) -> tensor<6x4xf32>
  %7 = mesh.scatter %x on @m mesh_axes = [1] scatter_axis = 1 root = [2] : (tensor<6x12xf32>) -> tensor<6x4xf32>
  // CHECK: mesh_axes = [1] reduction = <product> root = [0] :
  %8 = mesh.reduce %x on @m mesh_axes = [1] reduction = <product> root = [0] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  // CHECK: mesh.send %{{.*}} on @m mesh_axes = [1] destination = [2] :
  %9 = mesh.send %x on @m mesh_axes = [1] destination = [2] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  // CHECK: mesh.recv %{{.*}} on @m mesh_axes = [1] : (tensor<6x12xf32>)
  %10 = mesh.recv %x on @m mesh_axes = [1] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  // CHECK: mesh_axes = [1] shift_axis = 1 offset = -1 rotate : tensor<6x12xf32> -> tensor<6x12xf32>
  %11 = mesh.shift %x on @m mesh_axes = [1] shift_axis = 1 offset = -1 rotate : tensor<6x12xf32> -> tensor<6x12xf32>
  return
}
