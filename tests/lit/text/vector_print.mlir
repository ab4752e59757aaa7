// REQUIRES: mlir-opt-22
// RUN: mesh-opt %s | mlir-opt-22 --mlir-print-op-generic | mesh-opt | FileCheck %s

// CHECK:      vector.print %{{.*}} : f32 {note}
// CHECK-NEXT: vector.print %{{.*}} : vector<4xi8> punctuation <no_punctuation>
// CHECK-NEXT: vector.print punctuation <comma>
// CHECK-NEXT: vector.print str "done"
// CHECK-NEXT: vector.print punctuation <newline>
func.func @main(%x: f32, %v: vector<4xi8>) {
  vector.print %x : f32 {note}
  vector.print %v : vector<4xi8> punctuation <no_punctuation>
  vector.print punctuation <comma>
  vector.print str "done"
  vector.print
  return
}
