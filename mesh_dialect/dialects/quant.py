"""MLIR's quant dialect: uniformly quantized element types, and the casts to and from them."""

import math
from typing import Any, NamedTuple

from xdsl.dialects.builtin import (
    AnyFloat,
    FixedBitwidthType,
    IntegerType,
    Signedness,
    f64,
)
from xdsl.ir import Attribute, Data, Dialect, Operation, SSAValue
from xdsl.irdl import IRDLOperation, irdl_attr_definition, operand_def, result_def, traits_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import Pure

from mesh_dialect.dialects.definitions import define_op, require, require_dimension
from mesh_dialect.dialects.elements import float_from_bits, integer_range
from mesh_dialect.ir.syntax import parse_integer, print_parts
from mesh_dialect.ir.types import element_of, is_tensor, shape_of

_WIDEST_STORAGE = 32


class Quantization(NamedTuple):
    """A stored integer q stands for `(q - zero point) * scale`."""

    storage: IntegerType
    """Signless if the integers are signed."""
    bounds: tuple[int, int]
    """The least and the greatest stored value."""
    expressed: AnyFloat
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    shape: tuple[int, ...] = ()
    """Of the scales and zero points, which are listed flat."""
    axis: int | None = None
    """The dimension that has a scale for each channel."""
    blocks: tuple[tuple[int, int], ...] | None = None
    """The dimensions that have a scale for each block, with the blocks' sizes."""


def _parse_storage(parser: AttrParser) -> IntegerType:
    start = parser.pos
    sign, _, width = parser.parse_identifier().replace("ui", "u").partition("i")
    if sign.startswith("u"):
        sign, width = "u", sign[1:]
    if sign not in ("", "s", "u") or not width.isdigit() or not 0 < int(width) <= _WIDEST_STORAGE:
        parser.raise_error("expected a storage type of up to 32 bits, such as i8 or u8", start)
    return IntegerType(int(width), Signedness.UNSIGNED if sign == "u" else Signedness.SIGNLESS)


def _parse_pair(parser: AttrParser) -> tuple[int, int]:
    first = parse_integer(parser)
    parser.parse_punctuation(":")
    return first, parse_integer(parser)


def _parse_bounds(parser: AttrParser, storage: IntegerType) -> tuple[int, int]:
    least, greatest = integer_range(storage)
    start = parser.pos
    if not parser.parse_optional_punctuation("<"):
        return least, greatest
    low, high = _parse_pair(parser)
    parser.parse_punctuation(">")
    if not least <= low < high <= greatest:
        parser.raise_error(f"the range {low}:{high} does not fit {storage}", start)
    return low, high


def _parse_scales(parser: AttrParser, entries: list[tuple[float, int]]) -> tuple[int, ...]:
    """Adds each `scale:zero_point` to `entries`, and gives the shape of the braces."""
    start = parser.pos
    shapes = parser.parse_optional_comma_separated_list(
        parser.Delimiter.BRACES, lambda: _parse_scales(parser, entries)
    )
    if shapes is not None:
        if len(set(shapes)) != 1:
            parser.raise_error("these lists of scales are empty, or differ in shape", start)
        return len(shapes), *shapes[0]
    scale = parser.parse_number()
    if isinstance(scale, int):  # MLIR writes some floats as their bits, in hexadecimal.
        scale = float_from_bits(scale, f64) if 2**52 <= scale < 2**64 else math.nan
    if not 0 < scale < math.inf:
        parser.raise_error("a scale must be a float above 0", start)
    entries.append((scale, parse_integer(parser) if parser.parse_optional_punctuation(":") else 0))
    return ()


def _print_scales(printer: Printer, entries: list[tuple[float, int]], shape: Any) -> None:
    if not shape:
        scale, zero_point = entries[0]
        printer.print_float(scale, f64)
        printer.print_string(f":{zero_point}" if zero_point else "")
        return
    step = len(entries) // shape[0]
    rows = (entries[i : i + step] for i in range(0, len(entries), step))
    with printer.in_braces():
        printer.print_list(rows, lambda row: _print_scales(printer, row, shape[1:]), ",")


@irdl_attr_definition
class UniformType(Data[Quantization], FixedBitwidthType):
    """`!quant.uniform<i8:f32, 0.5:3>`, or with an axis `<i8<-127:127>:f32:0, {0.5, 0.25}>`."""

    name = "quant.uniform"

    @property
    def bitwidth(self) -> int:
        return self.data.storage.bitwidth

    @property
    def compile_time_size(self) -> int:
        return self.data.storage.compile_time_size

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Quantization:
        start = parser.pos
        parser.parse_punctuation("<")
        storage = _parse_storage(parser)
        bounds = _parse_bounds(parser, storage)
        parser.parse_punctuation(":")
        if not isinstance(expressed := parser.parse_type(), AnyFloat):
            parser.raise_error(f"a quantized type expresses floats, not {expressed}", start)
        axis = blocks = None
        if parser.parse_optional_punctuation(":"):
            blocks = parser.parse_optional_comma_separated_list(
                parser.Delimiter.BRACES, lambda: _parse_pair(parser)
            )
            axis = parse_integer(parser) if blocks is None else None
        parser.parse_punctuation(",")
        entries: list[tuple[float, int]] = []
        shape = _parse_scales(parser, entries)
        parser.parse_punctuation(">")
        if blocks is None and len(shape) != (axis is not None):
            parser.raise_error("expected one scale, or a dimension and a list of scales", start)
        scales, zero_points = zip(*entries, strict=True)
        blocks = None if blocks is None else tuple(blocks)
        return Quantization(storage, bounds, expressed, scales, zero_points, shape, axis, blocks)

    def print_parameter(self, printer: Printer) -> None:
        own = self.data
        printer.print_string("<" + str(own.storage).replace("ui", "u"))
        if own.bounds != integer_range(own.storage):
            printer.print_string(f"<{own.bounds[0]}:{own.bounds[1]}>")
        print_parts(printer, ":", own.expressed, "" if own.axis is None else f":{own.axis}")
        if own.blocks is not None:
            print_parts(printer, ":{", [f"{d}:{size}" for d, size in own.blocks], "}")
        printer.print_string(", ")
        _print_scales(printer, list(zip(own.scales, own.zero_points, strict=True)), own.shape)
        printer.print_string(">")


def quantization_of(value: SSAValue | Attribute) -> Quantization | None:
    element = element_of(value)
    return element.data if isinstance(element, UniformType) else None


def check_scales_fit(type_: Attribute) -> None:
    """That the type has a scale for each of its channels or blocks."""
    if (own := quantization_of(type_)) is None or (own.axis is None and own.blocks is None):
        return
    shape = shape_of(type_)
    if own.axis is not None:
        require_dimension(own.axis, len(shape))
        fits = shape[own.axis] in (None, len(own.scales))
    else:
        blocks = dict(own.blocks or ())
        for dimension in blocks:
            require_dimension(dimension, len(shape))
        fits = len(own.shape) == len(shape) and all(
            size in (None, count * blocks[d]) and blocks[d] > 0 if d in blocks else count == 1
            for d, (size, count) in enumerate(zip(shape, own.shape, strict=True))
        )
    if not fits:
        raise ValueError(f"scales of shape {list(own.shape)} do not fit the tensor's shape")


class _Cast(IRDLOperation):
    input = operand_def()
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($input) `to` type($result)"

    def verify_(self) -> None:
        plain, quantized = _plain_and_quantized(self)
        own = quantization_of(quantized)
        if own is None:
            raise ValueError(f"expected a quantized scalar or ranked tensor, not {quantized.type}")
        alike = is_tensor(plain) == is_tensor(quantized) and shape_of(plain) == shape_of(quantized)
        require(alike, "it changes the shape")
        wanted = IntegerType(own.storage.bitwidth) if self.name == "quant.scast" else own.expressed
        if element_of(plain) != wanted:
            raise ValueError(f"expected elements of {wanted}, but got {plain.type}")
        check_scales_fit(quantized.type)


def _plain_and_quantized(op: Operation) -> tuple[SSAValue, SSAValue]:
    source, result = op.operands[0], op.results[0]
    leaves = op.name == "quant.dcast" or (op.name == "quant.scast" and quantization_of(source))
    return (result, source) if leaves else (source, result)


Quant = Dialect(
    "quant",
    [define_op(f"quant.{name}", _Cast) for name in ("dcast", "qcast", "scast")],
    [UniformType],
)
