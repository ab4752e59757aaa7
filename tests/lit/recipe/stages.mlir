// RUN: mesh-opt %s --mesh-autoshard="machine=h100-80gb devices=2 stages=2 microbatches=4 schedule=gpipe" 2>&1 | filecheck %s

// The first layer has as many FLOPs as the two others, so it is a stage of its own.
// CHECK:       takes 2 stages of mesh 1, gpipe, with 4 microbatches
// CHECK-NEXT:  mesh microbatches recompute stages schedule step
// CHECK-NEXT:  1 4 none 2 gpipe
// CHECK:       mesh.mesh @stage0
// CHECK:       mesh.mesh @stage1
// CHECK:       func.func @main({{.*}} attributes {mesh.schedule = "gpipe"}
// CHECK-NEXT:  mesh.shard %first to <@stage0,
// CHECK-NEXT:  mesh.shard %second to <@stage1,
// CHECK-NEXT:  mesh.shard %third to <@stage1,
// CHECK-NOT:   mesh.shard
// CHECK:       scf.for %microbatch
!wide = tensor<4096x8192xf32>
!row = tensor<4096x4096xf32>
func.func @main(%x: !wide, %first: tensor<8192x4096xf32>, %second: !row, %third: !row) -> !row {
  %0 = stablehlo.dot_general %x, %first, contracting_dims = [1] x [0] : (!wide, tensor<8192x4096xf32>) -> !row
  %1 = stablehlo.dot_general %0, %second, contracting_dims = [1] x [0] : (!row, !row) -> !row
  %2 = stablehlo.dot_general %1, %third, contracting_dims = [1] x [0] : (!row, !row) -> !row
  return %2 : !row
}
