"""The parameters that LLVM 19 and 22 store differently: lists, zero points, bounds, NaN mode.

`operands` are those that hold the parameter, as IR values or as the arrays of a run. Where there
are none, the property is read.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from xdsl.dialects.builtin import DenseResourceAttr
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.elements import bit_width, is_float, is_unsigned, stored_element
from mesh_dialect.dialects.properties import (
    constant_attr,
    constant_of,
    integer,
    ints,
    ints_in,
    keyword_of,
)
from mesh_dialect.ir.types import element_of

if TYPE_CHECKING:
    import numpy as np

Operands: TypeAlias = "Sequence[SSAValue | np.ndarray[Any, Any]]"


def known_list(op: Operation, name: str, operands: Operands) -> tuple[int, ...] | None:
    """None if the first of `operands` is computed, or the file lacks its data."""
    if not operands:
        return ints(op, name)
    if not isinstance(operand := operands[0], SSAValue):
        return tuple(operand.ravel().tolist())
    if not isinstance(attr := constant_attr(operand), DenseResourceAttr):
        return None if attr is None else ints_in(attr) or ()
    array = constant_of(operand)
    return None if array is None else tuple(array.ravel().tolist())


def int_list(op: Operation, name: str, operands: Operands) -> tuple[int, ...]:
    if (values := known_list(op, name, operands)) is None:
        raise ValueError(f"its {name} must be a constant")
    return values


def zero_points(op: Operation, operands: Operands, *names: str) -> list[int]:
    """One for each of `names`, which are fields of LLVM 19's `quantization_info`."""
    if not operands:
        info: Any = op.get_attr_or_prop("quantization_info")
        written = {} if info is None else dict(info.data)
        return [written.get(name, 0) for name in names]
    points = []
    for operand in operands:
        array = constant_of(operand) if isinstance(operand, SSAValue) else operand
        if array is None:
            raise ValueError("its zero point must be a constant")
        points.append(int(array.item()))
    return points


def clamp_bounds(op: Operation) -> list[Any]:
    """The attributes of the lower and the upper bound."""
    old_suffix = "fp" if is_float(element_of(op.operands[0])) else "int"
    suffix = old_suffix if op.get_attr_or_prop("min_val") is None else "val"
    return [op.get_attr_or_prop(f"{end}_{suffix}") for end in ("min", "max")]


def ignores_nan(op: Operation) -> bool:
    return keyword_of(op.get_attr_or_prop("nan_mode")) == "IGNORE"


def rounds_twice(op: Operation) -> bool:
    """Of `rescale` or `apply_scale`. `INEXACT_ROUND` allows rounding once."""
    mode = keyword_of(op.get_attr_or_prop("rounding_mode"))
    return mode == "DOUBLE_ROUND" or bool(integer(op, "double_round", 0))


class Rescaling(NamedTuple):
    per_channel: bool
    rounds_twice: bool
    reads_unsigned: bool
    writes_unsigned: bool
    bounds: tuple[int, int]
    """Of the result."""


def rescaling_of(op: Operation) -> Rescaling:
    """LLVM 22 says by attributes what is unsigned, and LLVM 19 by types."""
    source, result = stored_element(op.operands[0]), stored_element(op.results[0])
    reads_unsigned = bool(integer(op, "input_unsigned", is_unsigned(source)))
    writes_unsigned = bool(integer(op, "output_unsigned", is_unsigned(result)))
    count = 2 ** bit_width(result)
    bounds = (0, count - 1) if writes_unsigned else (-count // 2, count // 2 - 1)
    per_channel = bool(integer(op, "per_channel"))
    return Rescaling(per_channel, rounds_twice(op), reads_unsigned, writes_unsigned, bounds)


def is_bilinear(op: Operation) -> bool:
    return keyword_of(op.get_attr_or_prop("mode")) == "BILINEAR"


def resized(size: int, numerator: int, denominator: int, offset: int, border: int) -> int:
    """The rows of a resized image."""
    return ((size - 1) * numerator - offset + border) // denominator + 1
