"""The part of MLIR's shape dialect that exporters put around dynamic StableHLO."""

from typing import Any

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, IndexType, StringAttr
from xdsl.ir import Dialect, Operation, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from mesh_dialect.dialects.definitions import parse_arrow_types, require_types, terminator_of
from mesh_dialect.dialects.properties import ints
from mesh_dialect.dialects.stablehlo import syntax
from mesh_dialect.dialects.stablehlo.op_table import ANY, SOME, TableOp, define
from mesh_dialect.ir.syntax import parse_integers, print_parts
from mesh_dialect.ir.types import is_tensor, tensor_type


@irdl_attr_definition
class WitnessType(ParametrizedAttribute, TypeAttribute):
    name = "shape.witness"


class _ConstraintTypes(syntax.OperandTypes):
    def parse(self, parser: Parser, count: int) -> syntax.Signature:
        return syntax.parse_types(parser), [WitnessType()]


class _ConstShape:
    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        sizes = parse_integers(parser)
        listed: Any = tensor_type((len(sizes),), IndexType())
        properties: Any = {"shape": DenseIntOrFPElementsAttr.from_list(listed, sizes)}
        return syntax.parse_tail(cls, parser, [], properties, syntax.SAME)

    def print(self, op: Operation, printer: Printer) -> None:
        printer.print_string(f" {list(ints(op, 'shape'))}")
        syntax.print_tail(op, printer, op.properties, syntax.SAME)


class _Assuming:
    """It takes witnesses, and `shape.assuming` has a region as well."""

    def parse(self, cls: type[TableOp], parser: Parser) -> Operation:
        operands = [parser.resolve_operand(o, WitnessType()) for o in syntax.parse_operands(parser)]
        if cls.name == "shape.assuming_all":
            return cls.create(operands=operands, result_types=[WitnessType()])
        types = parse_arrow_types(parser)
        return cls.create(operands=operands, result_types=types, regions=[parser.parse_region()])

    def print(self, op: Operation, printer: Printer) -> None:
        syntax.print_values(printer, op.operands)
        if op.regions:
            print_parts(printer, " -> (", op.result_types, ") ")
            printer.print_region(op.regions[0])


def _check_assuming(op: Operation) -> None:
    end = terminator_of(op.regions[0], "shape.assuming_yield")
    require_types(end.operand_types, op.result_types, "the yielded values")


def _check_extents(op: Operation) -> None:
    if not is_tensor(op.operands[0]):
        raise ValueError(f"{op.name} needs a ranked tensor, not {op.operands[0].type}")


_ARROW = syntax.Keywords(syntax.ArrowTypes())
_LOOSE: dict[str, Any] = {"tensors_only": False}

# fmt: off
Shape = Dialect("shape", [
    define("shape.const_shape", 0, _ConstShape(), None, {"shape": DenseIntOrFPElementsAttr}),
    define("shape.shape_of", 1, _ARROW),
    define("shape.to_extent_tensor", 1, _ARROW),
    define("shape.broadcast", SOME, _ARROW, None, None, {"error": StringAttr}),
    define("shape.num_elements", 1, _ARROW, _check_extents, **_LOOSE),
    define("shape.get_extent", 2, _ARROW, _check_extents, **_LOOSE),
    define("shape.dim", 2, _ARROW, _check_extents, **_LOOSE),
    *(define(f"shape.cstr_{name}", SOME, syntax.Keywords(_ConstraintTypes()), _check_extents,
             traits=(), **_LOOSE) for name in ("broadcastable", "eq")),
    define("shape.assuming_all", SOME, _Assuming(), **_LOOSE),
    define("shape.assuming", 1, _Assuming(), _check_assuming, results=ANY, regions=1, traits=(),
           **_LOOSE),
    define("shape.assuming_yield", ANY, syntax.Return(), results=0, traits=(IsTerminator(),),
           **_LOOSE),
], [WitnessType])
# fmt: on
