// RUN: mesh-opt %s --inline --mesh-partition --convert-mesh-to-stablehlo | filecheck %s
// RUN: mesh-run %s --check --entry main
mesh.mesh @m(shape = 2)

// Neither `inline` nor the slice beside it takes the call away.
// CHECK-LABEL: @main
// CHECK:       call @flip({{.*}}) {mhlo.frontend_attributes = {scheduling_group = "g"}} : (tensor<2x6xf32>)
func.func @main(%x: tensor<4x6xf32>) -> tensor<4x5xf32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<4x6xf32>
  %1 = call @flip(%0) {mhlo.frontend_attributes = {scheduling_group = "g"}} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %2 = stablehlo.slice %1 [0:4, 1:6] : (tensor<4x6xf32>) -> tensor<4x5xf32>
  return %2 : tensor<4x5xf32>
}

func.func private @flip(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %0 = stablehlo.reverse %x, dims = [1] : tensor<4x6xf32>
  return %0 : tensor<4x6xf32>
}
