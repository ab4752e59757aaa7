"""tosa's branch and loop. They print as in LLVM 22."""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import TensorType, i1
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure, RecursiveMemoryEffect

from mesh_dialect.dialects.definitions import (
    parse_arrow_types,
    print_arrow_types,
    require,
    require_types,
    terminator_of,
)
from mesh_dialect.ir.syntax import print_parts
from mesh_dialect.ir.types import element_of, is_tensor, shape_of


def _parse_assignments(parser: Parser) -> list[tuple[Parser.UnresolvedArgument, UnresolvedOperand]]:
    """`(%argument = %operand, ...)`, if that comes next."""

    def parse_one() -> tuple[Parser.UnresolvedArgument, UnresolvedOperand]:
        argument = parser.parse_argument(expect_type=False)
        parser.parse_punctuation("=")
        return argument, parser.parse_unresolved_operand()

    return parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parse_one) or []


def _print_assignments(printer: Printer, region: Region, operands: Sequence[SSAValue]) -> None:
    pairs = zip(region.block.args, operands, strict=True)
    printer.print_string(" (")
    printer.print_list(pairs, lambda pair: print_parts(printer, pair[0], " = ", pair[1]))
    printer.print_string(")")


def _check_condition(values: Sequence[SSAValue]) -> None:
    fits = all(is_tensor(v) and element_of(v) == i1 and set(shape_of(v)) <= {1} for v in values)
    require(len(values) == 1 and fits, "its condition must be a tensor of one i1")


def _yielded(region: Region, arguments: Sequence[Attribute]) -> Operation:
    end = terminator_of(region, "tosa.yield")
    require_types(region.block.arg_types, arguments, "the arguments of a region")
    return end


@irdl_op_definition
class YieldOp(IRDLOperation):
    name = "tosa.yield"
    inputs = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), Pure())
    assembly_format = "attr-dict ($inputs^ `:` type($inputs))?"


@irdl_op_definition
class IfOp(IRDLOperation):
    """Its regions take `inputs` as their arguments, and may use any value from outside as well."""

    name = "tosa.cond_if"
    cond = operand_def(TensorType)
    inputs = var_operand_def(TensorType)
    output = var_result_def(TensorType)
    true_region = region_def("single_block")
    false_region = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        uses = [parser.parse_unresolved_operand()]
        uses += [operand for _, operand in _parse_assignments(parser)]
        has_types = parser.parse_optional_punctuation(":")  # LLVM 19 writes none.
        types = [parser.parse_type() if has_types else TensorType(i1, [])]
        listed = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_type
        )
        operands = parser.resolve_operands(uses, types + (listed or []), start)
        results = parse_arrow_types(parser)
        first = parser.parse_region()
        parser.parse_keyword("else")
        regions = [first, parser.parse_region()]
        attributes = parser.parse_optional_attr_dict()
        return cls.create(
            operands=operands, result_types=results, regions=regions, attributes=attributes
        )

    def print(self, printer: Printer) -> None:
        print_parts(printer, " ", self.cond)
        if self.inputs:
            _print_assignments(printer, self.true_region, self.inputs)
        print_parts(printer, " : ", self.cond.type)
        if self.inputs:
            print_parts(printer, " (", self.operand_types[1:], ")")
        print_arrow_types(self, printer)
        printer.print_string(" " if self.results else " -> () ")
        printer.print_region(self.true_region)
        printer.print_string(" else ")
        printer.print_region(self.false_region)
        printer.print_op_attributes(self.attributes)

    def verify_(self) -> None:
        _check_condition([self.cond])
        for region in self.regions:
            end = _yielded(region, self.operand_types[1:])
            require_types(end.operand_types, self.result_types, "the yielded values")


@irdl_op_definition
class WhileOp(IRDLOperation):
    name = "tosa.while_loop"
    inputs = var_operand_def(TensorType)
    output = var_result_def(TensorType)
    condition = region_def("single_block")
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        assignments = _parse_assignments(parser)
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        types = signature.inputs.data
        operands = parser.resolve_operands([use for _, use in assignments], types, start)
        pairs = zip(assignments, types, strict=True)
        condition = parser.parse_region([name.resolve(type_) for (name, _), type_ in pairs])
        parser.parse_keyword("do")
        regions = [condition, parser.parse_region()]
        written = parser.parse_optional_attr_dict_with_keyword()
        return cls.create(
            operands=operands,
            result_types=signature.outputs.data,
            regions=regions,
            attributes=dict(written.data) if written else {},
        )

    def print(self, printer: Printer) -> None:
        _print_assignments(printer, self.condition, self.inputs)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)
        printer.print_string(" ")
        printer.print_region(self.condition, print_entry_block_args=False)
        printer.print_string(" do ")
        printer.print_region(self.body)
        printer.print_op_attributes(self.attributes, print_keyword=True)

    def verify_(self) -> None:
        require_types(self.result_types, self.operand_types, "the results")
        _check_condition(_yielded(self.condition, self.operand_types).operands)
        end = _yielded(self.body, self.operand_types)
        require_types(end.operand_types, self.operand_types, "the yielded values")
