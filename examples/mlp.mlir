// A two-layer MLP, tensor parallel: the first weight is split by columns, the second by rows.
// Each device gets a summand of the result, and wants a quarter of its rows.
mesh.mesh @devices(shape = 4)

func.func @mlp(%x: tensor<8x32xf32>, %up: tensor<32x128xf32>, %down: tensor<128x32xf32>) -> tensor<8x32xf32> {
  %x_whole = mesh.shard %x to <@devices, [[]]> : tensor<8x32xf32>
  %up_columns = mesh.shard %up to <@devices, [[], [0]]> : tensor<32x128xf32>
  %down_rows = mesh.shard %down to <@devices, [[0]]> : tensor<128x32xf32>

  %wide_zeros = arith.constant dense<0.0> : tensor<8x128xf32>
  %hidden = linalg.matmul ins(%x_whole, %up_columns : tensor<8x32xf32>, tensor<32x128xf32>)
      outs(%wide_zeros : tensor<8x128xf32>) -> tensor<8x128xf32>
  %active = arith.maximumf %hidden, %wide_zeros : tensor<8x128xf32>

  %zeros = arith.constant dense<0.0> : tensor<8x32xf32>
  %y = linalg.matmul ins(%active, %down_rows : tensor<8x128xf32>, tensor<128x32xf32>)
      outs(%zeros : tensor<8x32xf32>) -> tensor<8x32xf32>

  %y_rows = mesh.shard %y to <@devices, [[0]]> annotate_for_users : tensor<8x32xf32>
  return %y_rows : tensor<8x32xf32>
}
