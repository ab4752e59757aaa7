"""tosa's `rescale`, `table` and `resize`, by way of `linalg.generic`."""

from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.descriptions.resampling import taps_of
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import static
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, lowers
from mesh_dialect.rules.local import quantized
from mesh_dialect.rules.local.tensors import TensorBuilder


@lowers("tosa.rescale", "tosa.resize", "tosa.table")
def _as_generic(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    build = TensorBuilder(Block(arg_types=[value.type for value in operands]))
    arguments = build.block.args
    if op.name == "tosa.resize":
        taps = taps_of(op, op.operands[1:], static(shape_of(operands[0]))[1:3])
        result = quantized.resize(build, arguments[0], taps, element_of(op.results[0]))
    else:
        emit = quantized.table if op.name == "tosa.table" else quantized.rescale
        result = emit(build, op, *arguments)
    b.values.update(zip(arguments, operands, strict=True))
    b.lower_ops(build.block.ops)
    return b.values[result]
