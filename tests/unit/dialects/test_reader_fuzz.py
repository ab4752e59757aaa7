"""Mutated programs are refused with a position, or read to something that prints and reads back."""

import random
import re

import pytest
from judges import INPUTS
from support import ROOT, run_tool

from mesh_dialect import MeshError
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module

SAMPLES = sorted(INPUTS.glob("*.mlir"))
TOKEN = re.compile(r"\s+|[0-9]+|[%@#^]?[A-Za-z_][\w.]*|.", re.DOTALL)
ODD_TOKENS = [
    *[
        "-1",
        "0",
        "1",
        "7",
        "?",
        "*",
        "0x",
        "1e999",
        "9223372036854775808",
        '""',
        '"',
        "\\",
        "[]",
        "()",
        "{}",
        "<>",
        "->",
        "::",
        "\x00",
        "é",
    ],
    *("i0", "i1", "i128", "f80", "index", "none", "unit", "true", "%x#9", "loc(unknown)", "{-#"),
    *("tensor<*xf32>", "tensor<f32>", "tensor<0xi1>", "vector<2xf32>", "memref<2xf32>", "^bb9"),
]


def mutate(text, rng):
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at = rng.randrange(len(tokens))
        while tokens[at].isspace() and at:
            at -= 1
        alike = [token for token in tokens if token[:1].isdigit() == tokens[at][:1].isdigit()]
        alike = [token for token in alike if token[:1].isdigit() or token[:1] == tokens[at][:1]]
        tokens[at] = rng.choice(
            (
                "",
                tokens[at] * 2,
                rng.choice(tokens),
                rng.choice(ODD_TOKENS),
                *rng.choices(alike, k=3),
            )
        )
    return "".join(tokens)


def mutants(sample, count, seed=0):
    text = re.sub(r"\A//.*\n", "", sample.read_text())
    forms = (text, print_module(read_module(text), generic=True))
    rng = random.Random(f"{sample.name} {seed}")
    return [mutate(forms[number % 2], rng) for number in range(count)]


def check(text):
    """Whether the text was read."""
    try:
        module = read_module(text, "fuzz.mlir")
    except MeshError as error:
        assert error.position and error.position.file == "fuzz.mlir"
        assert 1 <= error.position.line <= text.count("\n") + 1
        return False
    for generic in (False, True):
        printed = print_module(module, generic)
        assert print_module(read_module(printed), generic) == printed
    return True


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_reader(sample):
    assert {check(text) for text in mutants(sample, 40)} == {True, False}


@pytest.mark.slow
def test_mesh_opt_with_passes():
    pieces = [text for sample in SAMPLES for text in mutants(sample, 12, seed=1)]
    text = "\n// -----\n".join(pieces).replace("\0", "")
    flags = ("--split-input-file", "--canonicalize", "--cse")
    result = run_tool("mesh-opt", *flags, stdin=text, timeout=120, cwd=ROOT)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr and "internal error" not in result.stderr
    assert len(re.findall(r"^<stdin>:\d+:\d+: error: ", result.stderr, re.M)) > len(pieces) // 3
