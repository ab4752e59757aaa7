// RUN: mesh-opt %s --convert-sdy-to-mesh | filecheck %s --check-prefix IMPORT
// RUN: mesh-opt %s --mesh-partition | filecheck %s
// RUN: mesh-opt %s --convert-sdy-to-mesh | mesh-run - --check --entry free_axes_are_solved
// RUN: mesh-run %s --check --entry partial_sums_may_leave
// RUN: mesh-run %s --check --entry unequal_groups_take_turns
sdy.mesh @m = <["x"=4, "y"=2]>

// IMPORT-LABEL: @free_axes_are_solved
// IMPORT:       mesh.to_local %{{.*}} <@m, {{\[\[}}0]]> {mesh.manual = array<i16: 0>} : tensor<8x6xf32> -> tensor<2x6xf32>
// IMPORT-NEXT:  mesh.shift %{{.*}} mesh_axes = [0] shift_axis = 0 offset = 1 rotate {mesh.manual = array<i16: 0>}
// IMPORT-NEXT:  mesh.to_global %{{.*}} <@m, {{\[\[}}0]]> : tensor<2x6xf32> -> tensor<8x6xf32>
// CHECK-LABEL:  @free_axes_are_solved
// CHECK-NEXT:   mesh.shift {{.*}} : tensor<2x3xf32> -> tensor<2x3xf32> loc("{{.*}}the manual region has this collective at line
// CHECK-NEXT:   return
func.func @free_axes_are_solved(%a: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {"y"}]>}) -> tensor<8x6xf32> {
  %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"x", ?}, {?}]>] out_shardings=[<@m, [{"x", ?}, {?}]>] manual_axes={"x"} (%t: tensor<2x6xf32>) {
    %1 = "stablehlo.collective_permute"(%t) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, source_target_pairs = dense<[[0, 2], [2, 4], [4, 6], [6, 0], [1, 3], [3, 5], [5, 7], [7, 1]]> : tensor<8x2xi64>}> : (tensor<2x6xf32>) -> tensor<2x6xf32>
    sdy.return %1 : tensor<2x6xf32>
  } : (tensor<8x6xf32>) -> tensor<8x6xf32>
  return %0 : tensor<8x6xf32>
}

// CHECK-LABEL: @groups_may_be_given_as_axes
// CHECK-NEXT:  mesh.all_gather {{.*}} mesh_axes = [1, 0] gather_axis = 0
func.func @groups_may_be_given_as_axes(%a: tensor<8xf32>) -> tensor<8xf32> {
  %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"y", "x"}]>] out_shardings=[<@m, [{}]>] manual_axes={"x", "y"} (%t: tensor<1xf32>) {
    %1 = "stablehlo.all_gather"(%t) <{all_gather_dim = 0 : i64, channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = #stablehlo.replica_group_mesh_axes<mesh = @m, axes = [#stablehlo.axis_ref<name = "y">, #stablehlo.axis_ref<name = "x">]>, use_global_device_ids}> : (tensor<1xf32>) -> tensor<8xf32>
    sdy.return %1 : tensor<8xf32>
  } : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @an_unknown_kernel_passes_through
// CHECK-NEXT:  stablehlo.custom_call @flash(%{{.*}}) {backend_config = "opaque"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
// CHECK-NEXT:  return
func.func @an_unknown_kernel_passes_through(%a: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"x"}, {"y"}]>] out_shardings=[<@m, [{"x"}, {"y"}]>] manual_axes={"x", "y"} (%t: tensor<2x3xf32>) {
    %1 = stablehlo.custom_call @flash(%t) {backend_config = "opaque"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
    sdy.return %1 : tensor<2x3xf32>
  } : (tensor<8x6xf32>) -> tensor<8x6xf32>
  return %0 : tensor<8x6xf32>
}

// CHECK-LABEL: @partial_sums_may_leave
// CHECK-NEXT:  mesh.reduce_scatter {{.*}} mesh_axes = [0] {{.*}} : tensor<4xf32> -> tensor<1xf32>
// CHECK-NEXT:  return
func.func @partial_sums_may_leave(%a: tensor<16xf32>) -> (tensor<4xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) {
  %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"x"}]>] out_shardings=[<@m, [{}], unreduced={"x"}>] manual_axes={"x"} (%t: tensor<4xf32>) {
    sdy.return %t : tensor<4xf32>
  } : (tensor<16xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// The group of one device sends nothing.
// CHECK-LABEL: @unequal_groups_take_turns
// CHECK:       mesh.all_reduce {{.*}} : tensor<1xf32> -> tensor<1xf32>
// CHECK:       mesh.all_reduce {{.*}} : tensor<1xf32> -> tensor<1xf32>
// CHECK-NOT:   mesh.all_reduce
func.func @unequal_groups_take_turns(%a: tensor<8xf32>) -> tensor<8xf32> {
  %0 = sdy.manual_computation(%a) in_shardings=[<@m, [{"x", "y"}]>] out_shardings=[<@m, [{"x", "y"}]>] manual_axes={"x", "y"} (%t: tensor<1xf32>) {
    %1 = "stablehlo.all_reduce"(%t) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = dense<[[0, 1, 2, -1], [3, 4, 5, 6], [7, -1, -1, -1]]> : tensor<3x4xi64>, use_global_device_ids}> ({
    ^bb0(%p: tensor<f32>, %q: tensor<f32>):
      %s = stablehlo.add %p, %q : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<1xf32>) -> tensor<1xf32>
    sdy.return %1 : tensor<1xf32>
  } : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
