func.func @pack(%x: tensor<12x7xi32>) -> tensor<6x3x3x2xi32> {
  %e = tensor.empty() : tensor<6x3x3x2xi32>
  %p = arith.constant -5 : i32
  %r = linalg.pack %x padding_value(%p : i32) inner_dims_pos = [1, 0] inner_tiles = [3, 2] into %e : tensor<12x7xi32> -> tensor<6x3x3x2xi32>
  return %r : tensor<6x3x3x2xi32>
}

func.func @pack_permuted(%x: tensor<6x4x10xf32>) -> tensor<6x2x4x5xf32> {
  %e = tensor.empty() : tensor<6x2x4x5xf32>
  %r = linalg.pack %x outer_dims_perm = [0, 2, 1] inner_dims_pos = [2] inner_tiles = [5] into %e : tensor<6x4x10xf32> -> tensor<6x2x4x5xf32>
  return %r : tensor<6x2x4x5xf32>
}

func.func @unpack(%x: tensor<6x2x3x4x2xf32>) -> tensor<12x3x7xf32> {
  %e = tensor.empty() : tensor<12x3x7xf32>
  %r = linalg.unpack %x outer_dims_perm = [0, 2, 1] inner_dims_pos = [2, 0] inner_tiles = [4, 2] into %e : tensor<6x2x3x4x2xf32> -> tensor<12x3x7xf32>
  return %r : tensor<12x3x7xf32>
}

func.func @branch(%x: tensor<6x4xi32>, %c: tensor<i32>) -> tensor<6x4xi32> {
  %zero = "tosa.const"() <{values = dense<0> : tensor<i32>}> : () -> tensor<i32>
  %yes = tosa.greater %c, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %no = tosa.logical_not %yes : (tensor<i1>) -> tensor<i1>
  %y = tosa.cond_if %yes (%a = %x) : tensor<i1> (tensor<6x4xi32>) -> tensor<6x4xi32> {
  ^bb0(%a: tensor<6x4xi32>):
    %0 = tosa.add %a, %a : (tensor<6x4xi32>, tensor<6x4xi32>) -> tensor<6x4xi32>
    tosa.yield %0 : tensor<6x4xi32>
  } else {
  ^bb0(%a: tensor<6x4xi32>):
    %0 = tosa.bitwise_not %a : (tensor<6x4xi32>) -> tensor<6x4xi32>
    tosa.yield %0 : tensor<6x4xi32>
  }
  %r = tosa.cond_if %no : tensor<i1> -> tensor<6x4xi32> {
    %0 = tosa.sub %y, %x : (tensor<6x4xi32>, tensor<6x4xi32>) -> tensor<6x4xi32>
    tosa.yield %0 : tensor<6x4xi32>
  } else {
    tosa.yield %y : tensor<6x4xi32>
  }
  return %r : tensor<6x4xi32>
}

func.func @loop(%x: tensor<6x4xi32>) -> tensor<6x4xi32> {
  %one = "tosa.const"() <{values = dense<1> : tensor<i32>}> : () -> tensor<i32>
  %r:2 = tosa.while_loop (%i = %one, %a = %x) : (tensor<i32>, tensor<6x4xi32>) -> (tensor<i32>, tensor<6x4xi32>) {
    %four = "tosa.const"() <{values = dense<4> : tensor<i32>}> : () -> tensor<i32>
    %more = tosa.greater %four, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>
    tosa.yield %more : tensor<i1>
  } do {
  ^bb0(%i: tensor<i32>, %a: tensor<6x4xi32>):
    %j = tosa.add %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %b = tosa.add %a, %a : (tensor<6x4xi32>, tensor<6x4xi32>) -> tensor<6x4xi32>
    tosa.yield %j, %b : tensor<i32>, tensor<6x4xi32>
  }
  return %r#1 : tensor<6x4xi32>
}

func.func @apply_scale(%x: tensor<6x4xi32>) -> tensor<6x4xi32> {
  %m = arith.constant 1518500250 : i32
  %s = arith.constant 33 : i8
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} outs(%x : tensor<6x4xi32>) {
  ^bb0(%a: i32):
    %b = tosa.apply_scale %a, %m, %s {rounding_mode = DOUBLE_ROUND} : (i32, i32, i8) -> i32
    linalg.yield %b : i32
  } -> tensor<6x4xi32>
  return %r : tensor<6x4xi32>
}
