// RUN: mesh-opt %s --convert-mesh-to-mpi | FileCheck %s
// RUN: mesh-opt %s --convert-mesh-to-mpi=adapter=true | FileCheck %s --check-prefix=ADAPTER
// ADAPTER-NOT: @MPI_
// ADAPTER:     func.call @mesh_MPI_Issend_c(
// ADAPTER-NOT: @MPI_

mesh.mesh @a(shape = 1)
mesh.mesh @b(shape = 1) {device_ids = array<i64: 1>}

func.func private @add(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> attributes {mesh.task = @b} {
  %z = arith.addf %x, %y : tensor<4xf32>
  return %z : tensor<4xf32>
}

// The loop stays, and carries a tile. The caller's argument gets a second reference, so that the
// task, which is given both its operands to overwrite, copies it in the first trip.
// CHECK-LABEL: func.func @f(
// CHECK:       func.call @mesh.retain(%[[START:[0-9]+]])
// CHECK-NEXT:  scf.for {{.*}} iter_args(%[[SUM:[0-9]+]] = %[[START]]) -> (index) {
// CHECK:         %[[MOVED:[0-9]+]] = func.call @f.devices.transfer.1(
// CHECK-NEXT:    %[[NEXT:[0-9]+]] = func.call @f.devices.call.add.0.1(%[[SUM]], %[[MOVED]])
// CHECK-NEXT:    scf.yield %[[NEXT]]
// CHECK-NOT:   @f.devices.transfer
// CHECK:       func.call @mesh.finish_sends(
// CHECK:       func.return

// Both ends only post. The sender first waits for what this op sent in the trip before.
// CHECK-LABEL: func.func private @f.devices.transfer.1(
// CHECK-NOT:   @MPI_Wait
// CHECK:       func.call @MPI_Irecv_c(
// CHECK:       func.call @mesh.finish_sends(
// CHECK:       func.call @MPI_Issend_c(
// CHECK-NOT:   @MPI_Wait
// CHECK:       func.return

// The receiver waits at the first read.
// CHECK-LABEL: func.func private @f.devices.call.add.0.1(
// CHECK:       func.call @f.devices.await(
// CHECK:       func.call @add(
func.func @f(%x: tensor<4xf32>, %start: tensor<4xf32>) -> tensor<4xf32> attributes {mesh.interface = {
    version = 1, meshes = [@a, @b], arguments = ["4 <@a, [[]]>", "4 <@b, [[]]>"], results = ["4 <@b, [[]]>"]}} {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %trips = arith.constant 1000000 : index
  %total = scf.for %i = %zero to %trips step %one iter_args(%sum = %start) -> tensor<4xf32> {
    %moved = mesh.transfer %x shape = [4] from <@a, [[]]> to <@b, [[]]> : tensor<4xf32> -> tensor<4xf32>
    %next = func.call @add(%sum, %moved) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    scf.yield %next : tensor<4xf32>
  }
  return %total : tensor<4xf32>
}
