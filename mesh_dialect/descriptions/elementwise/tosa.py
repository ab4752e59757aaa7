"""tosa. An elementwise op that is not listed here applies the function of its own name."""

from xdsl.ir import Operation

from mesh_dialect.descriptions.base import FromOperand, Number
from mesh_dialect.descriptions.elementwise.description import Elementwise, applying, function_on
from mesh_dialect.descriptions.registry import decodes
from mesh_dialect.dialects.dense import splat_value
from mesh_dialect.dialects.elements import integer_range, is_boolean, is_float
from mesh_dialect.dialects.properties import constant_number, integer
from mesh_dialect.dialects.tosa import result_shapes
from mesh_dialect.dialects.tosa.parameters import clamp_bounds, ignores_nan, zero_points
from mesh_dialect.dialects.tosa.table import OPS
from mesh_dialect.ir.types import element_of

# fmt: off
_FUNCTIONS = {
    "clz": "count_leading_zeros", "cos": "cosine", "exp": "exponential",
    "int_div": "checked_divide", "intdiv": "checked_divide", "logical_left_shift": "shift_left",
    "logical_right_shift": "shift_right_logical", "pow": "power", "sigmoid": "logistic",
    "sin": "sine", "sub": "subtract",
    **{f"{kind}_{name}": name
       for kind in ("bitwise", "logical") for name in ("and", "not", "or", "xor")},
}
# fmt: on

_DIRECTIONS = {"equal": "EQ", "greater": "GT", "greater_equal": "GE"}


@decodes(
    *(f"tosa.{name}" for name, op in OPS.items() if op.result_shape is result_shapes.broadcast)
)
def _plain(op: Operation) -> Elementwise:
    name = op.name.removeprefix("tosa.")
    if name in _DIRECTIONS:
        return applying(op, "compare", (_DIRECTIONS[name],))
    function = function_on(element_of(op.results[0]), _FUNCTIONS.get(name, name), ignores_nan(op))
    return applying(op, function.name)


def _parameters(op: Operation, first: int) -> list[Number]:
    """The operands from `first` on, which were attributes before LLVM 22."""
    numbers = enumerate(map(constant_number, op.operands[first:]), first)
    return [FromOperand(i) if number is None else number for i, number in numbers]


@decodes("tosa.mul")
def _multiply(op: Operation) -> Elementwise:
    source, result = element_of(op.operands[0]), element_of(op.results[0])
    (shift,) = _parameters(op, 2) or [integer(op, "shift", 0)]
    if is_float(source) or (shift == 0 and source == result):
        return applying(op, function_on(result, "multiply").name, arity=2)
    return applying(op, "multiply_and_shift", shift, arity=2)


@decodes("tosa.negate")
def _negate(op: Operation) -> Elementwise:
    if is_float(element := element_of(op.operands[0])):
        return applying(op, "negate", arity=1)
    points = _parameters(op, 1) or zero_points(op, (), "input_zp", "output_zp")
    return applying(op, "quantized_negate", *points, *integer_range(element), arity=1)


@decodes("tosa.clamp")
def _clamp(op: Operation) -> Elementwise:
    bounds = list(map(splat_value, clamp_bounds(op)))
    if is_float(element := element_of(op.operands[0])):
        return applying(op, "clip", *bounds, ignores_nan(op))
    least, most = integer_range(element)
    return applying(op, "clip", *(min(max(bound, least), most) for bound in bounds), False)


@decodes("tosa.cast")
def _cast(op: Operation) -> Elementwise:
    source, target = element_of(op.operands[0]), element_of(op.results[0])
    rounds = is_float(source) and not is_float(target) and not is_boolean(target)
    return applying(op, "round_to_integer" if rounds else "convert", target)


@decodes("tosa.arithmetic_right_shift")
def _shift(op: Operation) -> Elementwise:
    rounds = integer(op, "round", 0)
    return applying(op, "shift_right_rounded" if rounds else "shift_right_arithmetic")
