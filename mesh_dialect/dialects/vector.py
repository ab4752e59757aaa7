"""xDSL's vector dialect, with all forms of `vector.print`, which test programs end in."""

from typing import Self

from xdsl.dialects import vector
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation, opt_operand_def, opt_prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from mesh_dialect.dialects.definitions import KeywordAttr, create_parsed, define_op, extended
from mesh_dialect.ir.syntax import print_parts


class PunctuationAttr(KeywordAttr):
    name = "vector.punctuation"
    KEYWORDS = ("no_punctuation", "newline", "comma", "open", "close")


class _Print(IRDLOperation):
    source = opt_operand_def()
    punctuation = opt_prop_def(PunctuationAttr)
    stringLiteral = opt_prop_def(StringAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = []
        entries: dict[str, Attribute] = {}
        if (source := parser.parse_optional_unresolved_operand()) is not None:
            parser.parse_punctuation(":")
            operands.append(parser.resolve_operand(source, parser.parse_type()))
        if parser.parse_optional_keyword("str"):
            entries["stringLiteral"] = StringAttr(parser.parse_str_literal())
        if parser.parse_optional_keyword("punctuation"):
            entries["punctuation"] = PunctuationAttr(PunctuationAttr.parse_parameter(parser))
        return create_parsed(cls, operands, [], entries | parser.parse_optional_attr_dict())

    def print(self, printer: Printer) -> None:
        for source in self.operands:
            print_parts(printer, " ", source, " : ", source.type)
        if (text := self.properties.get("stringLiteral")) is not None:
            print_parts(printer, " str ", text)
        mark = self.properties.get("punctuation")
        mark = mark.data if isinstance(mark, PunctuationAttr) else "newline"
        # After a bare `vector.print`, the next op's result would be read as its operand.
        if mark != "newline" or not (self.operands or text):
            printer.print_string(f" punctuation <{mark}>")
        print_parts(printer, self.attributes)


Vector = extended(
    vector.Vector, [define_op("vector.print", _Print, vector.Vector)], [PunctuationAttr]
)
