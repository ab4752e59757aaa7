"""A rule and a kernel for an op of your own dialect: python examples/custom_op.py"""

import numpy as np
from xdsl.context import Context
from xdsl.ir import Dialect, Operation
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def

from mesh_dialect import (
    PartitionPass,
    Rule,
    check,
    load_dialects,
    print_module,
    read_module,
    register_kernel,
    register_rule,
)


@irdl_op_definition
class RowEnergyOp(IRDLOperation):
    """The sum of the squares in each row."""

    name = "signal.row_energy"
    matrix = operand_def()
    energies = result_def()


@register_rule("signal.row_energy")
def rule(op: Operation) -> Rule:
    return Rule.parse("rc -> r", reduce={"c": "sum"}, neutral_padding=True)  # Zeros add no energy.


@register_kernel("signal.row_energy")
def kernel(op: Operation, matrix: np.ndarray) -> np.ndarray:
    return np.square(matrix).sum(axis=1)


PROGRAM = """
mesh.mesh @m(shape = 4)
func.func @main(%x: tensor<8x30xf32>) -> tensor<8xf32> {
  %columns = mesh.shard %x to <@m, [[], [0]]> : tensor<8x30xf32>
  %energies = "signal.row_energy"(%columns) : (tensor<8x30xf32>) -> tensor<8xf32>
  %rows = mesh.shard %energies to <@m, [[0]]> annotate_for_users : tensor<8xf32>
  return %rows : tensor<8xf32>
}
"""

ctx = Context()
load_dialects(ctx)
ctx.load_dialect(Dialect("signal", [RowEnergyOp]))
original = read_module(PROGRAM, ctx=ctx)
_, partitioned = PartitionPass().apply_to_clone(ctx, original)
print(print_module(partitioned))
print(f"values agree; {check(original, partitioned, 'main').bytes_sent} bytes sent per device")
