"""FLOPs of dots and convolutions: two for each multiply-add, as XLA counts a dot's.

A `?` size counts as 1. A convolution's window counts in full, over padding and dilation too.
"""

from collections.abc import Callable
from typing import Any

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineDimExpr

from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured
from mesh_dialect.ir.types import known_product, shape_of

_ADDS = ("arith.addf", "arith.addi", "complex.add")
_MULTIPLIES = ("arith.mulf", "arith.muli", "complex.mul")
_CASTS = ("arith.extf", "arith.extsi", "arith.extui", "arith.truncf", "arith.trunci")


def _uncast(value: SSAValue) -> SSAValue:
    while isinstance(value, OpResult) and value.op.name in _CASTS:
        value = value.op.operands[0]
    return value


def _operands_if(value: SSAValue, names: tuple[str, ...]) -> list[SSAValue]:
    op = _uncast(value).owner
    return list(map(_uncast, op.operands)) if isinstance(op, Operation) and op.name in names else []


def _is_multiply_add(yielded: SSAValue, accumulator: BlockArgument) -> bool:
    """A sum of squares is not: it has one operand, and no matrix unit would run it."""
    terms = _operands_if(yielded, _ADDS)
    return accumulator in terms and any(len(set(_operands_if(t, _MULTIPLIES))) == 2 for t in terms)


def _structured_flops(op: Operation, windowed: bool) -> int:
    """A contraction is a convolution if it reads an input at a sum of loop indices."""
    nest = structured(op)
    if len(nest.inputs) < 2 or "reduction" not in nest.iterators or nest.body.last_op is None:
        return 0
    indices = [
        (index, size)
        for value, indexing in zip((*nest.inputs, *nest.outputs), nest.maps, strict=True)
        for index, size in zip(indexing.results, shape_of(value), strict=False)
    ]
    if windowed != any(isinstance(index, AffineBinaryOpExpr) for index, _ in indices):
        return 0
    loops = {
        i.position: size for i, size in indices if isinstance(i, AffineDimExpr) and size is not None
    }
    accumulators = nest.body.args[len(nest.inputs) :]
    sums = sum(map(_is_multiply_add, nest.body.last_op.operands, accumulators))
    return 2 * sums * known_product(loops.values())


def _dot_general_depth(op: Operation) -> int:
    numbers: Any = op.get_attr_or_prop("dot_dimension_numbers")
    shape = shape_of(op.operands[0])
    return known_product(shape[d] for d in numbers.data.lhs_contracting_dimensions)


def _convolution_depth(op: Operation) -> int:
    numbers: Any = op.get_attr_or_prop("dimension_numbers")
    sizes = enumerate(shape_of(op.operands[1]))
    return known_product(n for d, n in sizes if d != numbers.data.kernel_output_feature_dimension)


def _sizes(operand: int, dimensions: slice) -> Callable[[Operation], int]:
    return lambda op: known_product(shape_of(op.operands[operand])[dimensions])


# The number of products that are summed into one element of the result.
_DOT_DEPTH = {
    "stablehlo.dot": _sizes(0, slice(-1, None)),
    "stablehlo.dot_general": _dot_general_depth,
    "tosa.fully_connected": _sizes(0, slice(-1, None)),
    "tosa.matmul": _sizes(0, slice(-1, None)),
}
_CONVOLUTION_DEPTH = {
    "stablehlo.convolution": _convolution_depth,
    "tosa.conv2d": _sizes(1, slice(1, None)),
    "tosa.conv3d": _sizes(1, slice(1, None)),
    "tosa.depthwise_conv2d": _sizes(1, slice(2)),
    "tosa.transpose_conv2d": _sizes(1, slice(1, None)),
}


def dot_flops(op: Operation) -> int:
    """Of one run of `op` itself; 0 if it is no matrix product or other contraction."""
    if depth := _DOT_DEPTH.get(op.name):
        return 2 * known_product(shape_of(op.results[0])) * depth(op)
    return _structured_flops(op, windowed=False) if op.name in STRUCTURED_OPS else 0


def convolution_flops(op: Operation) -> int:
    """Of one run of `op` itself; 0 if it is no convolution."""
    if depth := _CONVOLUTION_DEPTH.get(op.name):
        return 2 * known_product(shape_of(op.results[0])) * depth(op)
    return _structured_flops(op, windowed=True) if op.name in STRUCTURED_OPS else 0
