"""Lists and zero points, which are properties in one LLVM spelling and operands in the other.

`operands` are those that hold the parameter, as IR values or as the arrays of a run. Where there
are none, the property is read.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.properties import constant_attr, constant_of, ints, ints_in

if TYPE_CHECKING:
    import numpy as np

Operands: TypeAlias = "Sequence[SSAValue | np.ndarray[Any, Any]]"


def known_list(op: Operation, name: str, operands: Operands) -> tuple[int, ...] | None:
    """None if the first of `operands` is computed, or its data lies elsewhere."""
    if not operands:
        return ints(op, name)
    if not isinstance(operand := operands[0], SSAValue):
        return tuple(operand.ravel().tolist())
    attr = constant_attr(operand)
    return None if attr is None or attr.name == "dense_resource" else ints_in(attr) or ()


def int_list(op: Operation, name: str, operands: Operands) -> tuple[int, ...]:
    if (values := known_list(op, name, operands)) is None:
        raise ValueError(f"its {name} must be a constant")
    return values


def zero_points(op: Operation, operands: Operands, *names: str) -> list[int]:
    """One for each of `names`, which are fields of LLVM 19's `quantization_info`."""
    if not operands:
        written = dict(getattr(op.get_attr_or_prop("quantization_info"), "data", ()))
        return [written.get(name, 0) for name in names]
    points = []
    for operand in operands:
        array = constant_of(operand) if isinstance(operand, SSAValue) else operand
        if array is None:
            raise ValueError("its zero point must be a constant")
        points.append(int(array.item()))
    return points
