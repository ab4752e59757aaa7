"""tosa's types, attributes, syntax and verifier. The ops themselves are rows of a table."""

from typing import Any, Self

from xdsl.dialects import tosa
from xdsl.dialects.builtin import (
    AnyFloat,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    StringAttr,
    TensorType,
    UnitAttr,
    i1,
    i32,
)
from xdsl.ir import Attribute, Data, Operation, SSAValue, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.dialects.definitions import (
    KeywordAttr,
    create_parsed,
    define_attr,
    define_op,
    extended,
    require,
    require_shape,
    sizes_of,
    standing_in,
)
from mesh_dialect.dialects.elements import can_spell, stored_element
from mesh_dialect.dialects.properties import keyword_of
from mesh_dialect.dialects.tosa import control
from mesh_dialect.dialects.tosa.table import OPS, OpSpec, Spelling
from mesh_dialect.ir.types import element_of, is_tensor, shape_of


@irdl_attr_definition
class ShapeType(Data[int], TypeAttribute):
    """`!tosa.shape<3>`: a list of that many sizes."""

    name = "tosa.shape"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        with parser.in_angle_brackets():
            return parser.parse_integer(allow_boolean=False, allow_negative=False)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


ResizeModeAttr = define_attr(
    "tosa.resize_mode", KeywordAttr, KEYWORDS=("NEAREST_NEIGHBOR", "BILINEAR")
)
KEYWORDS: dict[str, dict[str, Attribute]] = {
    "mode": {word: ResizeModeAttr(word) for word in ResizeModeAttr.KEYWORDS},
    "nan_mode": {mode.value: tosa.NanModeAttr(mode) for mode in tosa.NanMode},
    "rounding_mode": {mode.value: tosa.RoundingModeAttr(mode) for mode in tosa.RoundingMode},
}
"""The properties that LLVM 22 writes as a bare word, and their values."""


class ZeroPoints(Data[tuple[tuple[str, int], ...]]):
    """LLVM 19's `quantization_info`, like `<a_zp = 1, b_zp = 2>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[str, int], ...]:
        def parse_field() -> tuple[str, int]:
            key = parser.parse_identifier()
            parser.parse_punctuation("=")
            return key, parser.parse_integer(allow_boolean=False)

        return tuple(parser.parse_list(parser.Delimiter.ANGLE, parse_field))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(f'{key} = {value}' for key, value in self.data)}>")


_ZERO_POINTS = [
    define_attr(f"tosa.{kind}_quant", ZeroPoints) for kind in ("conv", "matmul", "pad", "unary")
]

_PROPERTY_TYPES: dict[str, Any] = {
    **dict.fromkeys(("axis", "local_bound", "max_int", "min_int", "round", "shift"), IntegerAttr),
    **dict.fromkeys(("max_fp", "min_fp"), FloatAttr),
    **dict.fromkeys(("max_val", "min_val"), IntegerAttr | FloatAttr),
    "acc_type": TypeAttribute,
    **dict.fromkeys(("double_round", "per_channel", "scale32"), IntegerAttr),
    **dict.fromkeys(("input_unsigned", "input_zp", "output_unsigned", "output_zp"), IntegerAttr),
    "mode": ResizeModeAttr | StringAttr,
    "nan_mode": tosa.NanModeAttr,
    "rounding_mode": tosa.RoundingModeAttr | StringAttr,
    "quantization_info": ZeroPoints,
}
_ELEMENTS: dict[str, Any] = {"any": object, "float": AnyFloat, "integer": IntegerType}
_PROPAGATE = KEYWORDS["nan_mode"]["PROPAGATE"]


def _parse_entry(parser: Parser) -> tuple[str, Attribute]:
    key = parser.parse_identifier_or_str_literal()
    if not parser.parse_optional_punctuation("="):
        return key, UnitAttr()
    if key in KEYWORDS and (word := parser.parse_optional_keyword_in(KEYWORDS[key])):
        return key, KEYWORDS[key][word]
    return key, parser.parse_attribute()


def _print_entry(printer: Printer, key: str, value: Attribute) -> None:
    if key in KEYWORDS and value in KEYWORDS[key].values():
        printer.print_string(f"{key} = {keyword_of(value)}")
        return
    printer.print_identifier_or_string_literal(key)
    if not isinstance(value, UnitAttr):
        printer.print_string(" = ")
        printer.print_attribute(value)


class _TosaOperation(IRDLOperation):
    inputs = var_operand_def()
    output = result_def()
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        uses = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        entries = parser.parse_optional_comma_separated_list(
            parser.Delimiter.BRACES, lambda: _parse_entry(parser)
        )
        if entries and len(dict(entries)) < len(entries):
            parser.raise_error("an attribute is given twice", start)
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        operands = parser.resolve_operands(uses or [], signature.inputs.data, start)
        return create_parsed(cls, operands, signature.outputs.data, dict(entries or ()))

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        entries = self.properties | self.attributes
        if entries.get("nan_mode") == _PROPAGATE:
            del entries["nan_mode"]
        if entries:
            printer.print_string(" {")
            printer.print_list(entries.items(), lambda entry: _print_entry(printer, *entry))
            printer.print_string("}")
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)


def _letters(spelling: Spelling, op: Operation) -> str:
    return "x" * max(len(op.operands), 1) if spelling.operands == "x+" else spelling.operands


def _operand_letters(op: Operation, spec: OpSpec) -> str:
    """The letters for the operands of the spelling that `op` has."""
    is_shape = [isinstance(type_, ShapeType) for type_ in op.operand_types]
    for spelling in spec.spellings:
        letters, required = _letters(spelling, op), set(spelling.required)
        if is_shape == [letter == "s" for letter in letters] and (
            required <= op.properties.keys() <= required | set(spelling.optional)
        ):
            return letters
    options = ", or ".join(
        f"{len(_letters(spelling, op))} operands"
        + (f" ({spelling.operands.count('s')} of them shapes)" if "s" in spelling.operands else "")
        + (f" and {{{', '.join(spelling.required)}}}" if spelling.required else "")
        for spelling in spec.spellings
    )
    raise ValueError(f"it takes {options}")


def _check_value(value: SSAValue, letter: str, own: Attribute, role: str) -> None:
    if letter == "s":
        return
    element = stored_element(value)
    if not isinstance(value.type, TensorType):
        wanted = "a ranked tensor"
    elif letter == "x" and element != own:
        wanted = f"a tensor of {own}"
    elif letter == "b" and element != i1:
        wanted = "a tensor of i1"
    elif letter == "i" and not isinstance(element, IntegerType | IndexType):
        wanted = "a tensor of integers"
    elif letter == "1" and not set(sizes_of(value)) <= {1, None}:
        wanted = "a tensor of one element"
    else:
        return
    raise VerifyException(f"{role} must be {wanted}, but is {value.type}")


class _TableOperation(_TosaOperation):
    def verify_(self) -> None:
        spec = OPS[self.name.removeprefix("tosa.")]
        letters = _operand_letters(self, spec)
        own = stored_element(self.operands[max(letters.find("x"), 0)])
        for number, (value, letter) in enumerate(zip(self.operands, letters, strict=True)):
            _check_value(value, letter, own, f"operand {number}")
        _check_value(self.output, spec.result_element, own, "the result")
        if not isinstance(own, _ELEMENTS[spec.elements]):
            raise VerifyException(f"it takes {spec.elements}s, but got {own}")
        for key in KEYWORDS.keys() & self.properties.keys():
            word = self.properties[key]
            if isinstance(word, StringAttr) and word.data not in KEYWORDS[key]:
                raise VerifyException(f"its {key} must be one of {', '.join(KEYWORDS[key])}")
        require_shape(self.output, spec.result_shape(self))


@irdl_op_definition
class ConstOp(IRDLOperation):
    """Its contents are `value` in LLVM 19 and `values` in 22. It has only the generic form."""

    name = "tosa.const"
    value = opt_prop_def(DenseIntOrFPElementsAttr | DenseResourceAttr)
    values = opt_prop_def(DenseIntOrFPElementsAttr | DenseResourceAttr)
    output = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(len(self.properties) == 1, "it needs either value or values")
        contents: Any = next(iter(self.properties.values()))
        if not can_spell(contents.type, self.output.type):
            raise VerifyException(f"it holds {contents.type}, but gives {self.output.type}")


@irdl_op_definition
class ConstShapeOp(_TosaOperation):
    name = "tosa.const_shape"
    values = prop_def(DenseIntOrFPElementsAttr)

    def verify_(self) -> None:
        type_ = self.output.type
        if not isinstance(type_, ShapeType) or self.operands:
            raise VerifyException("it only gives a !tosa.shape")
        # A shape of rank 0 may hold one value, which is ignored.
        lengths = [type_.data] if type_.data else [0, 1]
        fits = any(self.values.type == TensorType(IndexType(), [n]) for n in lengths)
        require(fits, f"its values must be a tensor<{type_.data}xindex>")


@irdl_op_definition
class ApplyScaleOp(_TosaOperation):
    """The core of `rescale`, which MLIR's `tosa-to-linalg` leaves in the bodies that it writes."""

    name = "tosa.apply_scale"
    double_round = opt_prop_def(IntegerAttr)
    rounding_mode = opt_prop_def(tosa.RoundingModeAttr | StringAttr)

    def verify_(self) -> None:
        require(len(self.properties) == 1, "it needs either double_round or rounding_mode")
        require(len(self.operands) == 3, "it takes a value, a multiplier and a shift")
        values = (*self.operands, self.output)
        are_integers = all(isinstance(element_of(value), IntegerType) for value in values)
        require(are_integers and element_of(self.output) == i32, "it scales integers to an i32")
        shapes = {(is_tensor(value), shape_of(value)) for value in values}
        require(len(shapes) == 1, "its operands and its result must have one shape")


def _define(name: str, spec: OpSpec) -> type[Operation]:
    keys = {key for spelling in spec.spellings for key in spelling.required + spelling.optional}
    types = _PROPERTY_TYPES | ({"shift": DenseArrayBase} if name == "rescale" else {})
    fields = {key: opt_prop_def(types.get(key, DenseArrayBase)) for key in sorted(keys)}
    defined = define_op(f"tosa.{name}", _TableOperation, None, **fields)
    if name == "rescale":
        # These are operands in LLVM 22, and xDSL's patterns read them by these names.
        for key in ("multiplier", "shift", "input_zp", "output_zp"):
            delattr(defined, key)
    return defined


_OPS = [
    ApplyScaleOp,
    ConstOp,
    ConstShapeOp,
    control.IfOp,
    control.WhileOp,
    control.YieldOp,
    *(_define(name, spec) for name, spec in OPS.items()),
]
Tosa = extended(
    tosa.TOSA,
    [standing_in(op, tosa.TOSA) for op in _OPS],
    [ShapeType, ResizeModeAttr, *_ZERO_POINTS],
)
