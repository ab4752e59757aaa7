// Plain xdsl-opt keeps its own shard ops, and our pass reads what that gives.
// RUN: xdsl-opt %s | FileCheck %s --check-prefix=OWN
// RUN: xdsl-opt %s -p convert-shard-to-mesh | FileCheck %s --check-prefix=MESH
// RUN: xdsl-opt %s -p convert-shard-to-mesh,convert-mesh-to-shard | xdsl-opt | FileCheck %s --check-prefix=OWN

// OWN:  shard.grid @g(shape = 2)
// OWN:  %[[S:.*]] = shard.sharding @g split_axes = {{\[\[}}0]]
// OWN:  shard.shard %x to %[[S]]
// OWN:  shard.all_reduce %x on @g grid_axes = [0] reduction = max
// MESH: mesh.mesh @g(shape = 2)
// MESH: mesh.shard %x to <@g, {{\[\[}}0]]>
// MESH: mesh.all_reduce %x on @g mesh_axes = [0] reduction = <max>
shard.grid @g(shape = 2)
func.func @f(%x: tensor<4xf32>) {
  %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
  %a = shard.shard %x to %s : tensor<4xf32>
  %b = shard.all_reduce %x on @g grid_axes = [0] reduction = max : tensor<4xf32> -> tensor<4xf32>
  return
}
