// RUN: mesh-opt %s --split-input-file --verify-diagnostics --mlir-print-op-generic | mesh-opt --split-input-file | FileCheck %s

mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 3) {device_ids = array<i64: 4, 3, 2>}

// CHECK-LABEL: @round_trip
// CHECK-NEXT: mesh.transfer %x shape = [5, 6] from <@a, {{\[\[}}0]]> to <@b, {{\[\[}}], [0]]> : tensor<3x6xf32> -> tensor<5x2xf32>
// CHECK-NEXT: mesh.transfer %s shape = [] from <@a, {{\[\[}}]]> to <@b, {{\[\[}}]]> direct {note} : tensor<i1> -> tensor<i1>
func.func @round_trip(%x: tensor<3x6xf32>, %s: tensor<i1>) {
  %0 = mesh.transfer %x shape = [5, 6] from <@a, [[0]]> to <@b, [[], [0]]> : tensor<3x6xf32> -> tensor<5x2xf32>
  %1 = mesh.transfer %s shape = [] from <@a, [[]]> to <@b, [[]]> direct {note} : tensor<i1> -> tensor<i1>
  return
}

// -----

mesh.mesh @a(shape = 2)
func.func @wrong_tile(%x: tensor<4xf32>) {
  // expected-error @below {{has tiles of [8], not tensor<4xf32>}}
  %0 = mesh.transfer %x shape = [8] from <@a, [[0]]> to <@a, [[]]> : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

mesh.mesh @a(shape = 2)
func.func @partial(%x: tensor<4xf32>) {
  // expected-error @below {{is partial; reduce the value on its own mesh}}
  %0 = mesh.transfer %x shape = [4] from <@a, [[]], partial = sum[0]> to <@a, [[]]> : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

mesh.mesh @a(shape = ?)
func.func @unknown_devices(%x: tensor<4xf32>) {
  // expected-error @below {{@a has a `?` axis}}
  %0 = mesh.transfer %x shape = [4] from <@a, [[]]> to <@a, [[]]> : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

mesh.mesh @a(shape = 2)
func.func @converts(%x: tensor<4xf32>) {
  // expected-error @below {{the operand has elements of f32, the result of f16}}
  %0 = mesh.transfer %x shape = [4] from <@a, [[]]> to <@a, [[]]> : tensor<4xf32> -> tensor<4xf16>
  return
}
