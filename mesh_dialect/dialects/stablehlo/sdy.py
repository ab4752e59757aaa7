"""Shardy's ops, as far as JAX emits them. `convert-sdy-to-mesh` checks the shardings."""

from typing import Any

from xdsl.dialects.builtin import IntegerAttr, StringAttr, i32
from xdsl.ir import Attribute, Dialect, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure, SymbolOpInterface

from mesh_dialect.dialects.definitions import parse_block_argument, require
from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.dialects.stablehlo import sdy_attributes as attrs
from mesh_dialect.dialects.stablehlo import syntax, verify_shapes
from mesh_dialect.dialects.stablehlo.base import ANY, INT, TableOp, define
from mesh_dialect.dialects.stablehlo.syntax import SAME, parse_tail, print_tail, print_values
from mesh_dialect.ir.types import shape_of


class _Mesh:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        name = parser.parse_symbol_name()
        parser.parse_punctuation("=")
        properties = {"sym_name": name, "mesh": attrs.SdyMeshAttr(attrs.parse_mesh(parser))}
        return cls.create(properties=properties, attributes=parser.parse_optional_attr_dict())

    def print(self, op: Operation, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(data_of(op, "sym_name"))
        printer.print_string(f" = {data_of(op, 'mesh')}")
        printer.print_op_attributes(op.attributes)


class _Constraint:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operand = parser.parse_unresolved_operand()
        sharding = attrs.TensorShardingAttr(attrs.parse_sharding(parser))
        return parse_tail(cls, parser, [operand], {"sharding": sharding}, SAME)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        printer.print_string(f" {data_of(op, 'sharding')}")
        print_tail(op, printer, op.properties, SAME)


def _parse_key(parser: Parser, key: str) -> None:
    parser.parse_keyword(key)
    parser.parse_punctuation("=")


class _Group:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operand = parser.parse_unresolved_operand()
        _parse_key(parser, "group_id")
        properties = {"group_id": syntax.NUMBER.parse(parser)}
        return parse_tail(cls, parser, [operand], properties, syntax.OperandTypes())

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        printer.print_string(f" group_id={integer(op, 'group_id')}")
        print_tail(op, printer, op.properties, syntax.OperandTypes())


_DIRECTIONS = ("NONE", "FORWARD", "BACKWARD", "BOTH")


class _Barrier:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operand = parser.parse_unresolved_operand()
        _parse_key(parser, "allowed_direction")
        direction = _DIRECTIONS.index(parser.parse_keyword_in(_DIRECTIONS))
        properties: dict[str, Attribute] = {"allowed_direction": IntegerAttr(direction, i32)}
        return parse_tail(cls, parser, [operand], properties, SAME)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        printer.print_string(f" allowed_direction={_DIRECTIONS[integer(op, 'allowed_direction')]}")
        print_tail(op, printer, op.properties, SAME)


class _Manual:
    SIDES = ("in_shardings", "out_shardings")

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operands = parser.parse_op_args_list()
        properties: dict[str, Attribute] = {}
        for side in self.SIDES:
            _parse_key(parser, side)
            properties[side] = attrs.ShardingPerValueAttr(attrs.parse_shardings(parser))
        _parse_key(parser, "manual_axes")
        axes = attrs.ManualAxesAttr.parse_parameter(parser)
        properties["manual_axes"] = attrs.ManualAxesAttr(axes)
        arguments = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parse_block_argument(parser)
        )
        body = parser.parse_region(arguments)
        op = parse_tail(cls, parser, operands, properties)
        op.add_region(body)
        return op

    def print(self, op: Operation, printer: Printer) -> None:
        properties: Any = op.properties
        printer.print_operands(op.operands)
        for side in self.SIDES:
            printer.print_string(f" {side}={properties[side].listed()}")
        printer.print_string(" manual_axes=")
        properties["manual_axes"].print_parameter(printer)
        printer.print_string(" (")
        printer.print_list(op.regions[0].block.args, printer.print_block_argument)
        printer.print_string(") ")
        printer.print_region(op.regions[0], print_entry_block_args=False)
        print_tail(op, printer, op.properties)


def _check_constraint(op: Operation) -> None:
    verify_shapes.pass_through(op)
    listed, rank = len(data_of(op, "sharding").dimensions), len(shape_of(op.operands[0]))
    # A maximal sharding lists no dimensions.
    require(listed in (0, rank), f"the sharding has {listed} dimensions, but the tensor has {rank}")


def _check_barrier(op: Operation) -> None:
    verify_shapes.pass_through(op)
    require(0 <= integer(op, "allowed_direction") < len(_DIRECTIONS), "unknown allowed_direction")


def _check_manual(op: Operation) -> None:
    require(len(op.regions[0].blocks) == 1, "the body must have one block")


_SHARDING = {"sharding": attrs.TensorShardingAttr}

# fmt: off
Sdy = Dialect("sdy", [
    define("sdy.mesh", 0, _Mesh(), None, {"sym_name": StringAttr, "mesh": attrs.SdyMeshAttr},
           results=0, traits=(SymbolOpInterface(),)),
    define("sdy.sharding_constraint", 1, _Constraint(), _check_constraint, _SHARDING, traits=()),
    define("sdy.reshard", 1, _Constraint(), _check_constraint, _SHARDING),
    define("sdy.sharding_group", 1, _Group(), None, {"group_id": INT}, results=0, traits=()),
    define("sdy.propagation_barrier", 1, _Barrier(), _check_barrier, {"allowed_direction": INT}),
    define("sdy.manual_computation", ANY, _Manual(), _check_manual,
           {**dict.fromkeys(_Manual.SIDES, attrs.ShardingPerValueAttr),
            "manual_axes": attrs.ManualAxesAttr},
           results=ANY, regions=1, traits=(), tensors_only=False),
    define("sdy.return", ANY, syntax.Return(), results=0, traits=(IsTerminator(), Pure()),
           tensors_only=False),
], attrs.ATTRIBUTES)
# fmt: on
