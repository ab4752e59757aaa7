"""Quantized types become the integers that store them, and their scales become constants.

A type lists the scales of all channels, so it could not describe one device's channels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import arith
from xdsl.dialects import math as math_ops
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FunctionType,
    IntegerType,
    MemRefType,
    TensorType,
    i32,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.descriptions.control import is_control_flow
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.dense import from_array, to_array
from mesh_dialect.dialects.elements import (
    bit_width,
    dtype_of,
    float_from_bits,
    float_to_bits,
    integer_range,
    is_unsigned,
)
from mesh_dialect.dialects.quant import Quantization, check_scales_fit, quantization_of
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, tensor_type
from mesh_dialect.passes.expand.builder import Expander, expansion
from mesh_dialect.rules.local.quantized import (
    along,
    binary,
    constant,
    converted,
    same_bits,
    with_width,
)

# StableHLO's ops that only pick elements. They run on the stored integers if those mean the same.
_PICKING = """all_gather all_to_all broadcast broadcast_in_dim clamp collective_broadcast
    collective_permute compare concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_pad
    dynamic_reshape dynamic_slice dynamic_update_slice gather maximum minimum pad
    real_dynamic_slice reshape reverse select slice transpose"""
# Those that do not care what the integers mean.
_PASSING = """bitcast_convert case composite constant custom_call get_dimension_size
    get_tuple_element if optimization_barrier return tuple while"""
_RESHAPING = ("broadcast", "broadcast_in_dim", "dynamic_reshape", "reshape", "transpose")
_CONTRACTIONS = ("stablehlo.convolution", "stablehlo.dot", "stablehlo.dot_general")


class _Quantized(NamedTuple):
    """What an op's types were. None for those that were not quantized."""

    operands: list[Quantization | None]
    results: list[Quantization | None]

    def present(self) -> list[Quantization]:
        return [own for own in self.operands + self.results if own]

    def are_alike(self, keeps_channels: bool) -> bool:
        """Whether an integer means the same wherever the op may put it."""
        if any(own.shape for own in self.present()) and not keeps_channels:
            return False
        return len({own._replace(axis=None) for own in self.present()}) == 1


def _stored(type_: Any) -> Any:
    """A scalar has no sign, since arith could not read it otherwise."""
    if isinstance(type_, FunctionType):
        return FunctionType.from_lists(
            [*map(_stored, type_.inputs)], [*map(_stored, type_.outputs)]
        )
    if not isinstance(type_, TensorType | MemRefType):
        return IntegerType(bit_width(type_)) if quantization_of(type_) else type_
    if (own := quantization_of(type_.element_type)) is None:
        return type_
    if isinstance(type_, MemRefType):
        return MemRefType(own.storage, type_.shape, type_.layout, type_.memory_space)
    check_scales_fit(type_)
    return TensorType(own.storage, type_.shape, type_.encoding)


def _per_element(
    b: Expander, value: SSAValue, own: Quantization, element: Any, compute: Any
) -> Any:
    """`compute(x, scale, zero point)`, the last as an i32, for a scalar or all of a tensor."""

    def uniformly(x: SSAValue) -> SSAValue:
        return compute(x, b.scalar(own.scales[0], own.expressed), b.scalar(own.zero_points[0], i32))

    if len(set(zip(own.scales, own.zero_points, strict=True))) == 1:
        return b.map([value], uniformly, element) if is_tensor(value) else uniformly(value)
    scales = constant(b, own.scales, own.expressed, own.shape)
    zero_points = constant(b, own.zero_points, i32, own.shape)
    rank = len(shape_of(value))
    if own.axis is not None:
        maps = {operand: along(own.axis, rank) for operand in range(1, 3)}
        return b.map([value, scales, zero_points], compute, element, maps)

    def by_block(x: SSAValue) -> SSAValue:
        place: list[Any] = [0] * rank
        for d, size in own.blocks or ():
            index = b.loop_index(d)
            place[d] = index if size == 1 else binary(b, arith.DivUIOp, index, size)
        return compute(x, b.element(scales, place), b.element(zero_points, place))

    return b.map([value], by_block, element)


def _to_float(b: Expander, value: SSAValue, own: Quantization) -> SSAValue:
    kind = arith.UIToFPOp if own.storage.bitwidth == 32 and is_unsigned(own.storage) else None
    return converted(b, kind or arith.SIToFPOp, value, own.expressed)


def _within(bound: int, own: Quantization) -> float:
    """The float that is nearest to `bound` on its way from zero."""
    bits = float_to_bits(float(bound), own.expressed)
    nearest = float_from_bits(bits, own.expressed)
    return nearest if abs(nearest) <= abs(bound) else float_from_bits(bits - 1, own.expressed)


def _quantize(b: Expander, value: SSAValue, own: Quantization, rounds: bool = True) -> SSAValue:
    """StableHLO rounds to even, and MLIR's `qcast` toward zero. Both saturate here."""
    bits = IntegerType(own.storage.bitwidth)

    def compute(x: SSAValue, scale: SSAValue, zero_point: SSAValue) -> SSAValue:
        x = binary(
            b, arith.AddfOp, binary(b, arith.DivfOp, x, scale), _to_float(b, zero_point, own)
        )
        x = binary(b, arith.MaxnumfOp, x, _within(own.bounds[0], own))
        x = binary(b, arith.MinnumfOp, x, _within(own.bounds[1], own))
        if rounds:
            x = b.value(math_ops.RoundEvenOp(x))
        return converted(b, arith.FPToUIOp if is_unsigned(own.storage) else arith.FPToSIOp, x, bits)

    result = _per_element(b, value, own, bits, compute)
    return same_bits(b, result, own.storage) if is_tensor(result) else result


def _widened(b: Expander, value: SSAValue, own: Quantization) -> SSAValue:
    return with_width(b, value, 32, is_unsigned(own.storage))


def _dequantize(b: Expander, value: SSAValue, own: Quantization, exact: bool = True) -> SSAValue:
    """StableHLO subtracts the zero point as an integer, and MLIR's `dcast` as a float."""

    def compute(x: SSAValue, scale: SSAValue, zero_point: SSAValue) -> SSAValue:
        x = _widened(b, x, own)
        if exact and own.storage.bitwidth < 32:
            x = _to_float(b, binary(b, arith.SubiOp, x, zero_point), own)
        else:
            x = binary(b, arith.SubfOp, _to_float(b, x, own), _to_float(b, zero_point, own))
        return binary(b, arith.MulfOp, x, scale)

    bits = same_bits(b, value) if is_tensor(value) else value
    return _per_element(b, bits, own, own.expressed, compute)


def _centered(b: Expander, value: SSAValue, own: Quantization) -> SSAValue:
    def compute(x: SSAValue, _: SSAValue, zero_point: SSAValue) -> SSAValue:
        return binary(b, arith.SubiOp, _widened(b, x, own), zero_point)

    unscaled = own._replace(scales=(1.0,) * len(own.scales))
    return _per_element(b, same_bits(b, value), unscaled, i32, compute)


def _again(
    b: Expander, op: Operation, operands: Sequence[SSAValue], elements: Sequence[Attribute]
) -> Sequence[SSAValue]:
    """`op` on other operands, with results of these `elements`."""
    pairs = zip(op.results, elements, strict=True)
    copy = type(op).create(
        operands=operands,
        result_types=[tensor_type(shape_of(result), element) for result, element in pairs],
        properties=op.properties,
        attributes=op.attributes,
    )
    b.add(copy).verify_()
    return copy.results


def _in_floats(b: Expander, op: Operation, types: _Quantized) -> Sequence[SSAValue]:
    """As StableHLO defines its ops on quantized tensors."""
    operands = zip(op.operands, types.operands, strict=True)
    values = [_dequantize(b, value, own) if own else value for value, own in operands]
    if not op.name.startswith("stablehlo.uniform_"):
        results = zip(op.results, types.results, strict=True)
        elements = [own.expressed if own else element_of(value) for value, own in results]
        values = _again(b, op, values, elements)
    pairs = zip(values, types.results, strict=True)
    return [_quantize(b, value, own) if own else value for value, own in pairs]


def _result_axis(op: Operation, weights: Quantization) -> int | None:
    """The dimension of a contraction's result along which the weights' scales run, if any."""
    if op.name == "stablehlo.convolution":
        numbers: Any = op.properties["dimension_numbers"]
        is_output = weights.axis == numbers.data.kernel_output_feature_dimension
        return numbers.data.output_feature_dimension if is_output else None
    rank = len(shape_of(op.operands[1]))
    batching, summed = (), (0,)
    if op.name == "stablehlo.dot_general":
        numbers = op.properties["dot_dimension_numbers"]
        batching = numbers.data.rhs_batching_dimensions
        summed = numbers.data.rhs_contracting_dimensions
    if weights.axis in batching:
        return batching.index(weights.axis)
    free = [d for d in range(rank) if d not in batching + summed]
    first = len(shape_of(op.results[0])) - len(free)
    return first + free.index(weights.axis) if weights.axis in free else None


def _contraction(b: Expander, op: Operation, types: _Quantized) -> Sequence[SSAValue]:
    """It sums integers where it can, so that the result does not depend on the sum's order."""
    (left, right), (result,) = types
    if not (left and right) or left.shape or right.blocks is not None:
        return _in_floats(b, op, types)
    axis = _result_axis(op, right)
    if (right.shape and axis is None) or left.storage.bitwidth + right.storage.bitwidth > 16:
        return _in_floats(b, op, types)
    operands = list(op.operands)
    if any(left.zero_points + right.zero_points) or left.storage != right.storage:
        operands = [_centered(b, operands[0], left), _centered(b, operands[1], right)]
    (total,) = _again(b, op, operands, [i32])
    scales = tuple(left.scales[0] * scale for scale in right.scales)
    zeros = (0,) * len(scales)
    summed = Quantization(i32, integer_range(i32), left.expressed, scales, zeros, right.shape, axis)
    if result and result._replace(scales=scales) == summed:
        pairs = zip(result.scales, scales, strict=True)
        if all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs):
            return [total]
    value = _dequantize(b, total, summed)
    return [_quantize(b, value, result) if result else value]


def _cast(b: Expander, op: Operation, types: _Quantized) -> SSAValue:
    (value,), (own,) = op.operands, types.present()
    if op.name == "quant.qcast":
        return _quantize(b, value, own, rounds=False)
    if op.name == "quant.dcast":
        return _dequantize(b, value, own, exact=False)
    return same_bits(b, value, element_of(op.results[0])) if is_tensor(value) else value


def _replace(op: Operation, emit: Callable[..., Any], types: _Quantized) -> None:
    def emit_with_attributes(b: Expander, *_: Any) -> Any:
        results = emit(b, op, types)
        if (last := b.block.last_op) is not None and len(op.results) == 1:
            last.attributes.update(op.attributes)  # Shardy states a result's sharding there.
        return results

    expansion(emit_with_attributes)(op)


def _retype_literal(op: Operation) -> None:
    """A constant may spell its integers with another sign than its storage has."""
    type_: Any = op.results[0].type
    for name, literal in op.properties.items():
        if isinstance(literal, DenseResourceAttr):
            op.properties[name] = DenseResourceAttr(literal.resource_handle, type_)
        elif isinstance(literal, DenseIntOrFPElementsAttr) and literal.type != type_:
            array = to_array(literal).view(dtype_of(type_.element_type))
            op.properties[name] = from_array(array, type_)


def _rewrite_stablehlo(op: Operation, types: _Quantized) -> None:
    name = op.name.partition(".")[2]
    if name in _PASSING.split():
        return
    if op.regions:
        # Its body says what it computes, and may only pick elements.
        if not all(result is None or result in types.operands for result in types.results):
            raise ValueError("its results must be quantized like its operands")
    elif name in _PICKING.split() and types.are_alike(name in _RESHAPING):
        op.properties.pop("compare_type", None)
    else:
        parent = op.parent_op()
        if parent and parent.name.startswith("stablehlo.") and not is_control_flow(parent):
            raise ValueError(f"in {parent.name} it would round at each step; dequantize first")
        emit = _contraction if op.name in _CONTRACTIONS else _in_floats
        _replace(op, emit, types)
        return
    op.verify_()


def _rewrite(op: Operation, types: _Quantized) -> None:
    """tosa's ops state their own zero points, and compute on the stored integers as they are."""
    if op.name in ("stablehlo.constant", "tosa.const"):
        _retype_literal(op)
    elif op.name.startswith("quant."):
        _replace(op, _cast, types)
    elif op.name.startswith(("stablehlo.", "chlo.")):
        _rewrite_stablehlo(op, types)


def _retype(op: Operation) -> None:
    arguments = (value for region in op.regions for block in region.blocks for value in block.args)
    for value in (*op.results, *arguments):
        if (type_ := _stored(value.type)) is not value.type:
            Rewriter.replace_value_with_new_type(value, type_)
    if (signature := op.properties.get("function_type")) is not None:
        op.properties["function_type"] = _stored(signature)


def store_as_integers(root: Operation) -> None:
    ops = list(root.walk())
    written = {
        op: _Quantized([*map(quantization_of, op.operands)], [*map(quantization_of, op.results)])
        for op in ops
    }
    op = root
    try:
        for op in ops:
            _retype(op)
        for op, types in written.items():
            if types.present():
                _rewrite(op, types)
    except (ValueError, VerifyException) as error:
        raise MeshError(f"cannot partition or run this {op.name}: {error}", op) from None
