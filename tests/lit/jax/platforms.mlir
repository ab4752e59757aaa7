// RUN: mesh-opt %s --mesh-partition --convert-mesh-to-stablehlo | filecheck %s
// RUN: mesh-opt %s --mesh-partition --convert-mesh-to-stablehlo=platform=gpu | filecheck %s --check-prefix=GPU
mesh.mesh @m(shape = 2)

// CHECK: "stablehlo.all_gather"{{.*}} -> tensor<6xi16>
// GPU-NOT: bitcast
// GPU: "stablehlo.all_gather"{{.*}} -> tensor<6xbf16>
func.func @only_the_cpu_moves_bf16_as_bits(%x: tensor<6xbf16>) -> tensor<6xbf16> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<6xbf16>
  %1 = mesh.shard %0 to <@m, [[]]> annotate_for_users : tensor<6xbf16>
  return %1 : tensor<6xbf16>
}
