// RUN: mesh-opt %s --mesh-schedule-stages | filecheck %s
// RUN: mesh-opt %s --mesh-schedule-stages=schedule=gpipe | filecheck %s --check-prefix=GPIPE
// RUN: mesh-opt %s --mesh-schedule-stages=schedule=none --inline | filecheck %s --check-prefix=NONE

mesh.mesh @a(shape = 1)
mesh.mesh @b(shape = 1) {device_ids = array<i64: 1>}

func.func private @forward(%x: tensor<3xf32>) -> tensor<3xf32> attributes {mesh.task = @a} {
  %0 = math.tanh %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}
func.func private @turn(%x: tensor<3xf32>) -> tensor<3xf32> attributes {mesh.task = @b} {
  %0 = math.cos %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}
func.func private @backward(%sum: tensor<3xf32>, %h: tensor<3xf32>, %d: tensor<3xf32>) -> tensor<3xf32>
    attributes {mesh.task = @a} {
  %0 = arith.mulf %h, %d : tensor<3xf32>
  %1 = arith.addf %sum, %0 : tensor<3xf32>
  return %1 : tensor<3xf32>
}

// One forward pass runs ahead, so the loop carries its result and makes one trip less.
// CHECK-LABEL: func.func @main(
// CHECK:         call @forward
// CHECK-NEXT:    mesh.transfer
// CHECK:         scf.for {{.*}} -> (tensor<3xf32>, tensor<3xf32>, tensor<3xf32>) {
// CHECK-NEXT:      call @turn
// CHECK-NEXT:      call @forward
// CHECK-NEXT:      mesh.transfer {{.*}} from <@b,
// CHECK-NEXT:      mesh.transfer {{.*}} from <@a,
// CHECK-NEXT:      call @backward
// CHECK-NEXT:      scf.yield
// CHECK:         call @turn
// CHECK-NEXT:    mesh.transfer
// CHECK-NEXT:    call @backward
// CHECK-NEXT:    return

// GPIPE-LABEL: func.func private @forward(
// GPIPE:         tensor.insert_slice
// GPIPE-LABEL: func.func private @backward(
// GPIPE:         tensor.extract_slice
// GPIPE-LABEL: func.func @main(
// GPIPE:         call @main_a_allocate() : () -> tensor<5x3xf32>
// GPIPE:         scf.for
// GPIPE-NEXT:      call @forward
// GPIPE-NEXT:      mesh.transfer
// GPIPE-NEXT:      call @turn
// GPIPE-NEXT:      scf.yield
// GPIPE:         scf.for
// GPIPE-NEXT:      call @main_b_load
// GPIPE-NEXT:      mesh.transfer
// GPIPE-NEXT:      call @backward
// GPIPE-NEXT:      scf.yield

// NONE-LABEL: func.func @main(
// NONE-NOT:     call
// NONE:         scf.for
// NONE-NEXT:      call @forward
// NONE-NEXT:      mesh.transfer
// NONE-NEXT:      call @turn
// NONE-NEXT:      mesh.transfer
// NONE-NEXT:      call @backward
// NONE-NEXT:      scf.yield
// NONE-NOT:     call
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> attributes {mesh.interface = {
    version = 1, meshes = [@a, @b], arguments = ["3 <@a, [[]]>"], results = ["3 <@a, [[]]>"]}} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %r = scf.for %i = %c0 to %c5 step %c1 iter_args(%sum = %x) -> tensor<3xf32> {
    %h = func.call @forward(%x) : (tensor<3xf32>) -> tensor<3xf32>
    %0 = mesh.transfer %h shape = [3] from <@a, [[]]> to <@b, [[]]> : tensor<3xf32> -> tensor<3xf32>
    %1 = func.call @turn(%0) : (tensor<3xf32>) -> tensor<3xf32>
    %d = mesh.transfer %1 shape = [3] from <@b, [[]]> to <@a, [[]]> : tensor<3xf32> -> tensor<3xf32>
    %next = func.call @backward(%sum, %h, %d)
      : (tensor<3xf32>, tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
    scf.yield %next : tensor<3xf32>
  }
  return %r : tensor<3xf32>
}
