"""`scf.forall`, which xDSL lacks, and the two ops that end its body."""

from collections.abc import Sequence
from typing import Any, Self

from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IndexType, TensorType, i64
from xdsl.dialects.utils import DynamicIndexList, parse_assignment
from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, NoTerminator

from mesh_dialect.dialects.definitions import (
    parse_arrow_types,
    require,
    require_types,
    terminator_of,
)
from mesh_dialect.dialects.properties import ints
from mesh_dialect.dialects.slices import mixed
from mesh_dialect.ir.syntax import parse_integer, print_parts

_INTEGERS = DenseArrayBase.constr(i64)
_BOUNDS = "staticLowerBound", "staticUpperBound", "staticStep"
Bounds = list[int | SSAValue]


@irdl_op_definition
class ParallelInsertSliceOp(IRDLOperation):
    name = "tensor.parallel_insert_slice"
    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    offsets = var_operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    strides = var_operand_def(IndexType)
    static_offsets = prop_def(_INTEGERS)
    static_sizes = prop_def(_INTEGERS)
    static_strides = prop_def(_INTEGERS)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    custom_directives = (DynamicIndexList,)
    assembly_format = (
        "$source `into` $dest `` custom<DynamicIndexList>($offsets, $static_offsets) "
        "custom<DynamicIndexList>($sizes, $static_sizes) "
        "custom<DynamicIndexList>($strides, $static_strides) "
        "attr-dict `:` type($source) `into` type($dest)"
    )

    def verify_(self) -> None:
        require(isinstance(self.parent_op(), InParallelOp), f"it must be in {InParallelOp.name}")
        for name in ("offsets", "sizes", "strides"):
            _check_list(ints(self, f"static_{name}"), getattr(self, name))


@irdl_op_definition
class InParallelOp(IRDLOperation):
    name = "scf.forall.in_parallel"
    body = region_def("single_block")
    traits = traits_def(IsTerminator(), NoTerminator())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        body = parser.parse_region()
        if not body.blocks:
            body.add_block(Block())
        return cls.create(regions=[body], attributes=parser.parse_optional_attr_dict())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_region(self.body, print_empty_block=False)
        printer.print_op_attributes(self.attributes)


def _check_list(static: Sequence[int], dynamic: Sequence[SSAValue]) -> None:
    require(static.count(DYNAMIC_INDEX) == len(dynamic), "each dynamic entry needs one operand")


def _parse_bounds(parser: Parser) -> Bounds:
    def entry() -> int | SSAValue:
        use = parser.parse_optional_unresolved_operand()
        return parse_integer(parser) if use is None else parser.resolve_operand(use, IndexType())

    return parser.parse_list(parser.Delimiter.PAREN, entry)


@irdl_op_definition
class ForallOp(IRDLOperation):
    name = "scf.forall"
    lower = var_operand_def(IndexType)
    upper = var_operand_def(IndexType)
    step = var_operand_def(IndexType)
    outputs = var_operand_def(TensorType)
    staticLowerBound = prop_def(_INTEGERS)
    staticUpperBound = prop_def(_INTEGERS)
    staticStep = prop_def(_INTEGERS)
    mapping = opt_prop_def()
    res = var_result_def(TensorType)
    body = region_def("single_block")
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @property
    def bounds(self) -> list[Bounds]:
        """The lower bounds, the upper bounds and the steps."""
        dynamic = self.lower, self.upper, self.step
        return [mixed(ints(self, name), own) for name, own in zip(_BOUNDS, dynamic, strict=True)]

    def verify_(self) -> None:
        rank = len(ints(self, _BOUNDS[0]))
        for name, own in zip(_BOUNDS, (self.lower, self.upper, self.step), strict=True):
            require(len(ints(self, name)) == rank > 0, "each counter needs two bounds and a step")
            _check_list(ints(self, name), own)
        require_types(self.result_types, self.outputs.types, "its results")
        block = self.body.block
        expected = [IndexType()] * rank + [*self.outputs.types]
        require_types(block.arg_types, expected, "the body's arguments")
        for op in terminator_of(self.body, InParallelOp.name).regions[0].ops:
            is_insertion = isinstance(op, ParallelInsertSliceOp) and op.dest in block.args[rank:]
            require(is_insertion, f"{InParallelOp.name} may only insert into its shared_outs")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        counters = parser.parse_list(
            parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False)
        )
        bounds: list[Bounds] = [[0] * len(counters), [], [1] * len(counters)]
        if parser.parse_optional_keyword("in"):
            bounds[1] = _parse_bounds(parser)
        else:
            for place, word in enumerate(("=", "to", "step")):
                parser.parse_characters(word)
                bounds[place] = _parse_bounds(parser)
        pairs: list[Any] = []
        if parser.parse_optional_keyword("shared_outs"):
            pairs = parser.parse_list(parser.Delimiter.PAREN, lambda: parse_assignment(parser))
        types = parse_arrow_types(parser)
        outputs = parser.resolve_operands([use for _, use in pairs], types, parser.pos)
        arguments = [counter.resolve(IndexType()) for counter in counters]
        arguments += (name.resolve(type_) for (name, _), type_ in zip(pairs, types, strict=True))
        body = parser.parse_region(arguments)
        if not isinstance(body.block.last_op, InParallelOp):
            body.block.add_op(InParallelOp.create(regions=[Region(Block())]))
        attributes = parser.parse_optional_attr_dict()
        properties = {"mapping": attributes.pop("mapping", None)}
        for name, own in zip(_BOUNDS, bounds, strict=True):
            static = [entry if isinstance(entry, int) else DYNAMIC_INDEX for entry in own]
            properties[name] = DenseArrayBase.from_list(i64, static)
        dynamic = [[entry for entry in own if isinstance(entry, SSAValue)] for own in bounds]
        return cls.build(
            operands=[*dynamic, outputs],
            result_types=[types],
            properties=properties,
            attributes=attributes,
            regions=[body],
        )

    def print(self, printer: Printer) -> None:
        lower, upper, step = (
            [str(e) if isinstance(e, int) else e for e in own] for own in self.bounds
        )
        arguments = self.body.block.args
        print_parts(printer, " (", arguments[: len(upper)], ")")
        if set(lower) == {"0"} and set(step) == {"1"}:
            print_parts(printer, " in (", upper, ")")
        else:
            print_parts(printer, " = (", lower, ") to (", upper, ") step (", step, ")")
        if self.outputs:
            printer.print_string(" shared_outs(")
            pairs = zip(arguments[len(upper) :], self.outputs, strict=True)
            printer.print_list(pairs, lambda pair: print_parts(printer, pair[0], " = ", pair[1]))
            print_parts(printer, ") -> (", self.result_types, ")")
        printer.print_string(" ")
        printer.print_region(
            self.body, print_entry_block_args=False, print_block_terminators=bool(self.outputs)
        )
        mapping = {} if self.mapping is None else {"mapping": self.mapping}
        printer.print_op_attributes(mapping | self.attributes)
