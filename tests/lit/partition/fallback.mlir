// RUN: mesh-opt %s --allow-unregistered-dialect --verify-diagnostics --mesh-partition | FileCheck %s
// RUN: mesh-opt %s --allow-unregistered-dialect --verify-diagnostics --sharding-propagation
mesh.mesh @m(shape = 4)

// CHECK-LABEL: @main
// CHECK-SAME:  fallbacks = ["line 14: my.costly has no sharding rule
// CHECK-NEXT:  "my.free"(%y)
// CHECK-NEXT:  mesh.all_gather %x {{.*}} costly at line 14 has no rule
func.func @main(%x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xf32>
  %1 = "my.free"(%y) : (tensor<8xf32>) -> tensor<8xf32>
  // expected-warning @+2 {{my.costly has no sharding rule here, so it runs replicated}}

  %2 = "my.costly"(%0, %1) : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %2 : tensor<8xf32>
}

// The gather stands ahead of the loop, and is still the op's doing.
func.func @in_a_loop(%x: tensor<8xf32>, %from: index, %to: index) -> tensor<8xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xf32>
  %1 = scf.for %i = %from to %to step %to iter_args(%v = %0) -> tensor<8xf32> {
    // expected-warning @below {{my.step has no sharding rule}}
    %next = "my.step"(%v) : (tensor<8xf32>) -> tensor<8xf32>
    scf.yield %next : tensor<8xf32>
  }
  return %1 : tensor<8xf32>
}

// CHECK-LABEL: @a_module_inside_keeps_its_own_calls
// CHECK:       func.call @main() : () -> ()
func.func @a_module_inside_keeps_its_own_calls(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xf32>
  builtin.module {
    func.func @main() {
      func.call @main() : () -> ()
      return
    }
  }
  return %0 : tensor<8xf32>
}
