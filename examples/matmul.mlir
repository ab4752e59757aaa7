// Both operands are split along the dimension that the product sums over.
mesh.mesh @m(shape = 2)

func.func @matmul(%a: tensor<10x64xf32>, %b: tensor<64x14xf32>) -> tensor<10x14xf32> {
  %a_split = mesh.shard %a to <@m, [[], [0]]> : tensor<10x64xf32>
  %b_split = mesh.shard %b to <@m, [[0]]> : tensor<64x14xf32>
  %zeros = arith.constant dense<0.0> : tensor<10x14xf32>
  %c = linalg.matmul ins(%a_split, %b_split : tensor<10x64xf32>, tensor<64x14xf32>)
      outs(%zeros : tensor<10x14xf32>) -> tensor<10x14xf32>
  %rows = mesh.shard %c to <@m, [[0]]> annotate_for_users : tensor<10x14xf32>
  return %rows : tensor<10x14xf32>
}
