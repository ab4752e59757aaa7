"""Kernels and verifiers on random dimension numbers and windows, with XLA as the judge."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax_support import assert_same_values, jax, lowered_text, run_reference

from mesh_dialect import simulate
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass, converter, described
from mesh_dialect.runtime.kernels import contractions

lax = jax.lax
few = settings(max_examples=10)


def assert_runs_like_xla(function, *inputs):
    text = lowered_text(function, *inputs)
    ours = simulate(read_module(text), "main", inputs).results
    assert_same_values(ours, run_reference(text, inputs))


def numbered(shape):
    return np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.float32)


@pytest.mark.slow
@few
@given(st.data())
def test_gather_and_scatter(data):
    """The gradient of a gather is a scatter with the same numbers."""
    shape = data.draw(st.permutations([2, 3, 4, 5]))
    roles = data.draw(st.permutations(["batch", "collapsed", "indexed window", "window"]))
    batch, collapsed = roles.index("batch"), roles.index("collapsed")
    mapped = data.draw(st.permutations([collapsed, roles.index("indexed window")]))
    sizes = [
        data.draw(st.integers(1, n)) if "window" in r else 1
        for n, r in zip(shape, roles, strict=True)
    ]
    paired = data.draw(st.integers(0, 1))
    offsets = sorted(data.draw(st.permutations(range(4)))[:2])
    numbers = lax.GatherDimensionNumbers(
        tuple(offsets), (collapsed,), tuple(mapped), (batch,), (paired,)
    )
    index_shape = [3, 3, 2]
    index_shape[paired] = shape[batch]
    indices = np.random.default_rng(1).integers(-1, 5, index_shape).astype(np.int32)

    def both(x, indices):
        def gather(x):
            return lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")

        gathered, transposed = jax.vjp(gather, x)
        return gathered, transposed(gathered)

    assert_runs_like_xla(both, numbered(shape), indices)


@pytest.mark.slow
@few
@given(
    st.lists(
        st.tuples(st.integers(-2, 3), st.integers(-2, 3), st.integers(0, 2)), min_size=2, max_size=2
    )
)
def test_pad(edges):
    assert_runs_like_xla(lambda x: lax.pad(x, -1.0, edges), numbered([4, 5]))


_pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
_edges = st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 2)


@pytest.mark.slow
@few
@given(_pairs, _pairs, _edges, _pairs, _pairs)
def test_windows(window, strides, edges, base_dilation, dilation):
    def slide(x, kernel):
        def pool(x):
            return lax.reduce_window(x, -np.inf, lax.max, window, strides, edges)

        steps = strides, edges, base_dilation, dilation
        pooled, transposed = jax.vjp(pool, x)
        return (
            lax.reduce_window(x, 0.0, lax.add, window, *steps),
            lax.conv_general_dilated(x[None, None], kernel[None, None], *steps),
            transposed(lax.broadcasted_iota(x.dtype, pooled.shape, 1) + 1),
        )

    assert_runs_like_xla(slide, numbered([7, 8]) // 3, numbered(window))


@pytest.mark.slow
@few
@given(st.data(), _pairs, _pairs, _pairs, st.sampled_from([(1, 1), (2, 1), (1, 2)]))
def test_any_convolution_from_its_description(data, strides, base_dilation, dilation, groups):
    """No other dialect has every feature, so StableHLO's own op goes through the shared form."""
    edges = data.draw(st.tuples(*[st.tuples(st.integers(-1, 2), st.integers(-1, 2))] * 2))
    flags = data.draw(st.tuples(st.booleans(), st.booleans()))
    layout = ["".join(data.draw(st.permutations(own))) for own in ("NCHW", "OIHW", "NCHW")]
    lengths = {"N": 2, "C": 4, "H": 9, "W": 10}, {"O": 6, "I": 4 // groups[0], "H": 3, "W": 2}
    inputs = [numbered([n[d] for d in own]) % 7 for n, own in zip(lengths, layout, strict=False)]
    spatial = [d for d in layout[1] if d in "HW"]

    def convolve(x, kernel, edges=edges, base_dilation=base_dilation):
        steps = strides, edges, base_dilation, dilation
        return lax.conv_general_dilated(x, kernel, *steps, tuple(layout), *groups)

    def spelled_out(x, kernel):
        margins = {d: (*e, n - 1) for d, e, n in zip(spatial, edges, base_dilation, strict=True)}
        x = lax.pad(x, 0.0, [margins.get(d, (0, 0, 0)) for d in layout[0]])
        flipped = [layout[1].index(d) for d, flag in zip(spatial, flags, strict=True) if flag]
        return convolve(x, lax.rev(kernel, flipped), "VALID", (1, 1))

    expected = run_reference(lowered_text(spelled_out, *inputs), inputs)
    text = lowered_text(convolve, *inputs)
    assert "reverse = [false, false]" in text
    module = read_module(text.replace("[false, false]", str(list(flags)).lower()))
    with patch.object(contractions, "_LARGEST_COPY", data.draw(st.sampled_from([500, 2**24]))):
        assert_same_values(simulate(module, "main", inputs).results, expected)
    with patch.dict(converter._LOWERINGS, {"stablehlo.convolution": described.lower_described}):
        MeshToStableHLOPass().apply(make_context(), module)
    assert "reverse = [true" not in print_module(module)
    assert_same_values(run_reference(print_module(module), inputs), expected)
