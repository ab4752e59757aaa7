// REQUIRES: mlir-opt-22
// RUN: mesh-opt %s --convert-shard-to-mesh --convert-mesh-to-mpi \
// RUN:   | mlir-opt-22 --convert-elementwise-to-linalg --one-shot-bufferize="bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map" --cse --canonicalize \
// RUN:   | filecheck %s

shard.grid @g(shape = 2)

// CHECK-LABEL: @only_the_halos_are_copied(
// CHECK-SAME:    %[[GRID:.*]]: memref<10x4xf32>)
// CHECK-NOT:   {{(alloc|copy).*}}memref<10x4xf32>
// CHECK:       call @MPI_Sendrecv
// CHECK-NOT:   {{(alloc|copy).*}}memref<10x4xf32>
// CHECK:       return %[[GRID]]
func.func @only_the_halos_are_copied(%a: memref<10x4xf32>) -> memref<10x4xf32> {
  %r = shard.update_halo %a on @g split_axes = [[0]] halo_sizes = [1, 1] : memref<10x4xf32>
  return %r : memref<10x4xf32>
}
