"""The memory that XLA assigns to our default plan, beside that of `jax.jit`'s own.

    python benchmarks/memory_versus_jit.py [FILE.mlir ...]

The default is the shared programs with Shardy's annotations, or else two generated steps. Programs
are compiled, never run. A plan should take at most 1.25 times `jax.jit`'s memory plus 1 GiB.
"""

import os
import re
import sys
from pathlib import Path

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=256")

import models
from common import SHARED, partitioned
from peers import xla

from mesh_dialect import Mesh
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.backends.xla.executable import Executable


def programs(files: list[Path]) -> dict[str, str]:
    shared = [*sorted(SHARED.glob("models/*.mlir")), *sorted(SHARED.glob("large/*.mlir"))]
    texts = {
        file.stem: text for file in files or shared if "sdy.mesh" in (text := file.read_text())
    }
    return texts or {f"gpt_{name}": models.gpt_step(name).text() for name in ("dp", "fsdp")}


def main(files: list[Path]) -> None:
    print(f"{'program':22} {'sent':>16} {'ours':>16} {'jax.jit':>16} {'ratio':>6} within")
    for name, text in programs(files).items():
        count = int(re.findall(r"num_partitions = (\d+)", text)[0])
        module, devices = partitioned(text, is_strict=False), dict(enumerate(models.jax.devices()))
        sent = round(summarize(module, "main").bytes_sent)
        ours = xla.assigned_bytes(Executable(module, "main", Mesh([count]), devices).loaded)
        theirs = xla.assigned_bytes(xla.compiled(text, count))
        within = "yes" if ours <= 1.25 * theirs + 2**30 else "NO"
        figures = f"{sent:16,} {ours:16,} {theirs:16,} {ours / theirs:6.2f}"
        print(f"{name:22} {figures} {within}", flush=True)


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
