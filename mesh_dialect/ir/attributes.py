"""`#mesh.shard<...>` and `#mesh.partial<...>`."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError

from mesh_dialect.ir.syntax import expect, parse_integer
from mesh_dialect.sharding.mesh import Axes, Axis
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding, format_axes


@lru_cache(maxsize=256)
def _reference_to(symbol: str) -> str:
    return str(SymbolRefAttr(symbol))


class Placement(NamedTuple):
    """A sharding on the mesh with the symbol name `mesh`."""

    mesh: str
    sharding: Sharding

    def __str__(self) -> str:
        return f"<{_reference_to(self.mesh)}, {self.sharding}>"

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> Placement:
        """The inverse of `str`. Raises a ValueError."""
        try:
            parser = Parser(Context(), text)
            written = ShardingAttr.parse_parameter(parser)
            if parser.pos < len(text):
                parser.raise_error("unexpected text after the sharding")
        except ParseError as error:
            raise ValueError(f"cannot read the sharding {text!r}: {error.msg}") from None
        return ShardingAttr(written).placement


class WrittenSharding(NamedTuple):
    """A sharding as its author spelled it, so that it prints the same."""

    mesh: str
    split: tuple[Axes, ...]
    partial: Axes
    kind: Reduction


def parse_reduction(parser: AttrParser) -> Reduction:
    start = parser.pos
    name = parser.parse_optional_identifier()
    if name not in tuple(Reduction):
        parser.raise_error(f"expected a reduction kind: {', '.join(Reduction)}", start)
    return Reduction(name)


def parse_collective_reduction(parser: AttrParser) -> Reduction:
    start = parser.pos
    if (kind := parse_reduction(parser)) == Reduction.SELECTION:
        parser.raise_error("no collective reduces by `selection`; it is a kind of sharding", start)
    return kind


def _parse_positive(parser: AttrParser) -> int:
    start = parser.pos
    value = parse_integer(parser)
    if value < 1:
        parser.raise_error(f"expected a positive size, got {value}", start)
    return value


def _parse_axis(parser: AttrParser) -> Axis:
    if parser.parse_optional_punctuation("*"):
        return Axis.unsplit(_parse_positive(parser))
    start = parser.pos
    number = parse_integer(parser, context=" for a mesh axis")
    if number < 0:
        parser.raise_error(f"mesh axis {number} is negative", start)
    if not parser.parse_optional_punctuation(":"):
        return Axis(number)
    with parser.in_parens():
        before = _parse_positive(parser)
    return Axis(number, before, _parse_positive(parser))


def _parse_axes(parser: AttrParser) -> Axes:
    square = parser.Delimiter.SQUARE
    return tuple(parser.parse_comma_separated_list(square, lambda: _parse_axis(parser)))


@irdl_attr_definition
class ShardingAttr(Data[WrittenSharding]):
    """A tensor's sharding on a mesh: `#mesh.shard<@m, [[], [1]], partial = sum[0]>`.

    List d holds the axes that cut dimension d, major first. `0:(2)4` is the part of axis 0 that
    has size 4 and follows a part of size 2. `*3` is a factor of 3 that every device keeps whole.
    """

    name = "mesh.shard"

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(placement: Placement) -> ShardingAttr:
        mesh, sharding = placement
        split = sharding.split or ((),)
        return ShardingAttr(WrittenSharding(mesh, split, sharding.partial, sharding.kind))

    @cached_property
    def placement(self) -> Placement:
        mesh, split, partial, kind = self.data
        return Placement(mesh, Sharding(split, partial, kind))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> WrittenSharding:
        start = parser.pos
        partial = ()
        kind = Reduction.SUM
        with parser.in_angle_brackets():
            mesh = parser.parse_symbol_name().data
            parser.parse_punctuation(",")
            square = parser.Delimiter.SQUARE
            split = parser.parse_comma_separated_list(square, lambda: _parse_axes(parser))
            if parser.parse_optional_punctuation(","):
                expect(parser, "partial", "=")
                kind = parse_reduction(parser)
                partial = _parse_axes(parser)
                if not partial:
                    parser.raise_error("`partial` needs at least one mesh axis", start)
        try:
            Sharding(split, partial, kind).check_distinct()
        except ValueError as error:
            parser.raise_error(str(error), start)
        return WrittenSharding(mesh, tuple(split) or ((),), partial, kind)

    def print_parameter(self, printer: Printer) -> None:
        mesh, split, partial, kind = self.data
        with printer.in_angle_brackets():
            printer.print_symbol_name(mesh)
            printer.print_string(f", [{', '.join(map(format_axes, split))}]")
            if partial:
                printer.print_string(f", partial = {kind}{format_axes(partial)}")


@irdl_attr_definition
class ReductionAttr(Data[Reduction]):
    """How a collective combines its inputs: `#mesh.partial<max>`."""

    name = "mesh.partial"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Reduction:
        with parser.in_angle_brackets():
            return parse_collective_reduction(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")
