"""Pools that skip their padding, on split images. POOL_EXAMPLES=500 takes that many of each."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import assert_same_values, run_reference
from partitioning import after, checked, collectives_in, tensor

from mesh_dialect import PartitionPass
from mesh_dialect.dialects.stablehlo.windows import Slide

EXAMPLES = int(os.environ.get("POOL_EXAMPLES", "12"))
slides = st.integers(1, 4).flatmap(
    lambda n: st.builds(Slide, *map(st.integers, (n, 1, 0, 0, 1, 1), (n, 3, n - 1, n - 1, 1, 1)))
)
images = st.tuples(st.integers(7, 20), st.integers(7, 20))
splits = st.sampled_from(["[[], [0], [1]]", "[[], [1, 0]]", "[[], [], [1]]"])


def on_split_image(x, y, split, body, arguments=""):
    return f"""
        mesh.mesh @m(shape = 2x3)
        func.func @main(%image: {x}{arguments}) -> {y} {{
          %x = mesh.shard %image to <@m, {split}> annotate_for_users : {x}
          {body}
          %y = mesh.shard %result to <@m, {split}> : {y}
          return %y : {y}
        }}"""


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(images, slides, slides, splits, st.sampled_from([("f32", "f32"), ("i8", "i32")]))
def test_a_mean_counts_only_real_rows(sizes, down, across, split, elements):
    counts = down.count(sizes[0]), across.count(sizes[1])
    x, y = (tensor([1, *own, 1], elements[0]) for own in (sizes, counts))
    text = on_split_image(
        x,
        y,
        split,
        f"""%result = tosa.avg_pool2d %x {{acc_type = {elements[1]},
            kernel = array<i64: {down.size}, {across.size}>,
            stride = array<i64: {down.stride}, {across.stride}>,
            pad = array<i64: {down.low}, {down.high}, {across.low}, {across.high}>}} : ({x}) -> {y}""",
    )
    checked(text)
    assert set(collectives_in(after(text, PartitionPass()))) <= {"shift", "collective_permute"}


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(images, slides, slides, splits, st.sampled_from(["GE", "GT", "LE"]), st.integers(0, 2**32))
def test_a_pools_gradient_never_selects_padding(sizes, down, across, split, order, seed):
    rng, counts = np.random.default_rng(seed), (down.count(sizes[0]), across.count(sizes[1]))
    values = [-np.inf, -np.inf, np.inf, -1, 0, 1, *[np.nan] * (seed % 2)]
    image = rng.choice(np.float32(values), (1, *sizes))
    if is_distinct := seed % 4 == 0:
        image = -rng.permutation(image.size).astype(np.float32).reshape(image.shape)
    inputs = [image, rng.integers(1, 99, (1, *counts)).astype(np.float32)]
    x, dy = (tensor(array.shape) for array in inputs)
    body = f"""
        %start = stablehlo.constant dense<0.5> : tensor<f32>
        %result = "stablehlo.select_and_scatter"(%x, %dy, %start) <{{
            window_dimensions = array<i64: 1, {down.size}, {across.size}>,
            window_strides = array<i64: 1, {down.stride}, {across.stride}>,
            padding = dense<[[0, 0], {[*down[2:4]]}, {[*across[2:4]]}]> : tensor<3x2xi64>}}> ({{
          ^bb0(%a: tensor<f32>, %b: tensor<f32>):
            %c = stablehlo.compare {order}, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
            stablehlo.return %c : tensor<i1>
          }}, {{
          ^bb0(%a: tensor<f32>, %b: tensor<f32>):
            %c = stablehlo.add %a, %b : tensor<f32>
            stablehlo.return %c : tensor<f32>
          }}) : ({x}, {dy}, tensor<f32>) -> {x}"""
    source = f"%dy = mesh.shard %source to <@m, {split}> annotate_for_users : {dy}"
    text = on_split_image(x, x, split, source + body, f", %source: {dy}")
    run = checked(text, inputs=inputs)
    assert set(collectives_in(after(text, PartitionPass()))) <= {"shift", "collective_permute"}
    whole = f"func.func @main(%x: {x}, %dy: {dy}) -> {x} {{ {body} return %result : {x} }}"
    assert (run.results[0] - 0.5).sum() == inputs[1].sum()
    if is_distinct:  # Among equals or NaNs the choice depends on the order, which is open.
        assert_same_values(run.results, run_reference(whole, inputs))
