"""What an elementwise op is decoded into."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from xdsl.ir import Attribute, Operation

from mesh_dialect.descriptions.base import Description
from mesh_dialect.descriptions.elementwise.scalar_functions import FUNCTIONS, ScalarFunction
from mesh_dialect.dialects.elements import (
    bit_width,
    integer_range,
    is_boolean,
    is_complex,
    is_float,
    is_inexact,
)
from mesh_dialect.ir.types import element_of
from mesh_dialect.sharding.reduction import Reduction

Signedness = Literal["signed", "unsigned"] | None


@dataclass(frozen=True)
class Elementwise(Description):
    """`function` of the first `arity` operands and then `parameters`, in the result's type.

    Scalars, missing leading dimensions and dimensions of size 1 broadcast.
    """

    function: ScalarFunction
    arity: int
    source: Attribute
    """The element type of the last of those operands."""
    result: Attribute
    """The element type of the first result."""
    signedness: Signedness = None
    """How the op reads the bits of an integer; None if its type says. Signed, true is -1."""
    parameters: tuple[Any, ...] = ()
    """Plain values. A `FromOperand` among them is read at run time."""

    @property
    def combiner(self) -> Reduction | None:
        """The kind of collective that combines values just as this op does."""
        kind = self.function.combiner
        if kind in (Reduction.MAX, Reduction.MIN):
            differs = self.function.skips_nan or self.signedness == "unsigned"
            return None if differs or is_complex(self.result) else kind
        return kind if self.source == self.result else None

    @property
    def additive(self) -> tuple[tuple[int, ...], ...]:
        """The groups of operands that may be partial sums, which makes the result one."""
        if self.function.divides and not is_inexact(self.result):
            return ()
        return self.function.additive if keeps_sums(self.source, self.result) else ()


def keeps_sums(operand: Attribute, result: Attribute) -> bool:
    """Whether converting partial sums is as good as converting their total."""
    if is_float(operand) and is_float(result):
        return operand == result or bit_width(operand) < bit_width(result)
    return operand == result and not is_boolean(result)


def applying(
    op: Operation,
    name: str,
    *parameters: Any,
    arity: int | None = None,
    signedness: Signedness = None,
) -> Elementwise:
    """`op` as the function called `name`, by default of all its operands."""
    arity = len(op.operands) if arity is None else arity
    elements = element_of(op.operands[arity - 1]), element_of(op.results[0])
    return Elementwise(FUNCTIONS[name], arity, *elements, signedness, parameters)


# StableHLO and tosa read true as 1, and saturate.
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def function_on(element: Attribute, name: str, skips_nan: bool = False) -> ScalarFunction:
    """What StableHLO's or tosa's function `name` amounts to on `element`."""
    if is_boolean(element):
        return FUNCTIONS[_ON_BOOLEANS.get(name, name)]
    return FUNCTIONS[f"{name}_number" if skips_nan and is_float(element) else name]


def combining(kind: Reduction, element: Attribute, skips_nan: bool = False) -> ScalarFunction:
    """The function with which a reduction of `kind` combines two elements."""
    name = next(name for name, function in FUNCTIONS.items() if function.combiner == kind)
    return function_on(element, name, skips_nan)


def neutral_element(combiner: ScalarFunction, element: Attribute) -> int | float:
    least, greatest = (-math.inf, math.inf) if is_inexact(element) else integer_range(element)
    match combiner.combiner:
        case Reduction.MAX | Reduction.MIN if combiner.skips_nan:
            return math.nan
        case Reduction.MAX:
            return least
        case Reduction.MIN:
            return greatest
        case Reduction.BITWISE_AND:
            return -1 if least else greatest
    return int(combiner.combiner == Reduction.PRODUCT)
