// RUN: mesh-opt %s --mesh-partition | filecheck %s
!field = !stencil.field<[-1,13]x[-1,10]xf32>
!temp = !stencil.temp<?x?xf32>
mesh.mesh @m(shape = 2x3)

// As Devito writes it: timers around a loop that swaps the fields.
// CHECK-LABEL: @kernel(%u0: memref<7x4xf32>, %u1: memref<7x4xf32>, %timers: !llvm.ptr)
// CHECK:       call @timer_start
// CHECK:       scf.for
// CHECK:       mesh.shift {{.*}} shift_axis = 0 offset = 1 rotate : tensor<1x4xf32>
// CHECK:       mesh.shift {{.*}} shift_axis = 1 offset = -1 rotate : tensor<8x1xf32>
// CHECK-NOT:   mesh.shift
// CHECK:       stencil.apply({{.*}} : !stencil.field<[0,8]x[0,5]xf32>) outs ({{.*}} : !stencil.field<[0,7]x[0,4]xf32>)
// CHECK-NEXT:  stencil.access {{.*}}[0, 1]
// CHECK-NEXT:  stencil.access {{.*}}[1, 0]
// CHECK:       math.fpowi
// CHECK:       scf.yield
// CHECK:       call @timer_end
// CHECK:       llvm.store
// CHECK:       materialize_in_destination {{.*}} %u0
// CHECK:       materialize_in_destination {{.*}} %u1
func.func @kernel(%u0: !field, %u1: !field, %timers: !llvm.ptr) {
  %start = func.call @timer_start() : () -> f64
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %tiles = mesh.shard %u0 to <@m, [[0], [1]]> : !field
  %last:2 = scf.for %time = %c0 to %c9 step %c1 iter_args(%old = %tiles, %new = %u1) -> (!field, !field) {
    %now = stencil.load %old : !field -> !temp
    %next = stencil.apply(%u = %now : !temp) -> (!temp) {
      %h = arith.constant 0.5 : f32
      %power = arith.constant -2 : i64
      %weight = math.fpowi %h, %power : f32, i64
      %corner = stencil.access %u[-1, 1] : !temp
      %here = stencil.access %u[0, 0] : !temp
      %slope = arith.subf %corner, %here : f32
      %value = arith.mulf %weight, %slope : f32
      stencil.return %value : f32
    }
    stencil.store %next to %new(<[0, 0], [12, 9]>) : !temp to !field
    scf.yield %new, %old : !field, !field
  }
  %seconds = func.call @timer_end(%start) : (f64) -> f64
  llvm.store %seconds, %timers : f64, !llvm.ptr
  return
}
func.func private @timer_start() -> f64
func.func private @timer_end(f64) -> f64

// CHECK-LABEL: @an_index_counts_in_the_whole_grid
// CHECK-NOT:   mesh.shift
// CHECK:       mesh.process_multi_index
// CHECK:       stencil.index 0
// CHECK-NOT:   mesh.shift
// CHECK:       return
func.func @an_index_counts_in_the_whole_grid(%x: !field) {
  %u = mesh.shard %x to <@m, [[0], [1]]> : !field
  %ramp = stencil.apply() -> (!temp) {
    %i = stencil.index 0 <[0, 0]>
    %whole = arith.index_cast %i : index to i32
    %value = arith.sitofp %whole : i32 to f32
    stencil.return %value : f32
  }
  stencil.store %ramp to %u(<[0, 0], [12, 9]>) : !temp to !field
  return
}

// CHECK-LABEL: @a_function_without_annotations_stays(%u: !stencil.field
// CHECK-NEXT:  stencil.load
func.func @a_function_without_annotations_stays(%u: !field, %v: !field) {
  %t = stencil.load %u : !field -> !temp
  stencil.store %t to %v(<[0, 0], [12, 9]>) : !temp to !field
  return
}
