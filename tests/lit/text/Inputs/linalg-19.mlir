// What LLVM 19's linalg has and 22's has not.
func.func @ops(%x: tensor<2x3xf32>, %h: tensor<2x3xf16>, %s: f32, %k: i8) {
  %0 = linalg.elemwise_unary {fun = #linalg.unary_fn<tanh>} ins(%h : tensor<2x3xf16>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %1 = linalg.elemwise_binary {fun = #linalg.binary_fn<max_signed>} ins(%x, %s : tensor<2x3xf32>, f32) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %2 = linalg.fill ins(%k : i8) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
  %3 = linalg.map ins(%x : tensor<2x3xf32>) outs(%x : tensor<2x3xf32>)
    (%a: f32) {
      %b = arith.mulf %a, %s : f32
      linalg.yield %b : f32
    }
  return
}
