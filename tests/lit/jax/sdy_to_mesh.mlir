// RUN: mesh-opt %s --split-input-file --convert-sdy-to-mesh | filecheck %s

// CHECK:       mesh.mesh @mesh(shape = 2x4) {device_ids = array<i64: 7, 6, 5, 4, 3, 2, 1, 0>, axis_names = ["x", "y"]}
// CHECK-NOT:   mesh.mesh
sdy.mesh @mesh = <["x"=2, "y"=4], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>
sdy.mesh @flat = <["all"=8], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>
sdy.mesh @empty = <[]>

// CHECK-LABEL: @signature(
// CHECK-SAME:    %a: tensor<8x4xf32> {jax.buffer_donor = true}, %b: tensor<8x4xf32>) -> (tensor<8x4xf32> {jax.result_info = "r"})
// CHECK-NEXT:  %[[A:.*]] = mesh.shard %a to <@mesh, {{\[\[}}1, 0]]> :
// CHECK-NEXT:  %[[B:.*]] = mesh.shard %b to <@mesh, {{\[\[}}], [1:(2)2]], partial = sum[0]> :
// CHECK-NEXT:  %[[SUM:.*]] = stablehlo.add %[[A]], %[[B]]
// CHECK-NEXT:  %[[R:.*]] = mesh.shard %[[SUM]] to <@mesh, {{\[\[}}]]> annotate_for_users :
// CHECK-NEXT:  return %[[R]]
func.func @signature(
    %a: tensor<8x4xf32> {jax.buffer_donor = true, sdy.sharding = #sdy.sharding<@mesh, [{"y", "x"}, {}]>},
    %b: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"y":(2)2}], unreduced={"x"}>})
    -> (tensor<8x4xf32> {jax.result_info = "r", sdy.sharding = #sdy.sharding<@empty, [{}, {}]>}) {
  %0 = stablehlo.add %a, %b : tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}

// CHECK-LABEL: @unreduced_kinds
// CHECK-NEXT:  mesh.shard %a to <@mesh, {{\[\[}}]], partial = max[0]> :
// CHECK-NEXT:  mesh.shard %{{.*}} to <@mesh, {{\[\[}}0]], partial = min[1]>
func.func @unreduced_kinds(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}], unreduced=max{"x"}>}) -> tensor<8xf32> {
  %0 = sdy.reshard %a <@mesh, [{"x"}], unreduced=min{"y"}> : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @a_value_has_one_claim_on_its_producer
// CHECK-NEXT:  %[[A:.*]] = mesh.shard %a to <@mesh, {{\[\[}}0]]> annotate_for_users :
// CHECK-NEXT:  %[[ABS:.*]] = stablehlo.abs %[[A]]
// CHECK-NEXT:  %[[FIRST:.*]] = mesh.shard %[[ABS]] to <@mesh, {{\[\[}}1]]> :
// CHECK-NEXT:  mesh.shard %[[ABS]] to <@mesh, {{\[\[}}0]]> annotate_for_users :
// CHECK-NEXT:  %[[NEG:.*]] = stablehlo.negate %[[FIRST]] :
// CHECK-NEXT:  %[[OWN:.*]] = mesh.shard %[[NEG]] to <@mesh, {{\[\[}}0]]> :
// CHECK-NEXT:  mesh.shard %[[OWN]] to <@mesh, {{\[\[}}1]]> annotate_for_users :
func.func @a_value_has_one_claim_on_its_producer(%a: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = sdy.sharding_constraint %a <@mesh, [{"x"}]> : tensor<8xf32>
  %1 = stablehlo.abs %0 : tensor<8xf32>
  %2 = sdy.sharding_constraint %1 <@mesh, [{"y"}]> : tensor<8xf32>
  %3 = sdy.sharding_constraint %1 <@mesh, [{"x"}]> : tensor<8xf32>
  %4 = stablehlo.negate %2 {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"x"}]>]>} : tensor<8xf32>
  %5 = sdy.reshard %4 <@mesh, [{"y"}]> : tensor<8xf32>
  return %3, %5 : tensor<8xf32>, tensor<8xf32>
}

// CHECK-LABEL: @open_dimensions
// CHECK-NEXT:  mesh.shard %a to <@mesh, {{\[\[}}0]]> {open_dims = array<i64: 0>} :
// CHECK-NEXT:  mesh.shard %b to <@mesh, {{\[\[}}0]]> :
// CHECK-NEXT:  return
func.func @open_dimensions(
    %a: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x", ?}p2, {}]>},
    %b: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {?}], replicated={"y"}>},
    %c: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{?}, {?}]>}) {
  return
}

// CHECK-LABEL: @other_meshes_are_restated_on_the_main_one
// CHECK-NEXT:  mesh.shard %a to <@mesh, {{\[\[}}0, 1]]> :
// CHECK-NEXT:  mesh.shard %b to <@mesh, {{\[\[}}1:(2)2]]> :
func.func @other_meshes_are_restated_on_the_main_one(
    %a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@flat, [{"all"}]>},
    %b: tensor<8xf32> {sdy.sharding = #sdy.sharding<mesh<["p"=4, "q"=2], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>, [{"q"}]>}) {
  return
}

// CHECK-LABEL: @hints_and_constraints_in_a_reducer_go
// CHECK-NEXT:  %[[CALL:.*]] = func.call @twice(%a)
// CHECK-NEXT:  stablehlo.reduce(%[[CALL]] init: %zero) applies stablehlo.add
func.func @hints_and_constraints_in_a_reducer_go(%a: tensor<8xf32>, %zero: tensor<f32>) -> tensor<f32> {
  sdy.sharding_group %a group_id=0 : tensor<8xf32>
  %0 = sdy.propagation_barrier %a allowed_direction=NONE : tensor<8xf32>
  %1 = stablehlo.composite "ours.twice" %0 {decomposition = @twice} : (tensor<8xf32>) -> tensor<8xf32>
  %2 = stablehlo.reduce(%1 init: %zero) across dimensions = [0] : (tensor<8xf32>, tensor<f32>) -> tensor<f32>
   reducer(%x: tensor<f32>, %y: tensor<f32>) {
    %sum = stablehlo.add %x, %y : tensor<f32>
    %same = sdy.sharding_constraint %sum <@mesh, []> : tensor<f32>
    stablehlo.return %same : tensor<f32>
  }
  return %2 : tensor<f32>
}
func.func private @twice(%a: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.add %a, %a : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK:       mesh.mesh @mesh(shape = 1) {device_ids = array<i64: 3>}
// CHECK-LABEL: @a_maximal_mesh_is_one_device
// CHECK-NEXT:  mesh.shard %a to <@mesh, {{\[\[}}]]> :
sdy.mesh @one = <[], device_ids=[3]>
func.func @a_maximal_mesh_is_one_device(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@one, []>}) {
  return
}

// -----

// CHECK:       mesh.mesh @mesh(shape = 2x4)
// CHECK-LABEL: @strings_share_one_mesh
// CHECK-NEXT:  mesh.shard %a to <@mesh, {{\[\[}}0]]> :
// CHECK-NEXT:  mesh.shard %b to <@mesh, {{\[\[}}1], [0]]> :
// CHECK-NEXT:  %[[SUM:.*]] = stablehlo.add
// CHECK-NEXT:  %[[PINNED:.*]] = mesh.shard %[[SUM]] to <@mesh, {{\[\[}}0, 1]]> {open_dims = array<i64: 1>} :
// CHECK-NEXT:  mesh.shard %[[PINNED]] to <@mesh, {{\[\[}}]]> annotate_for_users :
func.func @strings_share_one_mesh(
    %a: tensor<8x4xf32> {mhlo.sharding = "{devices=[2,1,4]<=[8] last_tile_dim_replicate}"},
    %b: tensor<8x4xf32> {mhlo.sharding = "{devices=[4,2]<=[2,4]T(1,0)}"})
    -> (tensor<8x4xf32> {mhlo.sharding = "{replicated}"}) {
  %0 = stablehlo.add %a, %b {mhlo.sharding = "{unknown}"} : tensor<8x4xf32>
  %1 = stablehlo.custom_call @Sharding(%0) {backend_config = "unspecified_dims=[1]", mhlo.sharding = "{devices=[8,1]<=[8]}"} : (tensor<8x4xf32>) -> tensor<8x4xf32>
  return %1 : tensor<8x4xf32>
}

// -----

sdy.mesh @mesh = <["x"=2]>

// CHECK-LABEL: @a_constraint_does_not_bind_a_product
// CHECK-NEXT:  %[[MOVED:.*]] = mesh.shard %a to <@mesh, {{\[\[}}0]]> annotate_for_users :
// CHECK-NEXT:  %[[FREE:.*]] = mesh.shard %[[MOVED]] to <@mesh, {{\[\[}}0]]> :
// CHECK-NEXT:  stablehlo.dot_general %[[FREE]], %b
func.func @a_constraint_does_not_bind_a_product(%a: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<f32> {
  %0 = sdy.sharding_constraint %a <@mesh, [{"x"}]> : tensor<8xf32>
  %1 = stablehlo.dot_general %0, %b, contracting_dims = [0] x [0] : (tensor<8xf32>, tensor<8xf32>) -> tensor<f32>
  return %1 : tensor<f32>
}
