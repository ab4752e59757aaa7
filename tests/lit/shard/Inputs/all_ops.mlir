shard.grid @g(shape = 2x3)
func.func @all_ops(%x: tensor<6x12xf32>, %i: index) {
  %s = shard.sharding @g split_axes = [[], [1]] : !shard.sharding
  %t = shard.shard %x to %s annotate_for_users : tensor<6x12xf32>
  %d:2 = shard.grid_shape @g axes = [1, 0] : index, index
  %p:2 = shard.process_multi_index on @g : index, index
  %l = shard.process_linear_index on @g : index
  %0 = shard.all_gather %x on @g grid_axes = [1] gather_axis = 0 : tensor<6x12xf32> -> tensor<18x12xf32>
  %1 = shard.all_slice %x on @g grid_axes = [1, 0] slice_axis = 1 : tensor<6x12xf32> -> tensor<6x2xf32>
  %2 = shard.all_to_all %x on @g grid_axes = [0] split_axis = 1 concat_axis = 0 : tensor<6x12xf32> -> tensor<12x6xf32>
  %3 = shard.all_reduce %x on @g : tensor<6x12xf32> -> tensor<6x12xf64>
  %4 = shard.reduce_scatter %x on @g grid_axes = [1] reduction = max scatter_axis = 0 : tensor<6x12xf32> -> tensor<2x12xf32>
  %5 = shard.broadcast %x on @g grid_axes = [0, 1] root = [1, %i] : (tensor<6x12xf32>, index) -> tensor<6x12xf32>
  %6 = shard.gather %x on @g grid_axes = [0] gather_axis = 1 root = [0] : (tensor<6x12xf32>) -> tensor<6x24xf32>
  %7 = shard.scatter %x on @g grid_axes = [1] scatter_axis = 1 root = [2] : (tensor<6x12xf32>) -> tensor<6x4xf32>
  %8 = shard.reduce %x on @g grid_axes = [1] reduction = product root = [0] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  %9 = shard.send %x on @g grid_axes = [1] destination = [2] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  %10 = shard.recv %x on @g grid_axes = [1] source = [%i] : (tensor<6x12xf32>, index) -> tensor<6x12xf32>
  %11 = shard.recv %x on @g grid_axes = [1] : (tensor<6x12xf32>) -> tensor<6x12xf32>
  %12 = shard.shift %x on @g grid_axes = [1] shift_axis = 1 offset = -1 rotate : tensor<6x12xf32> -> tensor<6x12xf32>
  %13 = shard.shift %x on @g grid_axes = [1] shift_axis = 1 offset = 2 : tensor<6x12xf32> -> tensor<6x12xf32>
  return
}
