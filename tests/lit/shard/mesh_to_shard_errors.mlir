// RUN: mesh-opt %s --convert-mesh-to-shard --split-input-file --verify-diagnostics

mesh.mesh @m(shape = 6)
func.func @partial_argument(%x: tensor<6xf32>) {
  // expected-error @below {{cannot write a partial argument; run mesh-partition first}}
  %a = mesh.shard %x to <@m, [[]], partial = sum[0]> : tensor<6xf32>
  return
}

// -----

mesh.mesh @m(shape = 6)
func.func @partial_result(%x: tensor<6xf32>) -> tensor<6xf32> {
  %y = arith.negf %x : tensor<6xf32>
  // expected-error @below {{cannot write a partial result}}
  %a = mesh.shard %y to <@m, [[]], partial = max[0]> annotate_for_users : tensor<6xf32>
  return %a : tensor<6xf32>
}

// -----

mesh.mesh @m(shape = 6)
func.func @unsplit_factor(%x: tensor<12xf32>) {
  // expected-error @below {{contiguous tiles only}}
  %a = mesh.shard %x to <@m, [[*2, 0]]> : tensor<12xf32>
  return
}

// -----

mesh.mesh @m(shape = 6)
func.func @two_ways_to_cut_an_axis(%x: tensor<6xf32>) {
  %a = mesh.shard %x to <@m, [[0:(1)2]]> : tensor<6xf32>
  // expected-error @below {{no one grid has both the part 0:(1)3}}
  %b = mesh.shard %a to <@m, [[0:(1)3]]> annotate_for_users : tensor<6xf32>
  return
}

// -----

mesh.mesh @m(shape = 6)
func.func @computed_padding(%x: tensor<6xf32>, %p: tensor<1x2xi32>) {
  // expected-error @below {{takes a constant list only}}
  %y = tosa.pad %x, %p : (tensor<6xf32>, tensor<1x2xi32>) -> tensor<?xf32>
  return
}
