// RUN: mesh-opt %s --mesh-partition | filecheck %s

mesh.mesh @m(shape = 2)

// CHECK-LABEL: @each_device_computes_its_own_tiles(
// CHECK-NEXT:  %[[R:.*]] = scf.forall (%[[I:.*]]) = (0) to (5) step (4) shared_outs(%[[OUT:.*]] = %b)
// CHECK:       %[[N:.*]] = arith.minsi
// CHECK-NEXT:  tensor.extract_slice %a[%[[I]], 0] [%[[N]], 3]
// CHECK-NEXT:  tensor.extract_slice %[[OUT]][%[[I]], 0] [%[[N]], 3]
// CHECK-NEXT:  linalg.negf
// CHECK-NEXT:  scf.forall.in_parallel
// CHECK-NEXT:  tensor.parallel_insert_slice {{.*}} into %[[OUT]][%[[I]], 0] [%[[N]], 3]
// CHECK-NOT:   mesh.all
// CHECK:       return %[[R]]
func.func @each_device_computes_its_own_tiles(%a: tensor<10x3xf32>, %b: tensor<10x3xf32>) -> tensor<10x3xf32> {
  %x = mesh.shard %a to <@m, [[0]]> : tensor<10x3xf32>
  %r = scf.forall (%i) = (0) to (10) step (4) shared_outs(%out = %b) -> (tensor<10x3xf32>) {
    %n = affine.min affine_map<(i) -> (10 - i, 4)>(%i)
    %0 = tensor.extract_slice %x[%i, 0] [%n, 3] [1, 1] : tensor<10x3xf32> to tensor<?x3xf32>
    %1 = tensor.extract_slice %out[%i, 0] [%n, 3] [1, 1] : tensor<10x3xf32> to tensor<?x3xf32>
    %2 = linalg.negf ins(%0 : tensor<?x3xf32>) outs(%1 : tensor<?x3xf32>) -> tensor<?x3xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %2 into %out[%i, 0] [%n, 3] [1, 1] : tensor<?x3xf32> into tensor<10x3xf32>
    }
  }
  return %r : tensor<10x3xf32>
}

// CHECK-LABEL: @a_loop_in_time_stays(
// CHECK-NOT:   mesh.all
// CHECK:       scf.for {{.*}} -> (tensor<5x3xf32>)
// CHECK-NOT:   mesh.all
func.func @a_loop_in_time_stays(%a: tensor<10x3xf32>) -> tensor<10x3xf32> {
  %x = mesh.shard %a to <@m, [[0]]> : tensor<10x3xf32>
  %r = affine.for %i = 0 to 3 iter_args(%y = %x) -> tensor<10x3xf32> {
    %0 = arith.mulf %y, %x : tensor<10x3xf32>
    affine.yield %0 : tensor<10x3xf32>
  }
  return %r : tensor<10x3xf32>
}
