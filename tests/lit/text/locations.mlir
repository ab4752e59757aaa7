// RUN: mesh-opt %s --mlir-print-debuginfo | mesh-opt --mlir-print-debuginfo | FileCheck %s
// RUN: mesh-opt %s | mesh-opt | FileCheck %s --check-prefix=PLAIN

mesh.mesh @m(shape = 2)
// CHECK: @f(%x: tensor<4xf32> loc("x"))
func.func @f(%x: tensor<4xf32> loc(#name)) -> tensor<4xf32> {
  // CHECK: arith.negf {{.*}} loc("jit(f)/neg"(callsite("model.py":3:4 at "model.py":8:0)))
  // PLAIN: arith.negf %x : tensor<4xf32>{{$}}
  %0 = arith.negf %x : tensor<4xf32> loc(#neg)
  // CHECK: arith.negf {{.*}} loc(fused<"why">["x", unknown])
  %1 = arith.negf %0 : tensor<4xf32> loc(fused<"why">[#name, unknown])
  // CHECK: arith.negf {{.*}}locations.mlir":13:3)
  %2 = arith.negf %1 : tensor<4xf32>
  // PLAIN: mesh.all_reduce {{.*}} -> tensor<4xf32>{{$}}
  %3 = mesh.all_reduce %2 on @m mesh_axes = [0] : tensor<4xf32> -> tensor<4xf32> loc("no cause")
  return %3 : tensor<4xf32>
}
#name = loc("x")
#inner = loc("model.py":3:4 to :19)
#outer = loc("model.py":8:0 to 9:2)
#stack = loc(callsite(#inner at #outer))
#neg = loc("jit(f)/neg"(#stack))
