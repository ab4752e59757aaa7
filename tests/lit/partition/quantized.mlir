// RUN: mesh-opt %s --mesh-partition | filecheck %s

mesh.mesh @m(shape = 2)
!channels = !quant.uniform<u8:f32:1, {0.5:3, 0.25, 0.125, 2.0}>

// CHECK-LABEL: @rescale_keeps_its_own_channels_scales
// CHECK-NOT:   mesh.all_gather
// CHECK:       tosa.rescale {{.*}} : (tensor<3x2xi32>, tensor<2xi32>, tensor<2xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<3x2xi8>
// CHECK-NEXT:  tosa.table {{.*}} : (tensor<3x2xi8>, tensor<256xi8>) -> tensor<3x2xi8>
// CHECK-NEXT:  return
func.func @rescale_keeps_its_own_channels_scales(%x: tensor<3x4xi32>, %m: tensor<4xi32>, %s: tensor<4xi8>, %a: tensor<1xi32>, %b: tensor<1xi8>, %t: tensor<256xi8>) -> tensor<3x4xi8> {
  %0 = mesh.shard %x to <@m, [[], [0]]> : tensor<3x4xi32>
  %1 = tosa.rescale %0, %m, %s, %a, %b {input_unsigned = false, output_unsigned = false, per_channel = true, rounding_mode = SINGLE_ROUND, scale32 = true} : (tensor<3x4xi32>, tensor<4xi32>, tensor<4xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<3x4xi8>
  %2 = tosa.table %1, %t : (tensor<3x4xi8>, tensor<256xi8>) -> tensor<3x4xi8>
  return %2 : tensor<3x4xi8>
}

// CHECK-LABEL: @resize_fetches_one_row_from_each_side
// CHECK-COUNT-2: mesh.shift {{.*}} : tensor<1x1x3x2xf32> -> tensor<1x1x3x2xf32>
// CHECK-NOT:   mesh.{{all_gather|all_to_all|shift}}
// CHECK:       return {{.*}} : tensor<1x16x6x2xf32>
func.func @resize_fetches_one_row_from_each_side(%x: tensor<1x16x3x2xf32>) -> tensor<1x32x6x2xf32> {
  %0 = mesh.shard %x to <@m, [[], [0]]> : tensor<1x16x3x2xf32>
  %1 = tosa.resize %0 {mode = "BILINEAR", scale = array<i64: 4, 2, 4, 2>, offset = array<i64: -1, -1>, border = array<i64: 1, 1>} : (tensor<1x16x3x2xf32>) -> tensor<1x32x6x2xf32>
  %2 = mesh.shard %1 to <@m, [[], [0]]> annotate_for_users : tensor<1x32x6x2xf32>
  return %2 : tensor<1x32x6x2xf32>
}

// CHECK-LABEL: @quantized_types_become_their_storage
// CHECK-SAME:  tensor<3x2xui8>
// CHECK-NOT:   {{quant\.|mesh.all_gather}}
// CHECK:       linalg.generic {{.*}} : tensor<3x2xi8>, tensor<2xf32>, tensor<2xi32>)
func.func @quantized_types_become_their_storage(%x: tensor<3x4x!channels>) -> tensor<3x4xf32> {
  %0 = mesh.shard %x to <@m, [[], [0]]> : tensor<3x4x!channels>
  %1 = quant.dcast %0 : tensor<3x4x!channels> to tensor<3x4xf32>
  return %1 : tensor<3x4xf32>
}

// CHECK-LABEL: @pack_is_a_reshape_and_a_transpose
// CHECK-NOT:   mesh.all_
// CHECK:       tensor.expand_shape {{.*}} : tensor<4x15xf32> into tensor<2x2x5x3xf32>
// CHECK-NOT:   mesh.all_
// CHECK:       return {{.*}} : tensor<2x5x2x3xf32>
func.func @pack_is_a_reshape_and_a_transpose(%x: tensor<8x15xf32>) -> tensor<4x5x2x3xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8x15xf32>
  %e = tensor.empty() : tensor<4x5x2x3xf32>
  %1 = linalg.pack %0 inner_dims_pos = [0, 1] inner_tiles = [2, 3] into %e : tensor<8x15xf32> -> tensor<4x5x2x3xf32>
  return %1 : tensor<4x5x2x3xf32>
}

// CHECK-LABEL: @a_branch_keeps_tiles
// CHECK-NOT:   mesh.all_
// CHECK:       scf.if {{.*}} -> (tensor<4xi8>)
// CHECK-NOT:   mesh.all_
func.func @a_branch_keeps_tiles(%x: tensor<8xi8>, %c: tensor<i1>) -> tensor<8xi8> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xi8>
  %1 = tosa.cond_if %c : tensor<i1> -> tensor<8xi8> {
    %2 = tosa.abs %0 : (tensor<8xi8>) -> tensor<8xi8>
    tosa.yield %2 : tensor<8xi8>
  } else {
    tosa.yield %0 : tensor<8xi8>
  }
  return %1 : tensor<8xi8>
}
