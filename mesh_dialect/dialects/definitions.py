"""What our op definitions share: extending xDSL's dialects, and checking shapes.

Our printer and verifier also call a subclass's methods on instances of xDSL's own class (see
`context.corrected_class`). So those methods use neither `super()` nor fields that xDSL's lacks.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

from xdsl.dialects.builtin import ShapedType
from xdsl.ir import Attribute, Data, Dialect, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mesh_dialect.dialects.xdsl_internals import interfaces_of
from mesh_dialect.ir.syntax import print_parts
from mesh_dialect.ir.types import from_sentinels
from mesh_dialect.sharding.mesh import Shape

_Attr = TypeVar("_Attr", bound=Attribute)


def define_op(
    name: str,
    base: type[IRDLOperation],
    extends: Dialect | None = None,
    **fields: Any,
) -> type[IRDLOperation]:
    """An op with `base`'s definition. It subclasses xDSL's op of that name if there is one."""
    title = "".join(word.title() for word in name.split(".")[1].split("_")) + "Op"
    namespace = {"name": name, "__module__": base.__module__, **fields}
    ours = irdl_op_definition(type(title, (base,), namespace))
    for original in extends.operations if extends else ():
        if original.name == name:
            return type(title, (ours, original), {"__module__": base.__module__})
    return ours


def standing_in(ours: type[Operation], dialect: Dialect) -> type[Operation]:
    """`ours`, as a subclass of the op that it replaces in xDSL's `dialect`, if there is one.

    It has fields of its own, so an instance of xDSL's class keeps xDSL's printer and verifier.
    """
    for original in dialect.operations:
        if original.name == ours.name:
            # xDSL's declarative parser looks for operands in the class itself, not in its bases.
            namespace = {key: value for key, value in vars(ours).items() if key[0] != "_"}
            namespace |= {"__module__": ours.__module__, "has_own_fields": True}
            return type(ours.__name__, (ours, original), namespace)
    return ours


def extended(
    dialect: Dialect, ops: Iterable[type[Operation]], attributes: Iterable[type[Attribute]] = ()
) -> Dialect:
    """`dialect` with `ops` added, or in place of those with the same name."""
    by_name = {op.name: op for op in (*dialect.operations, *ops)}
    all_attributes = [*dialect.attributes, *attributes]
    return Dialect(dialect.name, list(by_name.values()), all_attributes, interfaces_of(dialect))


class KeywordAttr(Data[str]):
    """An attribute like `#tosa.nan_mode<IGNORE>`."""

    KEYWORDS: ClassVar[Sequence[str]]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.parse_keyword_in(cls.KEYWORDS)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def define_attr(name: str, base: type[_Attr], **fields: Any) -> type[_Attr]:
    """A subclass of `base` that differs only in its name and in the class attributes `fields`."""
    title = name.split(".")[1].title().replace("_", "") + "Attr"
    return cast(Any, type(title, (base,), {"name": name, "__module__": base.__module__, **fields}))


def create_parsed(
    op_class: Any,
    operands: Sequence[SSAValue],
    result_types: Sequence[Attribute],
    entries: Mapping[str, Attribute],
    regions: Sequence[Any] = (),
) -> Any:
    """Makes properties of the entries that the op defines as such, and attributes of the rest."""
    known = op_class.get_irdl_definition().properties
    return op_class.create(
        operands=operands,
        result_types=result_types,
        properties={key: value for key, value in entries.items() if key in known},
        attributes={key: value for key, value in entries.items() if key not in known},
        regions=regions,
    )


def parse_arrow_types(parser: Parser) -> list[Any]:
    """Nothing, `-> t` or `-> (t1, t2)`."""
    if not parser.parse_optional_punctuation("->"):
        return []
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    return [parser.parse_type()] if types is None else types


def print_arrow_types(op: Operation, printer: Printer) -> None:
    if len(op.results) > 1:
        print_parts(printer, " -> (", op.result_types, ")")
    elif op.results:
        print_parts(printer, " -> ", op.results[0].type)


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def sizes_of(value: SSAValue) -> Shape:
    """The shape of a ranked tensor, memref or vector, with None for `?`."""
    if not isinstance(value.type, ShapedType):
        raise VerifyException(f"expected a ranked tensor, but got {value.type}")
    return from_sentinels(value.type.get_shape())


def show(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def compatible(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    return first == second or (
        len(first) == len(second)
        and all(a == b or a is None or b is None for a, b in zip(first, second, strict=True))
    )


def require_shape(value: SSAValue, expected: Sequence[int | None], role: str = "result") -> None:
    if not compatible(sizes_of(value), expected):
        raise VerifyException(f"the {role} must have shape {show(expected)}, but is {value.type}")


def require_types(actual: Iterable[Attribute], expected: Iterable[Attribute], what: str) -> None:
    actual, expected = tuple(actual), tuple(expected)
    if actual != expected:
        wanted, got = (", ".join(map(str, types)) for types in (expected, actual))
        raise VerifyException(f"{what} must be ({wanted}), but are ({got})")


def require_dimension(dimension: int, rank: int) -> None:
    require(0 <= dimension < rank, f"dimension {dimension} is out of range for rank {rank}")


def require_permutation(order: Sequence[int], rank: int) -> None:
    require(sorted(order) == [*range(rank)], f"{show(order)} does not permute {rank} dimensions")


def total(sizes: Iterable[int | None]) -> int | None:
    sizes = list(sizes)
    return None if None in sizes else sum(filter(None, sizes))


def terminator_of(region: Region, name: str | None = None) -> Operation:
    """The last op of the region's one block, which must be a `name` if that is given."""
    require(len(region.blocks) == 1, "each of its regions must have one block")
    last = region.block.last_op
    if last is None or name not in (None, last.name):
        raise VerifyException(f"a region of it must end with {name or 'a terminator'}")
    return last


def parse_block_argument(parser: Parser) -> Parser.Argument:
    argument = parser.parse_argument()
    argument.location = parser.parse_optional_location()
    return argument
