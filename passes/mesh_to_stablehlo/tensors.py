"""The tensor dialect."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import i1
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.definitions import compatible
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.slices import kept_dimensions, mixed, pad_lists, slice_lists
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.mesh_to_stablehlo.builder import Sizes, hlo_element, known, sizes, static
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, lowers

Mixed = list[int | SSAValue]


def _number(value: SSAValue) -> int | SSAValue:
    return (known(value) or [value])[0]


def _numbers(operands: Sequence[SSAValue]) -> Mixed:
    return [_number(operand) for operand in operands]


def _static(entries: Sequence[int | SSAValue]) -> Sizes:
    return static([entry if isinstance(entry, int) else None for entry in entries])


def _result_shape(op: Operation, given: Sequence[SSAValue]) -> Sizes:
    return _static(mixed(shape_of(op.results[0]), _numbers(given)))


@lowers("tensor.empty")
def _empty(b: Converter, op: Operation, *given: SSAValue) -> SSAValue:
    return b.constant(0, hlo_element(op.results[0]), _result_shape(op, given))


@lowers("tensor.splat")
def _splat(b: Converter, op: Operation, value: SSAValue, *given: SSAValue) -> SSAValue:
    return b.broadcast(value, _result_shape(op, given))


@lowers("tensor.generate")
def _generate(b: Converter, op: Operation, *given: SSAValue) -> SSAValue:
    shape = _result_shape(op, given)
    return b.broadcast(b.lower_elementwise(op.regions[0].block, shape), shape)


@lowers("tensor.from_elements")
def _from_elements(b: Converter, op: Operation, *elements: SSAValue) -> SSAValue:
    shape = _result_shape(op, ())
    if len(elements) < 2:
        return b.reshape(elements[0], shape) if elements else _empty(b, op)
    return b.reshape(b.concatenate([b.reshape(element, (1,)) for element in elements], 0), shape)


@lowers("tensor.cast")
def _cast(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    if not compatible(sizes(value), shape_of(op.results[0])):
        raise ValueError(f"a {value.type} is no {op.results[0].type}")
    return value


@lowers("tensor.dim")
def _dim(b: Converter, op: Operation, value: SSAValue, dimension: SSAValue) -> SSAValue:
    number = _number(dimension)
    if not isinstance(number, int) or not 0 <= number < len(sizes(value)):
        raise ValueError("the dimension must be a constant within the rank")
    return b.constant(sizes(value)[number])


@lowers("tensor.rank")
def _rank(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    return b.constant(len(sizes(value)))


@lowers("tensor.extract")
def _extract(b: Converter, op: Operation, value: SSAValue, *indices: SSAValue) -> SSAValue:
    return b.lookup(value, indices)


@lowers("tensor.insert")
def _insert(b: Converter, op: Operation, new: SSAValue, into: SSAValue, *at: SSAValue) -> SSAValue:
    return b.update(into, b.reshape(new, (1,) * len(at)), at)


def _window(op: Operation, operands: Sequence[SSAValue]) -> tuple[Mixed, Sizes, Sizes]:
    offsets, shape, steps = slice_lists(op, _numbers(operands))
    if not all(isinstance(step, int) and step > 0 for step in steps):
        raise ValueError("the strides must be positive constants")
    return offsets, _static(shape), _static(steps)


@lowers("tensor.extract_slice")
def _extract_slice(b: Converter, op: Operation, source: SSAValue, *operands: SSAValue) -> SSAValue:
    offsets, shape, strides = _window(op, operands)
    kept = [shape[d] for d in kept_dimensions(op, op.results[0])]
    return b.reshape(b.slice(source, offsets, shape, strides), kept)


@lowers("tensor.insert_slice")
def _insert_slice(
    b: Converter, op: Operation, piece: SSAValue, into: SSAValue, *operands: SSAValue
) -> SSAValue:
    offsets, shape, strides = _window(op, operands)
    piece = b.reshape(piece, shape)
    if any(step > 1 for step in strides):
        edges, gaps = (0,) * len(shape), tuple(step - 1 for step in strides)
        mask = b.pad(b.constant(True, i1, shape), b.constant(False, i1), edges, edges, gaps)
        spread = b.pad(piece, b.constant(0, element_of(piece)), edges, edges, gaps)
        piece = b.select(mask, spread, b.slice(into, offsets, sizes(spread)))
    return b.update(into, piece, offsets)


@lowers("tensor.concat")
def _concat(b: Converter, op: Operation, *pieces: SSAValue) -> SSAValue:
    return b.concatenate(pieces, integer(op, "dim"))


@lowers("tensor.pad")
def _pad(b: Converter, op: Operation, source: SSAValue, *operands: SSAValue) -> SSAValue:
    lows, highs = pad_lists(op, _numbers(operands))
    parts = zip(lows, sizes(source), highs, shape_of(op.results[0]), strict=True)
    shape = static(
        [
            low + size + high if isinstance(low, int) and isinstance(high, int) else declared
            for low, size, high, declared in parts
        ]
    )
    fill = b.lower_elementwise(op.regions[0].block, shape)
    if sizes(fill) or not all(isinstance(edge, int) for edge in (*lows, *highs)):
        return b.update(b.broadcast(fill, shape), source, lows)
    return b.pad(source, fill, _static(lows), _static(highs))


@lowers("tensor.collapse_shape")
def _collapse_shape(b: Converter, op: Operation, source: SSAValue) -> SSAValue:
    groups: Any = op.get_attr_or_prop("reassociation")
    remaining = iter(sizes(source))
    return b.reshape(source, [math.prod(next(remaining) for _ in group) for group in groups])


@lowers("tensor.expand_shape")
def _expand_shape(b: Converter, op: Operation, source: SSAValue, *given: SSAValue) -> SSAValue:
    return b.reshape(source, _static(mixed(ints(op, "static_output_shape"), _numbers(given))))


@lowers("tensor.reshape")
def _reshape(b: Converter, op: Operation, source: SSAValue, shape: SSAValue) -> SSAValue:
    return b.reshape(source, known(shape) or static(shape_of(op.results[0])))
