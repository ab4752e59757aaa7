// What LLVM 22's arith and math have and 19's have not.
func.func @ops(%f: tensor<3xf32>, %i: tensor<3xi32>) {
  %0 = arith.divsi %i, %i exact : tensor<3xi32>
  %1 = arith.shrui %i, %i exact : tensor<3xi32>
  %2 = arith.trunci %i overflow<nsw> : tensor<3xi32> to tensor<3xi8>
  %3 = math.erfc %f : tensor<3xf32>
  %4 = math.isnan %f : tensor<3xf32>
  %5 = math.isinf %f {fastmath = #arith.fastmath<nnan>} : tensor<3xf32>
  %6 = math.isfinite %f : tensor<3xf32>
  %7 = math.isnormal %f : tensor<3xf32>
  %8 = math.clampf %f to [%3, %f] : tensor<3xf32>
  %9:2 = math.sincos %f : tensor<3xf32>
  return
}
