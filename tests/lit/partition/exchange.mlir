// RUN: mesh-opt %s --mesh-partition="exchange=true" | FileCheck %s
// RUN: mesh-opt %s --mesh-partition | FileCheck %s --check-prefix=DEFAULT
// RUN: mesh-run %s --exchange --check
mesh.mesh @m(shape = 2x2)

// CHECK-LABEL: @main
// DEFAULT-LABEL: @main
func.func @main(%x: tensor<8x12xf32>, %y: tensor<7x9xf32>, %z: tensor<24xi8>)
    -> (tensor<8x12xf32>, tensor<7x9xf32>, tensor<3x8xi8>) {
  // A device lacks at most two boxes, which the collectives would send along with others.
  // CHECK-NOT: mesh.all_
  // CHECK-COUNT-2: mesh.collective_permute {{.*}} : tensor<2x6xf32>
  // DEFAULT: mesh.all_to_all
  %x0 = mesh.shard %x to <@m, [[0, 1]]> : tensor<8x12xf32>
  %x1 = mesh.shard %x0 to <@m, [[1], [0]]> annotate_for_users : tensor<8x12xf32>

  // Uneven boxes travel in the shape of the largest of their round.
  // CHECK-NOT: mesh.all_
  %y0 = mesh.shard %y to <@m, [[0, 1]]> : tensor<7x9xf32>
  %y1 = mesh.shard %y0 to <@m, [[1], [0]]> annotate_for_users : tensor<7x9xf32>

  // Columns that do not line up with the operand's blocks are exchanged without the option too.
  // CHECK-COUNT-2: mesh.collective_permute {{.*}} : tensor<2xi8>
  // CHECK-NOT: mesh.all_
  // DEFAULT-COUNT-2: mesh.collective_permute {{.*}} : tensor<2xi8>
  // DEFAULT-NOT: mesh.all_
  %z0 = mesh.shard %z to <@m, [[0, 1]]> : tensor<24xi8>
  %z1 = tensor.expand_shape %z0 [[0, 1]] output_shape [3, 8] : tensor<24xi8> into tensor<3x8xi8>
  %z2 = mesh.shard %z1 to <@m, [[], [0, 1]]> annotate_for_users : tensor<3x8xi8>
  return %x1, %y1, %z2 : tensor<8x12xf32>, tensor<7x9xf32>, tensor<3x8xi8>
}
