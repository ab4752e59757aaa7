// RUN: mesh-opt %s --mesh-localize --split-input-file --verify-diagnostics | FileCheck %s
mesh.mesh @m(shape = 4)

// An all_to_all would send less, but the pass decides nothing.
// CHECK-LABEL: @each_op_is_split_as_it_is_told(%x: tensor<2x12xf32>) -> tensor<8x3xf32>
// CHECK-SAME:  arguments = ["8x12 <@m, {{\[\[}}0]]>"], results = ["8x12 <@m, {{\[\[}}], [0]]>"]
// CHECK-NEXT:  mesh.all_gather %x {{.*}} -> tensor<8x12xf32>
// CHECK-NEXT:  math.exp %{{[0-9]+}} : tensor<8x12xf32>
// CHECK-NEXT:  mesh.all_slice
// CHECK-NEXT:  return
func.func @each_op_is_split_as_it_is_told(%x: tensor<8x12xf32>) -> tensor<8x12xf32>
    attributes {mesh.entry = {meshes = [@m]}, mesh.shardings = [#mesh.shard<@m, [[0]]>]} {
  %0 = mesh.reshard %x to <@m, [[]]> : tensor<8x12xf32>
  %1 = math.exp %0 {mesh.shardings = [#mesh.shard<@m, [[]]>]} : tensor<8x12xf32>
  %2 = mesh.reshard %1 to <@m, [[], [0]]> : tensor<8x12xf32>
  return %2 : tensor<8x12xf32>
}

// -----
mesh.mesh @m(shape = 4)
func.func @a_missing_reshard(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {mesh.entry = {meshes = [@m]}, mesh.shardings = [#mesh.shard<@m, [[0]]>]} {
  // expected-error @below {{math.exp cannot be split with the shardings [[0]]; [[]]}}
  %0 = math.exp %x {mesh.shardings = [#mesh.shard<@m, [[]]>]} : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----
mesh.mesh @m(shape = 4)
func.func @a_missing_sharding(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {mesh.entry = {meshes = [@m]}, mesh.shardings = [#mesh.shard<@m, [[0]]>]} {
  // expected-error @below {{a tensor of this math.exp is not in `mesh.shardings`}}
  %0 = math.exp %x : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----
mesh.mesh @m(shape = 4)
func.func @a_branch_that_disagrees(%x: tensor<8xf32>, %c: i1) -> tensor<8xf32>
    attributes {mesh.entry = {meshes = [@m]}, mesh.shardings = [#mesh.shard<@m, [[0]]>]} {
  // expected-error @below {{a tensor changes its sharding in passing this scf.if}}
  %0 = scf.if %c -> tensor<8xf32> {
    scf.yield %x : tensor<8xf32>
  } else {
    scf.yield %x : tensor<8xf32>
  } {mesh.shardings = [#mesh.shard<@m, [[]]>]}
  return %0 : tensor<8xf32>
}

// -----
mesh.mesh @m(shape = 4)
func.func @annotations_come_first(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{run mesh-insert-reshards before mesh-localize}}
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----
mesh.mesh @m(shape = 4)
// expected-error @below {{a result cannot be partial in `selection`}}
func.func @a_selection_as_a_result(%x: tensor<8xf32>) -> tensor<8xf32>
    attributes {mesh.entry = {meshes = [@m]}, mesh.shardings = [#mesh.shard<@m, [[0]]>]} {
  %0 = mesh.reshard %x to <@m, [[]], partial = selection[0]> : tensor<8xf32>
  return %0 : tensor<8xf32>
}
