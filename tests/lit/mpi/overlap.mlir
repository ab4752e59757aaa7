// RUN: mesh-opt %s --convert-mesh-to-mpi | filecheck %s
// RUN: mesh-opt %s --convert-mesh-to-mpi=blocking=true | filecheck %s --check-prefix=BLOCKING
// BLOCKING-NOT: {{MPI_I|mesh_poll}}

mesh.mesh @m(shape = 2)
!half = tensor<64x128xf32>
!whole = tensor<128x128xf32>

// CHECK-LABEL: @a_gather_runs_until_its_first_reader(
// CHECK:       func.call @MPI_Iallgather_c(
// CHECK-NOT:   mesh.wait
// CHECK:       math.exp
// CHECK-NEXT:  func.call @mesh_poll()
// CHECK-NEXT:  func.call @mesh.wait.f32(
// CHECK:       arith.addf
func.func @a_gather_runs_until_its_first_reader(%w: !half, %x: !whole) -> !whole {
  %all = mesh.all_gather %w on @m mesh_axes = [0] gather_axis = 0 : !half -> !whole
  %y = math.exp %x : !whole
  %z = arith.addf %y, %all : !whole
  return %z : !whole
}

// CHECK-LABEL: @a_maximum_is_taken_at_its_first_reader(
// CHECK:       func.call @MPI_Iallgather_c(
// CHECK:       math.exp
// CHECK:       func.call @mesh.wait.f32(
// CHECK:       arith.maximumf
func.func @a_maximum_is_taken_at_its_first_reader(%w: !whole, %x: !whole) -> (!whole, !whole) {
  %all = mesh.all_reduce %w on @m mesh_axes = [0] reduction = <max> : !whole -> !whole
  %y = math.exp %x : !whole
  return %all, %y : !whole, !whole
}

// CHECK-LABEL: @without_work_between_it_blocks(
// CHECK:       func.call @MPI_Allreduce_c.f32(
func.func @without_work_between_it_blocks(%w: !whole, %x: !whole) -> (!whole, !half) {
  %all = mesh.all_reduce %w on @m mesh_axes = [0] : !whole -> !whole
  %y = tensor.extract_slice %x[0, 0] [64, 128] [1, 1] : !whole to !half
  return %all, %y : !whole, !half
}
