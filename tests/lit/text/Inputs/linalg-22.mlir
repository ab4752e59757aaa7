// What LLVM 22's linalg has and 19's has not.
#km = affine_map<(m, n, k) -> (k, m)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @ops(%a: tensor<3x2xi8>, %b: tensor<4x3xi8>, %c: tensor<2x4xi32>, %x: tensor<2x3xf32>, %r: tensor<3xf32>, %s: f32,
    %p: tensor<5x2x3xf32>, %q: tensor<5x2x2xf32>, %z: tensor<2x3xi1>) {
  %0 = linalg.matmul indexing_maps = [#km, #nk, #mn] {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<3x2xi8>, tensor<4x3xi8>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  %1 = linalg.contract indexing_maps = [#km, #nk, #mn] ins(%a, %b : tensor<3x2xi8>, tensor<4x3xi8>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  %2 = linalg.batch_matmul indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>, affine_map<(b, m, n, k) -> (b, m, n)>]
      ins(%p, %p : tensor<5x2x3xf32>, tensor<5x2x3xf32>) outs(%q : tensor<5x2x2xf32>) -> tensor<5x2x2xf32>
  %3 = linalg.elementwise kind=#linalg.elementwise_kind<exp> ins(%x : tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %4 = linalg.elementwise kind=#linalg.elementwise_kind<sub> indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>]
      ins(%x, %r : tensor<2x3xf32>, tensor<3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %5 = linalg.elementwise kind=#linalg.elementwise_kind<select> ins(%z, %x, %x : tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %6 = linalg.map ins(%x : tensor<2x3xf32>) outs(%x : tensor<2x3xf32>)
    (%in: f32, %out: f32) {
      %v = arith.mulf %in, %s : f32
      linalg.yield %v : f32
    }
  return
}
