// Every op that LLVM 22 spells otherwise than 19, one in each function.

func.func @matmul(%a: tensor<1x2x3xf32>, %b: tensor<1x3x4xf32>) -> tensor<1x2x4xf32> {
  %r = tosa.matmul %a, %b : (tensor<1x2x3xf32>, tensor<1x3x4xf32>) -> tensor<1x2x4xf32>
  return %r : tensor<1x2x4xf32>
}

func.func @quantized_matmul(%a: tensor<1x2x3xi8>, %b: tensor<1x3x4xi8>) -> tensor<1x2x4xi32> {
  %r = tosa.matmul %a, %b {quantization_info = #tosa.matmul_quant<a_zp = 3, b_zp = -4>} : (tensor<1x2x3xi8>, tensor<1x3x4xi8>) -> tensor<1x2x4xi32>
  return %r : tensor<1x2x4xi32>
}

func.func @negate(%a: tensor<5xi8>) -> tensor<5xi8> {
  %r = tosa.negate %a {quantization_info = #tosa.unary_quant<input_zp = 2, output_zp = -7>} : (tensor<5xi8>) -> tensor<5xi8>
  return %r : tensor<5xi8>
}

func.func @shifted_mul(%a: tensor<5xi32>, %b: tensor<5xi32>) -> tensor<5xi32> {
  %r = tosa.mul %a, %b {shift = 2 : i8} : (tensor<5xi32>, tensor<5xi32>) -> tensor<5xi32>
  return %r : tensor<5xi32>
}

func.func @mul_of_unequal_ranks(%a: tensor<2x3xf32>, %b: tensor<3xf32>) -> tensor<2x3xf32> {
  %r = tosa.mul %a, %b {shift = 0 : i8} : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}

func.func @select_of_unequal_ranks(%a: tensor<3xi1>, %b: tensor<2x3xf32>, %c: tensor<f32>) -> tensor<2x3xf32> {
  %r = tosa.select %a, %b, %c : (tensor<3xi1>, tensor<2x3xf32>, tensor<f32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}

func.func @int_div(%a: tensor<5xi32>) -> tensor<5xi32> {
  %k = "tosa.const"() <{value = dense<3> : tensor<1xi32>}> : () -> tensor<1xi32>
  %r = tosa.int_div %a, %k : (tensor<5xi32>, tensor<1xi32>) -> tensor<5xi32>
  return %r : tensor<5xi32>
}

func.func @reduce_prod(%a: tensor<2x3xf32>) -> tensor<2x1xf32> {
  %r = tosa.reduce_prod %a {axis = 1 : i32} : (tensor<2x3xf32>) -> tensor<2x1xf32>
  return %r : tensor<2x1xf32>
}

func.func @float_clamp(%a: tensor<9xf16>) -> tensor<9xf16> {
  %r = tosa.clamp %a {min_fp = 0.1 : f32, max_fp = 3.40282347E+38 : f32, min_int = 0 : i64, max_int = 0 : i64} : (tensor<9xf16>) -> tensor<9xf16>
  return %r : tensor<9xf16>
}

func.func @integer_clamp(%a: tensor<9xi8>) -> tensor<9xi8> {
  %r = tosa.clamp %a {min_fp = 0.0 : f32, max_fp = 0.0 : f32, min_int = 2 : i64, max_int = 2147483647 : i64} : (tensor<9xi8>) -> tensor<9xi8>
  return %r : tensor<9xi8>
}

func.func @reshape(%a: tensor<2x6xf32>) -> tensor<3x4xf32> {
  %r = tosa.reshape %a {new_shape = array<i64: 3, -1>} : (tensor<2x6xf32>) -> tensor<3x4xf32>
  return %r : tensor<3x4xf32>
}

func.func @reshape_to_a_scalar(%a: tensor<1x1xf32>) -> tensor<f32> {
  %r = tosa.reshape %a {new_shape = array<i64>} : (tensor<1x1xf32>) -> tensor<f32>
  return %r : tensor<f32>
}

func.func @slice(%a: tensor<4x6xf32>) -> tensor<2x3xf32> {
  %r = tosa.slice %a {start = array<i64: 1, 2>, size = array<i64: 2, 3>} : (tensor<4x6xf32>) -> tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}

func.func @tile(%a: tensor<2x3xf32>) -> tensor<6x6xf32> {
  %r = tosa.tile %a {multiples = array<i64: 3, 2>} : (tensor<2x3xf32>) -> tensor<6x6xf32>
  return %r : tensor<6x6xf32>
}

func.func @transpose(%a: tensor<2x3x4xf32>) -> tensor<3x4x2xf32> {
  %k = "tosa.const"() <{value = dense<[1, 2, 0]> : tensor<3xi32>}> : () -> tensor<3xi32>
  %r = tosa.transpose %a, %k : (tensor<2x3x4xf32>, tensor<3xi32>) -> tensor<3x4x2xf32>
  return %r : tensor<3x4x2xf32>
}

func.func @pad(%a: tensor<2x3xf32>, %b: tensor<f32>) -> tensor<3x8xf32> {
  %k = "tosa.const"() <{value = dense<[[0, 1], [2, 3]]> : tensor<2x2xi32>}> : () -> tensor<2x2xi32>
  %r = tosa.pad %a, %k, %b : (tensor<2x3xf32>, tensor<2x2xi32>, tensor<f32>) -> tensor<3x8xf32>
  return %r : tensor<3x8xf32>
}

func.func @pad_with_the_zero_point(%a: tensor<3xi8>) -> tensor<6xi8> {
  %k = "tosa.const"() <{value = dense<[[1, 2]]> : tensor<1x2xi64>}> : () -> tensor<1x2xi64>
  %r = tosa.pad %a, %k {quantization_info = #tosa.pad_quant<input_zp = 5>} : (tensor<3xi8>, tensor<1x2xi64>) -> tensor<6xi8>
  return %r : tensor<6xi8>
}

func.func @conv2d(%a: tensor<1x4x5x3xi8>, %b: tensor<6x2x2x3xi8>, %c: tensor<6xi32>) -> tensor<1x4x5x6xi32> {
  %r = tosa.conv2d %a, %b, %c {pad = array<i64: 0, 1, 1, 0>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>, quantization_info = #tosa.conv_quant<input_zp = 1, weight_zp = -2>} : (tensor<1x4x5x3xi8>, tensor<6x2x2x3xi8>, tensor<6xi32>) -> tensor<1x4x5x6xi32>
  return %r : tensor<1x4x5x6xi32>
}

func.func @conv3d(%a: tensor<1x2x2x2x3xbf16>, %b: tensor<4x1x1x1x3xbf16>, %c: tensor<4xbf16>) -> tensor<1x2x2x2x4xbf16> {
  %r = tosa.conv3d %a, %b, %c {pad = array<i64: 0, 0, 0, 0, 0, 0>, stride = array<i64: 1, 1, 1>, dilation = array<i64: 1, 1, 1>} : (tensor<1x2x2x2x3xbf16>, tensor<4x1x1x1x3xbf16>, tensor<4xbf16>) -> tensor<1x2x2x2x4xbf16>
  return %r : tensor<1x2x2x2x4xbf16>
}

func.func @depthwise_conv2d(%a: tensor<1x4x5x3xf32>, %b: tensor<2x2x3x2xf32>, %c: tensor<6xf32>) -> tensor<1x4x5x6xf32> {
  %r = tosa.depthwise_conv2d %a, %b, %c {pad = array<i64: 0, 1, 1, 0>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>} : (tensor<1x4x5x3xf32>, tensor<2x2x3x2xf32>, tensor<6xf32>) -> tensor<1x4x5x6xf32>
  return %r : tensor<1x4x5x6xf32>
}

func.func @avg_pool2d(%a: tensor<1x4x5x3xf32>) -> tensor<1x4x5x3xf32> {
  %r = tosa.avg_pool2d %a {pad = array<i64: 0, 1, 1, 0>, stride = array<i64: 1, 1>, kernel = array<i64: 2, 2>, acc_type = f32} : (tensor<1x4x5x3xf32>) -> tensor<1x4x5x3xf32>
  return %r : tensor<1x4x5x3xf32>
}

func.func @fully_connected(%a: tensor<2x3xi8>, %b: tensor<4x3xi8>, %c: tensor<4xi32>) -> tensor<2x4xi32> {
  %r = tosa.fully_connected %a, %b, %c {quantization_info = #tosa.conv_quant<input_zp = 1, weight_zp = -2>} : (tensor<2x3xi8>, tensor<4x3xi8>, tensor<4xi32>) -> tensor<2x4xi32>
  return %r : tensor<2x4xi32>
}

func.func @matmul_transpose_a(%a: tensor<3x2xi8>, %b: tensor<3x4xi8>, %c: tensor<2x4xi32>) -> tensor<2x4xi32> {
  %r = linalg.matmul_transpose_a {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<3x2xi8>, tensor<3x4xi8>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  return %r : tensor<2x4xi32>
}

func.func @batch_matmul_transpose_b(%a: tensor<5x2x3xf32>, %b: tensor<5x4x3xf32>, %c: tensor<5x2x4xf32>) -> tensor<5x2x4xf32> {
  %r = linalg.batch_matmul_transpose_b ins(%a, %b : tensor<5x2x3xf32>, tensor<5x4x3xf32>) outs(%c : tensor<5x2x4xf32>) -> tensor<5x2x4xf32>
  return %r : tensor<5x2x4xf32>
}

func.func @elemwise_unary(%a: tensor<5xf32>, %b: tensor<5xf32>) -> tensor<5xf32> {
  %r = linalg.elemwise_unary {fun = #linalg.unary_fn<negf>} ins(%a : tensor<5xf32>) outs(%b : tensor<5xf32>) -> tensor<5xf32>
  return %r : tensor<5xf32>
}

func.func @elemwise_binary(%a: tensor<5xf32>, %b: tensor<5xf32>, %c: tensor<5xf32>) -> tensor<5xf32> {
  %r = linalg.elemwise_binary {fun = #linalg.binary_fn<sub>} ins(%a, %b : tensor<5xf32>, tensor<5xf32>) outs(%c : tensor<5xf32>) -> tensor<5xf32>
  return %r : tensor<5xf32>
}

func.func @converting_fill(%a: tensor<5xf32>) -> tensor<5xf32> {
  %k = arith.constant -3 : i8
  %r = linalg.fill ins(%k : i8) outs(%a : tensor<5xf32>) -> tensor<5xf32>
  return %r : tensor<5xf32>
}

func.func @map(%a: tensor<5xf32>, %b: tensor<5xf32>) -> tensor<5xf32> {
  %r = linalg.map ins(%a : tensor<5xf32>) outs(%b : tensor<5xf32>) (%x: f32) {
    %square = arith.mulf %x, %x : f32
    %y = arith.subf %square, %x : f32
    linalg.yield %y : f32
  }
  return %r : tensor<5xf32>
}
