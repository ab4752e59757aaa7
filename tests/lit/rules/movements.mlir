// RUN: mesh-opt %s -p test-print-sharding-rules -o /dev/null | filecheck %s --match-full-lines

// CHECK: // @slices
// CHECK-NEXT: // stablehlo.slice: a(eb)c -> ab_; reduced c; in_blocks ac; sizes e=3; partial none; passes any of %0; halo of %0 along a; broadcast along c; repeats %0; static_hook; localize
// CHECK-NEXT: // tosa.slice: a(eb)c -> ab_; reduced c; in_blocks ac; sizes e=3; partial none; passes any of %0; halo of %0 along a; broadcast along c; repeats %0; static_hook; localize
// CHECK-NEXT: // tensor.extract_slice: a(eb)c -> ab_; reduced c; in_blocks ac; sizes e=3; partial none; passes any of %0; halo of %0 along a; broadcast along c; repeats %0; static_hook; localize
func.func @slices(%x: tensor<8x12x6xf32>) {
  %0 = stablehlo.slice %x [1:8, 4:8, 2:3] : (tensor<8x12x6xf32>) -> tensor<7x4x1xf32>
  %1 = tosa.slice %x {start = array<i64: 1, 4, 2>, size = array<i64: 7, 4, 1>} : (tensor<8x12x6xf32>) -> tensor<7x4x1xf32>
  %2 = tensor.extract_slice %x[1, 4, 2] [7, 4, 1] [1, 1, 1] : tensor<8x12x6xf32> to tensor<7x4x1xf32>
  return
}

// CHECK-NEXT: // @slices_at_run_time
// CHECK-NEXT: // stablehlo.dynamic_slice: ab -> _b; reduced a; in_blocks a; partial selection; passes any of %0; repeats %0; static_hook; localize
// CHECK-NEXT: // tensor.extract_slice: ab -> _b; reduced a; in_blocks a; partial selection; passes any of %0; repeats %0; static_hook; localize
func.func @slices_at_run_time(%x: tensor<8x6xf32>, %i: tensor<i32>, %j: index) {
  %0 = stablehlo.dynamic_slice %x, %i, %i, sizes = [3, 6] : (tensor<8x6xf32>, tensor<i32>, tensor<i32>) -> tensor<3x6xf32>
  %1 = tensor.extract_slice %x[%j, 0] [3, 6] [1, 1] : tensor<8x6xf32> to tensor<3x6xf32>
  return
}

// CHECK-NEXT: // @updates
// CHECK-NEXT: // stablehlo.dynamic_update_slice: ab, _b -> ab; in_blocks a; sizes a=8 b=6; passes any of %0 %1; static_hook; localize
// CHECK-NEXT: // tensor.insert_slice: _b, ab -> ab; in_blocks a; sizes a=8 b=6; passes any of %0 %1; static_hook; localize
func.func @updates(%x: tensor<8x6xf32>, %new: tensor<3x6xf32>, %i: tensor<i32>, %j: index) {
  %0 = stablehlo.dynamic_update_slice %x, %new, %i, %i : (tensor<8x6xf32>, tensor<3x6xf32>, tensor<i32>, tensor<i32>) -> tensor<8x6xf32>
  %1 = tensor.insert_slice %new into %x[%j, 0] [3, 6] [1, 1] : tensor<3x6xf32> into tensor<8x6xf32>
  return
}

// CHECK-NEXT: // @pads
// CHECK-NEXT: // stablehlo.pad: ab -> ab; in_blocks a; passes any of %0 %1; halo of %0 along a; static_hook; localize
// CHECK-NEXT: // tosa.const:  -> __
// CHECK-NEXT: // tosa.pad: ab -> ab; in_blocks a; passes any of %0 %2; halo of %0 along a; static_hook; localize
// CHECK-NEXT: // tensor.pad: ab -> ab; in_blocks a; halo of %0 along a; static_hook; localize
func.func @pads(%x: tensor<8x6xf32>, %fill: tensor<f32>, %scalar: f32) {
  %0 = stablehlo.pad %x, %fill, low = [2, 0], high = [1, 0], interior = [0, 0] : (tensor<8x6xf32>, tensor<f32>) -> tensor<11x6xf32>
  %margins = "tosa.const"() <{value = dense<[[2, 1], [0, 0]]> : tensor<2x2xi32>}> : () -> tensor<2x2xi32>
  %1 = tosa.pad %x, %margins, %fill : (tensor<8x6xf32>, tensor<2x2xi32>, tensor<f32>) -> tensor<11x6xf32>
  %2 = tensor.pad %x low[2, 0] high[1, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %scalar : f32
  } : tensor<8x6xf32> to tensor<11x6xf32>
  return
}

// CHECK-NEXT: // @computed_margins_give_no_rule
func.func @computed_margins_give_no_rule(%x: tensor<8xf32>, %margins: tensor<1x2xi32>) {
  %0 = tosa.pad %x, %margins : (tensor<8xf32>, tensor<1x2xi32>) -> tensor<?xf32>
  return
}

// CHECK-NEXT: // @concatenations
// CHECK-NEXT: // stablehlo.concatenate: _b, ab -> ab; in_blocks a; passes any of %0 %1; halo of %1 along a; static_hook; localize
// CHECK-NEXT: // tosa.concat: _b, ab -> ab; in_blocks a; passes any of %0 %1; halo of %1 along a; static_hook; localize
// CHECK-NEXT: // tensor.concat: _b, ab -> ab; in_blocks a; passes any of %0 %1; halo of %1 along a; static_hook; localize
func.func @concatenations(%x: tensor<8x6xf32>, %y: tensor<1x6xf32>) {
  %0 = stablehlo.concatenate %y, %x, dim = 0 : (tensor<1x6xf32>, tensor<8x6xf32>) -> tensor<9x6xf32>
  %1 = tosa.concat %y, %x {axis = 0 : i32} : (tensor<1x6xf32>, tensor<8x6xf32>) -> tensor<9x6xf32>
  %2 = tensor.concat dim(0) %y, %x : (tensor<1x6xf32>, tensor<8x6xf32>) -> tensor<9x6xf32>
  return
}

// CHECK-NEXT: // @reversals
// CHECK-NEXT: // stablehlo.reverse: ab -> ab; in_blocks b; passes any of %0; mirrored halo of %0 along b; repeats %0; static_hook; localize
// CHECK-NEXT: // tosa.reverse: ab -> ab; in_blocks b; passes any of %0; mirrored halo of %0 along b; repeats %0; static_hook; localize
func.func @reversals(%x: tensor<8x6xf32>) {
  %0 = stablehlo.reverse %x, dims = [1] : tensor<8x6xf32>
  %1 = tosa.reverse %x {axis = 1 : i32} : (tensor<8x6xf32>) -> tensor<8x6xf32>
  return
}
