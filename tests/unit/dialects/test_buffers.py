"""What MLIR's bufferization prints comes back as the same program."""

import pytest
from judges import GENERIC, mlir_opt

from mesh_dialect import print_module, read_module

TENSORS = """
func.func @f(%x: tensor<?x6xf32>, %n: index, %c: i1, %shape: tensor<1xindex>) -> (tensor<?xf32>, tensor<2x3xf32>, tensor<?x6xf32>, tensor<2xi8>) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %table = arith.constant dense<[[1.5, -0.0, 0x7FC00001], [0xFF800000, 2.0, 3.0]]> : tensor<2x3xf32>
  %blob = arith.constant dense_resource<pair> : tensor<2xi8>
  %corner = tensor.extract_slice %x[1, 2] [2, 3] [1, 1] : tensor<?x6xf32> to tensor<2x3xf32>
  %looped = scf.for %i = %zero to %n step %one iter_args(%t = %table) -> tensor<2x3xf32> {
    %sum = linalg.add ins(%t, %corner : tensor<2x3xf32>, tensor<2x3xf32>) outs(%corner : tensor<2x3xf32>) -> tensor<2x3xf32>
    scf.yield %sum : tensor<2x3xf32>
  }
  %put = tensor.insert_slice %looped into %x[%n, 0] [2, 3] [1, 2] : tensor<2x3xf32> into tensor<?x6xf32>
  %either = arith.select %c, %put, %x : tensor<?x6xf32>
  %flat = tensor.reshape %either(%shape) : (tensor<?x6xf32>, tensor<1xindex>) -> tensor<?xf32>
  return %flat, %looped, %x, %blob : tensor<?xf32>, tensor<2x3xf32>, tensor<?x6xf32>, tensor<2xi8>
}
memref.global @elsewhere : memref<2xf32>
memref.global "private" @scratch : memref<2xf32> = uninitialized
{-# dialect_resources: {builtin: {pair: "0x010000000102"}} #-}
"""
LOOPS = "--one-shot-bufferize=allow-return-allocs-from-loops"
WHOLE = f"{LOOPS} bufferize-function-boundaries"


@pytest.mark.slow
@pytest.mark.parametrize("version", [19, 22])
@pytest.mark.parametrize(
    "flags",
    [
        [LOOPS],
        [WHOLE, "--ownership-based-buffer-deallocation"],
        [WHOLE, "--buffer-deallocation-pipeline"],
    ],
    ids=["inside", "ownership", "freed"],
)
def test_bufferized_files_round_trip(version, flags):
    text = mlir_opt(version, TENSORS, *flags)
    expected = mlir_opt(version, text, GENERIC)
    assert "memref.copy" in text and "memref.global" in text
    for source in (text, expected):
        ours = print_module(read_module(source))
        assert "memref.copy %" in ours
        # Our `to_tensor` has LLVM 22's syntax.
        if version == 19 and "to_tensor" in ours:
            ours = print_module(read_module(ours), generic=True)
        assert mlir_opt(version, ours, GENERIC) == expected
