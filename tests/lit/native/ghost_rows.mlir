// RUN: mesh-opt %S/../../../examples/heat.mlir --mesh-partition --convert-mesh-to-mpi \
// RUN:   | python %S/Inputs/optimize.py | FileCheck %s --check-prefix=HEAT
// RUN: mesh-opt %S/../../../examples/wave.mlir --mesh-partition --convert-mesh-to-mpi \
// RUN:   | python %S/Inputs/optimize.py | FileCheck %s --check-prefix=WAVE

// The loop carries the slots of the grid and a spare, and counts its sweeps.
// A step runs on the inner columns, and joins or pads nothing.
// The first and the last row wait for their ghosts.
// HEAT:      memref.alloc() {{.*}} : memref<2x18x48xf32>
// HEAT:      scf.for {{.*}} -> (index, index, index)
// HEAT-NOT:  {{tensor.concat|tensor.pad|mesh.wait}}
// HEAT:      linalg.generic {{.*}} : tensor<14x46xf32>)
// HEAT-COUNT-2: func.call @mesh.wait.f32
// HEAT-COUNT-2: linalg.generic {{.*}} : tensor<1x46xf32>)
// HEAT-NOT:  {{tensor.concat|tensor.pad|linalg.generic}}
// HEAT:      scf.yield

// The future is written in place, so three fields need no spare.
// WAVE:      memref.alloc() {{.*}} : memref<3x37x30xf64>
// WAVE:      scf.for {{.*}} -> (index, index, index, index)
// WAVE-NOT:  tensor.concat
// WAVE:      scf.yield
// WAVE-NOT:  alloc_tensor
// WAVE:      materialize_in_destination %{{.*}} in writable %u0
