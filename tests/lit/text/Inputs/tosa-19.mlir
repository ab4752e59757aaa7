// Every tosa op that we define, as LLVM 19 spells it.
func.func @ops(%f: tensor<2x3xf32>, %row: tensor<1x3xf32>, %i: tensor<2x3xi32>, %b: tensor<2x3xi1>,
    %x: tensor<2x4x5xf32>, %y: tensor<2x5x6xf32>, %rows: tensor<2x3x5xf32>, %q: tensor<1x2x2xi8>,
    %image: tensor<1x8x9x2xf32>, %w: tensor<4x3x2x2xf32>, %bias: tensor<4xf32>,
    %volume: tensor<1x3x4x5x2xf32>, %w3: tensor<4x2x2x2x2xf32>, %weights: tensor<4x3xf32>) {
  %perms = "tosa.const"() <{value = dense<[1, 0]> : tensor<2xi32>}> : () -> tensor<2xi32>
  %margins = "tosa.const"() <{value = dense<[[1, 0], [2, 3]]> : tensor<2x2xi32>}> : () -> tensor<2x2xi32>
  %fill = "tosa.const"() <{value = dense<0xFF800000> : tensor<f32>}> : () -> tensor<f32>
  %0 = tosa.abs %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %1 = tosa.ceil %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %2 = tosa.cos %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = tosa.erf %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %4 = tosa.exp %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = tosa.floor %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = tosa.identity %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %7 = tosa.log %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %8 = tosa.reciprocal %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %9 = tosa.rsqrt %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %10 = tosa.sigmoid %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %11 = tosa.sin %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %12 = tosa.tanh %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %13 = tosa.bitwise_not %i : (tensor<2x3xi32>) -> tensor<2x3xi32>
  %14 = tosa.clz %i : (tensor<2x3xi32>) -> tensor<2x3xi32>
  %15 = tosa.logical_not %b : (tensor<2x3xi1>) -> tensor<2x3xi1>
  %16 = tosa.add %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %17 = tosa.sub %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %18 = tosa.maximum %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %19 = tosa.minimum %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %20 = tosa.pow %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %21 = tosa.bitwise_and %i, %i : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %22 = tosa.bitwise_or %i, %i : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %23 = tosa.bitwise_xor %i, %i : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %24 = tosa.logical_left_shift %i, %i : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %25 = tosa.logical_right_shift %i, %i : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %26 = tosa.int_div %i, %i : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %27 = tosa.arithmetic_right_shift %i, %i {round = true} : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x3xi32>
  %28 = tosa.logical_and %b, %b : (tensor<2x3xi1>, tensor<2x3xi1>) -> tensor<2x3xi1>
  %29 = tosa.logical_or %b, %b : (tensor<2x3xi1>, tensor<2x3xi1>) -> tensor<2x3xi1>
  %30 = tosa.logical_xor %b, %b : (tensor<2x3xi1>, tensor<2x3xi1>) -> tensor<2x3xi1>
  %31 = tosa.equal %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xi1>
  %32 = tosa.greater %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xi1>
  %33 = tosa.greater_equal %f, %row : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xi1>
  %34 = tosa.select %b, %f, %row : (tensor<2x3xi1>, tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %35 = tosa.cast %f {my.note = 1 : i8} : (tensor<2x3xf32>) -> tensor<2x3xi32>
  %36 = tosa.reduce_sum %f {axis = 0 : i32} : (tensor<2x3xf32>) -> tensor<1x3xf32>
  %37 = tosa.reduce_max %f {axis = 0 : i32} : (tensor<2x3xf32>) -> tensor<1x3xf32>
  %38 = tosa.reduce_min %f {axis = 0 : i32} : (tensor<2x3xf32>) -> tensor<1x3xf32>
  %39 = tosa.reduce_prod %f {axis = 0 : i32} : (tensor<2x3xf32>) -> tensor<1x3xf32>
  %40 = tosa.reduce_all %b {axis = 1 : i32} : (tensor<2x3xi1>) -> tensor<2x1xi1>
  %41 = tosa.reduce_any %b {axis = 1 : i32} : (tensor<2x3xi1>) -> tensor<2x1xi1>
  %42 = tosa.argmax %f {axis = 1 : i32} : (tensor<2x3xf32>) -> tensor<2xi32>
  %43 = tosa.concat %f, %row {axis = 0 : i32} : (tensor<2x3xf32>, tensor<1x3xf32>) -> tensor<3x3xf32>
  %44 = tosa.reverse %f {axis = 1 : i32} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %45 = tosa.gather %x, %i : (tensor<2x4x5xf32>, tensor<2x3xi32>) -> tensor<2x3x5xf32>
  %46 = tosa.scatter %x, %i, %rows : (tensor<2x4x5xf32>, tensor<2x3xi32>, tensor<2x3x5xf32>) -> tensor<2x4x5xf32>
  %47 = tosa.max_pool2d %image {kernel = array<i64: 2, 3>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 1>} : (tensor<1x8x9x2xf32>) -> tensor<1x4x7x2xf32>
  %48 = tosa.negate %f : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %49 = tosa.matmul %x, %y : (tensor<2x4x5xf32>, tensor<2x5x6xf32>) -> tensor<2x4x6xf32>
  %50 = tosa.conv2d %image, %w, %bias {dilation = array<i64: 1, 2>, pad = array<i64: 1, 1, 0, 0>, stride = array<i64: 1, 1>} : (tensor<1x8x9x2xf32>, tensor<4x3x2x2xf32>, tensor<4xf32>) -> tensor<1x8x7x4xf32>
  %51 = tosa.depthwise_conv2d %image, %w, %bias {dilation = array<i64: 1, 2>, pad = array<i64: 1, 1, 0, 0>, stride = array<i64: 1, 1>} : (tensor<1x8x9x2xf32>, tensor<4x3x2x2xf32>, tensor<4xf32>) -> tensor<1x7x5x4xf32>
  %52 = tosa.conv3d %volume, %w3, %bias {dilation = array<i64: 1, 1, 1>, pad = array<i64: 0, 0, 0, 0, 0, 0>, stride = array<i64: 1, 1, 1>} : (tensor<1x3x4x5x2xf32>, tensor<4x2x2x2x2xf32>, tensor<4xf32>) -> tensor<1x2x3x4x4xf32>
  %53 = tosa.avg_pool2d %image {acc_type = f32, kernel = array<i64: 2, 3>, pad = array<i64: 0, 0, 1, 1>, stride = array<i64: 2, 1>} : (tensor<1x8x9x2xf32>) -> tensor<1x4x9x2xf32>
  %54 = tosa.mul %f, %f {shift = 0 : i8} : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %55 = tosa.clamp %f {max_fp = 6.0 : f32, max_int = 6 : i64, min_fp = 0.0 : f32, min_int = 0 : i64} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %56 = tosa.reshape %f {new_shape = array<i64: 3, -1>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %57 = tosa.transpose %f, %perms : (tensor<2x3xf32>, tensor<2xi32>) -> tensor<3x2xf32>
  %58 = tosa.slice %f {size = array<i64: 1, 2>, start = array<i64: 1, 0>} : (tensor<2x3xf32>) -> tensor<1x2xf32>
  %59 = tosa.tile %f {multiples = array<i64: 1, 2>} : (tensor<2x3xf32>) -> tensor<2x6xf32>
  %60 = tosa.pad %f, %margins : (tensor<2x3xf32>, tensor<2x2xi32>) -> tensor<3x8xf32>
  %61 = tosa.pad %f, %margins, %fill : (tensor<2x3xf32>, tensor<2x2xi32>, tensor<f32>) -> tensor<3x8xf32>
  %62 = tosa.negate %q {quantization_info = #tosa.unary_quant<input_zp = 1, output_zp = -2>} : (tensor<1x2x2xi8>) -> tensor<1x2x2xi8>
  %63 = tosa.matmul %q, %q {quantization_info = #tosa.matmul_quant<a_zp = 1, b_zp = 2>} : (tensor<1x2x2xi8>, tensor<1x2x2xi8>) -> tensor<1x2x2xi32>
  %64 = tosa.fully_connected %f, %weights, %bias : (tensor<2x3xf32>, tensor<4x3xf32>, tensor<4xf32>) -> tensor<2x4xf32>
  return
}
