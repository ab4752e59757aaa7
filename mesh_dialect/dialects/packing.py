"""`pack` and `unpack`, which are in tensor in LLVM 19 and in linalg in LLVM 22."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, IndexType, TensorType, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from mesh_dialect.dialects.definitions import (
    create_parsed,
    define_op,
    require,
    require_dimension,
    require_permutation,
    require_shape,
    require_types,
    sizes_of,
)
from mesh_dialect.dialects.properties import ints
from mesh_dialect.dialects.slices import mixed
from mesh_dialect.ir.syntax import (
    expect,
    parse_integer,
    parse_integers,
    parse_optional_key,
    print_parts,
)
from mesh_dialect.ir.types import element_of


class Packing(NamedTuple):
    """The packed tensor has the plain one's dimensions in `order`, and then one for each tile."""

    order: Sequence[int]
    tiles: dict[int, int | SSAValue]
    """By the dimension of the plain tensor that each cuts."""


def packing_of(op: Any) -> Packing:
    dimensions = ints(op, "inner_dims_pos")
    rank = min(len(sizes_of(op.source)), len(sizes_of(op.dest)))
    tiles = mixed(ints(op, "static_inner_tiles"), op.inner_tiles)
    order = ints(op, "outer_dims_perm", ()) or range(rank)
    return Packing(order, dict(zip(dimensions, tiles, strict=True)))


def _array(values: Sequence[int]) -> DenseArrayBase:
    return DenseArrayBase.from_list(i64, values)


class _Packing(IRDLOperation):
    result = result_def(TensorType)
    outer_dims_perm = opt_prop_def(DenseArrayBase.constr(i64))
    inner_dims_pos = prop_def(DenseArrayBase.constr(i64))
    static_inner_tiles = prop_def(DenseArrayBase.constr(i64))
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        source = parser.parse_unresolved_operand()
        packs = cls.name.endswith(".pack")
        entries: dict[str, Attribute] = {}
        padding = []
        if packs and parser.parse_optional_keyword("padding_value"):
            with parser.in_parens():
                use = parser.parse_unresolved_operand()
                parser.parse_punctuation(":")
                padding.append(parser.resolve_operand(use, parser.parse_type()))
        if parse_optional_key(parser, "outer_dims_perm"):
            entries["outer_dims_perm"] = _array(parse_integers(parser))
        expect(parser, "inner_dims_pos", "=")
        entries["inner_dims_pos"] = _array(parse_integers(parser))
        expect(parser, "inner_tiles", "=")
        tiles = parser.parse_list(
            parser.Delimiter.SQUARE,
            lambda: parser.parse_optional_operand(IndexType()) or parse_integer(parser),
        )
        dynamic = [tile for tile in tiles if not isinstance(tile, int)]
        static = [tile if isinstance(tile, int) else DYNAMIC_INDEX for tile in tiles]
        entries["static_inner_tiles"] = _array(static)
        if packs:
            counts = [1, 1, len(padding), len(dynamic)]
            entries["operandSegmentSizes"] = DenseArrayBase.from_list(i32, counts)
        parser.parse_keyword("into")
        dest = parser.parse_unresolved_operand()
        entries |= parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        source_type = parser.parse_type()
        parser.parse_punctuation("->")
        dest_type = parser.parse_type()
        tensors = parser.resolve_operands([source, dest], [source_type, dest_type], start)
        return create_parsed(cls, [*tensors, *padding, *dynamic], [dest_type], entries)

    def print(self, printer: Printer) -> None:
        source, dest = self.operands[:2]
        print_parts(printer, " ", source)
        if (padding := padding_of(self)) is not None:
            print_parts(printer, " padding_value(", padding, " : ", padding.type, ")")
        if order := ints(self, "outer_dims_perm", ()):
            printer.print_string(f" outer_dims_perm = {list(order)}")
        tiles = packing_of(self).tiles
        sizes = [str(tile) if isinstance(tile, int) else tile for tile in tiles.values()]
        print_parts(printer, f" inner_dims_pos = {list(tiles)} inner_tiles = [", sizes, "]")
        print_parts(printer, " into ", dest, self.attributes)
        print_parts(printer, " : ", source.type, " -> ", dest.type)

    def verify_(self) -> None:
        _check(self)


def padding_of(op: Operation) -> SSAValue | None:
    return getattr(op, "padding_value", None)


def _check(op: Any) -> None:
    packs = op.name.endswith(".pack")
    plain, packed = (op.source, op.dest) if packs else (op.dest, op.source)
    shape = sizes_of(plain)
    require_types(op.result_types, [op.dest.type], "the result")
    padding = padding_of(op)
    elements = {element_of(value) for value in (plain, packed, padding or plain)}
    require(len(elements) == 1, "its operands must have one element type")
    dimensions, static = ints(op, "inner_dims_pos"), ints(op, "static_inner_tiles")
    require(
        len(set(dimensions)) == len(dimensions) == len(static),
        "it needs a tile for each of inner_dims_pos",
    )
    require(static.count(DYNAMIC_INDEX) == len(op.inner_tiles), "each ? needs a size operand")
    require_shape(packed, [None] * (len(shape) + len(static)), "packed tensor")
    order, tiles = packing_of(op)
    require_permutation(order, len(shape))
    counts = list(shape)
    for d, tile in tiles.items():
        require_dimension(d, len(shape))
        require(not isinstance(tile, int) or tile > 0, "a tile's size must be above 0")
        size = shape[d]
        if size is None or not isinstance(tile, int):
            counts[d] = None
            continue
        counts[d] = -(-size // tile)
        if packs and padding is None:
            require(size % tile == 0, f"tiles of {tile} need a padding_value to fill {size} rows")
        # LLVM 19 allows further tiles, which hold only padding.
        stated = sizes_of(packed)[order.index(d)]
        if stated and stated * tile > size and (padding is not None or not packs):
            counts[d] = stated
    inner = [tile if isinstance(tile, int) else None for tile in tiles.values()]
    require_shape(packed, [*(counts[d] for d in order), *inner], "packed tensor")


class _Pack(_Packing):
    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    padding_value = opt_operand_def()
    inner_tiles = var_operand_def(IndexType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)


class _Unpack(_Packing):
    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    inner_tiles = var_operand_def(IndexType)


def packing_ops(dialect: str) -> list[type[IRDLOperation]]:
    return [define_op(f"{dialect}.pack", _Pack), define_op(f"{dialect}.unpack", _Unpack)]
