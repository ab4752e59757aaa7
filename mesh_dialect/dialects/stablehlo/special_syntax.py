"""The custom forms that belong to a single op."""

import re
from typing import Any, cast

from xdsl.dialects.builtin import IntegerAttr, StringAttr, SymbolRefAttr, TensorType, i32
from xdsl.dialects.utils import parse_assignment
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.parser import Parser
from xdsl.printer import Printer

from mesh_dialect.dialects.definitions import parse_block_argument
from mesh_dialect.dialects.elements import is_quantized
from mesh_dialect.dialects.properties import data_of, integer, ints, ints_in
from mesh_dialect.dialects.stablehlo import syntax
from mesh_dialect.dialects.stablehlo.attributes import (
    ComparisonDirectionAttr,
    ComparisonTypeAttr,
    ConvAttr,
    DotAttr,
)
from mesh_dialect.dialects.stablehlo.dimensions import DotDimensionNumbers
from mesh_dialect.dialects.stablehlo.op_table import TableOp, bool_array, int_array, pairs_attr
from mesh_dialect.dialects.stablehlo.syntax import (
    Value,
    create,
    parse_operands,
    parse_tail,
    print_attributes,
    print_tail,
    print_values,
)
from mesh_dialect.dialects.xdsl_internals import print_as
from mesh_dialect.ir.syntax import (
    expect,
    format_pairs,
    parse_integer,
    parse_integers,
    parse_pairs,
    print_parts,
)
from mesh_dialect.ir.types import element_of, tensor_type


class Constant:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        if parser.parse_optional_punctuation(
            "("
        ):  # The literal of a quantized one has another type.
            parser.parse_punctuation(")")
            entries: dict[str, Attribute] = parser.parse_optional_properties_dict()
            entries |= parser.parse_optional_attr_dict()
            parser.parse_punctuation(":")
            return cls.create(
                result_types=parser.parse_function_type().outputs.data, attributes=entries
            )
        attributes = parser.parse_optional_attr_dict()
        start = parser.pos
        value = parser.parse_attribute()
        type_ = getattr(value, "type", None)
        if not isinstance(type_, TensorType):
            parser.raise_error("expected the elements of a tensor", start)
        return cls.create(result_types=[type_], properties={"value": value}, attributes=attributes)

    def print(self, op: Operation, printer: Printer) -> None:
        print_parts(printer, op.attributes, " ", op.properties["value"])

    def is_lossless(self, op: Operation) -> bool:
        return not is_quantized(op.results[0])


class Compare:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        direction = syntax.enum_value(ComparisonDirectionAttr).parse(parser)
        properties = {"comparison_direction": direction}
        parser.parse_punctuation(",")
        operands = [parser.parse_unresolved_operand()]
        parser.parse_punctuation(",")
        operands.append(parser.parse_unresolved_operand())
        if parser.parse_optional_punctuation(","):
            properties["compare_type"] = syntax.enum_value(ComparisonTypeAttr).parse(parser)
        return parse_tail(cls, parser, operands, properties)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands, f" {data_of(op, 'comparison_direction')}, ")
        if "compare_type" in op.properties:
            printer.print_string(f", {data_of(op, 'compare_type')}")
        print_tail(op, printer, op.properties)


class Slice:
    NAMES = ("start_indices", "limit_indices", "strides")

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        def parse_range() -> tuple[int, int, int]:
            start = parse_integer(parser)
            parser.parse_punctuation(":")
            limit = parse_integer(parser)
            stride = parse_integer(parser) if parser.parse_optional_punctuation(":") else 1
            return start, limit, stride

        operand = parser.parse_unresolved_operand()
        ranges = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_range)
        properties: dict[str, Attribute] = {
            name: int_array(entry[i] for entry in ranges) for i, name in enumerate(self.NAMES)
        }
        return parse_tail(cls, parser, [operand], properties)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        ranges = [
            f"{start}:{limit}" + (f":{stride}" if stride != 1 else "")
            for start, limit, stride in zip(*(ints(op, n) for n in self.NAMES), strict=False)
        ]
        printer.print_string(f" [{', '.join(ranges)}]")
        print_tail(op, printer, self.NAMES)


class DotGeneral:
    KEYS: syntax.Keys = {  # noqa: RUF012
        "precision": ("precision_config", syntax.PRECISIONS),
        "algorithm": ("algorithm", syntax.ALGORITHM),
    }

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        def parse_pair() -> tuple[tuple[int, ...], tuple[int, ...]]:
            parser.parse_punctuation("=")
            lhs = parse_integers(parser)
            parser.parse_keyword("x")
            rhs = parse_integers(parser)
            parser.parse_optional_punctuation(",")
            return lhs, rhs

        operands = parse_operands(parser)
        batching = parse_pair() if parser.parse_optional_keyword("batching_dims") else ((), ())
        parser.parse_keyword("contracting_dims")
        numbers = DotAttr(DotDimensionNumbers(*batching, *parse_pair()))
        properties = {"dot_dimension_numbers": numbers, **syntax.parse_keys(parser, self.KEYS)}
        return parse_tail(cls, parser, operands, properties)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        lists = [list(d) for d in vars(data_of(op, "dot_dimension_numbers")).values()]
        entries = [f"batching_dims = {lists[0]} x {lists[1]}"] if lists[0] else []
        entries.append(f"contracting_dims = {lists[2]} x {lists[3]}")
        printer.print_string(", " + ", ".join(entries + syntax.format_keys(op, self.KEYS)))
        print_tail(op, printer, op.properties)


def _parse_padding(parser: Parser) -> Attribute:
    return pairs_attr(parse_pairs(parser, "a [low, high] pair for each spatial dimension"))


def _parse_flags(parser: Parser) -> Attribute:
    flags = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
    return bool_array(map(bool, flags))


class Convolution:
    WINDOW: syntax.Keys = {  # noqa: RUF012
        "stride": ("window_strides", syntax.NUMBERS),
        "pad": ("padding", Value(_parse_padding, lambda attr: format_pairs(ints_in(attr) or ()))),
        "lhs_dilate": ("lhs_dilation", syntax.NUMBERS),
        "rhs_dilate": ("rhs_dilation", syntax.NUMBERS),
        "reverse": (
            "window_reversal",
            Value(_parse_flags, lambda attr: str(list(map(bool, attr.get_values()))).lower()),
        ),
    }

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operands = parser.parse_op_args_list()
        expect(parser, "dim_numbers", "=")
        numbers = ConvAttr(ConvAttr.parse_layouts(parser))
        expect(parser, ",", "window", "=")
        with parser.in_braces():
            window = syntax.parse_keys(parser, self.WINDOW)
        return parse_tail(cls, parser, operands, {"dimension_numbers": numbers, **window})

    def print(self, op: Operation, printer: Printer) -> None:
        printer.print_operands(op.operands)
        window = ", ".join(syntax.format_keys(op, self.WINDOW))
        layouts = cast(ConvAttr, op.properties["dimension_numbers"]).layouts()
        printer.print_string(f" dim_numbers = {layouts}, window = {{{window}}}")
        print_tail(op, printer, ["dimension_numbers", *(name for name, _ in self.WINDOW.values())])


_COMMUTATIVE = {
    f"stablehlo.{name}" for name in ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
}


class Reduce:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        def parse_pair() -> tuple[Any, Any]:
            with parser.in_parens():
                operand = parser.parse_unresolved_operand()
                expect(parser, "init", ":")
                return operand, parser.parse_unresolved_operand()

        pairs = parser.parse_comma_separated_list(parser.Delimiter.NONE, parse_pair)
        applied = None
        if parser.parse_optional_keyword("applies"):
            start = parser.pos
            applied = parser.ctx.get_optional_op(parser.parse_identifier())
            if applied is None or len(pairs) != 1:
                parser.raise_error("'applies' takes a binary op, and one operand", start)
        expect(parser, "across", "dimensions", "=")
        properties: dict[str, Attribute] = {"dimensions": int_array(parse_integers(parser))}
        operands = [pair[side] for side in (0, 1) for pair in pairs]
        op = parse_tail(cls, parser, operands, properties)
        if applied is None:
            op.add_region(self._parse_reducer(parser, len(pairs)))
        else:
            scalar = tensor_type((), element_of(op.operands[0]))
            block = Block(arg_types=[scalar, scalar])
            combined = applied.create(operands=block.args, result_types=[scalar])
            end = parser.ctx.get_op("stablehlo.return").create(operands=combined.results)
            block.add_ops([combined, end])
            op.add_region(Region(block))
        return op

    def _parse_reducer(self, parser: Parser, count: int) -> Region:
        parser.parse_keyword("reducer")
        firsts, seconds = [], []
        for _ in range(count):
            with parser.in_parens():
                firsts.append(parse_block_argument(parser))
                parser.parse_punctuation(",")
                seconds.append(parse_block_argument(parser))
        return parser.parse_region(firsts + seconds)

    def _applied(self, op: Operation) -> Operation | None:
        block = op.regions[0].block
        first, last = block.first_op, block.last_op
        if first is None or last is None or first.next_op is not last or len(op.results) != 1:
            return None
        compact = (
            first.name in _COMMUTATIVE
            and not first.attributes
            and tuple(first.operands) == tuple(block.args)
            and tuple(last.operands) == tuple(first.results)
            and element_of(first.results[0]) == element_of(op.operands[0])
        )
        return first if compact else None

    def print(self, op: Operation, printer: Printer) -> None:
        count = len(op.results)
        for i in range(count):
            operand, initial = op.operands[i], op.operands[count + i]
            print_parts(printer, ", (" if i else "(", operand, " init: ", initial, ")")
        if applied := self._applied(op):
            printer.print_string(f" applies {applied.name}")
        printer.print_string(f" across dimensions = {list(ints(op, 'dimensions'))}")
        print_tail(op, printer, op.properties)
        if applied:
            return
        printer.print_string(" reducer")
        arguments = op.regions[0].block.args
        for i in range(count):
            with printer.in_parens():
                printer.print_list(arguments[i::count], printer.print_block_argument)
            printer.print_string(" ")
        printer.print_region(op.regions[0], print_entry_block_args=False)


class While:
    def is_lossless(self, op: Operation) -> bool:
        """The form has one list of types, but a size may be `?` in a region and not outside."""
        others = op.result_types, *(region.block.arg_types for region in op.regions)
        return all(tuple(types) == tuple(op.operand_types) for types in others)

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        carried = parser.parse_list(parser.Delimiter.PAREN, lambda: parse_assignment(parser))
        types = []
        if carried:
            parser.parse_punctuation(":")
            types = syntax.parse_types(parser)
        written = parser.parse_optional_attr_dict_with_keyword()
        attributes = dict(written.data) if written else {}
        op = create(cls, parser, [c[1] for c in carried], (types, types), {}, attributes)
        arguments = [c[0].resolve(type_) for c, type_ in zip(carried, types, strict=True)]
        for keyword in ("cond", "do"):
            parser.parse_keyword(keyword)
            op.add_region(parser.parse_region(arguments))
        return op

    def print(self, op: Operation, printer: Printer) -> None:
        condition, body = op.regions
        printer.print_string("(")
        for i, operand in enumerate(op.operands):
            printer.print_string(", " if i else "")
            # Both regions go by the same argument names.
            name = printer.print_ssa_value(condition.block.args[i])
            print_as(printer, body.block.args[i], name)
            print_values(printer, [operand], " = ")
        print_parts(printer, ") : " if op.operands else ")", op.operand_types)
        printer.print_op_attributes(op.attributes, print_keyword=True)
        for keyword, region in ((" cond ", condition), (" do ", body)):
            printer.print_string(keyword)
            printer.print_region(region, print_entry_block_args=False)


class OptimizationBarrier:
    def is_lossless(self, op: Operation) -> bool:
        return tuple(op.result_types) == tuple(op.operand_types)

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        attributes = parser.parse_optional_attr_dict()
        operands = parse_operands(parser)
        if not operands:
            parser.parse_op_args_list()
            return cls.create(attributes=attributes)
        op = parse_tail(cls, parser, operands, {}, syntax.PairwiseTypes())
        op.attributes.update(attributes)
        return op

    def print(self, op: Operation, printer: Printer) -> None:
        print_attributes(printer, op)
        print_values(printer, op.operands)
        print_parts(printer, " : " if op.operands else "()", op.operand_types)


class ReducePrecision:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operands = parse_operands(parser)
        expect(parser, "format", "=")
        start = parser.pos
        match = re.fullmatch(r"e(\d{1,9})m(\d{1,9})", parser.parse_identifier())
        if match is None:
            parser.raise_error("expected a format such as e5m10", start)
        properties: dict[str, Attribute] = {
            "exponent_bits": IntegerAttr(int(match[1]), i32),
            "mantissa_bits": IntegerAttr(int(match[2]), i32),
        }
        return parse_tail(cls, parser, operands, properties, syntax.SAME)

    def print(self, op: Operation, printer: Printer) -> None:
        bits = integer(op, "exponent_bits"), integer(op, "mantissa_bits")
        print_parts(printer, " ", op.operands, f", format = e{bits[0]}m{bits[1]}")
        print_tail(op, printer, op.properties, syntax.SAME)


class CustomCall:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        properties: dict[str, Attribute] = {"call_target_name": parser.parse_symbol_name()}
        return parse_tail(cls, parser, parser.parse_op_args_list(), properties)

    def print(self, op: Operation, printer: Printer) -> None:
        target = SymbolRefAttr(data_of(op, "call_target_name"))
        print_parts(printer, " ", target, "(", op.operands, ")")
        print_tail(op, printer, ["call_target_name"])


class Composite:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        properties: dict[str, Attribute] = {"name": StringAttr(parser.parse_str_literal())}
        return parse_tail(cls, parser, parse_operands(parser), properties)

    def print(self, op: Operation, printer: Printer) -> None:
        print_parts(printer, " ", op.properties["name"])
        print_values(printer, op.operands)
        print_tail(op, printer, ["name"])


class GetTupleElement:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operand = parser.parse_unresolved_operand()
        with parser.in_square_brackets():
            index = IntegerAttr(parser.parse_integer(), i32)
        return parse_tail(cls, parser, [operand], {"index": index})

    def print(self, op: Operation, printer: Printer) -> None:
        print_parts(printer, " ", op.operands, f"[{integer(op, 'index')}]")
        print_tail(op, printer, ["index"])


class TopK:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        with parser.in_parens():
            operands = parse_operands(parser)
            properties = syntax.parse_keys(parser, {"k": ("k", syntax.NUMBER)})
        return parse_tail(cls, parser, operands, properties, syntax.ArrowTypes())

    def print(self, op: Operation, printer: Printer) -> None:
        print_parts(printer, "(", op.operands, f", k = {integer(op, 'k')})")
        print_tail(op, printer, ["k"], syntax.ArrowTypes())
