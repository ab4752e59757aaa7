"""The ops that torch-mlir leaves beside linalg: scan, scatter and sort."""

from typing import Any

from xdsl.dialects.builtin import DenseArrayBase, i1, i32
from xdsl.ir import Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from mesh_dialect.dialects.definitions import (
    require,
    require_dimension,
    require_types,
    terminator_of,
)
from mesh_dialect.dialects.properties import integer
from mesh_dialect.dialects.stablehlo import syntax
from mesh_dialect.dialects.stablehlo.op_table import ANY, INT, INTS, SOME, Count, TableOp, define
from mesh_dialect.ir.syntax import print_parts
from mesh_dialect.ir.types import element_of, shape_of

_SEGMENTS = "operandSegmentSizes"


class _Syntax:
    """`{attributes} key(value) {attributes} ins(...) outs(...) {body} -> types`"""

    def __init__(self, **keys: syntax.Value) -> None:
        self.keys = keys

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        def group(keyword: str) -> list[SSAValue]:
            if not parser.parse_optional_keyword(keyword):
                return []
            with parser.in_parens():
                operands, start = syntax.parse_operands(parser), parser.pos
                parser.parse_punctuation(":")
                return list(parser.resolve_operands(operands, syntax.parse_types(parser), start))

        attributes = parser.parse_optional_attr_dict()
        for key, value in self.keys.items():
            parser.parse_keyword(key)
            with parser.in_parens():
                attributes[key] = value.parse(parser)
        attributes |= parser.parse_optional_attr_dict()
        inputs, outputs = group("ins"), group("outs")
        attributes[_SEGMENTS] = DenseArrayBase.from_list(i32, [len(inputs), len(outputs)])
        body = parser.parse_region()
        parser.parse_punctuation("->")
        types = syntax.parse_types(parser)
        return cls.create(
            operands=inputs + outputs, result_types=types, attributes=attributes, regions=[body]
        )

    def print(self, op: Operation, printer: Printer) -> None:
        keys = "".join(f" {key}({v.format(op.properties[key])})" for key, v in self.keys.items())
        is_scatter, count = op.name == "tm_tensor.scatter", len(op.results)
        printer.print_string("" if is_scatter else keys)
        syntax.print_attributes(printer, op, (*self.keys, _SEGMENTS))
        printer.print_string(keys if is_scatter else "")
        for keyword, values in (("ins", op.operands[:-count]), ("outs", op.operands[-count:])):
            if values:
                print_parts(printer, f" {keyword}(", values, " : ", [v.type for v in values], ")")
        printer.print_string(" ")
        printer.print_region(op.regions[0])
        print_parts(printer, " -> ", op.result_types)


def _check(op: Operation) -> None:
    is_sort, end = op.name == "tm_tensor.sort", terminator_of(op.regions[0], "tm_tensor.yield")
    require_types(op.result_types, op.operand_types[-len(op.results) :], "the results")
    require(not is_sort or len(op.operands) == len(op.results), "it needs a result for each tensor")
    pairs = [element_of(v) for v in op.results[: None if is_sort else 1] for _ in range(2)]
    require_types(op.regions[0].block.arg_types, pairs, "the body's arguments")
    require_types(end.operand_types, [i1] if is_sort else pairs[:1], "the yielded values")
    if "dimension" in op.properties:
        require_dimension(integer(op, "dimension"), len(shape_of(op.operands[0])))


def _define(name: str, counts: tuple[Count, Count], more: Any = (), **keys: syntax.Value) -> Any:
    kinds = dict.fromkeys(keys, INT) | dict.fromkeys(more, INTS)
    arguments = f"tm_tensor.{name}", counts[0], _Syntax(**keys), _check, kinds, {_SEGMENTS: INTS}
    return define(*arguments, results=counts[1], regions=1)


# fmt: off
TMTensor = Dialect("tm_tensor", [
    _define("scan", (3, 2), dimension=syntax.NUMBER, inclusive=syntax.FLAG),
    _define("scatter", (3, 1), ["dimension_map"], unique_indices=syntax.FLAG),
    _define("sort", (SOME, SOME), dimension=syntax.NUMBER),
    define("tm_tensor.yield", ANY, syntax.Return(), results=0, traits=(IsTerminator(),),
           tensors_only=False),
])
# fmt: on
