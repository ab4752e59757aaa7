"""The custom form that most ops share: `%a, %b, key = value {attributes} : types`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ArrayAttr, BoolAttr, ComplexType, TupleType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer

from mesh_dialect.dialects.definitions import parse_arrow_types, print_arrow_types
from mesh_dialect.dialects.stablehlo.attributes import DotAlgorithmAttr, EnumAttr, PrecisionAttr
from mesh_dialect.dialects.stablehlo.op_table import TableOp, int_array, number_attr
from mesh_dialect.ir.syntax import parse_integer, parse_integers
from mesh_dialect.ir.types import element_of, shape_of, tensor_type

Signature = tuple[Sequence[Attribute], Sequence[Attribute]]


def parse_operands(parser: Parser) -> list[UnresolvedOperand]:
    """Also takes a comma that follows the last operand."""
    operands = []
    while (operand := parser.parse_optional_unresolved_operand()) is not None:
        operands.append(operand)
        if parser.parse_optional_punctuation(",") is None:
            break
    return operands


def parse_types(parser: Parser) -> list[Attribute]:
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


def print_values(printer: Printer, values: Sequence[SSAValue], before: str = " ") -> None:
    for value in values:
        printer.print_string(before)
        printer.print_ssa_value(value)
        before = ", "


def print_attributes(printer: Printer, op: Operation, shown: Collection[str] = ()) -> None:
    """The attributes, and the properties that the custom form has not `shown`."""
    rest = {name: value for name, value in op.properties.items() if name not in shown}
    if rest or op.attributes:
        printer.print_op_attributes(rest | op.attributes)


class Types:
    """What follows the colon: a function type. Subclasses add a short form."""

    def parse(self, parser: Parser, count: int) -> Signature:
        function = parser.parse_optional_function_type()
        if function is not None:
            return function.inputs.data, function.outputs.data
        return self.parse_short(parser, count)

    def parse_short(self, parser: Parser, count: int) -> Signature:
        parser.raise_error("expected a function type")

    def short(self, op: Operation) -> Sequence[Attribute] | None:
        return None

    def print(self, op: Operation, printer: Printer) -> None:
        short = self.short(op)
        if short is None:
            printer.print_function_type(op.operand_types, op.result_types)
        else:
            printer.print_list(short, printer.print_attribute)


class SameTypes(Types):
    def parse_short(self, parser: Parser, count: int) -> Signature:
        type_ = parser.parse_type()
        return [type_] * count, [type_]

    def short(self, op: Operation) -> Sequence[Attribute] | None:
        type_ = op.results[0].type
        same = all(value.type is type_ or value.type == type_ for value in op.operands)
        return [type_] if same else None


class SelectTypes(Types):
    def parse_short(self, parser: Parser, count: int) -> Signature:
        condition = parser.parse_type()
        parser.parse_punctuation(",")
        type_ = parser.parse_type()
        return [condition, type_, type_], [type_]

    def short(self, op: Operation) -> Sequence[Attribute] | None:
        condition, on_true, on_false = op.operand_types
        return [condition, on_true] if on_true == on_false == op.results[0].type else None


class ComplexTypes(Types):
    def parse_short(self, parser: Parser, count: int) -> Signature:
        type_ = parser.parse_type()
        element = element_of(type_)
        if not isinstance(element, ComplexType):
            parser.raise_error(f"expected a tensor of complex numbers, not {type_}")
        return [tensor_type(shape_of(type_), element.element_type)] * count, [type_]

    def short(self, op: Operation) -> Sequence[Attribute] | None:
        same = all(shape_of(value) == shape_of(op.results[0]) for value in op.operands)
        return op.result_types if same else None


class TupleTypes(Types):
    def parse_short(self, parser: Parser, count: int) -> Signature:
        type_ = parser.parse_type()
        if not isinstance(type_, TupleType):
            parser.raise_error(f"expected a tuple type, not {type_}")
        return type_.types.data, [type_]

    def short(self, op: Operation) -> Sequence[Attribute] | None:
        whole = op.results[0].type
        is_exact = isinstance(whole, TupleType) and whole.types.data == tuple(op.operand_types)
        return [whole] if is_exact else None


class OperandTypes(Types):
    """For a terminator."""

    def parse(self, parser: Parser, count: int) -> Signature:
        return parse_types(parser), ()

    def short(self, op: Operation) -> Sequence[Attribute] | None:
        return op.operand_types


class PairwiseTypes(OperandTypes):
    def parse(self, parser: Parser, count: int) -> Signature:
        types = parse_types(parser)
        return types, types


class ArrowTypes(Types):
    """chlo's `a, b -> c`, and `a -> (b, c)`."""

    def parse(self, parser: Parser, count: int) -> Signature:
        inputs = parse_types(parser)
        if not (outputs := parse_arrow_types(parser)):
            parser.raise_error("expected '->' and the result types")
        return inputs, outputs

    def print(self, op: Operation, printer: Printer) -> None:
        printer.print_list(op.operand_types, printer.print_attribute)
        print_arrow_types(op, printer)


FUNCTION = Types()
SAME = SameTypes()


def create(
    cls: type[TableOp],
    parser: Parser,
    operands: Sequence[UnresolvedOperand],
    signature: Signature,
    properties: dict[str, Attribute],
    attributes: dict[str, Attribute],
) -> Operation:
    inputs, outputs = signature
    if len(inputs) != len(operands):
        at = operands[0].span if operands else None
        parser.raise_error(f"{cls.name} has {len(operands)} operands, but {len(inputs)} types", at)
    return cls.create(
        operands=list(map(parser.resolve_operand, operands, inputs)),
        result_types=outputs,
        properties=properties,
        attributes=attributes,
    )


def parse_tail(
    cls: type[TableOp],
    parser: Parser,
    operands: Sequence[UnresolvedOperand],
    properties: dict[str, Attribute],
    types: Types = FUNCTION,
) -> Operation:
    """Reads `{attributes} : types`, and makes the op."""
    attributes = {}
    if parser.parse_optional_punctuation(":") is None:
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
    return create(cls, parser, operands, types.parse(parser, len(operands)), properties, attributes)


def print_tail(
    op: Operation, printer: Printer, shown: Collection[str] = (), types: Types = FUNCTION
) -> None:
    print_attributes(printer, op, shown)
    printer.print_string(" : ")
    types.print(op, printer)


class Value(NamedTuple):
    """How a property's value is written after `key =`."""

    parse: Callable[[Parser], Attribute]
    format: Callable[[Any], str]


def enum_value(kind: type[EnumAttr]) -> Value:
    return Value(lambda parser: kind(kind.parse_parameter(parser)), lambda attr: attr.data)


def _parse_precisions(parser: Parser) -> Attribute:
    words = parser.parse_list(
        parser.Delimiter.SQUARE, lambda: PrecisionAttr.parse_parameter(parser)
    )
    return ArrayAttr(map(PrecisionAttr, words))


NUMBER = Value(lambda parser: number_attr(parse_integer(parser)), lambda a: str(a.value.data))
NUMBERS = Value(
    lambda parser: int_array(parse_integers(parser)), lambda a: str(list(a.get_values()))
)
FLAG = Value(
    lambda parser: BoolAttr.from_bool(parser.parse_boolean()),
    lambda attr: "true" if attr.value.data else "false",
)
PRECISIONS = Value(_parse_precisions, lambda attr: f"[{', '.join(p.data for p in attr)}]")
ALGORITHM = Value(
    lambda parser: DotAlgorithmAttr(DotAlgorithmAttr.parse_parameter(parser)),
    lambda attr: f"<{attr.data}>",
)

Keys = dict[str, tuple[str, Value]]
"""For each keyword, the property that it sets."""


def parse_keys(parser: Parser, keys: Keys) -> dict[str, Attribute]:
    properties = {}
    start = parser.pos
    while (key := parser.parse_optional_identifier()) is not None:
        if key not in keys or keys[key][0] in properties:
            parser.raise_error(f"expected {', '.join(keys)}, at most once each", start)
        name, value = keys[key]
        parser.parse_punctuation("=")
        properties[name] = value.parse(parser)
        if parser.parse_optional_punctuation(",") is None:
            break
        start = parser.pos
    return properties


def format_keys(op: Operation, keys: Keys) -> list[str]:
    return [
        f"{key} = {value.format(op.properties[name])}"
        for key, (name, value) in keys.items()
        if name in op.properties
    ]


class Keywords:
    def __init__(self, types: Types = FUNCTION, /, **keys: tuple[str, Value]) -> None:
        self.types = types
        self.keys = keys
        self.shown = {name for name, _ in keys.values()}

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operands = parse_operands(parser)
        properties = parse_keys(parser, self.keys) if self.keys else {}
        return parse_tail(cls, parser, operands, properties, self.types)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        if self.keys and (entries := format_keys(op, self.keys)):
            printer.print_string((", " if op.operands else " ") + ", ".join(entries))
        print_tail(op, printer, self.shown, self.types)


class Return:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        if operands := parse_operands(parser):
            return parse_tail(cls, parser, operands, {}, OperandTypes())
        return cls.create(attributes=parser.parse_optional_attr_dict())

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        if op.operands:
            print_tail(op, printer, (), OperandTypes())
        else:
            print_attributes(printer, op)
