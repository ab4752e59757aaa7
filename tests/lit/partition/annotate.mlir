// RUN: mesh-opt %S/../../../examples/training_step.mlir --mesh-annotate="plan=%S/../../../examples/fully_sharded.toml" -o %t
// RUN: FileCheck %s < %t
// RUN: mesh-run %t --check

// CHECK:      mesh.mesh @mesh(shape = 8) {axis_names = ["data"]}
// CHECK-NEXT: func.func @step
// CHECK-NEXT: mesh.shard %weight_up to <@mesh, {{\[\[}}], [0]]> :
// CHECK-NEXT: mesh.shard %weight_down to <@mesh, {{\[\[}}], [0]]> :
// CHECK:      mesh.shard %new_down to <@mesh, {{\[\[}}], [0]]> annotate_for_users
// CHECK-NEXT: return
