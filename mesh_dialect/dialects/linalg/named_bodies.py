"""The scalar bodies that linalg's named ops stand for, as MLIR builds them."""

from collections.abc import Sequence
from functools import cache

from xdsl.dialects.builtin import AnyFloat, ComplexType, IndexType, IntegerType, f32, i1
from xdsl.ir import Attribute, Block, SSAValue

from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.dense import scalar_attr
from mesh_dialect.dialects.elements import bit_width

_MATH_FUNCTIONS = ("ceil", "erf", "exp", "floor", "log", "round", "rsqrt", "sqrt", "tanh")
UNARY = {
    **{name: f"math.{name}" for name in _MATH_FUNCTIONS},
    "abs": "math.absf",
    "negf": "arith.negf",
    "reciprocal": "arith.divf",
    "square": "arith.mulf",
}
# The op for floats, for integers, and for booleans.
BINARY = {
    "add": ("arith.addf", "arith.addi", "arith.ori"),
    "sub": ("arith.subf", "arith.subi", None),
    "mul": ("arith.mulf", "arith.muli", "arith.andi"),
    "div": ("arith.divf", "arith.divsi", None),
    "div_unsigned": (None, "arith.divui", None),
    "max_signed": ("arith.maximumf", "arith.maxsi", "arith.maxsi"),
    "min_signed": ("arith.minimumf", "arith.minsi", "arith.minsi"),
    "max_unsigned": ("arith.maximumf", "arith.maxui", "arith.maxui"),
    "min_unsigned": ("arith.minimumf", "arith.minui", "arith.minui"),
    "powf": ("math.powf", None, None),
}
_FUNCTION_OF = {"max": "max_signed", "min": "min_signed", "sum": "add"}

_context = cache(make_context)


class _Builder:
    def __init__(self, types: Sequence[Attribute], unsigned: bool) -> None:
        self.block = Block(arg_types=types)
        self.type = types[-1]
        self.sign = "ui" if unsigned else "si"

    def emit(self, name: str, *operands: SSAValue, type_: Attribute | None = None) -> SSAValue:
        result_type = operands[-1].type if type_ is None else type_
        op = _context().get_op(name).create(operands=operands, result_types=[result_type])
        self.block.add_op(op)
        return op.results[0]

    def cast(self, value: SSAValue) -> SSAValue:
        """To the output's type."""
        source, target = value.type, self.type
        if source == target:
            return value
        if isinstance(source, IndexType) and isinstance(target, IntegerType):
            name = "index_cast"
        elif isinstance(source, IntegerType) and isinstance(target, AnyFloat):
            name = f"{self.sign}tofp"
        elif isinstance(source, AnyFloat) and isinstance(target, IntegerType):
            name = f"fpto{self.sign}"
        elif isinstance(source, IntegerType) and isinstance(target, IntegerType):
            name = f"ext{self.sign}" if bit_width(source) < bit_width(target) else "trunci"
        elif isinstance(source, AnyFloat) and isinstance(target, AnyFloat):
            if bit_width(source) == bit_width(target):
                return self.cast(self.emit("arith.extf", value, type_=f32))
            name = "extf" if bit_width(source) < bit_width(target) else "truncf"
        else:
            raise ValueError(f"there is no cast from {source} to {target}")
        return self.emit(f"arith.{name}", value, type_=target)

    def apply(self, function: str, *values: SSAValue) -> SSAValue:
        function, type_ = _FUNCTION_OF.get(function, function), values[-1].type
        if function == "select" and len(values) == 3:
            return self.emit("arith.select", *values)
        name = None
        if function in UNARY and len(values) == 1 and isinstance(type_, AnyFloat):
            name = UNARY[function]
            if function == "square":
                values *= 2
            elif function == "reciprocal":
                values = (self._one(type_), *values)
        elif function in BINARY and len(values) == 2:
            if isinstance(type_, ComplexType) and function in ("add", "sub", "mul", "div"):
                name = f"complex.{function}"
            elif isinstance(type_, AnyFloat | IntegerType | IndexType):
                name = BINARY[function][0 if isinstance(type_, AnyFloat) else 1 + (type_ == i1)]
        if name is None:
            types = ", ".join(str(value.type) for value in values)
            raise ValueError(f"{function} is not defined on ({types})")
        return self.emit(name, *values)

    def _one(self, type_: Attribute) -> SSAValue:
        constant = _context().get_op("arith.constant")
        op = constant.create(result_types=[type_], properties={"value": scalar_attr(1, type_)})
        self.block.add_op(op)
        return op.results[0]


def build_body(name: str, types: Sequence[Attribute], function: str, unsigned: bool) -> Block:
    """`types` are the operands' element types. `function` is set for elementwise ops."""
    builder = _Builder(types, unsigned or name.endswith("_unsigned"))
    *inputs, output = builder.block.args
    if name in ("linalg.copy", "linalg.fill"):
        result = builder.cast(inputs[0])
    elif name in ("linalg.broadcast", "linalg.transpose"):
        result = inputs[0]
    elif name.startswith("linalg.elemwise_"):
        result = builder.apply(function, *map(builder.cast, inputs))
    elif function:
        result = builder.apply(function, *inputs)
    elif name.startswith("linalg.pooling_"):
        result = builder.apply(name.split("_", 2)[2], output, builder.cast(inputs[0]))
    else:
        factors = []
        for index, value in enumerate(inputs[:2]):
            factor = builder.cast(value)
            if len(inputs) == 4:
                factor = builder.apply("sub", factor, builder.cast(inputs[2 + index]))
            factors.append(factor)
        result = builder.apply("add", output, builder.apply("mul", *factors))
    if result.type != output.type:
        raise ValueError(f"it computes {result.type}, but its output holds {output.type}")
    builder.block.add_op(_context().get_op("linalg.yield").create(operands=[result]))
    return builder.block
