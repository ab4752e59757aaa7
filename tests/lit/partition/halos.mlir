// RUN: mesh-opt %s --mesh-partition | filecheck %s
// RUN: mesh-run %s --check
mesh.mesh @m(shape = 4)

// CHECK-LABEL: @a_stencil_stays_in_the_frame_of_its_grid
// CHECK:       mesh.shift {{.*}} offset = 1 rotate : tensor<1x6xf32>
// CHECK:       mesh.shift {{.*}} offset = -1 rotate : tensor<1x6xf32>
// CHECK-NOT:   mesh.shift
// CHECK:       arith.addf {{.*}} : tensor<8x6xf32>
// CHECK-NOT:   mesh.shift
// CHECK:       return
func.func @a_stencil_stays_in_the_frame_of_its_grid(%x: tensor<32x6xf32>) -> tensor<32x6xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<32x6xf32>
  %north = tensor.extract_slice %u[0, 0] [30, 6] [1, 1] : tensor<32x6xf32> to tensor<30x6xf32>
  %south = tensor.extract_slice %u[2, 0] [30, 6] [1, 1] : tensor<32x6xf32> to tensor<30x6xf32>
  %sum = arith.addf %north, %south : tensor<30x6xf32>
  %0 = tensor.insert_slice %sum into %u[1, 0] [30, 6] [1, 1] : tensor<30x6xf32> into tensor<32x6xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<32x6xf32>
  return %1 : tensor<32x6xf32>
}

// CHECK-LABEL: @a_chain_keeps_its_ops_where_nothing_split_moves
// CHECK-NEXT:  stablehlo.slice %x [0:8, 0:5]
// CHECK-NEXT:  stablehlo.slice %x [0:8, 1:6]
// CHECK-NEXT:  stablehlo.subtract
// CHECK-NEXT:  return
func.func @a_chain_keeps_its_ops_where_nothing_split_moves(%x: tensor<32x6xf32>) -> tensor<32x5xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<32x6xf32>
  %west = stablehlo.slice %u [0:32, 0:5] : (tensor<32x6xf32>) -> tensor<32x5xf32>
  %east = stablehlo.slice %u [0:32, 1:6] : (tensor<32x6xf32>) -> tensor<32x5xf32>
  %0 = stablehlo.subtract %east, %west : tensor<32x5xf32>
  return %0 : tensor<32x5xf32>
}

// CHECK-LABEL: @a_kernel_gradient_splits_its_taps
// CHECK-NOT:   mesh.all_gather
// CHECK:       stablehlo.convolution{{.*}} : (tensor<1x2x18xf32>, tensor<3x2x16xf32>) -> tensor<1x3x3xf32>
// CHECK-NEXT:  mesh.all_reduce
func.func @a_kernel_gradient_splits_its_taps(%x: tensor<1x2x64xf32>, %y: tensor<3x2x64xf32>) -> tensor<1x3x3xf32> {
  %image = mesh.shard %x to <@m, [[], [], [0]]> : tensor<1x2x64xf32>
  %taps = mesh.shard %y to <@m, [[], [], [0]]> : tensor<3x2x64xf32>
  %0 = stablehlo.convolution(%image, %taps) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x2x64xf32>, tensor<3x2x64xf32>) -> tensor<1x3x3xf32>
  %1 = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<1x3x3xf32>
  return %1 : tensor<1x3x3xf32>
}

// CHECK-LABEL: @a_transposed_convolution_keeps_its_holes
// CHECK:       mesh.shift {{.*}} : tensor<1x2x1xf32>
// CHECK-NOT:   mesh.shift
// CHECK:       stablehlo.convolution{{.*}}lhs_dilate = [2]{{.*}} : (tensor<1x2x9xf32>,
func.func @a_transposed_convolution_keeps_its_holes(%x: tensor<1x2x32xf32>, %w: tensor<3x2x3xf32>) -> tensor<1x3x64xf32> {
  %image = mesh.shard %x to <@m, [[], [], [0]]> : tensor<1x2x32xf32>
  %0 = stablehlo.convolution(%image, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[2, 1]], lhs_dilate = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x2x32xf32>, tensor<3x2x3xf32>) -> tensor<1x3x64xf32>
  return %0 : tensor<1x3x64xf32>
}

// CHECK-LABEL: @an_uneven_reverse_sends_one_tile
// CHECK:       mesh.collective_permute {{.*}} : tensor<9xf32>
// CHECK:       mesh.shift {{.*}} : tensor<1xf32>
// CHECK-NOT:   mesh.all_gather
// CHECK:       return
func.func @an_uneven_reverse_sends_one_tile(%x: tensor<39xf32>) -> tensor<39xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<39xf32>
  %1 = stablehlo.reverse %0, dims = [0] : tensor<39xf32>
  %2 = mesh.shard %1 to <@m, [[0]]> : tensor<39xf32>
  return %2 : tensor<39xf32>
}

// CHECK-LABEL: @top_k_gathers_candidates
// CHECK:       mesh.all_gather {{.*}} : tensor<3xf32> -> tensor<12xf32>
// CHECK:       mesh.all_reduce {{.*}} : tensor<3xi32>
func.func @top_k_gathers_candidates(%x: tensor<400xf32>) -> (tensor<3xf32>, tensor<3xi32>) {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<400xf32>
  %values, %indices = chlo.top_k(%0, k = 3) : tensor<400xf32> -> (tensor<3xf32>, tensor<3xi32>)
  return %values, %indices : tensor<3xf32>, tensor<3xi32>
}

// CHECK-LABEL: @a_solve_splits_its_right_hand_sides
// CHECK-NEXT:  stablehlo.triangular_solve{{.*}} -> tensor<3x5xf32>
// CHECK-NEXT:  return
func.func @a_solve_splits_its_right_hand_sides(%a: tensor<3x3xf32>, %b: tensor<3x19xf32>) -> tensor<3x19xf32> {
  %0 = mesh.shard %b to <@m, [[], [0]]> : tensor<3x19xf32>
  %1 = "stablehlo.triangular_solve"(%a, %0) <{left_side = true, lower = true, unit_diagonal = true, transpose_a = #stablehlo<transpose NO_TRANSPOSE>}>
      : (tensor<3x3xf32>, tensor<3x19xf32>) -> tensor<3x19xf32>
  return %1 : tensor<3x19xf32>
}

// CHECK-LABEL: @a_carry_that_nobody_uses_sends_nothing
// CHECK-NOT:   mesh.collective_permute
// CHECK-NOT:   mesh.all_
// CHECK:       return
func.func @a_carry_that_nobody_uses_sends_nothing(%x: tensor<8xi32>) -> tensor<8xi32> {
  %first = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xi32>
  %1:2 = scf.for %i = %first to %three step %one iter_args(%used = %0, %unused = %0) -> (tensor<8xi32>, tensor<8xi32>) {
    %twice = arith.addi %used, %used : tensor<8xi32>
    %flipped = stablehlo.reverse %twice, dims = [0] : tensor<8xi32>
    %sum = arith.addi %unused, %flipped : tensor<8xi32>
    scf.yield %twice, %sum : tensor<8xi32>, tensor<8xi32>
  }
  return %1#0 : tensor<8xi32>
}

// CHECK-LABEL: @a_known_row_is_broadcast_by_its_holder
// CHECK-NEXT:  tensor.extract_slice %x[5, 0] [1, 6]
// CHECK-NEXT:  mesh.broadcast {{.*}} root = [2] : (tensor<6xf32>)
// CHECK-NEXT:  return
func.func @a_known_row_is_broadcast_by_its_holder(%x: tensor<32x6xf32>) -> tensor<6xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<32x6xf32>
  %0 = tensor.extract_slice %u[21, 0] [1, 6] [1, 1] : tensor<32x6xf32> to tensor<6xf32>
  %1 = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<6xf32>
  return %1 : tensor<6xf32>
}

// CHECK-LABEL: @a_replicated_piece_is_cut_where_it_is
// CHECK-NOT:   mesh.{{shift|all_|collective}}
// CHECK:       return
func.func @a_replicated_piece_is_cut_where_it_is(%x: tensor<32x6xf32>, %y: tensor<23x6xf32>) -> tensor<32x6xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<32x6xf32>
  %v = mesh.shard %y to <@m, [[]]> : tensor<23x6xf32>
  %0 = tensor.insert_slice %v into %u[7, 0] [23, 6] [1, 1] : tensor<23x6xf32> into tensor<32x6xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<32x6xf32>
  return %1 : tensor<32x6xf32>
}

// CHECK-LABEL: @a_mean_redoes_the_windows_that_stick_out
// CHECK-COUNT-2: mesh.shift {{.*}} : tensor<1x1x6x1xf32>
// CHECK:       tosa.avg_pool2d {{.*}}pad = array<i64: 0, 0, 0, 0>{{.*}} -> tensor<1x8x6x1xf32>
// CHECK:       tosa.avg_pool2d {{.*}}pad = array<i64: 1, 0, 0, 0>{{.*}} -> tensor<1x1x6x1xf32>
// CHECK:       tosa.avg_pool2d {{.*}}pad = array<i64: 0, 1, 0, 0>{{.*}} -> tensor<1x1x6x1xf32>
func.func @a_mean_redoes_the_windows_that_stick_out(%x: tensor<1x32x6x1xf32>) -> tensor<1x32x6x1xf32> {
  %u = mesh.shard %x to <@m, [[], [0]]> : tensor<1x32x6x1xf32>
  %0 = tosa.avg_pool2d %u {acc_type = f32, kernel = array<i64: 3, 1>, pad = array<i64: 1, 1, 0, 0>, stride = array<i64: 1, 1>}
      : (tensor<1x32x6x1xf32>) -> tensor<1x32x6x1xf32>
  %1 = mesh.shard %0 to <@m, [[], [0]]> : tensor<1x32x6x1xf32>
  return %1 : tensor<1x32x6x1xf32>
}

// CHECK-LABEL: @strided_maps_read_their_own_tile
// CHECK-NOT:   mesh.{{shift|all_|collective}}
// CHECK:       return
func.func @strided_maps_read_their_own_tile(%x: tensor<32xf32>) -> tensor<16xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<32xf32>
  %empty = tensor.empty() : tensor<16xf32>
  %0 = linalg.generic
      {indexing_maps = [affine_map<(i) -> (2 * i)>, affine_map<(i) -> (2 * i + 1)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%u, %u : tensor<32xf32>, tensor<32xf32>) outs(%empty : tensor<16xf32>) {
  ^bb0(%even: f32, %odd: f32, %unused: f32):
    %difference = arith.subf %even, %odd : f32
    linalg.yield %difference : f32
  } -> tensor<16xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<16xf32>
  return %1 : tensor<16xf32>
}

// CHECK-LABEL: @periodic_ghost_rows_travel_without_the_rows_between
// CHECK:       mesh.shift {{.*}} offset = 1 rotate : tensor<2x6xf32>
// CHECK-NOT:   mesh.shift
func.func @periodic_ghost_rows_travel_without_the_rows_between(%x: tensor<32x6xf32>) -> tensor<32x6xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<32x6xf32>
  %last = tensor.extract_slice %u[28, 0] [2, 6] [1, 1] : tensor<32x6xf32> to tensor<2x6xf32>
  %0 = tensor.insert_slice %last into %u[0, 0] [2, 6] [1, 1] : tensor<2x6xf32> into tensor<32x6xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<32x6xf32>
  return %1 : tensor<32x6xf32>
}

// CHECK-LABEL: @a_stencil_along_an_unknown_size
// CHECK:       mesh.shift {{.*}} offset = 1 rotate : tensor<1x6xf32>
// CHECK:       mesh.shift {{.*}} offset = -1 rotate : tensor<1x6xf32>
// CHECK-NOT:   mesh.{{shift|all_gather}}
// CHECK:       return
func.func @a_stencil_along_an_unknown_size(%x: tensor<?x6xf32>) -> tensor<?x6xf32> {
  %u = mesh.shard %x to <@m, [[0]]> : tensor<?x6xf32>
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %rows = tensor.dim %u, %c0 : tensor<?x6xf32>
  %inner = arith.subi %rows, %c2 : index
  %north = tensor.extract_slice %u[0, 0] [%inner, 6] [1, 1] : tensor<?x6xf32> to tensor<?x6xf32>
  %south = tensor.extract_slice %u[2, 0] [%inner, 6] [1, 1] : tensor<?x6xf32> to tensor<?x6xf32>
  %sum = arith.addf %north, %south : tensor<?x6xf32>
  %0 = tensor.insert_slice %sum into %u[1, 0] [%inner, 6] [1, 1] : tensor<?x6xf32> into tensor<?x6xf32>
  return %0 : tensor<?x6xf32>
}
