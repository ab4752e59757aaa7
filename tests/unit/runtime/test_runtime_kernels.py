"""Kernels on whole tensors, and whole models, against MLIR's runner or NumPy."""

import numpy as np
import pytest
from mlir_runner import run_on_mlir
from support import DATA, shared

from mesh_dialect import MeshError, register_kernel, simulate
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.kernels import loop_nest
from mesh_dialect.runtime.runnable import Program

PROGRAMS = DATA / "kernels"


def assert_agrees_with_mlir(text, judged_text=None, seeds=(0, 1)):
    module = read_module(text)
    functions = functions_of(module)
    calls = [
        (function, random_inputs(Program(module, name), seed))
        for name, function in functions.items()
        for seed in seeds
    ]
    judged = run_on_mlir(judged_text or text, calls)
    for (function, inputs), expected in zip(calls, judged, strict=True):
        name = function.sym_name.data
        for ours, theirs in zip(simulate(module, name, inputs).results, expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            assert np.isfinite(theirs).all(), name
            bound = {"float32": 1e-5, "float64": 1e-13}.get(ours.dtype.name, 0)
            np.testing.assert_allclose(
                ours.astype(float), theirs.astype(float), bound, bound, err_msg=name
            )


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["linalg", "tensor", "tosa22"])
def test_kernels_agree_with_mlir(dialect):
    assert_agrees_with_mlir((PROGRAMS / f"{dialect}.mlir").read_text())


@pytest.mark.slow
def test_the_older_tosa_means_what_the_newer_does_in_mlir():
    assert_agrees_with_mlir(*((PROGRAMS / f"tosa{n}.mlir").read_text() for n in (19, 22)))


@pytest.mark.slow
def test_reductions_in_chunks_agree_with_mlir(monkeypatch):
    monkeypatch.setattr(loop_nest, "_CHUNK", 7)
    assert_agrees_with_mlir((PROGRAMS / "linalg.mlir").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2_linalg", "gpt2_tosa", "bert_linalg", "bert_tosa"])
def test_torch_exports_agree_with_mlir(model):
    assert_agrees_with_mlir(shared(f"models/torch_{model}.mlir").read_text(), seeds=[0])


def test_softmax_agrees_with_numpy():
    module = read_module("""
        func.func @f(%x: tensor<3x5x2xf32>) -> tensor<3x5x2xf32> {
          %r = linalg.softmax dimension(1) ins(%x : tensor<3x5x2xf32>) outs(%x : tensor<3x5x2xf32>)
              -> tensor<3x5x2xf32>
          return %r : tensor<3x5x2xf32>
        }""")
    x = np.random.default_rng(0).normal(100, 2, (3, 5, 2)).astype(np.float32)
    weights = np.exp(x.astype(np.float64))
    expected = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(simulate(module, "f", [x]).results[0], expected, 1e-5)


def test_unsigned_integers_compare_and_convert_as_unsigned():
    module = read_module("""
        func.func @f(%a: tensor<2xui8>, %b: tensor<2xui8>) -> (tensor<2xui8>, tensor<2xf32>) {
          %m = tosa.maximum %a, %b : (tensor<2xui8>, tensor<2xui8>) -> tensor<2xui8>
          %c = tosa.cast %m : (tensor<2xui8>) -> tensor<2xf32>
          return %m, %c : tensor<2xui8>, tensor<2xf32>
        }""")
    results = simulate(module, "f", [[200, 1], [3, 255]]).results
    assert [result.tolist() for result in results] == [[200, 255], [200.0, 255.0]]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("%r = arith.divsi %x, %x : tensor<3xi32>", "integer division by zero"),
        ("%r = arith.remui %x, %x : tensor<3xi32>", "integer division by zero"),
        ("%r = tensor.extract %x[%i] : tensor<3xi32>", "index -1 is out of range"),
        ("%r = tensor.extract_slice %x[%i] [2] [1] : tensor<3xi32> to tensor<2xi32>", "offset -1"),
        ('cf.assert %no, "sizes must divide"', "failed: sizes must divide"),
        ("%r = tensor.empty(%i) : tensor<?xi32>", "size -1 is negative"),
        ("%r = tensor.cast %d : tensor<?xi32> to tensor<4xi32>", r"shape \[3\], but its type"),
        (
            "%r = arith.trunci %x : tensor<3xi32> to tensor<3xi5>",
            "the element type i5 is not supported",
        ),
        ('"other.op"(%x) : (tensor<3xi32>) -> ()', "other.op: it has no kernel"),
    ],
)
def test_undefined_behaviour_is_an_error_at_the_op(op, message):
    arguments = "%x: tensor<3xi32>, %d: tensor<?xi32>, %i: index, %no: i1"
    text = f"func.func @f({arguments}) {{\n{op}\nreturn }}"
    module = read_module(text, ctx=make_context(allow_unregistered=True))
    with pytest.raises(MeshError, match=message) as raised:
        simulate(module, "f", [[1, 0, 2], [1, 0, 2], -1, False])
    assert raised.value.position.line == 2


def test_an_embedder_registers_a_kernel():
    register_kernel("embedded.running_sum")(lambda op, x: np.cumsum(x))
    text = """
        func.func @f(%x: tensor<3xi8>) -> tensor<3xi8> {
          %r = "embedded.running_sum"(%x) : (tensor<3xi8>) -> tensor<3xi8>
          return %r : tensor<3xi8>
        }"""
    module = read_module(text, ctx=make_context(allow_unregistered=True))
    (result,) = simulate(module, "f", [[1, 2, 3]]).results
    assert (result.tolist(), result.dtype) == ([1, 3, 6], np.int8)
