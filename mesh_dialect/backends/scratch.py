"""Temporary files that go away also when the process is told to end."""

import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class _Terminated(BaseException):
    """Its argument is the signal."""


def _unwind(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second one must not interrupt the cleaning up.
    raise _Terminated(number)


@contextmanager
def cleanup_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP run the body's `finally` clauses before they end the process.

    This is not for the whole process, since Python's handlers wait for native code to return.
    """
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    fatal = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, _unwind)
    try:
        yield
    except _Terminated as stop:
        if stop.args[0] in fatal:
            signal.signal(stop.args[0], signal.SIG_DFL)
            signal.raise_signal(stop.args[0])
        raise
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    with (
        cleanup_on_signals(),
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)
