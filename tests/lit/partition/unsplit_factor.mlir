// RUN: mesh-opt %s --mesh-partition | FileCheck %s
// RUN: mesh-opt %s --mesh-partition=exchange=true | FileCheck %s --check-prefix=EXCHANGE
// RUN: mesh-run %s --check

mesh.mesh @m(shape = 4)
// CHECK-LABEL:  @stated_ends_keep_their_collectives
// CHECK-NOT:    mesh.collective_permute
// CHECK:        mesh.all_gather
// EXCHANGE-NOT: mesh.all_gather
// EXCHANGE:     mesh.collective_permute
func.func @stated_ends_keep_their_collectives(%x: tensor<48x5xf32>) -> tensor<48x5xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<48x5xf32>
  %1 = mesh.shard %0 to <@m, [[*3, 0]]> annotate_for_users : tensor<48x5xf32>
  return %1 : tensor<48x5xf32>
}
