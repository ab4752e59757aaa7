// RUN: mesh-opt %s --split-input-file | FileCheck %s

// Each piece keeps its own blob under the name that both use.
// CHECK: dense_resource<w>
// CHECK: w: "0x040000000000803F"
%0 = arith.constant dense_resource<w> : tensor<1xf32>
{-# dialect_resources: { builtin: { w: "0x040000000000803F" } } #-}

// -----

// CHECK: dense_resource<w>
// CHECK: w: "0x0400000000000040"
%0 = arith.constant dense_resource<w> : tensor<1xf32>
{-# dialect_resources: { builtin: { w: "0x0400000000000040" } } #-}
