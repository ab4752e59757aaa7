"""arith, math and affine. An arith op reads an integer's bits with its own signedness."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import IntegerType, Signedness, f32, i1, i8
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from mesh_dialect.dialects.dense import to_array
from mesh_dialect.dialects.elements import bit_width
from mesh_dialect.dialects.properties import constant_attr, integer
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.mesh_to_stablehlo.builder import Builder, hlo_element, sizes
from mesh_dialect.passes.mesh_to_stablehlo.converter import Converter, lowers

Function = str | Callable[..., SSAValue]
"""The name of a StableHLO op, or a function of a builder and operands."""


def call(b: Builder, function: Function, *operands: SSAValue) -> SSAValue:
    return b.apply(function, *operands) if isinstance(function, str) else function(b, *operands)


def as_signed(b: Builder, value: SSAValue) -> SSAValue:
    """True is -1."""
    width = bit_width(element_of(value))
    if width == 1:
        return b.apply("negate", b.convert(value, i8))
    return b.convert(value, IntegerType(width))


def as_unsigned(b: Builder, value: SSAValue) -> SSAValue:
    width = bit_width(element_of(value))
    return b.convert(value, IntegerType(8 if width == 1 else width, Signedness.UNSIGNED))


def wrapped(b: Builder, value: SSAValue, element: Attribute) -> SSAValue:
    """As `convert`, except that i1 takes the lowest bit of an integer."""
    source = element_of(value)
    if element == i1 and source != i1 and isinstance(source, IntegerType):
        value = b.apply("and", value, 1)
    return b.convert(value, element)


def _rounded_quotient(b: Builder, x: SSAValue, y: SSAValue, upwards: bool) -> SSAValue:
    quotient, rest = b.apply("divide", x, y), b.apply("remainder", x, y)
    positive = b.compare("EQ" if upwards else "NE", b.compare("LT", x, 0), b.compare("LT", y, 0))
    moves = b.apply("and", b.compare("NE", rest, 0), positive)
    return b.select(moves, b.apply("add" if upwards else "subtract", quotient, 1), quotient)


def _floor_divide(b: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
    return _rounded_quotient(b, x, y, upwards=False)


def _ceil_divide(b: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
    return _rounded_quotient(b, x, y, upwards=True)


def ignoring_nan(name: str) -> Callable[..., SSAValue]:
    def extreme(b: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
        return b.select(b.is_nan(x), y, b.select(b.is_nan(y), x, b.apply(name, x, y)))

    return extreme


def _copy_sign(b: Builder, x: SSAValue, y: SSAValue) -> SSAValue:
    negative = b.compare("LT", b.bitcast(y, IntegerType(bit_width(element_of(y)))), 0)
    size = b.apply("abs", x)
    return b.select(negative, b.apply("negate", size), size)


def _float_power(b: Builder, x: SSAValue, n: SSAValue) -> SSAValue:
    """A float may not hold the exponent's last bit, so the sign comes from the integer."""
    n, wide = as_signed(b, n), x if bit_width(element_of(x)) >= 32 else b.convert(x, f32)
    size = b.apply("power", b.apply("abs", wide), b.convert(n, element_of(wide)))
    is_odd = b.compare("NE", b.apply("and", n, 1), 0)
    return b.convert(_copy_sign(b, size, b.select(is_odd, wide, 1.0)), element_of(x))


def _integer_power(b: Builder, x: SSAValue, n: SSAValue) -> SSAValue:
    """By squaring: XLA's `power` reads six bits of the exponent, and gives 0 for -1 ** -1."""
    element = element_of(x)
    power, square = b.constant(1, element), x
    for bit in range(bit_width(element) - 1):
        is_set = b.compare("NE", b.apply("and", n, 1 << bit), 0)
        power = b.select(is_set, b.apply("multiply", power, square), power)
        square = b.apply("multiply", square, square)
    is_fraction = b.apply("and", b.compare("LT", n, 0), b.compare("NE", b.apply("abs", x), 1))
    return b.select(is_fraction, b.constant(0, element), power)


def _trailing_zeros(b: Builder, x: SSAValue) -> SSAValue:
    return b.apply("popcnt", b.apply("and", b.apply("not", x), b.apply("subtract", x, 1)))


def _unchanged(b: Builder, value: SSAValue) -> SSAValue:
    """For casts: the conversion to the result type does the work."""
    return value


# fmt: off
FLOAT_FUNCTIONS: dict[str, Function] = {
    **{name: name for name in ("atan2", "cbrt", "ceil", "floor", "log", "rsqrt", "sqrt", "tan")},
    **{name: f"chlo.{name}" for name in
       ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erf", "erfc", "sinh")},
    "absf": "abs", "cos": "cosine", "exp": "exponential", "expm1": "exponential_minus_one",
    "log1p": "log_plus_one", "powf": "power", "round": "round_nearest_afz",
    "roundeven": "round_nearest_even", "sin": "sine", "tanh": "tanh", "copysign": _copy_sign,
    "clampf": lambda b, x, low, high: b.apply("maximum", b.apply("minimum", x, high), low),
    "exp2": lambda b, x: b.apply("power", 2.0, x),
    "fma": lambda b, x, y, z: b.apply("add", b.apply("multiply", x, y), z),
    "fpowi": _float_power,
    "isfinite": lambda b, x: b.emit("is_finite", [x], None, i1),
    "isinf": lambda b, x: b.compare("EQ", b.apply("abs", x), math.inf),
    "isnan": Builder.is_nan,
    "log10": lambda b, x: b.apply("divide", b.apply("log", x), math.log(10)),
    "log2": lambda b, x: b.apply("divide", b.apply("log", x), math.log(2)),
    "trunc": lambda b, x: b.select(b.compare("LT", x, 0), b.apply("ceil", x), b.apply("floor", x)),
}
_AS_HELD: dict[str, Function] = {
    **{f"math.{name}": function for name, function in FLOAT_FUNCTIONS.items()},
    "arith.addf": "add", "arith.subf": "subtract", "arith.mulf": "multiply", "arith.divf": "divide",
    "arith.remf": "remainder", "arith.negf": "negate",
    "arith.maximumf": "maximum", "arith.maxnumf": ignoring_nan("maximum"),
    "arith.minimumf": "minimum", "arith.minnumf": ignoring_nan("minimum"),
    "arith.andi": "and", "arith.ori": "or", "arith.xori": "xor", "arith.select": Builder.select,
    **{f"arith.{name}": _unchanged for name in ("extf", "truncf", "fptosi", "trunci")},
}
_AS_SIGNED: dict[str, Function] = {
    "arith.addi": "add", "arith.subi": "subtract", "arith.muli": "multiply",
    "arith.divsi": "divide", "arith.remsi": "remainder",
    "arith.floordivsi": _floor_divide, "arith.ceildivsi": _ceil_divide,
    "arith.maxsi": "maximum", "arith.minsi": "minimum",
    "arith.shli": "shift_left", "arith.shrsi": "shift_right_arithmetic",
    **{f"arith.{name}": _unchanged for name in ("extsi", "index_cast", "sitofp")},
    "math.absi": "abs", "math.ipowi": _integer_power,
}
_AS_UNSIGNED: dict[str, Function] = {
    "arith.divui": "divide", "arith.remui": "remainder", "arith.ceildivui": _ceil_divide,
    "arith.maxui": "maximum", "arith.minui": "minimum", "arith.shrui": "shift_right_logical",
    **{f"arith.{name}": _unchanged for name in ("extui", "index_castui", "uitofp")},
    "math.ctpop": "popcnt", "math.ctlz": "count_leading_zeros", "math.cttz": _trailing_zeros,
}
# fmt: on


def _register(functions: dict[str, Function], read: Callable[..., SSAValue]) -> None:
    @lowers(*functions)
    def _(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
        if op.name in ("math.ctlz", "math.cttz") and element_of(operands[0]) == i1:
            return b.apply("not", operands[0])
        result = call(b, functions[op.name], *(read(b, operand) for operand in operands))
        return wrapped(b, result, hlo_element(op.results[0]))


_register(_AS_HELD, _unchanged)
_register(_AS_SIGNED, as_signed)
_register(_AS_UNSIGNED, as_unsigned)


@lowers("arith.constant", "tosa.const", "tosa.const_shape", "stablehlo.constant")
def _constant(b: Converter, op: Operation) -> SSAValue:
    attr: Any = constant_attr(op.results[0])
    element = hlo_element(attr.type)
    if attr.name == "dense" and element is element_of(attr.type) and is_tensor(op.results[0]):
        return b.emit("constant", (), attr.get_shape(), element, value=attr)
    return b.array(to_array(attr), element)


@lowers("arith.fptoui")
def _float_to_unsigned(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    element = hlo_element(op.results[0])
    unsigned = IntegerType(max(bit_width(element), 8), Signedness.UNSIGNED)
    return wrapped(b, b.convert(value, unsigned), element)


@lowers("arith.bitcast", "tensor.bitcast")
def _bitcast(b: Converter, op: Operation, value: SSAValue) -> SSAValue:
    return b.bitcast(value, hlo_element(op.results[0]))


@lowers("arith.cmpi")
def _compare_integers(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    predicate = integer(op, "predicate")
    left, right = ((as_signed if predicate < 6 else as_unsigned)(b, value) for value in operands)
    return b.compare(("EQ", "NE", *("LT", "LE", "GT", "GE") * 2)[predicate], left, right)


@lowers("arith.cmpf")
def _compare_floats(b: Converter, op: Operation, x: SSAValue, y: SSAValue) -> SSAValue:
    """Predicates 8 to 15 hold on NaN; each is the negation of one among 0 to 7."""
    predicate = integer(op, "predicate")
    ordered = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}.get(predicate, predicate)
    if ordered == 0:
        holds = b.constant(False, i1, sizes(x) or sizes(y))
    elif ordered >= 6:
        holds = b.apply(
            "or", b.compare("LT", x, y), b.compare("GT" if ordered == 6 else "GE", x, y)
        )
    else:
        holds = b.compare(("EQ", "GT", "GE", "LT", "LE")[ordered - 1], x, y)
    return holds if predicate < 8 else b.apply("not", holds)


def lower_affine(
    b: Builder,
    expression: AffineExpr,
    dimension: Callable[[int], SSAValue],
    symbols: Sequence[SSAValue] = (),
) -> SSAValue:
    if isinstance(expression, AffineDimExpr):
        return dimension(expression.position)
    if isinstance(expression, AffineSymExpr):
        return symbols[expression.position]
    if isinstance(expression, AffineConstantExpr):
        return b.constant(expression.value)
    assert isinstance(expression, AffineBinaryOpExpr)
    x, y = (lower_affine(b, side, dimension, symbols) for side in (expression.lhs, expression.rhs))
    if expression.kind == AffineBinaryOpKind.Mod:
        return b.apply("subtract", x, b.apply("multiply", _floor_divide(b, x, y), y))
    functions: dict[AffineBinaryOpKind, Function] = {
        AffineBinaryOpKind.Add: "add",
        AffineBinaryOpKind.Mul: "multiply",
        AffineBinaryOpKind.FloorDiv: _floor_divide,
        AffineBinaryOpKind.CeilDiv: _ceil_divide,
    }
    return call(b, functions[expression.kind], x, y)


@lowers("affine.apply", "affine.max", "affine.min")
def _affine(b: Converter, op: Operation, *operands: SSAValue) -> SSAValue:
    attr: Any = op.get_attr_or_prop("map")
    symbols = operands[attr.data.num_dims :]
    values = [lower_affine(b, e, operands.__getitem__, symbols) for e in attr.data.results]
    extreme = "maximum" if op.name == "affine.max" else "minimum"
    return reduce(lambda x, y: b.apply(extreme, x, y), values)
