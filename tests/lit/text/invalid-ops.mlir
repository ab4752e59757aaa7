// RUN: mesh-opt %s --split-input-file --verify-diagnostics

func.func @cast_changes_shape(%i: tensor<2x3xi32>) {
  // expected-error @+1 {{cannot turn}}
  %0 = arith.sitofp %i : tensor<2x3xi32> to tensor<3x2xf32>
  return
}

// -----
func.func @extension_narrows(%i: tensor<2x3xi32>) {
  // expected-error @+1 {{cannot turn}}
  %0 = arith.extsi %i : tensor<2x3xi32> to tensor<2x3xi8>
  return
}

// -----
func.func @integers_compared_as_floats(%i: tensor<2x3xi32>) {
  // expected-error @+1 {{cannot compare}}
  %0 = arith.cmpf oeq, %i, %i : tensor<2x3xi32>
  return
}

// -----
func.func @condition_of_another_shape(%f: tensor<2x3xf32>, %b: tensor<3xi1>) {
  // expected-error @+1 {{an i1 for each element}}
  %0 = arith.select %b, %f, %f : tensor<3xi1>, tensor<2x3xf32>
  return
}

// -----
func.func @contracted_sizes_differ(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{dimension 0 of operand 1 has size 2, not 3}}
  %0 = linalg.matmul ins(%f, %f : tensor<2x3xf32>, tensor<2x3xf32>) outs(%f : tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @one_input(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{takes 2 inputs and 1 output}}
  %0 = linalg.matmul ins(%f : tensor<2x3xf32>) outs(%f : tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @window_leaves_the_input(%r: tensor<2xf32>) {
  // expected-error @+1 {{it reads index 2 in dimension 0 of operand 0}}
  %0 = linalg.conv_1d ins(%r, %r : tensor<2xf32>, tensor<2xf32>) outs(%r : tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----
func.func @no_permutation(%f: tensor<2x3xf32>, %t: tensor<3x2xf32>) {
  // expected-error @+1 {{[0, 0] does not permute}}
  %0 = linalg.transpose ins(%f : tensor<2x3xf32>) outs(%t : tensor<3x2xf32>) permutation = [0, 0]
  return
}

// -----
func.func @reduced_dimension(%f: tensor<2x3xf32>, %r: tensor<2xf32>) {
  // expected-error @+1 {{dimension 2 is out of range}}
  %0 = linalg.reduce { arith.addf } ins(%f : tensor<2x3xf32>) outs(%r : tensor<2xf32>) dimensions = [2]
  return
}

// -----
func.func @softmax_dimension(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{dimension -1 is out of range}}
  %0 = linalg.softmax dimension(-1) ins(%f : tensor<2x3xf32>) outs(%f : tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @exp_of_integers(%i: tensor<2x3xi32>) {
  // expected-error @+1 {{exp is not defined on (i32)}}
  %0 = linalg.exp ins(%i : tensor<2x3xi32>) outs(%i : tensor<2x3xi32>) -> tensor<2x3xi32>
  return
}

// -----
func.func @body_belies_the_name(%r: tensor<2xf32>) {
  // expected-error @+1 {{its region is not the one}}
  %0 = "linalg.add"(%r, %r, %r) <{operandSegmentSizes = array<i32: 2, 1>}> ({
  ^bb0(%x: f32, %y: f32, %z: f32):
    %w = arith.mulf %x, %y : f32
    linalg.yield %w : f32
  }) : (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----
func.func @yield_of_another_type(%r: tensor<2xf32>, %n: index) {
  // expected-error @+1 {{the yielded values must be (f32), but are (index)}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%r : tensor<2xf32>) {
  ^bb0(%x: f32):
    linalg.yield %n : index
  } -> tensor<2xf32>
  return
}

// -----
func.func @collapse_to_another_size(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{must have shape [6]}}
  %0 = tensor.collapse_shape %f [[0, 1]] : tensor<2x3xf32> into tensor<5xf32>
  return
}

// -----
func.func @slice_out_of_range(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{the slice leaves dimension 1}}
  %0 = tensor.extract_slice %f[0, 1] [2, 2] [1, 2] : tensor<2x3xf32> to tensor<2x2xf32>
  return
}

// -----
func.func @slice_of_another_type(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{a slice of sizes [2, 1] cannot have type}}
  %0 = tensor.extract_slice %f[0, 0] [2, 1] [1, 1] : tensor<2x3xf32> to tensor<1x2xf32>
  return
}

// -----
func.func @too_few_indices(%f: tensor<2x3xf32>, %n: index) {
  // expected-error @+1 {{it needs 2 indices}}
  %0 = tensor.extract %f[%n] : tensor<2x3xf32>
  return
}

// -----
func.func @size_missing() {
  // expected-error @+1 {{one for each ?}}
  %0 = tensor.empty() : tensor<?xf32>
  return
}

// -----
func.func @branch_yields_another_type(%c: i1, %n: index, %s: f32) {
  // expected-error @+1 {{the yielded values must be (f32)}}
  %0 = scf.if %c -> f32 {
    scf.yield %s : f32
  } else {
    scf.yield %n : index
  }
  return
}

// -----
func.func @no_broadcast(%f: tensor<2x3xf32>, %t: tensor<3x2xf32>) {
  // expected-error @+1 {{disagree on dimension 0}}
  %0 = tosa.add %f, %t : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @mixed_elements(%f: tensor<2x3xf32>, %i: tensor<2x3xi32>) {
  // expected-error @+1 {{operand 1 must be a tensor of f32}}
  %0 = tosa.add %f, %i : (tensor<2x3xf32>, tensor<2x3xi32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @neither_spelling(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{it takes 2 operands and {shift}, or 3 operands}}
  %0 = tosa.mul %f, %f : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @axis_out_of_range(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{dimension 2 is out of range}}
  %0 = tosa.reduce_sum %f {axis = 2 : i32} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @reshape_loses_elements(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{6 elements do not make shape [4]}}
  %0 = tosa.reshape %f {new_shape = array<i64: 4>} : (tensor<2x3xf32>) -> tensor<4xf32>
  return
}

// -----
func.func @transposed_shape(%f: tensor<2x3xf32>) {
  // expected-error @+1 {{must have shape [3, 2]}}
  %0 = tosa.transpose %f {perms = array<i32: 1, 0>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----
func.func @unranked(%u: tensor<*xf32>) {
  // expected-error @+1 {{must be a ranked tensor}}
  %0 = tosa.abs %u : (tensor<*xf32>) -> tensor<*xf32>
  return
}

// -----

mesh.mesh @m(shape = 2)
%x = tensor.empty() : tensor<4x6xf32>
%circular = mesh.shard %circular to <@m, [[]]> : tensor<2xi32>
// expected-error @+1 {{its permutation must be a constant}}
%0 = tosa.transpose %x, %circular : (tensor<4x6xf32>, tensor<2xi32>) -> tensor<6x4xf32>
