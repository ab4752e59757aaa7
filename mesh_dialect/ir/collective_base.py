"""The syntax and the shape rule that all collectives share."""

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
    i16,
    i64,
)
from xdsl.dialects.utils import parse_dynamic_index_list_without_types, print_dynamic_index_list
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, opt_prop_def, result_def
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.ir import syntax
from mesh_dialect.ir.attributes import ReductionAttr
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.types import element_of, shape_of, with_shape
from mesh_dialect.sharding.mesh import Axis, Shape, format_shape
from mesh_dialect.sharding.reduction import Reduction

REGATHERED = "regathered"
"""An attribute that numbers the collectives repeated to save memory, so CSE cannot merge them."""
_DEVICE_FIELDS = ("root", "destination", "source")
_OPTIONAL_FIELDS = ("reduction", "source", "target_axes", "pairs")

FieldValue = int | bool | Reduction | Sequence[int]


def shape_after(shape: Shape, cut: int | None, joined: int | None, count: int | None) -> Shape:
    """With one dimension cut into `count` pieces, and `count` pieces joined along another."""
    sizes = list(shape)
    if cut is not None and cut != joined:
        size = sizes[cut]
        sizes[cut] = None if size is None or not count or size % count else size // count
    if joined is not None and cut != joined:
        size = sizes[joined]
        sizes[joined] = None if size is None or count is None else size * count
    return tuple(sizes)


def _field_attr(field: str, value: FieldValue) -> Attribute:
    if isinstance(value, Reduction):
        return ReductionAttr(value)
    if field == "rotate":
        return UnitAttr()
    if isinstance(value, int):
        return IntegerAttr(value, i64 if field == "offset" else IndexType())
    return DenseArrayBase.from_list(i16 if field == "target_axes" else i64, list(value))


def _parse_field(parser: Parser, field: str, operands: list[UnresolvedOperand]) -> Attribute | None:
    if field == "rotate":
        return UnitAttr() if parser.parse_optional_keyword(field) else None
    if not syntax.parse_optional_key(parser, field):
        if field not in _OPTIONAL_FIELDS:
            parser.raise_error(f"expected `{field} = ...`")
        return ReductionAttr(Reduction.SUM) if field == "reduction" else None
    if field == "reduction":
        in_full = parser.parse_optional_attribute()
        return ReductionAttr(ReductionAttr.parse_parameter(parser)) if in_full is None else in_full
    if field in _DEVICE_FIELDS:
        dynamic, static = parse_dynamic_index_list_without_types(parser, DYNAMIC_INDEX)
        if any(not DYNAMIC_INDEX <= value < 2**63 for value in static):
            parser.raise_error(f"a coordinate of `{field}` does not fit into 64 bits")
        operands.extend(dynamic)
        return _field_attr(field, static)
    if field == "target_axes":
        return _field_attr(field, syntax.parse_integers(parser, 16))
    if field == "pairs":
        pairs = syntax.parse_pairs(parser, "pairs such as [[0, 1], [1, 0]]")
        return _field_attr(field, [position for pair in pairs for position in pair])
    return _field_attr(field, syntax.parse_integer(parser))


class CollectiveOp(OnMeshOp):
    """Runs in each group of devices that agree on every axis outside `mesh_axes`."""

    FIELDS: ClassVar[tuple[str, ...]] = ()
    """The op's further properties, in the order of its syntax."""
    CUT_FIELD: ClassVar[str] = ""
    JOIN_FIELD: ClassVar[str] = ""

    input = operand_def(TensorType)
    result = result_def(TensorType)
    mesh_axes = opt_prop_def(DenseArrayBase.constr(i16))

    @classmethod
    def get(
        cls, value: SSAValue, mesh: str, axes: Sequence[int], shape: Shape, **fields: FieldValue
    ) -> Self:
        """Builds the op with a result of `shape`; `fields` are its properties as plain values."""
        properties = {
            name: _field_attr(name, given) for name, given in fields.items() if given is not False
        }
        return cls.create(
            operands=[value],
            result_types=[with_shape(value.type, shape)],
            properties={"mesh": SymbolRefAttr(mesh), "mesh_axes": syntax.axes_attr(axes)}
            | properties,
        )

    @property
    def axes(self) -> tuple[int, ...]:
        return () if self.mesh_axes is None else self.mesh_axes.get_values()

    def group_size(self) -> int | None:
        return self.find_mesh().group_size(map(Axis, self.axes))

    def sends_to_self(self) -> bool:
        """Whether no device exchanges data with another."""
        return self.group_size() == 1

    @property
    def kind(self) -> Reduction | None:
        """The reduction, if the op reduces."""
        if "reduction" not in self.FIELDS:
            return None
        given = self.properties.get("reduction")
        return given.data if isinstance(given, ReductionAttr) else Reduction.SUM

    def _dimension(self, field: str) -> int | None:
        given = self.properties.get(field)
        return given.value.data if isinstance(given, IntegerAttr) else None

    @property
    def cut_dimension(self) -> int | None:
        """The dimension that is cut into one piece for each device of the group."""
        return self._dimension(self.CUT_FIELD)

    @property
    def joined_dimension(self) -> int | None:
        """The dimension along which the group's pieces are joined."""
        return self._dimension(self.JOIN_FIELD)

    @property
    def device_coordinates(self) -> list[int | SSAValue] | None:
        """The root, destination or source: one coordinate for each of `mesh_axes`."""
        for field in _DEVICE_FIELDS:
            if isinstance(static := self.properties.get(field), DenseArrayBase):
                dynamic = iter(self.operands[1:])
                return [
                    next(dynamic) if c == DYNAMIC_INDEX else int(c) for c in static.get_values()
                ]
        return None

    def inferred_shape(self) -> Shape:
        """The most exact result shape that follows from the operand."""
        cut = self.cut_dimension
        joined = self.joined_dimension
        return shape_after(shape_of(self.input), cut, joined, self.group_size())

    def verify_(self) -> None:
        self.verify_axes(self.axes)
        self._verify_device()
        if self.kind is None and element_of(self.input) != element_of(self.result):
            raise VerifyException(
                f"the operand has elements {element_of(self.input)}, "
                f"but the result {element_of(self.result)}"
            )
        shape = shape_of(self.input)
        for field in filter(None, (self.CUT_FIELD, self.JOIN_FIELD)):
            if self._dimension(field) not in range(len(shape)):
                raise VerifyException(
                    f"{field} {self._dimension(field)} is out of range "
                    f"for a tensor of rank {len(shape)}"
                )
        self._verify_shape(shape)

    def _verify_shape(self, shape: Shape) -> None:
        cut = self.cut_dimension
        count = self.group_size()
        size = None if cut is None else shape[cut]
        if size and count and size % count and not self.JOIN_FIELD:
            raise VerifyException(
                f"dimension {cut} has size {size}, which the group of {count} does not divide"
            )
        expected = self.inferred_shape()
        actual = shape_of(self.result)
        may_forget = bool(self.CUT_FIELD or self.JOIN_FIELD)
        if len(expected) != len(actual) or any(
            want != got and not (may_forget and got is None)
            for want, got in zip(expected, actual, strict=True)
        ):
            raise VerifyException(
                f"expected a result of shape [{format_shape(expected)}], "
                f"got [{format_shape(actual)}]"
            )

    def _verify_device(self) -> None:
        field = next((f for f in _DEVICE_FIELDS if f in self.properties), None)
        static = self.properties.get(field or "")
        coordinates = static.get_values() if isinstance(static, DenseArrayBase) else ()
        if coordinates.count(DYNAMIC_INDEX) != len(self.operands) - 1:
            raise VerifyException("expected one index operand for each dynamic coordinate")
        if field is None:
            return
        if len(coordinates) != len(self.axes):
            raise VerifyException(
                f"`{field}` has {len(coordinates)} coordinates for {len(self.axes)} mesh axes"
            )
        for axis, coordinate in zip(self.axes, coordinates, strict=True):
            size = self.find_mesh().shape[axis]
            if coordinate != DYNAMIC_INDEX and not 0 <= coordinate < (size or 2**63):
                raise VerifyException(
                    f"the coordinate {coordinate} of `{field}` is out of range "
                    f"for mesh axis {axis} of size {format_shape((size,))}"
                )

    @classmethod
    def _names_a_device(cls) -> bool:
        return any(field in _DEVICE_FIELDS for field in cls.FIELDS)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = [parser.parse_unresolved_operand()]
        parser.parse_keyword("on")
        properties: dict[str, Attribute] = {"mesh": SymbolRefAttr(parser.parse_symbol_name())}
        properties["mesh_axes"] = syntax.parse_optional_axes(parser, "mesh_axes")
        for field in cls.FIELDS:
            if (value := _parse_field(parser, field, operands)) is not None:
                properties[field] = value
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        start = parser.pos
        if cls._names_a_device():
            signature = parser.parse_function_type()
            inputs = signature.inputs.data
            outputs = signature.outputs.data
        else:
            inputs = outputs = (parser.parse_type(),)
            if "pairs" not in cls.FIELDS:
                parser.parse_punctuation("->")
                outputs = (parser.parse_type(),)
        return cls.create(
            operands=parser.resolve_operands(operands, inputs, start),
            result_types=outputs,
            properties=properties,
            attributes=attributes,
        )

    def _print_field(self, printer: Printer, field: str, value: Attribute) -> None:
        if isinstance(value, ReductionAttr):
            if value.data != Reduction.SUM:
                printer.print_string(f" reduction = <{value.data}>")
        elif isinstance(value, IntegerAttr):
            printer.print_string(f" {field} = {value.value.data}")
        elif isinstance(value, DenseArrayBase):
            numbers = list(map(int, value.get_values()))
            printer.print_string(f" {field} = ")
            if field == "pairs":
                printer.print_string(syntax.format_pairs(numbers))
            else:
                print_dynamic_index_list(printer, DYNAMIC_INDEX, self.operands[1:], numbers)
        else:
            printer.print_string(f" {field}")

    def print(self, printer: Printer) -> None:
        axes = syntax.format_optional_axes("mesh_axes", self.axes)
        syntax.print_parts(printer, " ", self.input, " on ", self.mesh, axes)
        for field in self.FIELDS:
            if field in self.properties:
                self._print_field(printer, field, self.properties[field])
        syntax.print_parts(printer, self.attributes, " : ")
        if self._names_a_device():
            printer.print_function_type(self.operand_types, self.result_types)
        elif "pairs" in self.FIELDS:
            printer.print_attribute(self.input.type)
        else:
            syntax.print_parts(printer, self.input.type, " -> ", self.result.type)
