"""The arithmetic that a driver does on its loop counters, evaluated before the run."""

import operator
from collections.abc import Callable, Sequence

from xdsl.ir import Attribute, Operation

from mesh_dialect.descriptions.elementwise.description import Signedness
from mesh_dialect.descriptions.registry import scalar_function
from mesh_dialect.dialects.elements import integer_range, is_inexact
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.sharding.tiles import ceil_div

Number = int | float


def _quotient(left: int, right: int) -> int:
    """Rounded towards zero."""
    return left // right if (left < 0) == (right < 0) else ceil_div(left, right)


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "checked_divide": _quotient,
    "checked_remainder": lambda left, right: left - right * _quotient(left, right),
    "floor_divide": operator.floordiv,
    "ceil_divide": ceil_div,
    "maximum": max,
    "minimum": min,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "select": lambda condition, left, right: left if condition else right,
    "cast": int,
}


def _wrapped(number: int, type_: Attribute, signedness: Signedness = None) -> int:
    low, high = integer_range(type_)
    count = high - low + 1
    low = {"signed": -count // 2, "unsigned": 0, None: low}[signedness]
    return (number - low) % count + low


def evaluate(op: Operation, operands: Sequence[Number]) -> Number:
    """Of a constant or integer arithmetic. Raises a ValueError for any other op."""
    if not operands and (constant := constant_number(op.results[0])) is not None:
        return constant
    scalar = scalar_function(op)
    if (
        scalar is None
        or scalar.function.name not in (*_FUNCTIONS, "compare")
        or is_inexact(scalar.source)
        or is_inexact(scalar.result)
    ):
        raise ValueError("a driver does only the arithmetic of counters; move this into a task")
    numbers = [
        _wrapped(int(number), value.type, scalar.signedness)
        for number, value in zip(operands, op.operands, strict=True)
    ]
    if scalar.function.name == "compare":
        return int(getattr(operator, scalar.parameters[0][0].lower())(*numbers))
    if scalar.function.nonzero is not None and not numbers[scalar.function.nonzero]:
        raise ValueError("integer division by zero")
    return _wrapped(_FUNCTIONS[scalar.function.name](*numbers), scalar.result)
