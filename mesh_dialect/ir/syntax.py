"""Pieces of syntax and verification that the mesh ops share."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import I16, DenseArrayBase, SymbolRefAttr, i16
from xdsl.irdl import IRDLOperation, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.sharding.mesh import Mesh, format_shape


def axes_attr(axes: Iterable[int]) -> DenseArrayBase[I16]:
    return DenseArrayBase.from_list(i16, list(axes))


def parse_integers(parser: Parser, bits: int = 64) -> list[int]:
    return parser.parse_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_integer(parser, bits)
    )


def parse_integer(parser: Parser, bits: int = 64) -> int:
    start = parser.pos
    value = parser.parse_integer(allow_boolean=False)
    if abs(value) >= 2 ** (bits - 1):
        parser.raise_error(f"{value} does not fit into {bits} bits", start)
    return value


def parse_optional_key(parser: Parser, key: str) -> bool:
    """Consumes `key =`, if it comes next."""
    if not parser.parse_optional_keyword(key):
        return False
    parser.parse_punctuation("=")
    return True


def parse_optional_axes(parser: Parser, key: str) -> DenseArrayBase:
    return axes_attr(parse_integers(parser, 16) if parse_optional_key(parser, key) else ())


def print_optional_axes(printer: Printer, key: str, axes: Sequence[int]) -> None:
    if axes:
        printer.print_string(f" {key} = {list(axes)}")


class OnMeshOp(IRDLOperation):
    """An op that speaks of the devices of one mesh."""

    mesh = prop_def(SymbolRefAttr)

    @property
    def mesh_name(self) -> str:
        return self.mesh.root_reference.data

    def find_mesh(self) -> Mesh:
        return find_mesh(self, self.mesh_name)

    def verify_axes(self, axes: Sequence[int]) -> None:
        mesh = self.find_mesh()
        for axis in axes:
            if not 0 <= axis < mesh.rank:
                raise VerifyException(
                    f"mesh axis {axis} is out of range: {self.mesh} has shape "
                    f"{format_shape(mesh.shape)}, so rank {mesh.rank}"
                )
            if axes.count(axis) > 1:
                raise VerifyException(f"mesh axis {axis} is used twice")
