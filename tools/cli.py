"""Showing diagnostics, and ending a tool without a traceback."""

import argparse
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mesh_dialect import limits
from mesh_dialect.diagnostics import MeshError, MeshWarning
from mesh_dialect.tools import collect_garbage_rarely
from mesh_dialect.tools.files import source_line
from mesh_dialect.units import parse_bytes

if TYPE_CHECKING:
    from mesh_dialect.passes.partition import PartitionPass

_WIDEST_EXCERPT = 240
_FRAMES_PER_NESTING_LEVEL = 40
_MALLOC_OPTIONS = {
    -1: 2**31 - 1,  # M_TRIM_THRESHOLD: the heap does not shrink.
    -2: 64 << 20,  # M_TOP_PAD: nor does that of a thread, which has this size.
    -3: 32 << 20,  # M_MMAP_THRESHOLD: blocks up to this size, the most allowed, lie in a heap.
}
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"


def path(text: str) -> str:
    """The type of every path on a command line. An empty one is mostly an unset shell variable."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"expected an integer of 0 or more, got {text!r}")
    return int(text)


def positive_number(text: str) -> int:
    if (number := whole_number(text)) < 1:
        raise argparse.ArgumentTypeError("expected at least 1")
    return number


def set_threads(count: int) -> None:
    """A BLAS reads these when it is loaded, so this must come before NumPy is imported."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(count)))


def keep_freed_memory() -> None:
    """For timing XLA on CPUs, which allocates its buffers anew in each call.

    glibc may hand them back to the system, and then the next call faults their pages in again.
    """
    if sys.platform == "linux":
        import ctypes

        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def flag_type(parse: Callable[[str], Any], listed: bool = False) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return tuple(map(parse, text.split(","))) if listed else parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _positive_bytes(text: str) -> int:
    if (size := parse_bytes(text)) < 1:
        raise ValueError("the limit must be positive")
    return size


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """How mesh-run and mesh-report read a file."""
    add = parser.add_argument
    add("--plan", type=path, metavar="PLAN.toml", help="annotate first, as mesh-annotate does")
    add("--allow-unregistered-dialect", action="store_true", help="accept unknown ops")


def add_partition_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("options of mesh-partition").add_argument
    add("--machine", type=path, metavar="NAME", help="a preset or a .toml file to plan for")
    add(
        "--memory-limit",
        type=flag_type(_positive_bytes),
        metavar="SIZE",
        help="per device, such as 16GB: send more to stay below it",
    )
    add("--portable", action="store_true", help="use upstream's collectives only")
    add("--bound-memory", action="store_true", help="keep each resharding within its larger tile")
    add("--fast-math", action="store_true", help="let partial float sums pass any linear op")
    add("--exchange", action="store_true", help="reshard by permutes of boxes where that is less")
    add(
        "--schedule",
        choices=("auto", "1f1b", "gpipe", "interleaved"),
        default="auto",
        help="how to pipeline a loop over microbatches (default: the function's own, or 1f1b)",
    )


def partition_pass(flags: argparse.Namespace) -> "PartitionPass":
    from mesh_dialect.passes.partition import PartitionPass

    names = "machine", "memory_limit", "portable", "bound_memory", "fast_math", "exchange"
    names += ("schedule",)
    return PartitionPass(**{name: getattr(flags, name) for name in names})


def report(diagnostic: MeshError | MeshWarning) -> None:
    """Prints the diagnostic to standard error, with its source line and a caret."""
    lines = [str(diagnostic)]
    if (position := diagnostic.position) and (line := source_line(position)) is not None:
        lines += _excerpt(line, max(position.column - 1, 0))
    print(printable("\n".join(lines), "\n\t"), file=sys.stderr)


def _excerpt(line: str, column: int) -> list[str]:
    if column > _WIDEST_EXCERPT - 40:
        line, column = "..." + line[column - 80 :], 83
    if len(line) > _WIDEST_EXCERPT:
        line = line[:_WIDEST_EXCERPT] + "..."
    return [line, "".join(c if c == "\t" else " " for c in line[:column]) + "^"]


def printable(text: str, allowed: str = "") -> str:
    """Keeps control characters in a file from acting on the terminal."""
    return "".join(c if c.isprintable() or c in allowed else "?" for c in text)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if isinstance(message, MeshWarning):
        report(message)


def guarded_main(run: Callable[[], int | None]) -> int:
    """Runs a tool and gives its exit status. `python -X dev` lets our own bugs raise."""
    collect_garbage_rarely()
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
