// RUN: mesh-opt %s --split-input-file --convert-sdy-to-mesh --verify-diagnostics

sdy.mesh @mesh = <["x"=2]>
func.func @f(%a: tensor<8xf32>) {
  // expected-error @+1 {{sharded by hand (jax.shard_map)}}
  %0 = sdy.manual_computation(%a) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>] manual_axes={"x"} (%tile: tensor<4xf32>) {
    sdy.return %tile : tensor<4xf32>
  } : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

sdy.mesh @mesh = <["x"=2]>
// expected-error @+1 {{unknown axis 'y'; the mesh has 'x'}}
func.func @f(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}]>}) {
  return
}

// -----

sdy.mesh @mesh = <["x"=4]>
func.func @f(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{overlapping axes}}
  %0 = sdy.reshard %a <@mesh, [{"x"}, {"x":(1)2}]> : tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8xf32>) {
  // expected-error @+1 {{the sharding names @mesh, which no sdy.mesh declares}}
  %0 = sdy.reshard %a <@mesh, [{}]> : tensor<8xf32>
  return
}

// -----

// expected-error @+1 {{device_ids repeats device 0}}
sdy.mesh @mesh = <["x"=2], device_ids=[0, 0]>

// -----

// expected-error @+1 {{does not suit a tensor of rank 1}}
func.func @f(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2,2]<=[4]}"}) {
  return
}

// -----

// expected-error @+1 {{it is manual}}
func.func @f(%a: tensor<8xf32> {mhlo.sharding = "{manual}"}) {
  return
}

// -----

sdy.mesh @mesh = <["x"=2]>
sdy.mesh @one = <[], device_ids=[1]>
// expected-warning @+1 {{should lie on device 1 alone is replicated}}
func.func @f(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@one, []>}) {
  return
}
