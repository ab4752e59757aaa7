// RUN: mesh-opt --mesh-spmdization --test-constant-fold %s | FileCheck %s
// RUN: mesh-run --check %s
mesh.mesh @mesh_1d(shape = 2)

// CHECK-LABEL: func.func @partial_axis_to_split_axis(%arg0: tensor<10x14xf32>) -> tensor<5x14xf32>
// CHECK-NEXT:  %[[HALF:.*]] = mesh.reduce_scatter %arg0 on @mesh_1d mesh_axes = [0] scatter_axis = 0 : tensor<10x14xf32> -> tensor<5x14xf32>
// CHECK-NEXT:  return %[[HALF]] : tensor<5x14xf32>
func.func @partial_axis_to_split_axis(%arg0: tensor<10x14xf32>) -> tensor<10x14xf32> {
  %0 = mesh.shard %arg0 to <@mesh_1d, [[]], partial = sum[0]> : tensor<10x14xf32>
  %1 = mesh.shard %0 to <@mesh_1d, [[0]]> annotate_for_users : tensor<10x14xf32>
  return %1 : tensor<10x14xf32>
}
