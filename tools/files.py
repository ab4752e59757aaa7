"""Reading a source, and writing a result whole or not at all."""

import os
import stat
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from mesh_dialect import limits
from mesh_dialect.backends.scratch import cleanup_on_signals
from mesh_dialect.diagnostics import MeshError, Position

# The text of each file read so far, for the source line under a diagnostic.
_sources: dict[str, str] = {}


class Source(NamedTuple):
    name: str
    text: str


def read_source(path: str | os.PathLike[str] | None) -> Source:
    """The UTF-8 text of a file, or of standard input for None or "-"."""
    from_stdin = path is None or path == "-"
    name = "<stdin>" if from_stdin else str(path)
    try:
        with open(0 if from_stdin else name, "rb", closefd=not from_stdin) as file:
            data = _read_text_bytes(file, name)
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
        raise MeshError(message, Position(name, 1, 1)) from None
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_text(name, error.object, error.start) from None
    _sources[name] = text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, text)


def _read_text_bytes(file: Any, name: str) -> bytearray:
    """In pieces, so that an endless or a binary stream is refused early."""
    data, size = bytearray(), os.fstat(file.fileno()).st_size
    while max(size, len(data)) <= limits.MAX_FILE_BYTES:
        if not (piece := file.read(2**20)):
            return data
        data += piece
        if b"\0" in piece:
            raise _not_text(name, data, data.index(0))
    message = f"the input is over {limits.MAX_FILE_BYTES} bytes, the limit"
    raise MeshError(message, Position(name, 1, 1))


def _not_text(name: str, data: bytes | bytearray, offset: int) -> MeshError:
    if data.startswith(b"ML\xefR"):
        message = "this is MLIR bytecode; turn it into text with mlir-opt first"
        return MeshError(message, Position(name, 1, 1))
    line, column = data.count(b"\n", 0, offset) + 1, offset - data.rfind(b"\n", 0, offset)
    message = f"this is a binary file, or text that is not UTF-8 (byte 0x{data[offset]:02X})"
    return MeshError(message, Position(name, line, column))


def write_output(path: str | os.PathLike[str] | None, content: str | bytes) -> None:
    """Writes a file whole or not at all, or standard output for None or "-"."""
    data = content.encode() if isinstance(content, str) else content
    if path is None or path == "-":
        sys.stdout.flush()
        unwritten = memoryview(data)
        while unwritten:
            unwritten = unwritten[sys.stdout.buffer.write(unwritten) :]
        sys.stdout.buffer.flush()
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:
                device.write(data)
        else:
            with cleanup_on_signals():
                _replace_file(os.path.realpath(path), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MeshError(f"cannot write {path}: {error.strerror}") from None


def _replace_file(path: str, data: bytes) -> None:
    temporary = os.path.join(os.path.dirname(path), f".mesh-opt-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            file.write(data)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def source_line(position: Position) -> str | None:
    """The line at `position`, if we have read that file."""
    if position.file not in _sources or position.line < 1:
        return None
    rows = _sources[position.file].split("\n", position.line)
    return rows[position.line - 1] if position.line <= len(rows) else None
