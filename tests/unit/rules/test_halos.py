"""Windows on a split image: right values, and just the rows that are lacking, in every dialect."""

from collections import Counter

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from partitioning import checked, tensor

from mesh_dialect.dialects.stablehlo.windows import Slide
from mesh_dialect.resharding.exchange import plan_exchange
from mesh_dialect.rules.rows import Frame, Run, spaced

WIDTH, CHANNELS = 2, 3


def lacking(size, results, parts, shift, stride, span):
    """For each distance, the most rows that a device lacks from that far away, by listing them."""
    tile, share, most = -(-size // parts), -(-results // parts), Counter()
    for device, first in enumerate(range(0, results, share)):
        last = min(first + share, results) - 1
        rows = range(max(first * stride + shift, 0), min(last * stride + shift + span, size))
        most |= Counter(row // tile - device for row in rows if row // tile != device)
    return [most[distance] for distance in sorted(most)]


@given(*(st.integers(*ends) for ends in ((1, 30), (1, 30), (1, 6), (-25, 25), (1, 3), (1, 9))))
@settings(max_examples=300)
def test_a_halo_is_just_what_devices_lack(size, results, parts, shift, stride, span):
    needs, _ = Run.of(size).needs(Frame(0, results, stride, span, shift).needs(parts))
    shifts, best = (plan_exchange(-(-size // parts), needs, only) for only in (True, False))
    assert [each.length for each in shifts.sent] == lacking(
        size, results, parts, shift, stride, span
    )
    assert best.rows <= shifts.rows
    for each in best.sent:
        assert len({message.receiver for message in each.messages}) == len(each.messages)
        assert len({message.holder for message in each.messages}) == len(each.messages)


RUNS = st.builds(
    lambda count, row, source, spacing, step: Run(
        spaced(row, count, spacing), spaced(source, count, step)
    ),
    *(st.integers(0, 12) for _ in range(3)),
    st.integers(1, 4),
    st.sampled_from([-3, -2, -1, 1, 2, 3]),
)


@given(RUNS, RUNS)
@settings(max_examples=300)
def test_two_runs_compose_row_by_row(outer, inner):
    sources = dict(zip(*inner, strict=True))
    expected = {
        row: sources[middle] for row, middle in zip(*outer, strict=True) if middle in sources
    }
    assert dict(zip(*outer.through(inner), strict=True)) == expected


def stablehlo_convolution(s, x, w, y):
    return f"""stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f],
        window = {{stride = [{s.stride}, 1], pad = [[{s.low}, {s.high}], [0, 0]],
            rhs_dilate = [{s.dilation}, 1]}}
        {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : ({x}, {w}) -> {y}"""


def stablehlo_pool(s, x, w, y):
    return f""""stablehlo.reduce_window"(%x, %least) <{{
        window_dimensions = array<i64: 1, {s.size}, 1, 1>,
        window_strides = array<i64: 1, {s.stride}, 1, 1>,
        padding = dense<[[0, 0], [{s.low}, {s.high}], [0, 0], [0, 0]]> : tensor<4x2xi64>}}> ({{
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %m = stablehlo.maximum %a, %b : tensor<f32>
          stablehlo.return %m : tensor<f32>
        }}) : ({x}, tensor<f32>) -> {y}"""


def tosa_window(s):
    return f"pad = array<i64: {s.low}, {s.high}, 0, 0>, stride = array<i64: {s.stride}, 1>"


def tosa_convolution(s, x, w, y):
    return f"""tosa.conv2d %x, %w, %bias {{{tosa_window(s)}, dilation = array<i64: {s.dilation}, 1>}}
        : ({x}, {w}, tensor<1xf32>) -> {y}"""


def tosa_pool(s, x, w, y, op="max_pool2d %x {"):
    return f"tosa.{op}{tosa_window(s)}, kernel = array<i64: {s.size}, 1>}} : ({x}) -> {y}"


def tosa_mean(s, x, w, y):
    return tosa_pool(s, x, w, y, "avg_pool2d %x {acc_type = f32, ")


def linalg_convolution(s, x, w, y, op="conv_2d_nhwc_fhwc", weights="%w"):
    return f"""linalg.{op} {{strides = dense<[{s.stride}, 1]> : tensor<2xi64>,
        dilations = dense<[{s.dilation}, 1]> : tensor<2xi64>}}
        ins(%x, {weights} : {x}, {w}) outs(%start : {y}) -> {y}"""


def linalg_pool(s, x, w, y):
    return linalg_convolution(s, x, tensor([s.size, 1]), y, "pooling_nhwc_max", "%taps")


def bytes_sent(write, rows, slide, devices):
    x, y = (tensor([1, n, WIDTH, CHANNELS]) for n in (rows, slide.count(rows)))
    w = tensor([CHANNELS, slide.size, 1, CHANNELS])
    run = checked(f"""
        mesh.mesh @m(shape = {devices})
        func.func @main(%image: {x}, %weights: {w}) -> {y} {{
          %x = mesh.shard %image to <@m, [[], [0]]> : {x}
          %w = mesh.shard %weights to <@m, [[]]> : {w}
          %least = arith.constant dense<0xFF800000> : tensor<f32>
          %bias = arith.constant dense<0.5> : tensor<1xf32>
          %taps = tensor.empty() : {tensor([slide.size, 1])}
          %start = arith.constant dense<-9.0> : {y}
          %result = {write(slide, x, w, y)}
          %y = mesh.shard %result to <@m, [[], [0]]> : {y}
          return %y : {y}
        }}""")
    return run.bytes_sent


@pytest.mark.slow
@given(
    st.integers(16, 30),
    st.builds(Slide, *map(st.integers, (1, 1, 0, 0, 1, 1), (4, 3, 1, 2, 1, 2))),
    st.integers(2, 4),
)
@example(16, Slide(3, 1, 1, 1, 1, 1), 4)
@example(17, Slide(3, 2, 0, 0, 1, 1), 3)
@settings(max_examples=12)
def test_every_dialect_sends_just_the_halo(rows, slide, devices):
    assume(max(slide.low, slide.high) < slide.size)
    forms = [stablehlo_convolution, tosa_convolution]
    if slide.dilation == 1:
        forms += [stablehlo_pool, tosa_pool, tosa_mean]
    if slide.low == slide.high == 0:
        forms += [linalg_convolution, linalg_pool]
    edges = lacking(rows, slide.count(rows), devices, -slide.low, slide.stride, slide.span)
    sent = {write.__name__: bytes_sent(write, rows, slide, devices) for write in forms}
    assert sent == dict.fromkeys(sent, sum(edges) * WIDTH * CHANNELS * 4)


@pytest.mark.parametrize(("split", "collectives"), [("[[0]]", 0), ("[[], [0]]", 1)])
def test_an_axis_of_unknown_size_splits_the_batch_but_takes_no_halo(split, collectives):
    x, y = tensor([4, 8, WIDTH, CHANNELS]), tensor([4, 8, WIDTH, CHANNELS])
    text = f"""
        mesh.mesh @m(shape = ?)
        func.func @main(%image: {x}) -> {y} {{
          %x = mesh.shard %image to <@m, {split}> : {x}
          %y = {tosa_pool(Slide(3, 1, 1, 1, 1, 1), x, None, y)}
          return %y : {y}
        }}"""
    assert checked(text, mesh_shape=(2,)).collectives == collectives
