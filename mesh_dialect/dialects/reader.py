"""From MLIR text to a verified module."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import ParseError

from mesh_dialect import limits
from mesh_dialect.diagnostics import MeshError, Position
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.text.locations import read_at
from mesh_dialect.dialects.text.op_parser import OpParser
from mesh_dialect.dialects.verifier import describe, verify_module
from mesh_dialect.ir.cause import read_cause


def read_module(
    text: str, name: str = "<input>", ctx: Context | None = None, *, first_line: int = 1
) -> ModuleOp:
    """Parses and verifies `text`, or raises a `MeshError` that points into the file `name`."""
    start = Position(name, first_line, 1)
    if len(text) > limits.MAX_FILE_BYTES:
        raise MeshError(f"the input is over {limits.MAX_FILE_BYTES} bytes, the limit", start)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    parser = OpParser(ctx or make_context(), text, name, first_line)
    try:
        module = parser.parse_file()
        verify_module(module)
    except (MeshError, MemoryError, ImportError):
        raise
    except ParseError as error:
        message = " ".join(error.msg.split()).rstrip(".!")
        if message[1:2].islower():
            message = message[0].lower() + message[1:]
        if error.span.start >= len(text):
            message = f"the input ends too early: {message}"
        raise MeshError(message, parser.position_at(error.span.start)) from None
    except RecursionError:
        message = "this is nested deeper than Python's recursion limit allows"
        raise MeshError(message, parser.position_at(parser.pos)) from None
    except Exception as error:  # xDSL's parsers assert and index freely
        message = f"cannot read this: {describe(error)}"
        raise MeshError(message, parser.position_at(parser.failed_at)) from error
    for op, written in parser.written_locations:
        position, op.location = op.location, written
        if read_cause(op) is None:
            op.location = read_at(position, written)
    return module
