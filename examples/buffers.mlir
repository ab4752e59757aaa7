// c += a @ b on buffers, with the product tiled by rows as MLIR's tile_using_for leaves it.
mesh.mesh @m(shape = 4)

func.func @accumulate(%a: memref<64x32xf32>, %b: memref<32x16xf32>, %c: memref<64x16xf32>) {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %c64 = arith.constant 64 : index
  %rows = mesh.shard %a to <@m, [[0]]> : memref<64x32xf32>
  scf.for %i = %c0 to %c64 step %c8 {
    %in = memref.subview %rows[%i, 0] [8, 32] [1, 1]
        : memref<64x32xf32> to memref<8x32xf32, strided<[32, 1], offset: ?>>
    %out = memref.subview %c[%i, 0] [8, 16] [1, 1]
        : memref<64x16xf32> to memref<8x16xf32, strided<[16, 1], offset: ?>>
    linalg.matmul ins(%in, %b : memref<8x32xf32, strided<[32, 1], offset: ?>>, memref<32x16xf32>)
        outs(%out : memref<8x16xf32, strided<[16, 1], offset: ?>>)
  }
  return
}
