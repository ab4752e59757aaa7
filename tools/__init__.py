"""The command-line tools."""

import os
import sys
from typing import Any


def _quiet_on_interrupt(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        sys.__excepthook__(kind, error, traceback)


# Importing xDSL is most of a short run, and comes before `guarded_main` can catch Ctrl-C.
if sys.argv and os.path.basename(sys.argv[0]) in ("mesh-opt", "mesh-report", "mesh-run"):
    sys.excepthook = _quiet_on_interrupt
