// One step of gradient descent on |tanh(x up) down - target|^2 / 2, for one device and without
// annotations. The weights are donated, so they must leave as they came in.
!batch = tensor<16384x16384xbf16>
!hidden = tensor<16384x131072xbf16>
!up = tensor<16384x131072xbf16>
!down = tensor<131072x16384xbf16>

func.func @step(%up: !up {jax.buffer_donor = true}, %down: !down {jax.buffer_donor = true},
                %x: !batch, %target: !batch) -> (!up, !down) {
  %h = stablehlo.dot_general %x, %up, contracting_dims = [1] x [0] : (!batch, !up) -> !hidden
  %active = stablehlo.tanh %h : !hidden
  %y = stablehlo.dot_general %active, %down, contracting_dims = [1] x [0] : (!hidden, !down) -> !batch
  %error = stablehlo.subtract %y, %target : !batch

  %grad_down = stablehlo.dot_general %active, %error, contracting_dims = [0] x [0] : (!hidden, !batch) -> !down
  %grad_active = stablehlo.dot_general %error, %down, contracting_dims = [1] x [1] : (!batch, !down) -> !hidden
  %square = stablehlo.multiply %active, %active : !hidden
  %lost = stablehlo.multiply %grad_active, %square : !hidden
  %grad_h = stablehlo.subtract %grad_active, %lost : !hidden
  %grad_up = stablehlo.dot_general %x, %grad_h, contracting_dims = [0] x [0] : (!batch, !hidden) -> !up

  %new_up = stablehlo.subtract %up, %grad_up : !up
  %new_down = stablehlo.subtract %down, %grad_down : !down
  return %new_up, %new_down : !up, !down
}
