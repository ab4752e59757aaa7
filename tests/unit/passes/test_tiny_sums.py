"""Sums of floats of 8 bits or fewer, whose parts would overflow, against NumPy's in f64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, collectives_in, staged

from mesh_dialect import PartitionPass, print_module, simulate
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of

ADD = "(%p: T, %q: T) { %s = arith.addf %p, %q : T\n linalg.yield %s : T }"
SUMS = {
    "linalg.reduce": f"""%y = linalg.reduce ins(%x : X) outs(%zeros : Y) dimensions = [1] {ADD}""",
    "linalg.matvec": "%y = linalg.matvec ins(%x, %ones : X, W) outs(%zeros : Y) -> Y",
    "stablehlo.dot": "%y = stablehlo.dot %x, %ones : (X, W) -> Y",
    "stablehlo.reduce": """%zero = stablehlo.constant dense<0.0> : tensor<T>
        %y = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
            : (X, tensor<T>) -> Y""",
    "tosa.reduce_sum": """%kept = tosa.reduce_sum %x {axis = 1 : i32} : (X) -> tensor<2x1xT>
        %y = tensor.collapse_shape %kept [[0, 1]] : tensor<2x1xT> into Y""",
    "tosa.matmul": """%l = tensor.expand_shape %x [[0, 1], [2]] output_shape [1, 2, N]
            : X into tensor<1x2xNxT>
        %r = arith.constant dense<1.0> : tensor<1xNx1xT>
        %kept = tosa.matmul %l, %r : (tensor<1x2xNxT>, tensor<1xNx1xT>) -> tensor<1x2x1xT>
        %y = tensor.collapse_shape %kept [[0, 1, 2]] : tensor<1x2x1xT> into Y""",
    "linalg.conv_1d_ncw_fcw": """%image = tensor.expand_shape %x [[0], [1, 2]] output_shape [2, N, 1]
            : X into tensor<2xNx1xT>
        %taps = arith.constant dense<1.0> : tensor<1xNx1xT>
        %start = arith.constant dense<0.0> : tensor<2x1x1xT>
        %kept = linalg.conv_1d_ncw_fcw ins(%image, %taps : tensor<2xNx1xT>, tensor<1xNx1xT>)
            outs(%start : tensor<2x1x1xT>) -> tensor<2x1x1xT>
        %y = tensor.collapse_shape %kept [[0, 1, 2]] : tensor<2x1x1xT> into Y""",
}


def summing(ops, element, columns, devices, claim="[[]]"):
    text = f"""
mesh.mesh @m(shape = {devices})
func.func @main(%a: X) -> Y {{
  %x = mesh.shard %a to <@m, [[], [0]]> : X
  %zeros = arith.constant dense<0.0> : Y
  %ones = arith.constant dense<1.0> : W
  {ops}
  %0 = mesh.shard %y to <@m, {claim}> : Y
  return %0 : Y
}}"""
    types = {"X": "tensor<2xNxT>", "Y": "tensor<2xT>", "W": "tensor<NxT>"}
    for name, type_ in types.items():
        text = text.replace(name, type_)
    return text.replace("N", str(columns)).replace("T", element)


def argument_type(module):
    return dtype_of(element_of(list(module.ops)[-1].args[0]))


def assert_sums_cancelling_rows(module, columns):
    """The first half of a row is the type's largest number, and the second takes it back."""
    import ml_dtypes

    dtype = argument_type(module)
    rows = np.zeros((2, columns))
    half = (columns - 1) // 2
    rows[:, :half] = float(ml_dtypes.finfo(dtype).max)
    rows[:, half : 2 * half] = -rows[:, :half]
    rows[:, -1] = 1, -2
    (result,) = simulate(module, "main", [rows.astype(dtype)]).results
    assert result.dtype == dtype
    assert result.astype(float).tolist() == rows.sum(1).tolist() == [1, -2]


@pytest.mark.slow
@pytest.mark.parametrize("name", SUMS)
@settings(max_examples=6, derandomize=True, deadline=None)
@given(
    element=st.sampled_from(["f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E3M4", "f6E3M2FN", "f4E2M1FN"]),
    columns=st.integers(24, 40),
    devices=st.integers(2, 4),
    claim=st.sampled_from(["[[]]", "[[0]]", "[[]], partial = sum[0]"]),
)
def test_no_part_overflows(name, element, columns, devices, claim):
    text = summing(SUMS[name], element, columns, devices, claim)
    assert_sums_cancelling_rows(after(text, PartitionPass()), columns)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(SUMS.keys() - {"tosa.matmul"}))
def test_the_sum_is_still_split_and_the_stages_agree(name):
    text = summing(SUMS[name], "f8E4M3FN", 64, 2)
    module = after(text, PartitionPass())
    assert simulate(module, "main").bytes_sent <= 8
    assert collectives_in(module)
    assert_sums_cancelling_rows(module, 64)
    assert print_module(staged(text)).count("xf32>") == print_module(module).count("xf32>")


def test_the_denominator_of_a_softmax_may_exceed_the_type():
    row = "tensor<1x512xf8E4M3FN>"
    text = f"""
mesh.mesh @m(shape = 2)
func.func @main(%a: {row}) -> {row} {{
  %x = mesh.shard %a to <@m, [[], [0]]> : {row}
  %empty = tensor.empty() : {row}
  %y = linalg.softmax dimension(1) ins(%x : {row}) outs(%empty : {row}) -> {row}
  return %y : {row}
}}"""
    (result,) = simulate(after(text, PartitionPass()), "main", [np.zeros((1, 512))]).results
    assert np.all(result.astype(float) == 1 / 512)
