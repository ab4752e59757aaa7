"""A status line for long runs. It shows only on a terminal, and only after a while."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.2


class Progress:
    _painting: "Progress | None" = None
    """A terminal has one status line, so a task within another only changes its text."""

    def __init__(self, is_shown: bool = True) -> None:
        self._is_shown = is_shown and sys.stderr.isatty()
        self._started = time.monotonic()
        self._text, self._ops = "", 0
        self.on_op = self._count_op if self._is_shown else None

    def _count_op(self) -> None:
        self._ops += 1

    @contextmanager
    def showing(self, text: str) -> Iterator[None]:
        """The line is gone at the end, so that output and errors stand alone."""
        if not self._is_shown or Progress._painting:
            self.say(text)
            yield
            return
        Progress._painting, self._text, self._ops, finished = self, text, 0, threading.Event()
        painter = threading.Thread(target=self._paint, args=(finished,), daemon=True)
        painter.start()
        try:
            yield
        finally:
            finished.set()
            painter.join()
            Progress._painting = None

    @staticmethod
    def say(text: str) -> None:
        """Changes the line, if there is one."""
        if Progress._painting:
            Progress._painting._text = text

    def _paint(self, finished: threading.Event) -> None:
        quiet = self._started + _QUIET_SECONDS - time.monotonic()
        if finished.wait(max(quiet, _REFRESH_SECONDS)):
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(self._text)) as status:
            while not finished.wait(_REFRESH_SECONDS):
                ops = f", {self._ops:,} ops" if self._ops else ""
                seconds = time.monotonic() - self._started
                status.update(Text(f"{self._text} ({seconds:.0f} s{ops})"))
