// RUN: mesh-opt %s -p test-print-sharding-rules -o /dev/null | filecheck %s --match-full-lines

// CHECK: // @convolutions
// CHECK-NEXT: // stablehlo.convolution: aefb, cghb -> aefc; whole gh; reduced b; in_blocks ef; static abcdef; sizes a=2 b=3 c=5 d=1; partial sum; passes sum of %0; passes sum of %1; halo of %0 along ef; heavy; localize
// CHECK-NEXT: // tosa.conv2d: abcd, gefd, g -> abcg; whole ef; reduced d; in_blocks bc; static bc; partial sum; %2 accumulates result 0; passes sum of %0 %2; passes sum of %1 %2; halo of %0 along bc; heavy; localize
// CHECK-NEXT: // linalg.conv_2d_nhwc_fhwc: abcg, defg, abcd -> abcd; whole ef; reduced g; in_blocks bc; static bc; partial sum; %2 accumulates result 0; passes sum of %0 %2; passes sum of %1 %2; halo of %0 along bc; heavy; localize
func.func @convolutions(%x: tensor<2x9x8x3xf32>, %w: tensor<5x3x2x3xf32>, %b: tensor<5xf32>, %y: tensor<2x4x6x5xf32>) {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f], window = {stride = [2, 1], rhs_dilate = [1, 2]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<2x9x8x3xf32>, tensor<5x3x2x3xf32>) -> tensor<2x4x6x5xf32>
  %1 = tosa.conv2d %x, %w, %b {pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 1>, dilation = array<i64: 1, 2>} : (tensor<2x9x8x3xf32>, tensor<5x3x2x3xf32>, tensor<5xf32>) -> tensor<2x4x6x5xf32>
  %2 = linalg.conv_2d_nhwc_fhwc {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>} ins(%x, %w : tensor<2x9x8x3xf32>, tensor<5x3x2x3xf32>) outs(%y : tensor<2x4x6x5xf32>) -> tensor<2x4x6x5xf32>
  return
}

// CHECK-NEXT: // @groups
// CHECK-NEXT: // stablehlo.convolution: aefd, gh_(dc) -> aef(dc); whole gh; in_blocks ef; static abcdef; sizes a=2 b=1 c=2 d=3; passes sum of %0; passes sum of %1; halo of %0 along ef; heavy; localize
// CHECK-NEXT: // tosa.depthwise_conv2d: abcd, efdg, (dg) -> abc(dg); whole ef; in_blocks bc; static bc; %2 accumulates result 0; passes sum of %0 %2; passes sum of %1 %2; halo of %0 along bc; heavy; localize
func.func @groups(%x: tensor<2x9x8x3xf32>, %w: tensor<3x3x1x6xf32>, %d: tensor<3x3x3x2xf32>, %b: tensor<6xf32>) {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [0, 0]]} {batch_group_count = 1 : i64, feature_group_count = 3 : i64} : (tensor<2x9x8x3xf32>, tensor<3x3x1x6xf32>) -> tensor<2x9x6x6xf32>
  %1 = tosa.depthwise_conv2d %x, %d, %b {pad = array<i64: 1, 1, 0, 0>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>} : (tensor<2x9x8x3xf32>, tensor<3x3x3x2xf32>, tensor<6xf32>) -> tensor<2x9x6x6xf32>
  return
}

// CHECK-NEXT: // @a_dilated_input_stays_whole
// CHECK-NEXT: // stablehlo.convolution: aeb, fbc -> aec; whole f; reduced b; in_blocks e; static abcde; sizes a=2 b=3 c=5 d=1; partial sum; passes sum of %0; passes sum of %1; halo of %0 along e; heavy; localize
func.func @a_dilated_input_stays_whole(%x: tensor<2x4x3xf32>, %w: tensor<3x3x5xf32>) {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {lhs_dilate = [2]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<2x4x3xf32>, tensor<3x3x5xf32>) -> tensor<2x5x5xf32>
  return
}

// CHECK-NEXT: // @transposed_takes_a_halo_at_stride_1
// CHECK-NEXT: // tosa.transpose_conv2d: abcd, gefd, g -> abcg; whole ef; reduced d; in_blocks bc; static bc; partial sum; %2 accumulates result 0; passes sum of %0 %2; passes sum of %1 %2; halo of %0 along bc; heavy; localize
func.func @transposed_takes_a_halo_at_stride_1(%x: tensor<2x5x4x3xf32>, %w: tensor<4x3x2x3xf32>, %b: tensor<4xf32>) {
  %0 = tosa.transpose_conv2d %x, %w, %b {out_pad = array<i64: 0, 0, 0, 0>, out_shape = array<i64: 2, 7, 8, 4>, stride = array<i64: 1, 2>} : (tensor<2x5x4x3xf32>, tensor<4x3x2x3xf32>, tensor<4xf32>) -> tensor<2x7x8x4xf32>
  return
}

// CHECK-NEXT: // @max_pools
// CHECK-NEXT: // stablehlo.reduce_window: abcd -> abcd; in_blocks bc; static bc; halo of %0 along bc; localize
// CHECK-NEXT: // stablehlo.maximum: ,  -> ; passes max of %0 %1
// CHECK-NEXT: // tosa.max_pool2d: abcd -> abcd; in_blocks bc; static bc; halo of %0 along bc; localize
// CHECK-NEXT: // linalg.pooling_nhwc_max: abcd, ef, abcd -> abcd; whole ef; in_blocks bc; static bc; sizes a=2 b=4 c=4 d=3 e=3 f=2; %2 accumulates result 0; passes max of %0 %2; halo of %0 along bc; localize
func.func @max_pools(%x: tensor<2x9x8x3xf32>, %least: tensor<f32>, %taps: tensor<3x2xf32>, %y: tensor<2x4x4x3xf32>) {
  %0 = "stablehlo.reduce_window"(%x, %least) <{window_dimensions = array<i64: 1, 3, 2, 1>, window_strides = array<i64: 1, 2, 2, 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %m = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %m : tensor<f32>
  }) : (tensor<2x9x8x3xf32>, tensor<f32>) -> tensor<2x4x4x3xf32>
  %1 = tosa.max_pool2d %x {kernel = array<i64: 3, 2>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>} : (tensor<2x9x8x3xf32>) -> tensor<2x4x4x3xf32>
  %2 = linalg.pooling_nhwc_max {strides = dense<2> : tensor<2xi64>} ins(%x, %taps : tensor<2x9x8x3xf32>, tensor<3x2xf32>) outs(%y : tensor<2x4x4x3xf32>) -> tensor<2x4x4x3xf32>
  return
}

// CHECK-NEXT: // @a_mean_splits_where_it_pads
// CHECK-NEXT: // tosa.avg_pool2d: abcd -> abcd; in_blocks bc; static bc; halo of %0 along bc; localize
func.func @a_mean_splits_where_it_pads(%x: tensor<2x9x8x3xf32>) {
  %0 = tosa.avg_pool2d %x {acc_type = f32, kernel = array<i64: 3, 2>, pad = array<i64: 1, 1, 0, 0>, stride = array<i64: 2, 2>} : (tensor<2x9x8x3xf32>) -> tensor<2x5x4x3xf32>
  return
}

// CHECK-NEXT: // @a_window_in_indexing_maps
// CHECK-NEXT: // linalg.generic: a, b, a -> a; whole b; in_blocks a; static a; %2 accumulates result 0; passes sum of %0 %2; passes sum of %1 %2; halo of %0 along a; heavy; localize
func.func @a_window_in_indexing_maps(%x: tensor<12xf32>, %w: tensor<3xf32>, %y: tensor<4xf32>) {
  %0 = linalg.generic {indexing_maps = [affine_map<(d, k) -> (k * 2 + d * 2)>, affine_map<(d, k) -> (k)>, affine_map<(d, k) -> (d)>], iterator_types = ["parallel", "reduction"]} ins(%x, %w : tensor<12xf32>, tensor<3xf32>) outs(%y : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %p = arith.mulf %a, %b : f32
    %s = arith.addf %sum, %p : f32
    linalg.yield %s : f32
  } -> tensor<4xf32>
  return
}
