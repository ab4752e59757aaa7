// Upstream reads the same program after the way through the mesh dialect, in both forms.
// REQUIRES: mlir-opt-22
// RUN: mlir-opt-22 %S/Inputs/all_ops.mlir > %t
// RUN: mesh-opt %S/Inputs/all_ops.mlir --convert-shard-to-mesh --convert-mesh-to-shard | mlir-opt-22 | diff - %t
// RUN: mlir-opt-22 %t --mlir-print-op-generic | mesh-opt --convert-shard-to-mesh --convert-mesh-to-shard --mlir-print-op-generic | mlir-opt-22 | diff - %t
// RUN: mesh-opt %S/Inputs/all_ops.mlir --mlir-print-op-generic | mlir-opt-22 | diff - %t
