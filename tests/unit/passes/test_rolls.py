"""A tail joined to a head, and what only looks like it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from partitioning import checked, tensor

SHARDINGS = [
    "[[]]",
    "[[], [0]]",
    "[[], [1, 0]]",
    "[[], [0, 1]]",
    "[[0], [1]]",
    "[[], [*2, 1]]",
    "[[], [1]], partial = sum[0]",
    "[[]], partial = max[0, 1]",
]


def joined(mesh, rows, cut, starts, source="[[], [0]]", target="[[], [0]]", other="%0"):
    whole, tail, head = (tensor((2, size), "i32") for size in (rows, rows - cut, cut))
    return f"""
mesh.mesh @m(shape = {mesh})
func.func @main(%x: {whole}, %y: {whole}) -> {whole} {{
  %0 = mesh.shard %x to <@m, {source}> : {whole}
  %tail = tensor.extract_slice %0[0, {starts[0]}] [2, {rows - cut}] [1, 1] : {whole} to {tail}
  %head = tensor.extract_slice {other}[0, {starts[1]}] [2, {cut}] [1, 1] : {whole} to {head}
  %1 = tensor.concat dim(1) %tail, %head : ({tail}, {head}) -> {whole}
  %2 = mesh.shard %1 to <@m, {target}> annotate_for_users : {whole}
  return %2 : {whole}
}}"""


@pytest.mark.slow
@given(st.data())
def test_any_join_of_two_slices_keeps_its_values(data):
    mesh = data.draw(st.sampled_from(["2x2", "3x2", "4x1", "2x3"]))
    rows = data.draw(st.sampled_from([12, 24]))
    cut = data.draw(st.integers(0, rows))
    starts = data.draw(st.sampled_from([(cut, 0)] * 4 + [(0, 0), (cut, rows - cut)]))
    source, target = (data.draw(st.sampled_from(SHARDINGS)) for _ in range(2))
    other = data.draw(st.sampled_from(["%0"] * 4 + ["%y"]))
    checked(
        joined(mesh, rows, cut, starts, source, target, other), portable=data.draw(st.booleans())
    )


@pytest.mark.parametrize("cut", range(0, 25, 2))
def test_a_roll_sends_only_the_rows_that_change_devices(cut):
    owners = np.arange(24) // 6
    leaving = (np.roll(owners, -cut) != owners).sum() // 4
    assert checked(joined("4", 24, cut, (cut, 0))).bytes_sent == leaving * 2 * 4


def test_a_slice_of_unknown_length_makes_no_roll():
    checked("""
mesh.mesh @m(shape = 2)
func.func @main(%x: tensor<8xi32>) -> tensor<8xi32> {
  %0 = mesh.shard %x to <@m, [[0]]> : tensor<8xi32>
  %a = stablehlo.slice %0 [0:4] : (tensor<8xi32>) -> tensor<4xi32>
  %b = stablehlo.slice %0 [0:4] : (tensor<8xi32>) -> tensor<?xi32>
  %1 = stablehlo.concatenate %a, %b, dim = 0 : (tensor<4xi32>, tensor<?xi32>) -> tensor<8xi32>
  return %1 : tensor<8xi32>
}""")


@pytest.mark.parametrize("order", [(2, 4), (4, 2)])
def test_a_shared_roll_is_judged_anew_on_each_callers_mesh(order):
    whole, tail, head = (tensor((rows, 8), "i32") for rows in (402, 1, 401))
    text = f"""
func.func private @roll(%x: {whole}) -> {whole} {{
  %tail = tensor.extract_slice %x[401, 0] [1, 8] [1, 1] : {whole} to {tail}
  %head = tensor.extract_slice %x[0, 0] [401, 8] [1, 1] : {whole} to {head}
  %r = tensor.concat dim(0) %tail, %head : ({tail}, {head}) -> {whole}
  return %r : {whole}
}}"""
    for count in order:
        text += f"""
mesh.mesh @m{count}(shape = {count})
func.func @on{count}(%x: {whole}) -> {whole} {{
  %0 = mesh.shard %x to <@m{count}, [[0]]> : {whole}
  %1 = func.call @roll(%0) : ({whole}) -> {whole}
  %2 = mesh.shard %1 to <@m{count}, [[0]]> : {whole}
  return %2 : {whole}
}}"""
    assert [checked(text, entry).bytes_sent for entry in ("on2", "on4")] == [32, 64]
