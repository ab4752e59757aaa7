// RUN: mesh-opt %s --convert-mesh-to-mpi | FileCheck %s
// RUN: %if mlir-opt-22 %{ mesh-opt %s --convert-mesh-to-mpi | mlir-opt-22 --convert-elementwise-to-linalg --one-shot-bufferize="bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map" --buffer-deallocation-pipeline --optimize-allocation-liveness | FileCheck %s --check-prefix=BUFFERS %}

// The entry never touches another stage's results, and a stage frees a buffer after its last use.
// BUFFERS-LABEL: func.func @f(
// BUFFERS-NOT:   {{copy|clone}}
// BUFFERS:       return
// BUFFERS-LABEL: func.func private @f.devices.stage.1(
// BUFFERS:       call @work.into
// BUFFERS-NEXT:  memref.dealloc

// CHECK-NOT: mesh.
mesh.mesh @a(shape = 1)
mesh.mesh @b(shape = 1) {device_ids = array<i64: 1>}

func.func private @work(%x: tensor<4xf32>) -> tensor<4xf32> attributes {mesh.task = @b} {
  %y = math.exp %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// A rank enters its own stage, with that stage's arguments.
// CHECK-LABEL: func.func @f(
// CHECK:       scf.if
// CHECK-NEXT:    func.call @f.devices.stage.0(%{{[0-9]+}})
// CHECK:       } else {
// CHECK-NEXT:    func.call @f.devices.stage.1({{.*}}) : (memref<?xf32>, memref<?xf32>) -> ()

// CHECK-LABEL: func.func private @f.devices.send.0(
// CHECK:       func.call @MPI_Bsend_c

// The sender never waits.
// CHECK-LABEL: func.func private @f.devices.stage.0(
// CHECK-NOT:   receive
// CHECK:       func.call @f.devices.send.0
// CHECK-NOT:   receive
// CHECK:       func.call @f.devices.send.0
// CHECK-NEXT:  func.return

// The later transfer is read first, so it is received first.
// CHECK-LABEL: func.func private @f.devices.stage.1(
// CHECK:       %[[SECOND:[0-9]+]] = arith.constant 2 : index
// CHECK-NEXT:  func.call @f.devices.receive.0(%{{[0-9]+}}, %[[SECOND]])
// CHECK:       func.call @work.into
// CHECK:       %[[FIRST:[0-9]+]] = arith.constant 0 : index
// CHECK-NEXT:  func.call @f.devices.receive.0(%{{[0-9]+}}, %[[FIRST]])
// CHECK-NOT:   mesh.
func.func @f(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) attributes {mesh.interface = {
    version = 1, meshes = [@a, @b], arguments = ["4 <@a, [[]]>"], results = ["4 <@b, [[]]>", "4 <@b, [[]]>"]}} {
  %early = mesh.transfer %x shape = [4] from <@a, [[]]> to <@b, [[]]> : tensor<4xf32> -> tensor<4xf32>
  %late = mesh.transfer %x shape = [4] from <@a, [[]]> to <@b, [[]]> : tensor<4xf32> -> tensor<4xf32>
  %y = func.call @work(%late) : (tensor<4xf32>) -> tensor<4xf32>
  return %y, %early : tensor<4xf32>, tensor<4xf32>
}
