"""The command-line tools."""

import gc
import os
import sys
from typing import Any


def _quiet_on_interrupt(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        sys.__excepthook__(kind, error, traceback)


def collect_garbage_rarely() -> None:
    """IR is long-lived and full of cycles, and Python would spend a third of its time on them."""
    gc.set_threshold(2_000_000, 20, 20)


# Importing xDSL is most of a short run, and comes before `guarded_main`.
if sys.argv and os.path.basename(sys.argv[0]) in ("mesh-opt", "mesh-report", "mesh-run"):
    sys.excepthook = _quiet_on_interrupt
    collect_garbage_rarely()

    from mesh_dialect.dialects.speedups import speed_up_xdsl

    speed_up_xdsl()
