!narrow = !quant.uniform<i8<-100:90>:f32, 0.37:-3>
!unsigned = !quant.uniform<u8:f32, 0.21:131>
!channels = !quant.uniform<i8:f32:1, {0.5:3, 0.31, 0.7:-20, 1.1:1, 0.43:9, 0.9}>
!blocks = !quant.uniform<i16:f32:{0:1, 1:3}, {{0.01:7, 0.02}, {0.3, 0.07:-1}, {0.011, 0.5}, {0.2:90, 0.003}, {1.5, 0.09}}>

func.func @narrow(%x: tensor<5x6xf32>) -> tensor<5x6xi8> {
  %q = quant.qcast %x : tensor<5x6xf32> to tensor<5x6x!narrow>
  %r = quant.scast %q : tensor<5x6x!narrow> to tensor<5x6xi8>
  return %r : tensor<5x6xi8>
}

func.func @unsigned(%x: tensor<5x6xf32>) -> tensor<5x6xi8> {
  %q = quant.qcast %x : tensor<5x6xf32> to tensor<5x6x!unsigned>
  %r = quant.scast %q : tensor<5x6x!unsigned> to tensor<5x6xi8>
  return %r : tensor<5x6xi8>
}

func.func @channels(%x: tensor<5x6xf32>) -> tensor<5x6xi8> {
  %q = quant.qcast %x : tensor<5x6xf32> to tensor<5x6x!channels>
  %r = quant.scast %q : tensor<5x6x!channels> to tensor<5x6xi8>
  return %r : tensor<5x6xi8>
}

func.func @blocks(%x: tensor<5x6xf32>) -> tensor<5x6xi16> {
  %q = quant.qcast %x : tensor<5x6xf32> to tensor<5x6x!blocks>
  %r = quant.scast %q : tensor<5x6x!blocks> to tensor<5x6xi16>
  return %r : tensor<5x6xi16>
}

func.func @from_unsigned(%x: tensor<5x6xi8>) -> tensor<5x6xf32> {
  %q = quant.scast %x : tensor<5x6xi8> to tensor<5x6x!unsigned>
  %r = quant.dcast %q : tensor<5x6x!unsigned> to tensor<5x6xf32>
  return %r : tensor<5x6xf32>
}

func.func @from_channels(%x: tensor<?x6xi8>) -> tensor<?x6xf32> {
  %q = quant.scast %x : tensor<?x6xi8> to tensor<?x6x!channels>
  %r = quant.dcast %q : tensor<?x6x!channels> to tensor<?x6xf32>
  return %r : tensor<?x6xf32>
}

func.func @from_blocks(%x: tensor<5x6xi16>) -> tensor<5x6xf32> {
  %q = quant.scast %x : tensor<5x6xi16> to tensor<5x6x!blocks>
  %r = quant.dcast %q : tensor<5x6x!blocks> to tensor<5x6xf32>
  return %r : tensor<5x6xf32>
}
