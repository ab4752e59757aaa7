// Devices 0 and 1 square a tensor by rows. Devices 2 to 4 each get all of it, and negate it.
mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 3) {device_ids = array<i64: 2, 3, 4>}

func.func private @square(%x: tensor<3x6xf32>) -> tensor<3x6xf32> attributes {mesh.task = @a} {
  %y = arith.mulf %x, %x : tensor<3x6xf32>
  return %y : tensor<3x6xf32>
}

func.func private @negate(%x: tensor<6x6xf32>) -> tensor<6x6xf32> attributes {mesh.task = @b} {
  %y = arith.negf %x : tensor<6x6xf32>
  return %y : tensor<6x6xf32>
}

func.func @f(%x: tensor<3x6xf32>) -> tensor<6x6xf32> attributes {mesh.interface = {
    version = 1, meshes = [@a, @b], arguments = ["6x6 <@a, [[0]]>"], results = ["6x6 <@b, [[]]>"]}} {
  %rows = func.call @square(%x) : (tensor<3x6xf32>) -> tensor<3x6xf32>
  %whole = mesh.transfer %rows shape = [6, 6] from <@a, [[0]]> to <@b, [[]]> : tensor<3x6xf32> -> tensor<6x6xf32>
  %y = func.call @negate(%whole) : (tensor<6x6xf32>) -> tensor<6x6xf32>
  return %y : tensor<6x6xf32>
}
