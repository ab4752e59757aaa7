"""What the tools share: reading a source, writing a result, and ending without a traceback."""

import gc
import os
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from mesh_dialect import limits
from mesh_dialect.diagnostics import MeshError, MeshWarning, Position

_WIDEST_EXCERPT = 240
_FRAMES_PER_NESTING_LEVEL = 40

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


def report(diagnostic: MeshError | MeshWarning) -> None:
    """Prints the diagnostic to standard error, with its source line and a caret."""
    lines = [str(diagnostic)]
    if (position := diagnostic.position) and position.file in _sources and position.line > 0:
        rows = _sources[position.file].split("\n", position.line)
        if position.line <= len(rows):
            lines += _excerpt(rows[position.line - 1], max(position.column - 1, 0))
    print(_printable("\n".join(lines)), file=sys.stderr)


def _excerpt(line: str, column: int) -> list[str]:
    if column > _WIDEST_EXCERPT - 40:
        line, column = "..." + line[column - 80 :], 83
    if len(line) > _WIDEST_EXCERPT:
        line = line[:_WIDEST_EXCERPT] + "..."
    return [line, "".join(c if c == "\t" else " " for c in line[:column]) + "^"]


def _printable(text: str) -> str:
    """Keeps control characters in a file from acting on the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if isinstance(message, MeshWarning):
        report(message)


def guarded_main(run: Callable[[], int | None]) -> int:
    """Runs a tool and gives its exit status. `python -X dev` lets our own bugs raise."""
    # IR is long-lived and full of cycles: by default, a third of the time goes into scanning it.
    gc.set_threshold(500_000, 20, 20)
    sys.setrecursionlimit(
        max(sys.getrecursionlimit(), limits.MAX_NESTING_DEPTH * _FRAMES_PER_NESTING_LEVEL)
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", MeshWarning)
            warnings.showwarning = _show_warning
            status = run() or 0
        sys.stdout.flush()
        return status
    except MeshError as error:
        report(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_stdout()
        return 128 + 13
    except MemoryError:
        report(MeshError("out of memory"))
    except OSError as error:
        _discard_stdout()
        place = f"{error.filename}: " if error.filename else ""
        report(MeshError(f"{place}{error.strerror or error}"))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        report(MeshError(_describe_bug(error)))
    finally:
        gc.freeze()  # spares the collection at exit
    return 1


def _discard_stdout() -> None:
    """Python flushes it at exit, which would fail again, aloud."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _describe_bug(error: Exception) -> str:
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"internal error: {type(error).__name__} at {os.path.basename(frame.filename)}:"
        f"{frame.lineno}: {error} (set PYTHONDEVMODE=1 for the call stack)"
    )
