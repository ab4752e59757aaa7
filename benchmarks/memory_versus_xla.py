"""Our estimate of peak memory, beside XLA's buffer assignment for the same per-device program.

    python benchmarks/memory_versus_xla.py [FILE.mlir ...]

The default is a few generated steps, and the shared programs where there are any. Programs are
compiled, never run. Those in bf16 are left out, since XLA's CPU code holds bf16 as f32 in places.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

# The default scheduler spends memory to keep more threads busy.
_SCHEDULER = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=8 {_SCHEDULER}"

import models  # noqa: E402
from common import SHARED, partitioned  # noqa: E402
from peers import xla  # noqa: E402
from xdsl.dialects.builtin import ModuleOp  # noqa: E402

from mesh_dialect import Mesh  # noqa: E402
from mesh_dialect.analysis.summary import summarize  # noqa: E402
from mesh_dialect.backends.xla.executable import Executable  # noqa: E402

DEVICES = 8


def assigned_bytes(module: ModuleOp) -> int:
    devices = dict(enumerate(models.jax.devices()))
    return xla.assigned_bytes(Executable(module, "main", Mesh([DEVICES]), devices).loaded)


def programs(files: list[Path]) -> dict[str, Callable[[], str]]:
    if files:
        return {file.stem: file.read_text for file in files}
    steps = {f"gpt_{name}": partial(models.gpt_step, name, width=256) for name in ("dp", "fsdp")}
    found = {f"generated/{n}": lambda step=step: step().text() for n, step in steps.items()}
    for file in sorted([*SHARED.glob("models/*.mlir"), *SHARED.glob("large/*.mlir")]):
        text = file.read_text()
        if f"num_partitions = {DEVICES} " in text and "bf16" not in text:
            found[f"{file.parent.name}/{file.stem}"] = file.read_text
    return found


def main(files: list[Path]) -> None:
    print(f"{'program':28} {'estimate':>14} {'XLA':>14} {'ratio':>6}")
    ratios = []
    for name, make_text in programs(files).items():
        module = partitioned(make_text(), is_strict=False)
        ours, theirs = summarize(module, "main").peak_bytes, assigned_bytes(module)
        ratios.append(ours / theirs)
        print(f"{name:28} {ours:14,} {theirs:14,} {ratios[-1]:6.2f}", flush=True)
    print(f"Ratios from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
