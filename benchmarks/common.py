"""What the benchmarks share."""

import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from mesh_dialect import MeshWarning, PartitionPass
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.collectives import AllSliceOp, PureCollectiveOp

SHARED = Path(__file__).resolve().parents[2] / "shared"
"""Further cases, where the folder exists."""
BIN = Path(sys.executable).parent
RUNS = 3


def measure(*command: str | Path, runs: int = RUNS) -> tuple[float, float]:
    """The least CPU seconds and peak megabytes over some runs."""
    # Through a small parent, since a child's peak memory starts from its parent's.
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)"
    )
    outputs = (
        subprocess.check_output([sys.executable, "-c", script, *command]) for _ in range(runs)
    )
    seconds, megabytes = min(tuple(map(float, output.split())) for output in outputs)
    return seconds, megabytes


def partitioned(text: str, is_strict: bool = True, **options: Any) -> ModuleOp:
    """If it `is_strict`, a fallback or a missed memory limit is an error."""
    ctx = make_context()
    module = read_module(text, ctx=ctx)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if is_strict else "ignore", MeshWarning)
        PartitionPass(**options).apply(ctx, module)
    return module


def collectives_in(module: ModuleOp) -> Counter[str]:
    """As they stand in the text, whatever the trip counts."""
    ops = (op for op in module.walk() if isinstance(op, PureCollectiveOp))
    return Counter(op.name.removeprefix("mesh.") for op in ops if not isinstance(op, AllSliceOp))
