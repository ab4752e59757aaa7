// RUN: mesh-opt %s --mesh-partition | FileCheck %s
// RUN: mesh-run %s --check

mesh.mesh @m(shape = 4)
// CHECK-LABEL: @misaligned_parts_are_sent_and_not_gathered
// CHECK-NOT:   mesh.all_gather
// CHECK:       mesh.collective_permute
// CHECK-NOT:   mesh.all_gather
func.func @misaligned_parts_are_sent_and_not_gathered(%x: tensor<48x5xf32>) -> tensor<48x5xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<48x5xf32>
  %1 = mesh.shard %0 to <@m, [[*3, 0]]> annotate_for_users : tensor<48x5xf32>
  return %1 : tensor<48x5xf32>
}
