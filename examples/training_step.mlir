// One step of gradient descent on |relu(x up) down - target|^2 / 2. It has no annotations:
// they come from a plan, data_parallel.toml or fully_sharded.toml.
!batch = tensor<1x512x16xf32>
!hidden = tensor<1x512x64xf32>
!up = tensor<1x16x64xf32>
!down = tensor<1x64x16xf32>
!one = tensor<1x1x1xf32>

func.func @step(%weight_up: !up, %weight_down: !down, %x: !batch, %target: !batch) -> (!up, !down) {
  %zero = arith.constant dense<0.0> : !one
  %rate = arith.constant dense<0.01> : !one
  %swap = arith.constant dense<[0, 2, 1]> : tensor<3xi32>

  %h = tosa.matmul %x, %weight_up : (!batch, !up) -> !hidden
  %active = tosa.maximum %h, %zero : (!hidden, !one) -> !hidden
  %y = tosa.matmul %active, %weight_down : (!hidden, !down) -> !batch
  %error = tosa.sub %y, %target : (!batch, !batch) -> !batch

  %active_t = tosa.transpose %active, %swap : (!hidden, tensor<3xi32>) -> tensor<1x64x512xf32>
  %grad_down = tosa.matmul %active_t, %error : (tensor<1x64x512xf32>, !batch) -> !down
  %down_t = tosa.transpose %weight_down, %swap : (!down, tensor<3xi32>) -> !up
  %grad_active = tosa.matmul %error, %down_t : (!batch, !up) -> !hidden
  %positive = tosa.greater %h, %zero : (!hidden, !one) -> tensor<1x512x64xi1>
  %grad_h = tosa.select %positive, %grad_active, %zero : (tensor<1x512x64xi1>, !hidden, !one) -> !hidden
  %x_t = tosa.transpose %x, %swap : (!batch, tensor<3xi32>) -> tensor<1x16x512xf32>
  %grad_up = tosa.matmul %x_t, %grad_h : (tensor<1x16x512xf32>, !hidden) -> !up

  %change_up = tosa.mul %grad_up, %rate {shift = 0 : i8} : (!up, !one) -> !up
  %change_down = tosa.mul %grad_down, %rate {shift = 0 : i8} : (!down, !one) -> !down
  %new_up = tosa.sub %weight_up, %change_up : (!up, !up) -> !up
  %new_down = tosa.sub %weight_down, %change_down : (!down, !down) -> !down
  return %new_up, %new_down : !up, !down
}
