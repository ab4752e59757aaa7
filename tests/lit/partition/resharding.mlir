// RUN: mesh-opt %s --mesh-spmdization | FileCheck %s
// RUN: mesh-opt %s --mesh-spmdization="portable=true" | FileCheck %s --check-prefix=PORTABLE
// RUN: %if mlir-opt-19 %{ mesh-opt %s --mesh-spmdization="portable=true" | mlir-opt-19 %}
// RUN: mesh-run %s --check
// PORTABLE-NOT: collective_permute
mesh.mesh @row(shape = 4)
mesh.mesh @reversed(shape = 4) {device_ids = array<i64: 3, 2, 1, 0>}
mesh.mesh @grid(shape = 2x3)
mesh.mesh @square(shape = 2x2)

// CHECK-LABEL: @partial_max_to_split_beside_a_split_axis
// CHECK-NEXT: mesh.reduce_scatter %x on @grid mesh_axes = [0] reduction = <max> scatter_axis = 0
// CHECK-NEXT: return
func.func @partial_max_to_split_beside_a_split_axis(%x: tensor<12x5xf32>) -> tensor<12x5xf32> {
  %0 = mesh.shard %x to <@grid, [[1]], partial = max[0]> : tensor<12x5xf32>
  %1 = mesh.shard %0 to <@grid, [[1, 0]]> annotate_for_users : tensor<12x5xf32>
  return %1 : tensor<12x5xf32>
}

// CHECK-LABEL: @partial_to_split_on_two_dimensions
// CHECK: linalg.transpose
// CHECK-NOT: mesh.all_
// CHECK: mesh.reduce_scatter {{.*}} mesh_axes = [0, 1] scatter_axis = 0 : tensor<6x2x2xf32>
// CHECK-NOT: mesh.
// CHECK: return
func.func @partial_to_split_on_two_dimensions(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %0 = mesh.shard %x to <@grid, [[]], partial = sum[0, 1]> : tensor<4x6xf32>
  %1 = mesh.shard %0 to <@grid, [[0], [1]]> annotate_for_users : tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}

// CHECK-LABEL: @rows_to_columns
// CHECK-NEXT: mesh.all_to_all {{.*}} : tensor<2x12xf32> -> tensor<8x3xf32>
// CHECK-NEXT: return
func.func @rows_to_columns(%x: tensor<8x12xf32>) -> tensor<8x12xf32> {
  %0 = mesh.shard %x to <@row, [[0]]> : tensor<8x12xf32>
  %1 = mesh.shard %0 to <@row, [[], [0]]> annotate_for_users : tensor<8x12xf32>
  return %1 : tensor<8x12xf32>
}

// CHECK-LABEL: @axes_change_places
// CHECK-NEXT: mesh.collective_permute %x on @grid mesh_axes = [0, 1] target_axes = [1, 0]
// CHECK-NEXT: return
func.func @axes_change_places(%x: tensor<12x5xf32>) -> tensor<12x5xf32> {
  %0 = mesh.shard %x to <@grid, [[0, 1]]> : tensor<12x5xf32>
  %1 = mesh.shard %0 to <@grid, [[1, 0]]> annotate_for_users : tensor<12x5xf32>
  return %1 : tensor<12x5xf32>
}

// CHECK-LABEL: @an_idle_axis_shrinks_the_reduction
// CHECK-NEXT: mesh.all_slice {{.*}} mesh_axes = [0]
// CHECK-NEXT: mesh.all_reduce {{.*}} : tensor<2x5xf32>
// CHECK-NEXT: mesh.all_gather
// CHECK-NEXT: return
func.func @an_idle_axis_shrinks_the_reduction(%x: tensor<4x5xf32>) -> tensor<4x5xf32> {
  %0 = mesh.shard %x to <@grid, [[]], partial = sum[1]> : tensor<4x5xf32>
  %1 = mesh.shard %0 to <@grid, [[]]> annotate_for_users : tensor<4x5xf32>
  return %1 : tensor<4x5xf32>
}

// CHECK-LABEL: @half_of_an_axis
// CHECK-NEXT: mesh.all_gather %x on @square mesh_axes = [1]
// CHECK-NEXT: return
func.func @half_of_an_axis(%x: tensor<8x5xf32>) -> tensor<8x5xf32> {
  %0 = mesh.shard %x to <@row, [[0]]> : tensor<8x5xf32>
  %1 = mesh.shard %0 to <@row, [[0:(1)2]]> annotate_for_users : tensor<8x5xf32>
  return %1 : tensor<8x5xf32>
}

// CHECK-LABEL: @uneven_rows_are_padded
// CHECK: tensor.pad %x low[0, 0] high[2, 0]
// CHECK: mesh.reduce_scatter {{.*}} : tensor<12x1xf32> -> tensor<3x1xf32>
// CHECK-NEXT: return
func.func @uneven_rows_are_padded(%x: tensor<10x1xf32>) -> tensor<10x1xf32> {
  %0 = mesh.shard %x to <@row, [[]], partial = sum[0]> : tensor<10x1xf32>
  %1 = mesh.shard %0 to <@row, [[0]]> annotate_for_users : tensor<10x1xf32>
  return %1 : tensor<10x1xf32>
}

// CHECK-LABEL: @tiles_that_do_not_nest_shift_an_edge
// CHECK-NEXT: mesh.all_gather {{.*}} -> tensor<12x1xf32>
// CHECK: mesh.shift {{.*}} : tensor<2x1xf32> -> tensor<2x1xf32>
// CHECK-NOT: mesh.all_
// CHECK: return
func.func @tiles_that_do_not_nest_shift_an_edge(%x: tensor<20x1xf32>) -> tensor<20x1xf32> {
  %0 = mesh.shard %x to <@grid, [[0, 1]]> : tensor<20x1xf32>
  %1 = mesh.shard %0 to <@grid, [[0]]> annotate_for_users : tensor<20x1xf32>
  return %1 : tensor<20x1xf32>
}

// CHECK-LABEL: @split_to_partial_sends_nothing
// CHECK-NOT: mesh.all_
// CHECK: tensor.insert_slice
// CHECK-NEXT: return
func.func @split_to_partial_sends_nothing(%x: tensor<8x5xf32>) -> tensor<8x5xf32> {
  %0 = mesh.shard %x to <@row, [[0]]> : tensor<8x5xf32>
  %1 = mesh.shard %0 to <@row, [[]], partial = product[0]> annotate_for_users : tensor<8x5xf32>
  return %1 : tensor<8x5xf32>
}

// CHECK-LABEL: @a_dynamic_dimension_must_divide
// CHECK: cf.assert
// CHECK-NEXT: mesh.reduce_scatter {{.*}} -> tensor<?x5xf32>
func.func @a_dynamic_dimension_must_divide(%x: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %0 = mesh.shard %x to <@row, [[]], partial = sum[0]> : tensor<?x5xf32>
  %1 = mesh.shard %0 to <@row, [[0]]> annotate_for_users : tensor<?x5xf32>
  return %1 : tensor<?x5xf32>
}

// CHECK-LABEL: @another_shape_of_the_same_devices
// CHECK-NEXT: mesh.all_to_all
// CHECK-NEXT: return
func.func @another_shape_of_the_same_devices(%x: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %0 = mesh.shard %x to <@row, [[0]]> : tensor<8x6xf32>
  %1 = mesh.shard %0 to <@square, [[0], [1]]> annotate_for_users : tensor<8x6xf32>
  return %1 : tensor<8x6xf32>
}

// CHECK-LABEL: @another_order_of_the_same_devices
// CHECK-NEXT: mesh.collective_permute {{.*}} pairs = {{.}}[0, 3], [1, 2], [2, 1], [3, 0]]
// CHECK-NEXT: return
func.func @another_order_of_the_same_devices(%x: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %0 = mesh.shard %x to <@row, [[0]]> : tensor<8x6xf32>
  %1 = mesh.shard %0 to <@reversed, [[0]]> annotate_for_users : tensor<8x6xf32>
  return %1 : tensor<8x6xf32>
}

// CHECK-LABEL: @an_annotation_that_changes_nothing_shares_its_copies
// CHECK-NEXT:  %0 = mesh.all_to_all %x
// CHECK-NEXT:  return %0, %0
func.func @an_annotation_that_changes_nothing_shares_its_copies(%x: tensor<8x12xf32>) -> (tensor<8x12xf32>, tensor<8x12xf32>) {
  %0 = mesh.shard %x to <@row, [[], [0]]> : tensor<8x12xf32>
  %same = mesh.shard %0 to <@row, [[], [0]]> annotate_for_users : tensor<8x12xf32>
  %a = mesh.shard %same to <@row, [[0]]> annotate_for_users : tensor<8x12xf32>
  %b = mesh.shard %0 to <@row, [[0]]> annotate_for_users : tensor<8x12xf32>
  return %a, %b : tensor<8x12xf32>, tensor<8x12xf32>
}
