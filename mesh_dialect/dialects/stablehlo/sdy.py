"""Shardy's ops. `convert-sdy-to-mesh` checks the shardings."""

from typing import Any

from xdsl.dialects.builtin import IntegerAttr, StringAttr, i32
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure, SymbolOpInterface

from mesh_dialect.dialects.definitions import parse_block_argument, require, terminator_of
from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.dialects.stablehlo import sdy_attributes as attrs
from mesh_dialect.dialects.stablehlo import special_syntax, syntax, verify_shapes
from mesh_dialect.dialects.stablehlo.op_table import ANY, INT, Kinds, TableOp, define
from mesh_dialect.dialects.stablehlo.syntax import SAME, parse_tail, print_tail, print_values
from mesh_dialect.ir.syntax import expect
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


class _Sharded:
    """`axes %operand key=<sharding> : type`. Only a collective has axes."""

    def __init__(self, key: str = "", axes: Any = None) -> None:
        self.key, self.name, self.axes = key, key or "sharding", axes or {}

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        properties: dict[str, Any] = {n: k(k.parse_parameter(parser)) for n, k in self.axes.items()}
        operand = parser.parse_unresolved_operand()
        if not self.key or (
            parser.parse_optional_keyword(self.key) and parser.parse_punctuation("=")
        ):
            properties[self.name] = attrs.TensorShardingAttr(attrs.parse_sharding(parser))
        return parse_tail(cls, parser, [operand], properties, SAME)

    def print(self, op: Operation, printer: Printer) -> None:
        printer.print_string("".join(f" {data_of(op, name)}" for name in self.axes))
        print_values(printer, op.operands)
        if sharding := data_of(op, self.name):
            printer.print_string(f" {self.key}={sharding}" if self.key else f" {sharding}")
        print_tail(op, printer, op.properties, SAME)


class _Group:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operand = parser.parse_unresolved_operand()
        expect(parser, "group_id", "=")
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
        expect(parser, "allowed_direction", "=")
        direction = _DIRECTIONS.index(parser.parse_keyword_in(_DIRECTIONS))
        properties: dict[str, Attribute] = {"allowed_direction": IntegerAttr(direction, i32)}
        return parse_tail(cls, parser, [operand], properties, SAME)

    def print(self, op: Operation, printer: Printer) -> None:
        print_values(printer, op.operands)
        printer.print_string(f" allowed_direction={_DIRECTIONS[integer(op, 'allowed_direction')]}")
        print_tail(op, printer, op.properties, SAME)


_SIDES: Kinds = dict.fromkeys(("in_shardings", "out_shardings"), attrs.ShardingPerValueAttr)


class _Computation:
    """A manual one has axes, and a named one a name."""

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        properties: dict[str, Attribute] = {}
        if "name" in cls.required:
            with parser.in_angle_brackets():
                properties["name"] = StringAttr(parser.parse_str_literal())
        operands = parser.parse_op_args_list()
        for side in _SIDES:
            if parser.parse_optional_keyword(side) and parser.parse_punctuation("="):
                properties[side] = attrs.ShardingPerValueAttr(attrs.parse_shardings(parser))
        if "manual_axes" in cls.required:
            expect(parser, "manual_axes", "=")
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
        if "name" in properties:
            printer.print_string(f"<{properties['name']}>")
        printer.print_operands(op.operands)
        for side in filter(properties.__contains__, _SIDES):
            printer.print_string(f" {side}={properties[side].listed()}")
        if "manual_axes" in properties:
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


def _check_computation(op: Operation) -> None:
    require(len(op.regions[0].blocks) == 1, "the body must have one block")
    body = op.regions[0].block
    ends = (op.operands, body.args), (op.results, terminator_of(op.regions[0]).operands)
    for side, (outer, inner) in zip(_SIDES, ends, strict=True):
        listed = outer if side not in op.properties else data_of(op, side)
        require(len(outer) == len(inner) == len(listed), f"{side} and the body must suit the op")
        same = [value.type for value in outer] == [value.type for value in inner]
        require(same or "manual_axes" in op.properties, "the body's types must be the op's")


_SHARDING = {"sharding": attrs.TensorShardingAttr}
_Constraint = define(
    "sdy.sharding_constraint", 1, _Sharded(), _check_constraint, _SHARDING, traits=()
)


def constraint(value: SSAValue, sharding: attrs.TensorSharding) -> Operation:
    properties = {"sharding": attrs.TensorShardingAttr(sharding)}
    return _Constraint.create(operands=[value], result_types=[value.type], properties=properties)


COLLECTIVES: dict[str, Kinds] = {
    "sdy.all_gather": {"gathering_axes": attrs.AxesPerDimensionAttr},
    "sdy.all_reduce": {"reduction_axes": attrs.AxesAttr},
    "sdy.all_slice": {"slicing_axes": attrs.AxesPerDimensionAttr},
    "sdy.all_to_all": {"params": attrs.MovedAxesAttr},
    "sdy.collective_permute": {},
    "sdy.reduce_scatter": {"reduce_scatter_axes": attrs.AxesPerDimensionAttr},
    "sdy.replicated_to_unreduced": {"axes": attrs.AxesAttr},
    "sdy.sharded_to_unreduced": {"axes": attrs.AxesPerDimensionAttr},
}
"""They work on global types, so each is a change of sharding."""
_REGION: dict[str, Any] = {"results": ANY, "regions": 1, "traits": (), "tensors_only": False}

# fmt: off
_OPS: list[type[Operation]] = [
    define("sdy.mesh", 0, _Mesh(), None, {"sym_name": StringAttr, "mesh": attrs.SdyMeshAttr},
           results=0, traits=(SymbolOpInterface(),)),
    _Constraint,
    define("sdy.reshard", 1, _Sharded(), _check_constraint, _SHARDING),
    *(define(name, 1, _Sharded("sharding"), verify_shapes.pass_through, None, _SHARDING,
             tensors_only=False) for name in ("sdy.data_flow_edge", "sdy.func_data_flow_edge")),
    *(define(name, 1, _Sharded("out_sharding", axes), verify_shapes.pass_through,
             {**axes, "out_sharding": attrs.TensorShardingAttr})
      for name, axes in COLLECTIVES.items()),
    define("sdy.constant", 0, special_syntax.Constant(), verify_shapes.constant,
           {"value": Attribute}),
    define("sdy.sharding_group", 1, _Group(), None, {"group_id": INT}, results=0, traits=()),
    define("sdy.propagation_barrier", 1, _Barrier(), _check_barrier, {"allowed_direction": INT}),
    define("sdy.manual_computation", ANY, _Computation(), _check_computation,
           {**_SIDES, "manual_axes": attrs.ManualAxesAttr}, **_REGION),
    define("sdy.named_computation", ANY, _Computation(), _check_computation,
           {"name": StringAttr}, _SIDES, **_REGION),
    define("sdy.return", ANY, syntax.Return(), results=0, traits=(IsTerminator(), Pure()),
           tensors_only=False),
]
# fmt: on

Sdy = Dialect("sdy", _OPS, attrs.ATTRIBUTES)
