// tensor and scf, as both LLVM 19 and 22 read them.
func.func @tensors(%x: tensor<4x6xf32>, %d: tensor<?x6xf32>, %one: tensor<1x1xf32>, %n: index, %s: f32, %shape: tensor<1xi32>) {
  %0 = tensor.empty(%n) {my.note} : tensor<?x2xui8>
  %1 = tensor.cast %x : tensor<4x6xf32> to tensor<?x6xf32>
  %2 = tensor.dim %d, %n : tensor<?x6xf32>
  %3 = tensor.collapse_shape %d [[0, 1]] : tensor<?x6xf32> into tensor<?xf32>
  %4 = tensor.collapse_shape %one [] : tensor<1x1xf32> into tensor<f32>
  %5 = tensor.expand_shape %4 [] output_shape [1, 1] : tensor<f32> into tensor<1x1xf32>
  %6 = tensor.expand_shape %d [[0, 1], [2]] output_shape [%n, 2, 6] {my.note} : tensor<?x6xf32> into tensor<?x2x6xf32>
  %7 = tensor.extract_slice %x[%n, 1] [1, 3] [1, 2] : tensor<4x6xf32> to tensor<3xf32>
  %8 = tensor.extract_slice %d[0, 0] [%n, 6] [1, 1] : tensor<?x6xf32> to tensor<?x6xf32>
  %9 = tensor.insert_slice %7 into %x[2, %n] [1, 3] [1, 1] : tensor<3xf32> into tensor<4x6xf32>
  %10 = tensor.concat dim(0) %x, %d : (tensor<4x6xf32>, tensor<?x6xf32>) -> tensor<?x6xf32>
  %11 = tensor.pad %x nofold low[1, %n] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %s : f32
  } : tensor<4x6xf32> to tensor<5x9xf32>
  %12 = tensor.extract %4[] : tensor<f32>
  %13 = tensor.insert %s into %x[%n, %2] : tensor<4x6xf32>
  %14 = tensor.from_elements %s, %12 : tensor<2x1xf32>
  %15 = tensor.splat %s[%n] : tensor<?x3xf32>
  %16 = tensor.reshape %d(%shape) : (tensor<?x6xf32>, tensor<1xi32>) -> tensor<?xf32>
  %17 = tensor.bitcast %x : tensor<4x6xf32> to tensor<4x6xui32>
  %18 = tensor.rank %x : tensor<4x6xf32>
  %19 = tensor.generate %n {
  ^bb0(%i: index):
    tensor.yield %i : index
  } : tensor<?xindex>
  return
}
func.func @control(%x: tensor<4xf32>, %c: i1, %n: index, %k: i32) {
  %0 = scf.for %i = %n to %n step %n iter_args(%a = %x) -> tensor<4xf32> {
    scf.yield %a : tensor<4xf32>
  } {my.note}
  scf.for %i = %k to %k step %k : i32 {
  }
  %1 = scf.if %c -> tensor<4xf32> {
    scf.yield %x : tensor<4xf32>
  } else {
    scf.yield %0 : tensor<4xf32>
  } {my.note}
  scf.if %c {
    cf.assert %c, "never"
  }
  %2:2 = scf.while (%a = %x) : (tensor<4xf32>) -> (tensor<4xf32>, index) {
    scf.condition(%c) %a, %n : tensor<4xf32>, index
  } do {
  ^bb0(%a: tensor<4xf32>, %i: index):
    scf.yield %a : tensor<4xf32>
  } attributes {my.note}
  scf.while : () -> () {
    scf.condition(%c)
  } do {
    scf.yield
  }
  %3 = scf.index_switch %n -> i32
  case 2 {
    scf.yield %k : i32
  }
  default {
    scf.yield %k : i32
  }
  cf.cond_br %c, ^left, ^end(%k : i32)
^left:
  %4 = arith.addi %k, %3 : i32
  cf.br ^end(%4 : i32)
^end(%r: i32):
  return
}
