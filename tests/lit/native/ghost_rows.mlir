// RUN: mesh-opt %S/../../../examples/heat.mlir --mesh-partition --convert-mesh-to-mpi \
// RUN:   | python %S/Inputs/optimize.py | FileCheck %s --check-prefix=HEAT
// RUN: mesh-opt %S/../../../examples/wave.mlir --mesh-partition --convert-mesh-to-mpi \
// RUN:   | python %S/Inputs/optimize.py | FileCheck %s --check-prefix=WAVE

// The grid and a spare take turns. A step is one nest on the inner columns, and joins or pads nothing.
// HEAT:      memref.alloc() {{.*}} : memref<2x18x48xf32>
// HEAT:      scf.for {{.*}} -> (index, index)
// HEAT-NOT:  {{tensor.concat|tensor.pad}}
// HEAT:      linalg.generic {{.*}} : tensor<16x46xf32>)
// HEAT-NOT:  {{tensor.concat|tensor.pad|linalg.generic}}
// HEAT:      scf.yield

// The future is written in place, so three fields need no spare.
// WAVE:      memref.alloc() {{.*}} : memref<3x37x30xf64>
// WAVE:      scf.for {{.*}} -> (index, index, index)
// WAVE-NOT:  tensor.concat
// WAVE:      scf.yield
