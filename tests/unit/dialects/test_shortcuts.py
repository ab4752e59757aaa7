"""Our quick walks and copies against xDSL's own, and the forms that tell like ops apart."""

import re
from itertools import permutations

import pytest
from random_programs import generate

from mesh_dialect import MeshError, print_module, read_module
from mesh_dialect.dialects.forms import form_of
from mesh_dialect.dialects.shortcuts import all_ops, clone, users_of

BRANCHES = """
func.func @f(%c: i1, %x_1_2: i32) -> i32 {
  cf.br ^later
^end(%r: i32):
  %sum = arith.addi %r, %y : i32
  return %sum : i32
^later:
  %y = arith.muli %x_1_2, %x_1_2 : i32
  cf.cond_br %c, ^end(%y : i32), ^later
}
"""
TEXTS = [BRANCHES, *(generate(seed)[0] for seed in range(12))]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_a_clone_is_xdsls_and_shares_no_value(text):
    module = read_module(text)
    assert all_ops(module) == list(module.walk())
    ours, theirs = clone(module), module.clone()
    ours.verify()
    assert print_module(ours, debuginfo=True) == print_module(theirs, debuginfo=True)
    for root in (module, ours):
        ops = set(all_ops(root))
        for op in ops:
            assert users_of(op) == [use.operation for r in op.results for use in r.uses]
            assert ops.issuperset(users_of(op))


def function(*lines):
    body = "\n".join(lines)
    arguments = "%a: tensor<4x6xf32>, %b: tensor<4x6xf32>, %z: tensor<f32>"
    return f"func.func @f({arguments}) {{\n{body}\nreturn\n}}"


def reduction(name, combiner="add", operand="%a"):
    return (
        f"%{name} = stablehlo.reduce({operand} init: %z) applies stablehlo.{combiner} "
        "across dimensions = [1] : (tensor<4x6xf32>, tensor<f32>) -> tensor<4xf32>"
    )


def test_a_form_holds_the_body_but_not_the_operands():
    lines = reduction("p"), reduction("q", operand="%b"), reduction("r", "maximum")
    module = read_module(function(*lines, "%s = stablehlo.abs %a : tensor<4x6xf32>"))
    p, q, r = (op for op in module.walk() if op.name == "stablehlo.reduce")
    r.properties = p.properties
    assert form_of(p) == form_of(q) != form_of(r)
    assert p.regions[0] is not q.regions[0]
    r.regions[0].block.first_op.operands[0] = r.operands[1]
    assert form_of(r) is None


def test_like_ops_print_their_own_operands():
    pairs = "%a, %a", "%a, %b", "%b, %a", "%b, %b"
    lines = [f"%{i} = stablehlo.subtract {pair} : tensor<4x6xf32>" for i, pair in enumerate(pairs)]
    printed = print_module(read_module(function(*lines)))
    assert all(line in printed for line in lines)


def test_a_like_collective_is_checked_against_its_own_module():
    gather = "mesh.all_gather %a on @m mesh_axes = [0] gather_axis = 0"
    body = function(f"%g = {gather} : tensor<4x6xf32> -> tensor<8x6xf32>")
    modules = (f"module {{\nmesh.mesh @m(shape = {size})\n{body}\n}}\n" for size in (2, 3))
    with pytest.raises(MeshError, match=r"expected a result of shape \[12x6\]"):
        read_module("".join(modules))


@pytest.mark.parametrize("names", [*permutations(("x", "x_5", "x_1_2", "x_1_3"))])
def test_no_two_values_print_under_one_name(names):
    text = function(*(f"%{name} = stablehlo.abs %a : tensor<4x6xf32>" for name in names))
    assert len(set(re.findall(r"(%\w+) =", print_module(read_module(text))))) == len(names)
