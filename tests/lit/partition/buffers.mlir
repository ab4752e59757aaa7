// RUN: mesh-opt %s --mesh-partition | filecheck %s

mesh.mesh @m(shape = 2)

// CHECK-LABEL: @a_written_buffer_is_a_tile(
// CHECK-SAME:    %[[A:.*]]: memref<4x3xf32>, %[[B:.*]]: memref<4x3xf32>)
// CHECK-NEXT:  %[[T:.*]] = bufferization.to_tensor %[[A]] restrict :
// CHECK-NEXT:  %[[N:.*]] = arith.negf %[[T]] : tensor<4x3xf32>
// CHECK-NEXT:  bufferization.materialize_in_destination %[[N]] in writable %[[B]]
// CHECK-NEXT:  return
func.func @a_written_buffer_is_a_tile(%a: memref<7x3xf32>, %b: memref<7x3xf32>) {
  %0 = bufferization.to_tensor %a restrict : memref<7x3xf32> to tensor<7x3xf32>
  %1 = mesh.shard %0 to <@m, [[0]]> : tensor<7x3xf32>
  %2 = arith.negf %1 : tensor<7x3xf32>
  bufferization.materialize_in_destination %2 in writable %b : (tensor<7x3xf32>, memref<7x3xf32>) -> ()
  return
}

// CHECK-LABEL: @what_is_written_moves_to_where_the_buffer_lies(
// CHECK-SAME:    %{{.*}}: memref<4x6xf32>, %[[B:.*]]: memref<8x3xf32>)
// CHECK:       %[[MOVED:.*]] = mesh.all_to_all
// CHECK-NOT:   mesh.
// CHECK:       bufferization.materialize_in_destination {{.*}} in writable %[[B]]
func.func @what_is_written_moves_to_where_the_buffer_lies(%a: memref<8x6xf32>, %b: memref<8x6xf32>) {
  %0 = mesh.shard %a to <@m, [[0]]> : memref<8x6xf32>
  %1 = mesh.shard %b to <@m, [[], [0]]> : memref<8x6xf32>
  memref.copy %0, %1 : memref<8x6xf32> to memref<8x6xf32>
  return
}
