"""What xDSL offers no public way to do.

Only this file, shortcuts.py, forms.py, and our parser and printer use its private names.
tests/unit/dialects/test_xdsl_internals.py lists them, and names any that a new xDSL lacks.
"""

from collections.abc import Callable

from xdsl.context import Context
from xdsl.dialect_interfaces import DialectInterface
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Dialect, SSAValue
from xdsl.parser import AttrParser
from xdsl.printer import Printer


def replace_dialect(ctx: Context, name: str, factory: Callable[[], Dialect]) -> None:
    """Registers a dialect, even if `ctx` has already loaded another of that name."""
    ctx._registered_dialects[name] = factory
    ctx._loaded_dialects.pop(name, None)
    for table in (ctx._loaded_ops, ctx._loaded_attrs, ctx._loaded_types):
        for key in [key for key in table if key.startswith(f"{name}.")]:
            del table[key]


def interfaces_of(dialect: Dialect) -> list[DialectInterface]:
    return dialect._interfaces


def blob_table() -> dict[str, str]:
    """The blobs behind `dense_resource`, by handle. There is one table for the whole process."""
    interface = Builtin.get_interface(OpAsmDialectInterface)
    assert interface is not None
    return interface._blob_storage


def seek(parser: AttrParser, position: int) -> None:
    parser._resume_from(position)


def parse_angle_brackets_as_text(parser: AttrParser) -> str:
    """What stands between the next `<` and its matching `>`."""
    start = parser.pos
    parser.parse_punctuation("<")
    seek(parser, start)
    return parser._parse_dialect_symbol_body()


def print_as(printer: Printer, value: SSAValue, name: str) -> None:
    """From here on, `value` prints as `%name`."""
    printer._ssa_values[value] = name
