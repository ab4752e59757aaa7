"""xDSL's scf, in every spelling of MLIR's, with the types of what its regions yield checked."""

from typing import Any, Self

from xdsl.dialects import scf
from xdsl.dialects.builtin import IndexType, i1
from xdsl.dialects.utils import parse_assignment
from xdsl.ir import Block, Region
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from mesh_dialect.dialects.definitions import (
    extended,
    parse_arrow_types,
    print_parts,
    require,
    require_types,
    terminator_of,
)
from mesh_dialect.dialects.forall import ForallOp, InParallelOp

_UNSIGNED = "unsigned loops (`scf.for unsigned`, `unsignedCmp`) are not supported"


def _parse_body(parser: Parser, arguments: Any = None, end: Any = scf.YieldOp) -> Region:
    """An `end` without operands may be left out."""
    region = parser.parse_region(arguments)
    if not region.blocks:
        region.add_block(Block())
    block = region.blocks[-1]
    if block.last_op is None or not block.last_op.has_trait(
        IsTerminator, value_if_unregistered=False
    ):
        block.add_op(end())
    return region


def _parse_assignments(parser: Parser) -> list[Any]:
    pairs = parser.parse_optional_comma_separated_list(
        parser.Delimiter.PAREN, lambda: parse_assignment(parser)
    )
    return pairs or []


def _resolve(parser: Parser, pairs: list[Any], types: Any) -> tuple[list[Any], list[Any]]:
    operands = parser.resolve_operands([use for _, use in pairs], types, parser.pos)
    return [name.resolve(t) for (name, _), t in zip(pairs, types, strict=True)], list(operands)


class ForOp(scf.ForOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        if parser.parse_optional_keyword("unsigned"):
            parser.raise_error(_UNSIGNED, start)
        counter = parser.parse_argument(expect_type=False)
        bounds = []
        for word in ("=", "to", "step"):
            parser.parse_characters(word)
            bounds.append(parser.parse_unresolved_operand())
        pairs = _parse_assignments(parser) if parser.parse_optional_keyword("iter_args") else []
        types = parse_arrow_types(parser)
        names, initial = _resolve(parser, pairs, types)
        index = parser.parse_type() if parser.parse_optional_punctuation(":") else IndexType()
        operands = [*(parser.resolve_operand(bound, index) for bound in bounds), *initial]
        body = _parse_body(parser, [counter.resolve(index), *names])
        attributes = parser.parse_optional_attr_dict()
        return cls.create(
            operands=operands, result_types=types, regions=[body], attributes=attributes
        )

    def verify_(self) -> None:
        require(self.get_attr_or_prop("unsignedCmp") is None, _UNSIGNED)
        scf.ForOp.verify_(self)
        require_types(self.result_types, self.iter_args.types, "its results")


class IfOp(scf.IfOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parser.parse_operand(i1)
        types = parse_arrow_types(parser)
        then = _parse_body(parser)
        otherwise = _parse_body(parser) if parser.parse_optional_keyword("else") else Region()
        return cls(condition, types, then, otherwise, parser.parse_optional_attr_dict())

    def verify_(self) -> None:
        scf.IfOp.verify_(self)
        require(self.false_region.blocks or not self.results, "it has results, so needs an else")
        for region in self.regions:
            if region.blocks:
                yielded = terminator_of(region, "scf.yield").operand_types
                require_types(yielded, self.result_types, "the yielded values")
                require(not region.block.args, "its regions take no arguments")


class ParallelOp(scf.ParallelOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        counters = parser.parse_list(
            parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False)
        )
        bounds = []
        for word in ("=", "to", "step"):
            parser.parse_characters(word)
            uses = parser.parse_op_args_list()
            bounds.append(parser.resolve_operands(uses, [IndexType()] * len(uses), parser.pos))
        uses = parser.parse_op_args_list() if parser.parse_optional_keyword("init") else []
        types = parse_arrow_types(parser)
        initial = parser.resolve_operands(uses, types, parser.pos)
        body = _parse_body(parser, [own.resolve(IndexType()) for own in counters], scf.ReduceOp)
        return cls.build(
            operands=[*bounds, initial],
            result_types=[types],
            regions=[body],
            attributes=parser.parse_optional_attr_dict(),
        )

    def verify_(self) -> None:
        require(self.step, "it needs a counter")
        scf.ParallelOp.verify_(self)


class ReduceOp(scf.ReduceOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        """MLIR puts commas between the regions, and xDSL none."""
        operands: Any = []
        if parser.parse_optional_punctuation("("):
            uses = parser.parse_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
            parser.parse_punctuation(":")
            types = parser.parse_list(parser.Delimiter.NONE, parser.parse_type)
            parser.parse_punctuation(")")
            operands = parser.resolve_operands(uses, types, parser.pos)
        regions = []
        for _ in operands:
            if regions:
                parser.parse_optional_punctuation(",")
            regions.append(parser.parse_region())
        attributes = parser.parse_optional_attr_dict()
        return cls.create(operands=operands, regions=regions, attributes=attributes)

    def print(self, printer: Printer) -> None:
        if self.args:
            print_parts(printer, "(", self.args, " : ", self.operand_types, ") ")
        printer.print_list(self.regions, printer.print_region)
        printer.print_op_attributes(self.attributes)


class WhileOp(scf.WhileOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        pairs = _parse_assignments(parser)
        parser.parse_punctuation(":")
        signature = parser.parse_function_type()
        names, operands = _resolve(parser, pairs, signature.inputs.data)
        before = parser.parse_region(names)
        parser.parse_characters("do")
        op = cls(operands, signature.outputs.data, before, parser.parse_region())
        if attributes := parser.parse_optional_attr_dict_with_keyword():
            op.attributes |= attributes.data
        return op

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        before, after = self.regions
        carried, passed = self.operand_types, self.result_types
        forwarded = terminator_of(before, "scf.condition").operand_types[1:]
        require_types(before.block.arg_types, carried, "the first region's arguments")
        require_types(forwarded, passed, "the values of scf.condition")
        require_types(after.block.arg_types, passed, "the second region's arguments")
        require_types(
            terminator_of(after, "scf.yield").operand_types, carried, "the yielded values"
        )


Scf = extended(scf.Scf, [ForallOp, ForOp, IfOp, InParallelOp, ParallelOp, ReduceOp, WhileOp])
