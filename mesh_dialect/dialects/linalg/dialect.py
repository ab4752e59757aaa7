"""The linalg ops with a written body, softmax, and the dialect that holds them all."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

from xdsl.dialects import linalg
from xdsl.dialects.builtin import (
    AnyFloat,
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    IndexType,
    IntegerAttr,
    ShapedType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops as xdsl_ops
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    SameVariadicOperandSize,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from mesh_dialect.dialects.definitions import (
    create_parsed,
    extended,
    parse_arrow_types,
    parse_block_argument,
    print_arrow_types,
    require,
    require_dimension,
    require_shape,
    sizes_of,
    standing_in,
)
from mesh_dialect.dialects.linalg import named, syntax
from mesh_dialect.dialects.linalg.checks import TensorSemantics, check_outputs, check_structured
from mesh_dialect.dialects.linalg.structured import (
    OPS_WITH_WRITTEN_BODY,
    indexing_maps,
    rank_of,
    scalar_of,
    structured,
)
from mesh_dialect.dialects.packing import packing_ops
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.ir.syntax import parse_optional_key, print_parts

_ITERATORS: dict[Any, IteratorTypeAttr] = {
    kind.value: IteratorTypeAttr(kind) for kind in IteratorType
}


@lru_cache(maxsize=256)
def _iterator_types(written: ArrayAttr[Any]) -> ArrayAttr[Any]:
    return ArrayAttr(
        _ITERATORS.get(kind.data, kind) if isinstance(kind, StringAttr) else kind
        for kind in written
    )


class GenericOp(xdsl_ops.GenericOp):
    traits = traits_def(TensorSemantics())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, traits = parser.pos, parser.parse_attribute()
        entries: dict[str, Attribute] = (
            {**traits.data} if isinstance(traits, DictionaryAttr) else {}
        )
        if not isinstance(kinds := entries.get("iterator_types"), ArrayAttr):
            parser.raise_error("expected a dictionary with indexing_maps and iterator_types", start)
        entries["iterator_types"] = _iterator_types(kinds)
        inputs, outputs = syntax.parse_ins_outs(parser)
        if parse_optional_key(parser, "attrs"):
            entries |= parser.parse_optional_attr_dict()
        entries |= syntax.segment_sizes(len(inputs), len(outputs))
        body = parser.parse_region()
        types = parse_arrow_types(parser)
        while parser.parse_optional_punctuation(","):  # xDSL also reads them without parentheses
            types.append(parser.parse_type())
        return create_parsed(cls, inputs + outputs, types, entries, [body])

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        view = structured(self)
        require("window" not in view.iterators, "a loop is either parallel or a reduction")
        require(len(self.body.block.args) == len(self.operands), "its body needs an argument each")
        check_structured(self, view)


class IndexOp(xdsl_ops.IndexOp):
    traits = traits_def()

    def verify_(self) -> None:
        parent = self.parent_op()
        require(parent and parent.name in OPS_WITH_WRITTEN_BODY, "it belongs in a linalg op's body")
        require(not self.operands and self.result_types == (IndexType(),), "it gives one index")
        assert parent is not None
        loops = max((map_.num_dims for map_ in indexing_maps(parent)), default=0)
        require_dimension(integer(self, "dim"), loops)


def _parse_payload(parser: Parser) -> tuple[Any, dict[str, Attribute]] | None:
    """The short form of a body: `{ arith.addf }`."""
    if not parser.parse_optional_punctuation("{"):
        return None
    start, name = parser.pos, parser.parse_identifier_or_str_literal()
    if (op_class := parser.ctx.get_optional_op(name)) is None:
        parser.raise_error(f"operation {name} is not registered", start)
    entries = parser.parse_optional_attr_dict()
    parser.parse_punctuation("}")
    return op_class, entries


def _parse_body(
    parser: Parser, payload: Any, seen: Sequence[SSAValue], output: SSAValue, flip: bool
) -> Region:
    if payload is None:
        arguments = parser.parse_list(parser.Delimiter.PAREN, lambda: parse_block_argument(parser))
        return parser.parse_region(arguments)
    block = Block(arg_types=[scalar_of(value) for value in seen])
    operands = (block.args[-1], *block.args[:-1]) if flip else block.args
    op = create_parsed(payload[0], operands, [scalar_of(output)], payload[1])
    block.add_ops([op, xdsl_ops.YieldOp(op.results[0])])
    return Region(block)


def _print_payload(printer: Printer, block: Block, operands: Sequence[SSAValue]) -> bool:
    """Prints the short form, unless that would lose part of the body."""
    op, last = block.first_op, block.last_op
    if op is None or last is None or op.next_op is not last or op.regions or last.attributes:
        return False
    if tuple(op.operands) != tuple(operands) or tuple(last.operands) != tuple(op.results):
        return False
    if len(op.results) != 1 or not operands or not isinstance(op, IRDLOperation):
        return False
    defined = op.get_irdl_definition().properties
    entries = {k: v for k, v in op.properties.items() if v != defined[k].default_value}
    print_parts(printer, f" {{ {op.name}", entries | op.attributes, " }")
    return True


def _print_long_body(op: Operation, printer: Printer) -> None:
    printer.print_string(" (")
    printer.print_list(op.regions[0].block.args, printer.print_block_argument)
    printer.print_string(") ")
    printer.print_region(op.regions[0], print_entry_block_args=False)


@irdl_op_definition
class ReduceOp(named.StructuredView, LinalgStructuredOperation):
    """xDSL's takes one input, and keeps its element type."""

    name = "linalg.reduce"
    dimensions = prop_def(DenseArrayBase.constr(i64))
    irdl_options = (SameVariadicOperandSize(),)
    traits = traits_def(TensorSemantics())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, payload = parser.pos, _parse_payload(parser)
        inputs, outputs = syntax.parse_ins_outs(parser)
        if not inputs or len(inputs) != len(outputs):
            parser.raise_error("linalg.reduce needs an output for each input", start)
        entries, operands = syntax.parse_dimensions(parser, "dimensions"), inputs + outputs
        body = _parse_body(parser, payload, operands, outputs[-1], flip=True)
        return create_parsed(cls, operands, syntax.tensor_types(outputs), entries, [body])

    def print(self, printer: Printer) -> None:
        block = self.body.block
        is_short = len(block.args) == 2 and _print_payload(printer, block, block.args[::-1])
        syntax.print_ins_outs(self, printer)
        syntax.print_dimensions(self, printer, "dimensions")
        if not is_short:
            _print_long_body(self, printer)

    def verify_(self) -> None:
        require(self.inputs, "it needs an input")
        reduced = ints(self, "dimensions")
        require(list(reduced) == sorted(set(reduced)), "its dimensions must be in rising order")
        for dimension in reduced:
            require_dimension(dimension, rank_of(self.inputs[0]))
        require(len(self.body.block.args) == len(self.operands), "its body needs an argument each")
        check_structured(self, structured(self))


@irdl_op_definition
class MapOp(IRDLOperation):
    """Its body has an argument for the output in LLVM 22, and none in 19."""

    name = "linalg.map"
    inputs = var_operand_def(ShapedType)
    init = operand_def(ShapedType)
    result = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(TensorSemantics())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, payload = parser.pos, _parse_payload(parser)
        inputs, outputs = syntax.parse_ins_outs(parser)
        if len(outputs) != 1:
            parser.raise_error("linalg.map has one output", start)
        entries = parser.parse_optional_attr_dict()
        body = _parse_body(parser, payload, inputs, outputs[0], flip=False)
        return create_parsed(cls, inputs + outputs, syntax.tensor_types(outputs), entries, [body])

    def print(self, printer: Printer) -> None:
        block = self.body.block
        is_short = _print_payload(printer, block, block.args[: len(self.inputs)])
        syntax.print_ins_outs(self, printer)
        printer.print_op_attributes(self.attributes)
        if not is_short:
            _print_long_body(self, printer)

    def verify_(self) -> None:
        written = self.body.block.arg_types
        expected = tuple(map(scalar_of, self.operands))
        require(written in (expected, expected[:-1]), "its body's arguments do not fit its inputs")
        for value in self.inputs:
            require_shape(value, sizes_of(self.init), "input")
        check_structured(self, structured(self))


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    name = "linalg.softmax"
    input = operand_def(ShapedType)
    output = operand_def(ShapedType)
    result = var_result_def(TensorType)
    dimension = prop_def(IntegerAttr)
    traits = traits_def(TensorSemantics())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = parser.parse_optional_attr_dict()
        parser.parse_characters("dimension")
        with parser.in_parens():
            entries["dimension"] = IntegerAttr(parser.parse_integer(), i64)
        operands = syntax.parse_one_in_one_out(parser)
        return create_parsed(cls, operands, parse_arrow_types(parser), entries)

    def print(self, printer: Printer) -> None:
        print_parts(printer, self.attributes, f" dimension({self.dimension.value.data})")
        syntax.print_ins_outs(self, printer)
        print_arrow_types(self, printer)

    def verify_(self) -> None:
        check_outputs(self, [self.output])
        require_shape(self.output, sizes_of(self.input), "output")
        require_dimension(self.dimension.value.data, rank_of(self.input))
        require(all(isinstance(scalar_of(v), AnyFloat) for v in self.operands), "it takes floats")


Linalg = extended(
    linalg.Linalg,
    [
        GenericOp,
        IndexOp,
        MapOp,
        standing_in(ReduceOp, linalg.Linalg),
        SoftmaxOp,
        *named.OPS,
        *packing_ops("linalg"),
    ],
    named.ATTRIBUTES,
)
