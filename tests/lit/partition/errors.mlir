// RUN: mesh-opt %s --split-input-file --verify-diagnostics --mesh-spmdization

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<6x12xf32>
  // expected-error @below {{two annotations disagree on how this value is produced}}
  %1 = mesh.shard %x to <@m, [[1]]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{`generic` names no operation}}
  %0 = mesh.shard %x to <@m, [[]], partial = generic[0]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{an average of i32 would round}}
  %0 = mesh.shard %n to <@m, [[]], partial = average[0]> : tensor<6xi32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  // expected-error @below {{`bitwise_or` needs integers}}
  %0 = mesh.shard %x to <@m, [[]], partial = bitwise_or[0]> : tensor<6x12xf32>
  return
}

// -----

mesh.mesh @m(shape = 2x3)
func.func @f(%x: tensor<6x12xf32>, %n: tensor<6xi32>) {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<6x12xf32>
  // expected-error @below {{already per-device code}}
  %me = mesh.process_linear_index on @m : index
  return
}

// -----

mesh.mesh @low(shape = ?)
mesh.mesh @high(shape = 2) {device_ids = array<i64: 2, 3>}
func.func @f(%x: tensor<6xf32>) {
  %0 = mesh.shard %x to <@low, [[0]]> : tensor<6xf32>
  // expected-error @below {{between @low (whose devices are not known) and @high (devices 2, 3)}}
  %1 = mesh.shard %0 to <@high, [[0]]> annotate_for_users : tensor<6xf32>
  return
}

// -----

mesh.mesh @m(shape = 2)
func.func @f(%x: tensor<6xf32>) {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<6xf32>
  // expected-error @below {{it calls itself}}
  func.call @f(%0) : (tensor<6xf32>) -> ()
  return
}
