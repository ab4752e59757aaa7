"""Patterns that are written for xDSL's classes work on what we read."""

import pytest
from xdsl.dialects import get_all_dialects, tosa

from mesh_dialect import print_module, read_module
from mesh_dialect.dialects.context import _DIALECTS, make_context
from mesh_dialect.dialects.verifier import verify_module


@pytest.mark.parametrize("name", sorted(_DIALECTS.keys() & get_all_dialects().keys()))
def test_a_dialect_that_we_replace_keeps_all_of_xdsls_classes(name):
    ours = make_context().get_dialect(name)
    theirs = get_all_dialects()[name]()
    for kind in ("operations", "attributes"):
        loaded = {each.name: each for each in getattr(ours, kind)}
        for original in getattr(theirs, kind):
            assert issubclass(loaded[original.name], original), original.name


def test_a_pattern_reads_xdsls_fields_and_builds_xdsls_ops():
    module = read_module("""func.func @f(%a: tensor<2xi8>, %b: tensor<2xi8>, %m: tensor<1xi32>, %n: tensor<1xi8>) {
      %0 = tosa.add %a, %b : (tensor<2xi8>, tensor<2xi8>) -> tensor<2xi8>
      %1 = tosa.rescale %0, %m, %n, %n, %n {input_unsigned = false, output_unsigned = false, per_channel = false,
          rounding_mode = DOUBLE_ROUND, scale32 = true}
          : (tensor<2xi8>, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xi8>) -> tensor<2xi8>
      return
    }""")
    add, rescale, _ = module.body.block.first_op.body.ops
    assert (add.input1, add.input2) == add.parent.args[:2]
    assert (rescale.input, rescale.multiplier) == (add.output, add.parent.args[2])
    assert rescale.rounding_mode.data is tosa.RoundingMode.DOUBLE_ROUND
    difference = tosa.SubOp(operands=[add.input2, add.input1], result_types=add.result_types)
    add.parent.insert_op_after(difference, add)
    verify_module(module)
    assert "tosa.sub %b, %a" in print_module(module)
