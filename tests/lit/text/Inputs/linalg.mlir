// The linalg ops with a syntax of their own, as both LLVM 19 and 22 read them.
#id = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
func.func @generic(%x: tensor<2x3xf32>, %m: tensor<2xf32>, %n: tensor<2xindex>, %s: f32) {
  %0:2 = linalg.generic {indexing_maps = [#id, affine_map<(i, j) -> ()>, #row, #row], iterator_types = ["parallel", "reduction"], doc = "argmax"}
      ins(%x, %s : tensor<2x3xf32>, f32) outs(%m, %n : tensor<2xf32>, tensor<2xindex>) attrs = {my.note} {
  ^bb0(%a: f32, %scale: f32, %best: f32, %at: index):
    %j = linalg.index 1 : index
    %more = arith.cmpf ogt, %a, %best : f32
    %v = arith.select %more, %a, %best : f32
    %w = arith.select %more, %j, %at : index
    linalg.yield %v, %w : f32, index
  } -> (tensor<2xf32>, tensor<2xindex>)
  %1 = linalg.generic {indexing_maps = [#id], iterator_types = ["parallel", "parallel"], my.front = 1} outs(%x : tensor<2x3xf32>) {
  ^bb0(%a: f32):
    linalg.yield %s : f32
  } -> tensor<2x3xf32>
  return
}
func.func @short_and_long(%x: tensor<2x3xf32>, %i: tensor<2x3xi32>, %r: tensor<2xf32>, %k: tensor<2xi32>, %wide: tensor<2xf64>) {
  %0 = linalg.reduce { arith.addf } ins(%x : tensor<2x3xf32>) outs(%r : tensor<2xf32>) dimensions = [1]
  %1 = linalg.reduce { arith.subf {fastmath = #arith.fastmath<nnan>} } ins(%x : tensor<2x3xf32>) outs(%r : tensor<2xf32>) dimensions = [1] {my.note}
  %2:2 = linalg.reduce ins(%x, %i : tensor<2x3xf32>, tensor<2x3xi32>) outs(%r, %k : tensor<2xf32>, tensor<2xi32>) dimensions = [1]
    (%a: f32, %b: i32, %c: f32, %d: i32) {
      %e = arith.subf %a, %c : f32
      %f = arith.muli %b, %d : i32
      linalg.yield %e, %f : f32, i32
    }
  %3 = linalg.reduce ins(%x : tensor<2x3xf32>) outs(%wide : tensor<2xf64>) dimensions = [1]
    (%a: f32, %b: f64) {
      %c = arith.extf %a : f32 to f64
      %d = arith.addf %c, %b : f64
      linalg.yield %d : f64
    }
  %4 = linalg.map { arith.subf } ins(%x, %x : tensor<2x3xf32>, tensor<2x3xf32>) outs(%x : tensor<2x3xf32>)
  %5 = linalg.map { arith.sitofp } ins(%i : tensor<2x3xi32>) outs(%x : tensor<2x3xf32>) {my.note}
  return
}
func.func @moves(%x: tensor<2x3xf32>, %t: tensor<3x2xf32>, %b: tensor<2x4x3xf32>, %h: tensor<2x3xbf16>, %d: tensor<?x3xindex>, %n: index, %k: i8) {
  %0 = linalg.transpose ins(%x : tensor<2x3xf32>) outs(%t : tensor<3x2xf32>) permutation = [1, 0] {my.note}
  %1 = linalg.broadcast ins(%x : tensor<2x3xf32>) outs(%b : tensor<2x4x3xf32>) dimensions = [1] {my.note}
  %2 = linalg.softmax {my.note} dimension(1) ins(%x : tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = linalg.copy ins(%h : tensor<2x3xbf16>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %4 = linalg.fill ins(%n : index) outs(%d : tensor<?x3xindex>) -> tensor<?x3xindex>
  %5 = linalg.add {my.note} ins(%x, %x : tensor<2x3xf32>, tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}
func.func @casts(%a: tensor<2x3xi8>, %b: tensor<3x4xi8>, %c: tensor<2x4xi32>, %f: tensor<2x4xf32>, %m: memref<2x2xf32>) {
  %0 = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<2x3xi8>, tensor<3x4xi8>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  %1 = linalg.matmul ins(%a, %b : tensor<2x3xi8>, tensor<3x4xi8>) outs(%f : tensor<2x4xf32>) -> tensor<2x4xf32>
  %2 = linalg.copy {cast = #linalg.type_fn<cast_unsigned>} ins(%f : tensor<2x4xf32>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  linalg.matmul ins(%m, %m : memref<2x2xf32>, memref<2x2xf32>) outs(%m : memref<2x2xf32>)
  return
}
