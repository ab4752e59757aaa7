"""MLIR's index dialect. Partitioning reads its ops as arith's."""

from typing import Any, Self

from xdsl.dialects.builtin import BoolAttr, IndexType, IntegerAttr, IntegerType, i1
from xdsl.ir import Data, Dialect, SpacedOpaqueSyntaxAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from mesh_dialect.dialects.definitions import create_parsed, define_op, require
from mesh_dialect.ir.syntax import parse_integer, print_parts

BINARY = {
    **{name: f"{name}i" for name in ("add", "and", "mul", "or", "shl", "sub", "xor")},
    **{f"{name}{s}": f"{name}{s}i" for name in ("ceildiv", "div", "rem") for s in "su"},
    **{f"{name}{s}": f"{name}{s}i" for name in ("max", "min", "shr") for s in "su"},
    "floordivs": "floordivsi",
}
"""Each op of two indices, and arith's name for it."""
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


@irdl_attr_definition
class PredicateAttr(Data[str], SpacedOpaqueSyntaxAttribute):
    name = "index.cmp_predicate"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        return parser.parse_keyword_in(_PREDICATES)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(self.data)


class _Binary(IRDLOperation):
    lhs = operand_def(IndexType)
    rhs = operand_def(IndexType)
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "$lhs `,` $rhs attr-dict"


class _Cast(IRDLOperation):
    input = operand_def(IndexType | IntegerType)
    output = result_def(IndexType | IntegerType)
    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($input) `to` type($output)"

    def verify_(self) -> None:
        kinds = {type(self.input.type), type(self.output.type)}
        require(len(kinds) == 2, "it casts between an index and an integer")


@irdl_op_definition
class CmpOp(IRDLOperation):
    name = "index.cmp"
    lhs = operand_def(IndexType)
    rhs = operand_def(IndexType)
    pred = prop_def(PredicateAttr)
    result = result_def(i1)
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries: dict[str, Any] = {"pred": PredicateAttr(parser.parse_keyword_in(_PREDICATES))}
        operands = parser.parse_list(
            parser.Delimiter.PAREN, lambda: parser.parse_operand(IndexType())
        )
        return create_parsed(cls, operands, [i1], entries | parser.parse_optional_attr_dict())

    def print(self, printer: Printer) -> None:
        print_parts(printer, f" {self.pred.data}(", self.operands, ")", self.attributes)


@irdl_op_definition
class ConstantOp(IRDLOperation):
    name = "index.constant"
    value = prop_def(IntegerAttr.constr(IndexType))
    result = result_def(IndexType)
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = parser.parse_optional_attr_dict()
        entries["value"] = IntegerAttr(parse_integer(parser), IndexType())
        return create_parsed(cls, [], [IndexType()], entries)

    def print(self, printer: Printer) -> None:
        print_parts(printer, self.attributes, f" {self.value.value.data}")


@irdl_op_definition
class BoolConstantOp(IRDLOperation):
    name = "index.bool.constant"
    value = prop_def(BoolAttr)
    result = result_def(i1)
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = parser.parse_optional_attr_dict()
        entries["value"] = BoolAttr.from_bool(parser.parse_boolean())
        return create_parsed(cls, [], [i1], entries)

    def print(self, printer: Printer) -> None:
        print_parts(printer, self.attributes, " ", self.value)


@irdl_op_definition
class SizeOfOp(IRDLOperation):
    name = "index.sizeof"
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "attr-dict"


Index = Dialect(
    "index",
    [
        *(define_op(f"index.{name}", _Binary) for name in BINARY),
        *(define_op(f"index.{name}", _Cast) for name in ("casts", "castu")),
        BoolConstantOp,
        CmpOp,
        ConstantOp,
        SizeOfOp,
    ],
    [PredicateAttr],
)
