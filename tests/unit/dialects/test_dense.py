"""Constants against NumPy's bytes, through our text and through MLIR's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from judges import mlir_opt
from xdsl.dialects.builtin import ModuleOp, TensorType, f16, f32, i1, i8

from mesh_dialect.dialects.dense import from_array, scalar_attr, splat, splat_value, to_array
from mesh_dialect.dialects.elements import byte_size, dtype_of
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.properties import constant_of, integer, ints
from mesh_dialect.dialects.reader import read_module

TYPES = [
    "i1",
    "i8",
    "ui8",
    "i16",
    "ui32",
    "i64",
    "ui64",
    "index",
    "f8E4M3FN",
    "f8E5M2",
    "f16",
    "bf16",
    "f32",
    "f64",
    "complex<f32>",
]


def parse(text):
    return read_module(f"module attributes {{my.value = {text}}} {{}}").attributes["my.value"]


def random_array(element, shape, seed):
    dtype, rng = dtype_of(element), np.random.default_rng(seed)
    if element == i1:
        return rng.integers(2, size=shape).astype(bool)
    # Mostly bytes that make zeros, infinities, NaNs and subnormals.
    choices = np.array(
        [0, 0, 0x80, 0x7F, 0xFF, 0xF0, 0x7C, 1, *rng.integers(256, size=6)], np.uint8
    )
    data = rng.choice(choices, int(np.prod(shape)) * dtype.itemsize)
    return data.view(dtype).reshape(shape)


def text_of(attributes):
    return print_module(ModuleOp([], attributes))


@pytest.mark.slow
@given(st.sampled_from(TYPES), st.lists(st.integers(0, 7), max_size=3), st.integers(0, 999))
def test_any_bits_survive_printing_and_reading(name, shape, seed):
    element = parse(name)
    array = random_array(element, shape, seed)
    text = text_of({"my.value": from_array(array, TensorType(element, shape))})
    result = to_array(read_module(text).attributes["my.value"])
    assert (result.shape, result.dtype) == (array.shape, array.dtype)
    assert result.tobytes() == array.tobytes()
    assert byte_size(element) == array.itemsize


@pytest.mark.slow
@pytest.mark.parametrize("version", [19, 22])
def test_mlir_reads_the_same_bits_and_we_read_what_it_prints(version):
    arrays, attributes = {}, {}
    for number, name in enumerate(TYPES):
        for size in (1, 9, 100, 203):
            key, element = f"my.v{number}_{size}", parse(name)
            arrays[key] = random_array(element, [size], seed=size)
            attributes[key] = from_array(arrays[key], TensorType(element, [size]))
    for flags in ((), ("--mlir-print-elementsattrs-with-hex-if-larger=0",)):
        module = read_module(mlir_opt(version, text_of(attributes), *flags))
        for key, array in arrays.items():
            assert to_array(module.attributes[key]).tobytes() == array.tobytes(), key


def test_a_huge_splat_takes_no_memory():
    type_ = TensorType(f32, [10**6, 10**6])
    attr = parse("dense<2.5> : tensor<1000000x1000000xf32>")
    assert attr == splat(2.5, type_) == from_array(to_array(attr), type_)
    assert len(attr.data.data) == 4
    assert to_array(attr)[999_999, 17] == splat_value(attr) == 2.5


def test_splats_and_scalars():
    assert splat_value(parse("dense<[0.0, -0.0]> : tensor<2xf32>")) is None
    assert splat_value(parse("dense<[true, true]> : tensor<2xi1>")) is True
    assert splat(True, TensorType(i1, [2])) == parse("dense<true> : tensor<2xi1>")
    assert scalar_attr(200, i8) == parse("-56 : i8")
    assert scalar_attr(1e9, f16) == parse("0x7C00 : f16")


def test_resources_and_properties():
    module = read_module("""
    %0 = arith.constant {a = array<i16: 1, -2>, b = dense<3> : tensor<2xi64>, c = [4], d = true}
        dense_resource<pair> : tensor<2xi16>
    %1 = arith.constant dense_resource<left_out> : tensor<2xi16>
    {-# dialect_resources: { builtin: { pair: "0x020000000100FEFF" } } #-}""")
    op, elided = module.ops
    assert constant_of(op.results[0]).tolist() == [1, -2]
    assert constant_of(elided.results[0]) is None
    assert [ints(op, name, ()) for name in "abcz"] == [(1, -2), (3, 3), (4,), ()]
    assert integer(op, "d") == 1
