// The gradients of two layers, summed over 8 microbatches. Each layer has two devices of its own.
mesh.mesh @first(shape = 2) {device_ids = array<i64: 0, 1>}
mesh.mesh @second(shape = 2) {device_ids = array<i64: 2, 3>}

func.func @gradients(%batch: tensor<8x4x6xf32>, %w0: tensor<6x10xf32>, %w1: tensor<10x2xf32>)
    -> (tensor<6x10xf32>, tensor<10x2xf32>) {
  %xs = mesh.shard %batch to <@first, [[], [0]]> : tensor<8x4x6xf32>
  %a = mesh.shard %w0 to <@first, [[]]> : tensor<6x10xf32>
  %b = mesh.shard %w1 to <@second, [[]]> : tensor<10x2xf32>
  %zero_a = arith.constant dense<0.0> : tensor<6x10xf32>
  %zero_b = arith.constant dense<0.0> : tensor<10x2xf32>
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %da, %db = scf.for %i = %c0 to %c8 step %c1 iter_args(%sum_a = %zero_a, %sum_b = %zero_b)
      -> (tensor<6x10xf32>, tensor<10x2xf32>) {
    %x = tensor.extract_slice %xs[%i, 0, 0] [1, 4, 6] [1, 1, 1] : tensor<8x4x6xf32> to tensor<4x6xf32>
    %h = stablehlo.dot_general %x, %a, contracting_dims = [1] x [0]
      : (tensor<4x6xf32>, tensor<6x10xf32>) -> tensor<4x10xf32>
    %y = stablehlo.dot_general %h, %b, contracting_dims = [1] x [0]
      : (tensor<4x10xf32>, tensor<10x2xf32>) -> tensor<4x2xf32>
    %dy = math.tanh %y : tensor<4x2xf32>
    %gb = stablehlo.dot_general %h, %dy, contracting_dims = [0] x [0]
      : (tensor<4x10xf32>, tensor<4x2xf32>) -> tensor<10x2xf32>
    %dh = stablehlo.dot_general %dy, %b, contracting_dims = [1] x [1]
      : (tensor<4x2xf32>, tensor<10x2xf32>) -> tensor<4x10xf32>
    %ga = stablehlo.dot_general %x, %dh, contracting_dims = [0] x [0]
      : (tensor<4x6xf32>, tensor<4x10xf32>) -> tensor<6x10xf32>
    %next_a = arith.addf %sum_a, %ga : tensor<6x10xf32>
    %next_b = arith.addf %sum_b, %gb : tensor<10x2xf32>
    scf.yield %next_a, %next_b : tensor<6x10xf32>, tensor<10x2xf32>
  }
  return %da, %db : tensor<6x10xf32>, tensor<10x2xf32>
}
