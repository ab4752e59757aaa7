// RUN: mesh-opt %s --split-input-file --verify-diagnostics --mesh-partition

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %v: !f) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %t = stencil.load %u : !f -> !t
  // expected-error @below {{it reads [2,10], but only [-1,9] exists}}
  %r = stencil.apply(%a = %t : !t) -> (!t) {
    %p = stencil.access %a[2] : !t
    stencil.return %p : f32
  }
  stencil.store %r to %v(<[0], [8]>) : !t to !f
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %v: !stencil.field<[0,8]xf32>) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %t = stencil.load %u : !f -> !t
  // expected-error @below {{it writes [-1,9], but only [0,8] exists}}
  stencil.store %t to %v(<[-1], [9]>) : !t to !stencil.field<[0,8]xf32>
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %v: !f) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %t = stencil.load %u : !f -> !t
  // expected-error @below {{its unrolled points compute different things}}
  %r = stencil.apply(%a = %t : !t) -> (!t) {
    %p = stencil.access %a[0] : !t
    stencil.return %p, %p unroll <[2]> : f32, f32
  }
  stencil.store %r to %v(<[0], [8]>) : !t to !f
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %v: !f) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %t = stencil.load %u : !f -> !t
  // expected-error @below {{it has a stencil.reduce}}
  %r = stencil.apply(%a = %t : !t) -> (!t) {
    %p = stencil.access %a[0] : !t
    stencil.reduce %p init %p {
    ^bb0(%l: f32, %h: f32):
      stencil.yield %l : f32
    } : f32
    stencil.return %p : f32
  }
  stencil.store %r to %v(<[0], [8]>) : !t to !f
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %p: !llvm.ptr) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  // expected-error @below {{only a memref can become a field, unlike !llvm.ptr}}
  %v = stencil.external_load %p : !llvm.ptr -> !f
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %y: !stencil.field<?xf32>) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %a = stencil.cast %y : !stencil.field<?xf32> -> !f
  // expected-error @below {{one field is used as memref<10xf32> and as memref<8xf32>}}
  %b = stencil.cast %y : !stencil.field<?xf32> -> !stencil.field<[0,8]xf32>
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %v: !f) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %t = stencil.load %u : !f -> !t
  // expected-error @below {{give the program before distribute-stencil}}
  %s = "dmp.swap"(%t) {strategy = #dmp.grid_slice_2d<#dmp.topo<2x1>, false>, swaps = []} : (!t) -> !t
  return
}

// -----

!f = !stencil.field<[-1,9]xf32>
!t = !stencil.temp<?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: f32) {
  // expected-error @below {{a field or temp of a stencil, but got f32}}
  %u = mesh.shard %x to <@m, []> : f32
  return
}

// -----

!f = !stencil.field<[0,8]x[0,6]xf32>
!t = !stencil.temp<?x?xf32>
mesh.mesh @m(shape = 2)
func.func @f(%x: !f, %v: !f) {
  %u = mesh.shard %x to <@m, [[0]]> : !f
  %t = stencil.load %u : !f -> !t
  // expected-error @below {{its accesses have more dimensions than its range [0,8]}}
  %r = stencil.apply(%a = %t : !t) -> (!t) {
    %p = stencil.access %a[0, 0] : !t
    stencil.return %p : f32
  }
  stencil.store %r to %v(<[0], [8]>) : !t to !f
  return
}
