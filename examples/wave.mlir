// The wave equation in xDSL's stencil dialect, of second order in time and fourth in space.
// Three fields take turns as the past, the present and the future. Each has two rows of boundary
// on every side, and 2 x 2 devices do not divide its 65 x 51 points.
!field = !stencil.field<[-2,63]x[-2,49]xf64>
!temp = !stencil.temp<?x?xf64>

mesh.mesh @devices(shape = 2x2)

func.func @wave(%u0: !field, %u1: !field, %u2: !field, %speed: !field) {
  %first = arith.constant 0 : index
  %one = arith.constant 1 : index
  %steps = arith.constant 20 : index

  %tiles = mesh.shard %u0 to <@devices, [[0], [1]]> : !field
  %last:3 = scf.for %step = %first to %steps step %one
      iter_args(%past = %tiles, %present = %u1, %future = %u2) -> (!field, !field, !field) {
    %before = stencil.load %past : !field -> !temp
    %now = stencil.load %present : !field -> !temp
    %speeds = stencil.load %speed : !field -> !temp
    %next = stencil.apply(%b = %before : !temp, %u = %now : !temp, %s = %speeds : !temp) -> (!temp) {
      %here = stencil.access %u[0, 0] : !temp
      %n1 = stencil.access %u[-1, 0] : !temp
      %s1 = stencil.access %u[1, 0] : !temp
      %w1 = stencil.access %u[0, -1] : !temp
      %e1 = stencil.access %u[0, 1] : !temp
      %n2 = stencil.access %u[-2, 0] : !temp
      %s2 = stencil.access %u[2, 0] : !temp
      %w2 = stencil.access %u[0, -2] : !temp
      %e2 = stencil.access %u[0, 2] : !temp

      // Twelve times the Laplacian: 16 near - far - 60 here.
      %sixteen = arith.constant 16.0 : f64
      %sixty = arith.constant 60.0 : f64
      %ns1 = arith.addf %n1, %s1 : f64
      %we1 = arith.addf %w1, %e1 : f64
      %near = arith.addf %ns1, %we1 : f64
      %ns2 = arith.addf %n2, %s2 : f64
      %we2 = arith.addf %w2, %e2 : f64
      %far = arith.addf %ns2, %we2 : f64
      %near16 = arith.mulf %near, %sixteen : f64
      %here60 = arith.mulf %here, %sixty : f64
      %around = arith.subf %near16, %far : f64
      %laplacian = arith.subf %around, %here60 : f64

      // 2 u - before + (speed dt / dx)^2 Laplacian, with (dt / dx)^2 / 12 = 0.01.
      %scale = arith.constant 0.01 : f64
      %c = stencil.access %s[0, 0] : !temp
      %c2 = arith.mulf %c, %c : f64
      %factor = arith.mulf %c2, %scale : f64
      %change = arith.mulf %factor, %laplacian : f64
      %old = stencil.access %b[0, 0] : !temp
      %twice = arith.addf %here, %here : f64
      %drift = arith.subf %twice, %old : f64
      %value = arith.addf %drift, %change : f64
      stencil.return %value : f64
    }
    stencil.store %next to %future(<[0, 0], [61, 47]>) : !temp to !field
    scf.yield %present, %future, %past : !field, !field, !field
  }
  return
}
