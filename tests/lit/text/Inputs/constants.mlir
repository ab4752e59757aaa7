// Constants that are easy to misread or misprint.
module attributes {
  my.minus_infinity = dense<0xFF800000> : tensor<f32>,
  my.nans = dense<[0x7FC00001, 0xFFC00000, 0x7F800001]> : tensor<3xf32>,
  my.half_nans = dense<[0x7C01, 0xFE00, 0x7C00]> : tensor<3xf16>,
  my.brain = dense<[0x7F81, 1.00390625, 3.3895314e38, 1.0e-40]> : tensor<4xbf16>,
  my.double = dense<[0x7FF0000000000001, 0.1, 4.9e-324, 1.0e22, 123456789012345678.0]> : tensor<5xf64>,
  my.tiny_floats = dense<[0x7F, 0xFF, 448.0]> : tensor<3xf8E4M3FN>,
  my.tiny_nans = [0x7D : f8E5M2, 0xFF : f8E4M3FN, 0x80 : f8E5M2FNUZ],
  my.whole = dense<1234567.0> : tensor<2xf32>,
  my.zeros = dense<[0.0, -0.0]> : tensor<2xf32>,
  my.overflow = dense<[1.0e39, -1.0e39]> : tensor<2xf32>,
  my.half = dense<[6.0e-8, 65504.0, 65520.0, 0.1]> : tensor<4xf16>,
  my.scalars = [0x7F800001 : f32, 0x7C01 : f16, 0xFF81 : bf16, -0.0 : f32, 16777216.0 : f32, 1.0e-45 : f32, 1.0e100],
  my.bits = dense<"0x0501"> : tensor<10xi1>,
  my.one_byte = dense<"0x01"> : tensor<4xi1>,
  my.all_true = dense<"0xFF"> : tensor<20xi1>,
  my.nibbles = dense<"0x0F0708"> : tensor<3xi4>,
  my.three_bytes = dense<"0xFFFFFF010000"> : tensor<2xi24>,
  my.hex_splat = dense<"0x0000803F"> : tensor<2x2xf32>,
  my.unsigned = dense<[255, 0x80]> : tensor<2xui8>,
  my.widest = dense<18446744073709551615> : tensor<2xui64>,
  my.wrapped = dense<[255, -128]> : tensor<2xi8>,
  my.integers = [18446744073709551615 : ui64, 4294967295 : i32, -9223372036854775808, 0xFF : i8, true, 1 : ui1, 5 : index],
  my.complex = dense<[(1.0, 0x7F800000), (-0.0, 2.5)]> : tensor<2xcomplex<f32>>,
  my.empty = dense<> : tensor<0x3xf32>,
  my.huge = dense<1.5> : tensor<100000x100000x100000xf32>,
  my.arrays = [array<f32: 0x7F800000, -0.0, 1234567.0>, array<i1: true, false>, array<i8>, array<i64: -9223372036854775808>],
  my.maps = [affine_map<(i, j)[n] -> (i * 2 + j - n, -i, (i + 1) floordiv 4, j mod 3, j ceildiv 2)>],
  my.resource = dense_resource<weights> : tensor<2xf32>,
  my.flags = dense_resource<flags> : tensor<3xi1>,
  my.elided = dense_resource<__elided__> : tensor<2xf32>
} {}

{-#
  dialect_resources: {
    builtin: {
      weights: "0x040000000000803F0100C07F",
      flags: "0x01000000010001"
    }
  }
#-}
