// The same block, with the weights split over all devices by their model dimension.
mesh.mesh @m(shape = 2x4) {axis_names = ["data", "model"]}

func.func @block(
    %input: tensor<512x1024xf32>, %w_up: tensor<1024x4096xf32>, %w_down: tensor<4096x1024xf32>
) -> tensor<512x1024xf32> {
  %x = mesh.shard %input to <@m, [[0, 1]]> : tensor<512x1024xf32>
  %up = mesh.shard %w_up to <@m, [[0, 1]]> : tensor<1024x4096xf32>
  %down = mesh.shard %w_down to <@m, [[], [0, 1]]> : tensor<4096x1024xf32>

  %zero_h = arith.constant dense<0.0> : tensor<512x4096xf32>
  %h = linalg.matmul ins(%x, %up : tensor<512x1024xf32>, tensor<1024x4096xf32>)
      outs(%zero_h : tensor<512x4096xf32>) -> tensor<512x4096xf32>
  %relu = arith.maximumf %h, %zero_h : tensor<512x4096xf32>

  %zero_y = arith.constant dense<0.0> : tensor<512x1024xf32>
  %y = linalg.matmul ins(%relu, %down : tensor<512x4096xf32>, tensor<4096x1024xf32>)
      outs(%zero_y : tensor<512x1024xf32>) -> tensor<512x1024xf32>
  %sum = arith.addf %x, %y : tensor<512x1024xf32>

  %out = mesh.shard %sum to <@m, [[0, 1]]> annotate_for_users : tensor<512x1024xf32>
  return %out : tensor<512x1024xf32>
}
