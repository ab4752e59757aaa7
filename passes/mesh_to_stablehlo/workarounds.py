"""Where XLA would change a value of a valid program."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import IntegerType, Signedness, i64
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import BlockArgument, Operation, Region, SSAValue

from mesh_dialect.dialects.elements import bit_width
from mesh_dialect.dialects.properties import constant_of, data_of, ints
from mesh_dialect.dialects.stablehlo.checks import kind_of
from mesh_dialect.dialects.stablehlo.ops import make_op
from mesh_dialect.ir.types import element_of, tensor_type
from mesh_dialect.passes.mesh_to_stablehlo.builder import Builder, known, sizes

_MOVES = {
    *("all_gather", "all_to_all", "collective_permute", "pad", "select", "concatenate"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "transpose", "reverse"),
}
_CHOICES = {"pad", "select", "concatenate", "dynamic_update_slice"}
"""LLVM would fold the bitcasts around these, and choose between two `bf16`s by way of `f32`."""
_KEEP_SIGNS = {*_MOVES, "reshape", "broadcast_in_dim", "convert"}
_MAX_STEPS = 100
_UI64 = IntegerType(64, Signedness.UNSIGNED)


def _name(op: Operation) -> str:
    return op.name.removeprefix("stablehlo.")


def _start_in_range(b: Builder, op: Operation) -> None:
    source, *starts = op.operands
    for d, (whole, part) in enumerate(zip(sizes(source), sizes(op.results[0]), strict=True)):
        # As i64, since a narrow type may not hold the limit.
        starts[d] = b.convert(starts[d], i64) if element_of(starts[d]) != _UI64 else starts[d]
        if known(starts[d]) != [0]:
            starts[d] = b.apply("clamp", 0, starts[d], whole - part)
    op.operands = [source, *starts]


def _hide_operands(b: Builder, op: Operation) -> None:
    count = len(op.results)
    numbers, shape = data_of(op, "scatter_dimension_numbers"), sizes(op.operands[count])
    if all(size == 1 for d, size in enumerate(shape) if d != numbers.index_vector_dim):
        barrier = make_op("stablehlo.optimization_barrier", op.operands[:count], op.result_types)
        op.operands = [*b.add(barrier), *op.operands[count:]]


def _sum_two_elements(b: Builder, op: Operation) -> None:
    """XLA takes a sum of one element for that element, though a start of +0 would change -0."""
    (value, start), dimensions = op.operands, ints(op, "dimensions")
    kind = kind_of(element := element_of(value))
    if dimensions and kind in "fc" and all(sizes(value)[d] == 1 for d in dimensions):
        zeros = b.constant(complex(-0.0, -0.0) if kind == "c" else -0.0, element, sizes(value))
        both = b.concatenate([value, zeros], dimensions[0])
        op.operands = [
            *b.add(make_op("stablehlo.optimization_barrier", [both], [both.type])),
            start,
        ]


def hidden_zero(b: Builder) -> SSAValue:
    """The top bit of the device's number, which no compiler knows to be 0."""
    number = b.emit("replica_id", (), (), IntegerType(32, Signedness.UNSIGNED))
    return b.apply("shift_right_logical", number, 31)


def _move_as_bits(b: Builder, op: Operation) -> SSAValue:
    element = element_of(op.results[0])
    bits = IntegerType(bit_width(element))
    operands = [b.bitcast(v, bits) if element_of(v) == element else v for v in op.operands]
    moved = make_op(op.name, operands, [tensor_type(sizes(op.results[0]), bits)])
    moved.properties.update(op.properties)
    moved.attributes.update(op.attributes)
    op.erase()
    (result,) = Builder.add(b, moved)
    if element.name == "bf16" and _name(moved) in _CHOICES and sizes(result):
        result = b.apply("or", result, b.convert(hidden_zero(b), bits))
    return b.bitcast(result, element)


def add_safely(b: Builder, op: Operation, platform: str | None) -> Sequence[SSAValue]:
    """Adds `op` in a form that XLA gets right on `platform`, which may not be known."""
    name = _name(op)
    # Before JAX 0.12, XLA merges a dynamic slice of a dynamic slice wrongly if either start is out
    # of range. Our tiles are such slices, and a scatter of one window reads its operand by one.
    if name == "dynamic_slice":
        _start_in_range(b, op)
    elif name == "scatter":
        _hide_operands(b, op)
    elif name == "reduce" and _is_sum(op) and len(op.results) == 1:
        _sum_two_elements(b, op)
    if platform == "cpu" and name in _MOVES and len(op.results) == 1:
        # These would move as wider floats, and lose subnormals and the payloads of NaNs.
        element = element_of(op.results[0])
        if element.name == "bf16" or (kind_of(element) == "f" and bit_width(element) == 8):
            return [_move_as_bits(b, op)]
    return Builder.add(b, op)


def _is_sum(op: Operation) -> bool:
    return [_name(inner) for inner in op.regions[0].block.ops] == ["add", "return"]


def _returned(region: Region, index: int) -> SSAValue:
    return cast(Operation, region.block.last_op).operands[index]


def may_hold_negative_zero(value: SSAValue, functions: Mapping[str, FuncOp]) -> bool:
    """False for what is seen to be a sum that starts from +0, as every dot product does."""
    steps = iter(range(_MAX_STEPS))

    def visit(value: Any, calls: tuple[Operation, ...], loops: frozenset[Any]) -> bool:
        """`calls` led here. By induction, the carried values in `loops` hold no -0."""
        is_argument = isinstance(value, BlockArgument)
        op = value.block.parent_op() if is_argument else value.op
        if op is None or next(steps, None) is None:
            return True
        name = _name(op)
        if name == "while":
            carried = op, value.index
            sources = op.operands[value.index], _returned(op.regions[1], value.index)
            return carried not in loops and any(visit(v, calls, loops | {carried}) for v in sources)
        if is_argument:
            return name != "func.func" or visit(calls[-1].operands[value.index], calls[:-1], loops)
        if isinstance(op, CallOp):
            body = functions[op.callee.string_value()].body
            return visit(_returned(body, value.index), (*calls, op), loops)
        if name in ("dot_general", "convolution"):
            return False
        if name == "constant":
            parts = np.asarray(constant_of(value), complex).ravel().view(float)
            return bool((np.signbit(parts) & (parts == 0)).any())
        if name in ("reduce", "scatter") and _is_sum(op):
            return visit(op.operands[1 if name == "reduce" else 0], calls, loops)
        # What is converted from an integer has no such operand, and is never -0.
        floats = (v for v in op.operands if kind_of(element_of(v)) in "fc")
        answers = (visit(v, calls, loops) for v in floats)
        return all(answers) if name == "add" else name not in _KEEP_SIGNS or any(answers)

    return visit(value, (), frozenset())
