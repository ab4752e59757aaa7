// arith, math and func, as both LLVM 19 and 22 read them.
func.func private @declared(f32 {my.first}, i32) -> (f32 {my.result = 1})
func.func private @"gr\C3\B6\C3\9Fe"() attributes {my.text = "caf\C3\A9 \22quoted\22\0A", my.bytes = "\FF\00"}
func.func @ops(%f: tensor<2x?xf32> {my.name = "f"}, %i: tensor<2x?xi32>, %n: tensor<2x?xindex>, %b: tensor<2x?xi1>, %c: i1, %s: f32, %k: i32) {
  %0 = arith.extsi %i : tensor<2x?xi32> to tensor<2x?xi64>
  %1 = arith.extui %b : tensor<2x?xi1> to tensor<2x?xi8>
  %2 = arith.trunci %i {my.note} : tensor<2x?xi32> to tensor<2x?xi8>
  %3 = arith.sitofp %i : tensor<2x?xi32> to tensor<2x?xbf16>
  %4 = arith.uitofp %i : tensor<2x?xi32> to tensor<2x?xf16>
  %5 = arith.fptosi %f : tensor<2x?xf32> to tensor<2x?xi16>
  %6 = arith.fptoui %f : tensor<2x?xf32> to tensor<2x?xi64>
  %7 = arith.index_cast %n : tensor<2x?xindex> to tensor<2x?xi32>
  %8 = arith.index_castui %i : tensor<2x?xi32> to tensor<2x?xindex>
  %9 = arith.extf %f fastmath<contract> : tensor<2x?xf32> to tensor<2x?xf64>
  %10 = arith.truncf %f to_nearest_even : tensor<2x?xf32> to tensor<2x?xbf16>
  %11 = arith.bitcast %f : tensor<2x?xf32> to tensor<2x?xi32>
  %12 = arith.cmpi ult, %i, %i {my.note} : tensor<2x?xi32>
  %13 = arith.cmpf une, %f, %f fastmath<nnan,ninf> {my.note} : tensor<2x?xf32>
  %14 = arith.cmpf true, %s, %s : f32
  %15 = arith.select %b, %f, %f : tensor<2x?xi1>, tensor<2x?xf32>
  %16 = arith.select %c, %f, %f : tensor<2x?xf32>
  %17 = arith.remf %f, %f : tensor<2x?xf32>
  %18 = arith.negf %f fastmath<fast> : tensor<2x?xf32>
  %19 = arith.addi %i, %i overflow<nsw, nuw> : tensor<2x?xi32>
  %20 = arith.divsi %i, %i : tensor<2x?xi32>
  %21 = arith.remui %n, %n : tensor<2x?xindex>
  %22:2 = arith.addui_extended %i, %i : tensor<2x?xi32>, tensor<2x?xi1>
  %23:2 = arith.mulsi_extended %i, %i : tensor<2x?xi32>
  %24 = arith.shrui %23#1, %22#0 : tensor<2x?xi32>
  %25 = arith.shrui %23#0, %23#1 : tensor<2x?xi32>
  %26 = math.fma %f, %f, %f fastmath<reassoc> : tensor<2x?xf32>
  %27 = math.fpowi %f, %i : tensor<2x?xf32>, tensor<2x?xi32>
  %28 = math.ctlz %i : tensor<2x?xi32>
  %29 = call @declared(%s, %k) {my.note} : (f32, i32) -> f32
  call @"gr\C3\B6\C3\9Fe"() : () -> ()
  cf.assert %c, "it \22holds\22" {my.note}
  return
}
