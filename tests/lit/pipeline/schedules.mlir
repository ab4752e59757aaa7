// RUN: mesh-opt %S/../../../examples/pipeline.mlir --mesh-partition | filecheck %s
// RUN: mesh-opt %S/../../../examples/pipeline.mlir --mesh-partition=schedule=gpipe | filecheck %s --check-prefix=GPIPE
// RUN: mesh-opt %S/../../../examples/pipeline.mlir --mesh-insert-reshards | filecheck %s --check-prefix=GLOBAL

// The first stage is one forward pass ahead, and nothing is reduced until the loop has ended.
// CHECK-LABEL: func.func @gradients(
// CHECK:       call @gradients_first_forward
// CHECK-NEXT:  mesh.transfer {{.*}} from <@first, {{\[}}[0]]> to <@second, {{\[}}[0]]>
// CHECK:       scf.for
// CHECK-NEXT:    call @gradients_second_forward
// CHECK-NEXT:    call @gradients_second_backward
// CHECK-NEXT:    call @gradients_first_forward
// CHECK-NEXT:    mesh.transfer {{.*}} from <@second, {{.*}} to <@first,
// CHECK-NEXT:    mesh.transfer {{.*}} from <@first, {{.*}} to <@second,
// CHECK:         call @gradients_first_backward
// CHECK-NEXT:    scf.yield
// CHECK:       call @gradients_second_forward
// CHECK-NEXT:  call @gradients_second_backward
// CHECK:       call @gradients_first_backward
// CHECK-NEXT:  call @gradients_first_reshard
// CHECK-NEXT:  call @gradients_second_reshard
// CHECK-NEXT:  return

// GPIPE-LABEL: func.func @gradients(
// GPIPE:       call @gradients_second_allocate() : () -> (tensor<8x2x10xf32>, tensor<8x2x2xf32>)
// GPIPE:       scf.for
// GPIPE-NEXT:    call @gradients_first_forward
// GPIPE-NEXT:    mesh.transfer
// GPIPE-NEXT:    call @gradients_second_forward
// GPIPE-NEXT:    scf.yield
// GPIPE:       scf.for
// GPIPE-NEXT:    call @gradients_second_backward
// GPIPE-NEXT:    mesh.transfer
// GPIPE-NEXT:    call @gradients_first_backward
// GPIPE-NEXT:    scf.yield

// GLOBAL-LABEL: func.func @gradients(
// GLOBAL:      scf.for
// GLOBAL-NEXT:   call @gradients_first_forward{{.*}} mesh.stage = @first
// GLOBAL-NEXT:   mesh.reshard %{{.*}} to <@second, {{\[}}[0]]> : tensor<4x10xf32>
// GLOBAL-NEXT:   call @gradients_second_forward
