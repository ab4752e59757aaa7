"""xDSL's affine, with `affine.max`, and an `affine.min` that is known to have no effect."""

from typing import Self

from xdsl.dialects import affine
from xdsl.dialects.builtin import AffineMapAttr, IndexType
from xdsl.irdl import IRDLOperation, prop_def, result_def, traits_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from mesh_dialect.dialects.definitions import create_parsed, define_op, extended, require
from mesh_dialect.ir.syntax import print_parts


class _Extreme(IRDLOperation):
    arguments = var_operand_def(IndexType)
    map = prop_def(AffineMapAttr)
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        count = self.map.data.num_dims + self.map.data.num_symbols
        require(len(self.operands) == count, f"its map takes {count} operands")
        require(self.map.data.results, "its map has no result")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = {"map": parser.parse_attribute()}
        operands = []
        for delimiter in (parser.Delimiter.PAREN, parser.Delimiter.SQUARE):
            listed = parser.parse_optional_comma_separated_list(
                delimiter, lambda: parser.parse_operand(IndexType())
            )
            operands += listed or ()
        entries.update(parser.parse_optional_attr_dict())
        return create_parsed(cls, operands, [IndexType()], entries)

    def print(self, printer: Printer) -> None:
        count = self.map.data.num_dims
        print_parts(printer, " ", self.map, " (", self.operands[:count], ")")
        if self.map.data.num_symbols:
            print_parts(printer, "[", self.operands[count:], "]")
        printer.print_op_attributes(self.attributes)


MinOp = define_op("affine.min", _Extreme, affine.Affine)
MaxOp = define_op("affine.max", _Extreme, affine.Affine)
Affine = extended(affine.Affine, [MaxOp, MinOp])
