"""Reading, printing and verifying StableHLO, with jaxlib as the judge."""

import re

import pytest
from jax_programs import PROGRAMS, program
from jax_support import MODELS, ir, jax, jaxlib_form, model_text
from support import DATA

from mesh_dialect import MeshError
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module


def assert_round_trips(text):
    expected = jaxlib_form(text)
    for source in (text, expected):
        module = read_module(source)
        assert jaxlib_form(print_module(module)) == expected
        assert jaxlib_form(print_module(module, generic=True)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_jax_program(name):
    assert_round_trips(program(name)[0])


@pytest.mark.parametrize("name", ["rare_stablehlo", "unrunnable_stablehlo"])
def test_ops_that_jax_does_not_emit(name):
    text = (DATA / f"{name}.mlir").read_text()
    assert_round_trips(text)
    assert_round_trips(jaxlib_form(text, generic=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS[:5], "gpt_scan_fsdp_tp"])
def test_shared_model(name):
    assert_round_trips(model_text(name))


def test_locations_as_jax_prints_them():
    function, *inputs = PROGRAMS["general_reducers"]
    lowered = jax.jit(function).lower(*inputs)
    located = read_module(lowered.as_text(debug_info=True))
    assert jaxlib_form(print_module(located)) == jaxlib_form(lowered.as_text())


def test_library_calls_and_accuracies():
    def solve(x):
        exact = jax.lax.exp(x, accuracy=jax.lax.Tolerance(atol=1e-5, ulps=2))
        return jax.numpy.linalg.cholesky(exact), jax.lax.approx_max_k(x, 2)

    assert_round_trips(jax.jit(solve).lower(jax.numpy.ones((4, 4))).as_text())


def _mutants(text):
    """Each has one number changed: a size, a dimension, a stride or a count."""
    lines = re.sub(r", algorithm = <.*?>", "", text).splitlines()  # We never look into it.
    for row, line in enumerate(lines):
        if not re.search(
            r'= "?(stablehlo|chlo)\.(?!constant|compare|select |add|broadcast_in)', line
        ):
            continue
        for match in re.finditer(r"(?<=[\[ :=,])-?\d+(?=[\], :>])|(?<=-> tensor<)\d+", line):
            changed = f"{line[: match.start()]}{int(match[0]) + 1}{line[match.end() :]}"
            yield "\n".join([*lines[:row], changed, *lines[row + 1 :]]), changed


def _accepts(read, error, text):
    try:
        read(text)
    except error:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("name", ["movement", "windows", "gathers", "dots", "convolutions"])
def test_we_accept_what_jaxlib_accepts(name):
    mutants = list(_mutants(program(name)[0]))
    verdicts = set()
    for text, line in mutants[:: len(mutants) // 40]:
        verdict = _accepts(jaxlib_form, ir.MLIRError, text)
        assert _accepts(read_module, MeshError, text) == verdict, line
        verdicts.add(verdict)
    assert False in verdicts


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("stablehlo.and %x, %x : T", "must hold i1 or integers"),
        ("stablehlo.add %x : T", "has 1 operands, but takes 2"),
        ("stablehlo.transpose %x, dims = [0, 0] : (T) -> T", "repeats a dimension"),
        ("stablehlo.transpose %x, dims = [1, 0] : (T) -> T", "must have shape 3x2"),
        ("stablehlo.transpose %x : (T) -> T", "needs the property 'permutation'"),
        ("stablehlo.transpose %x, axes = [1, 0] : (T) -> T", "expected dims"),
        ('"stablehlo.transpose"(%x) <{permutation = "no"}> : (T) -> T', "wrong kind of value"),
        ("stablehlo.slice %x [0:2, 1:4] : (T) -> T", "1:4 is no range"),
        ("stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (T, T) -> T", "sizes"),
        ("stablehlo.compare XX, %x, %x : (T, T) -> tensor<2x3xi1>", "expected one of EQ"),
        (
            "stablehlo.while(%a = %x) : T cond { stablehlo.return %a : T } do { stablehlo.return }",
            "the condition",
        ),
        ("sdy.sharding_constraint %x <@m, [{}]> : T", "has 1 dimensions"),
    ],
)
def test_a_bad_op_is_refused_at_its_line(op, message):
    text = f"func.func @f(%x: T) {{\n  %0 = {op}\n  return\n}}".replace("T", "tensor<2x3xf32>")
    with pytest.raises(MeshError, match=rf":2:\d+: error: .*{message}"):
        read_module(text)
    assert not _accepts(jaxlib_form, ir.MLIRError, text)
