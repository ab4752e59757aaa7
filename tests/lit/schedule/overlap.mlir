// RUN: mesh-opt %s --mesh-schedule=machine=%S/Inputs/slow_links.toml | filecheck %s
// RUN: mesh-opt %s --mesh-schedule="machine=%S/Inputs/slow_links.toml memory-limit=1" | filecheck %s --check-prefix=TIGHT

mesh.mesh @m(shape = 2)

!whole = tensor<512x512xf32>
!half = tensor<256x512xf32>

// Each weight is gathered one layer ahead, and no earlier.
// CHECK-LABEL: func.func @prefetch
// CHECK-NEXT:    %w0 = mesh.all_gather
// CHECK-NEXT:    %w1 = mesh.all_gather
// CHECK-NEXT:    %h0 = stablehlo.dot_general
// CHECK-NEXT:    %w2 = mesh.all_gather
// CHECK-NEXT:    %h1 = stablehlo.dot_general
// CHECK-NEXT:    %h2 = stablehlo.dot_general

// TIGHT-LABEL: func.func @prefetch
// TIGHT:         %h1 = stablehlo.dot_general
// TIGHT-NEXT:    %w2 = mesh.all_gather
func.func @prefetch(%x: !whole, %a: !half, %b: !half, %c: !half) -> !whole {
  %w0 = mesh.all_gather %a on @m mesh_axes = [0] gather_axis = 0 : !half -> !whole
  %h0 = stablehlo.dot_general %x, %w0, contracting_dims = [1] x [0] : (!whole, !whole) -> !whole
  %w1 = mesh.all_gather %b on @m mesh_axes = [0] gather_axis = 0 : !half -> !whole
  %h1 = stablehlo.dot_general %h0, %w1, contracting_dims = [1] x [0] : (!whole, !whole) -> !whole
  %w2 = mesh.all_gather %c on @m mesh_axes = [0] gather_axis = 0 : !half -> !whole
  %h2 = stablehlo.dot_general %h1, %w2, contracting_dims = [1] x [0] : (!whole, !whole) -> !whole
  return %h2 : !whole
}

// The weight's gradient fills the wait for the sum, whose fused reader comes last too.
// CHECK-LABEL: func.func @fill
// CHECK-NEXT:    %sum = mesh.all_reduce
// CHECK-NEXT:    %gradient = stablehlo.dot_general
// CHECK-NEXT:    %scaled = stablehlo.negate
// CHECK-NEXT:    %next = stablehlo.tanh
func.func @fill(%x: !whole, %d: !whole) -> (!whole, !whole) {
  %sum = mesh.all_reduce %d on @m mesh_axes = [0] : !whole -> !whole
  %scaled = stablehlo.negate %sum : !whole
  %next = stablehlo.tanh %scaled : !whole
  %gradient = stablehlo.dot_general %x, %d, contracting_dims = [0] x [0] : (!whole, !whole) -> !whole
  return %next, %gradient : !whole, !whole
}
