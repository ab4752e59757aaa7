// y = scale * sum over 3 microbatches of tanh(x[i] @ w) @ v. The first stage splits the 5 rows of a
// microbatch; the second splits the contraction, and runs one trip behind.
mesh.mesh @a(shape = 2)
mesh.mesh @b(shape = 2) {device_ids = array<i64: 3, 2>}

func.func private @first(%x: tensor<3x3x6xf32>, %w: tensor<6x4xf32>, %i: index) -> tensor<3x4xf32>
    attributes {mesh.task = @a} {
  %rows = tensor.extract_slice %x[%i, 0, 0] [1, 3, 6] [1, 1, 1] : tensor<3x3x6xf32> to tensor<3x6xf32>
  %zero = arith.constant dense<0.0> : tensor<3x4xf32>
  %p = linalg.matmul ins(%rows, %w : tensor<3x6xf32>, tensor<6x4xf32>) outs(%zero : tensor<3x4xf32>) -> tensor<3x4xf32>
  %h = math.tanh %p : tensor<3x4xf32>
  return %h : tensor<3x4xf32>
}

func.func private @start() -> (tensor<5x2xf32>, tensor<5x3xf32>) attributes {mesh.task = @b} {
  %h = arith.constant dense<0.0> : tensor<5x2xf32>
  %sum = arith.constant dense<0.0> : tensor<5x3xf32>
  return %h, %sum : tensor<5x2xf32>, tensor<5x3xf32>
}

func.func private @second(%h: tensor<5x2xf32>, %v: tensor<2x3xf32>, %sum: tensor<5x3xf32>) -> tensor<5x3xf32>
    attributes {mesh.task = @b} {
  %p = linalg.matmul ins(%h, %v : tensor<5x2xf32>, tensor<2x3xf32>) outs(%sum : tensor<5x3xf32>) -> tensor<5x3xf32>
  return %p : tensor<5x3xf32>
}

func.func private @finish(%sum: tensor<5x3xf32>, %scale: f32) -> (tensor<5x3xf32>, f32)
    attributes {mesh.task = @b} {
  %whole = mesh.all_reduce %sum on @b mesh_axes = [0] : tensor<5x3xf32> -> tensor<5x3xf32>
  %scales = tensor.splat %scale : tensor<5x3xf32>
  %y = arith.mulf %whole, %scales : tensor<5x3xf32>
  %c0 = arith.constant 0 : index
  %corner = tensor.extract %y[%c0, %c0] : tensor<5x3xf32>
  return %y, %corner : tensor<5x3xf32>, f32
}

func.func @main(%x: tensor<3x3x6xf32>, %w: tensor<6x4xf32>, %v: tensor<2x3xf32>, %scale: f32)
    -> (tensor<5x3xf32>, tensor<5x3xf32>, f32) attributes {mesh.interface = {
      version = 1, meshes = [@a, @b],
      arguments = ["3x5x6 <@a, [[], [0]]>", "6x4 <@a, [[]]>", "4x3 <@b, [[0]]>", ""],
      results = ["5x3 <@b, [[]]>", "5x3 <@a, [[]]>", ""]}} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %trips = arith.addi %c3, %c1 : index
  %none, %zero = func.call @start() : () -> (tensor<5x2xf32>, tensor<5x3xf32>)
  %last, %total = scf.for %i = %c0 to %trips step %c1 iter_args(%earlier = %none, %sum = %zero)
      -> (tensor<5x2xf32>, tensor<5x3xf32>) {
    %first_runs = arith.cmpi slt, %i, %c3 : index
    %sent = scf.if %first_runs -> tensor<5x2xf32> {
      %h = func.call @first(%x, %w, %i) : (tensor<3x3x6xf32>, tensor<6x4xf32>, index) -> tensor<3x4xf32>
      %t = mesh.transfer %h shape = [5, 4] from <@a, [[0]]> to <@b, [[], [0]]> : tensor<3x4xf32> -> tensor<5x2xf32>
      scf.yield %t : tensor<5x2xf32>
    } else {
      scf.yield %earlier : tensor<5x2xf32>
    }
    %second_runs = arith.cmpi sgt, %i, %c0 : index
    %next = scf.if %second_runs -> tensor<5x3xf32> {
      %s = func.call @second(%earlier, %v, %sum) : (tensor<5x2xf32>, tensor<2x3xf32>, tensor<5x3xf32>) -> tensor<5x3xf32>
      scf.yield %s : tensor<5x3xf32>
    } else {
      scf.yield %sum : tensor<5x3xf32>
    }
    scf.yield %sent, %next : tensor<5x2xf32>, tensor<5x3xf32>
  }
  %y, %corner = func.call @finish(%total, %scale) : (tensor<5x3xf32>, f32) -> (tensor<5x3xf32>, f32)
  %back = mesh.transfer %y shape = [5, 3] from <@b, [[]]> to <@a, [[]]> : tensor<5x3xf32> -> tensor<5x3xf32>
  return %y, %back, %corner : tensor<5x3xf32>, tensor<5x3xf32>, f32
}
