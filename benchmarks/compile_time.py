"""Read, partition and print a large training step: python benchmarks/compile_time.py

Beside it: what xdsl-opt needs just to read and print the same program, and XLA's time to compile.
"""

import subprocess
import tempfile
import time
from pathlib import Path

from common import BIN, RUNS, measure
from models import Step, gpt_step

LAYERS = 24


def step(layers: int, devices: int) -> Step:
    return gpt_step("fsdp_tp", layers, 4096, 4096, devices, length=128, vocabulary=32768)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        custom, generic = Path(folder, "step.mlir"), Path(folder, "generic.mlir")

        def ours(layers: int, devices: int, runs: int = RUNS) -> tuple[float, float]:
            custom.write_text(step(layers, devices).text())
            return measure(BIN / "mesh-opt", "--mesh-partition", custom, runs=runs)

        seconds, megabytes = ours(LAYERS, 8)
        subprocess.run(
            [BIN / "mesh-opt", custom, "--mlir-print-op-generic", "-o", generic], check=True
        )
        ops = sum('"(' in line for line in generic.read_text().splitlines())
        print(
            f"{LAYERS} layers, {ops} ops, 8 devices: {seconds:.1f} CPU seconds, {megabytes:.0f} MB",
            flush=True,
        )
        flags = "--allow-unregistered-dialect", "--print-op-generic"
        plain, _ = measure(BIN / "xdsl-opt", *flags, generic)
        print(
            f"xdsl-opt, read and print: {plain:.1f} s; we take {seconds / plain:.2f} times it",
            flush=True,
        )
        wide, _ = ours(LAYERS, 4096)
        print(f"4,096 devices: {wide:.1f} s, {wide / seconds:.2f} times 8 devices", flush=True)
        deep, deep_megabytes = ours(10 * LAYERS, 8, runs=1)
        print(
            f"{10 * LAYERS} layers: {deep:.1f} s and {deep_megabytes:.0f} MB, "
            f"{deep / seconds:.1f} and {deep_megabytes / megabytes:.1f} times {LAYERS} layers",
            flush=True,
        )
    small = step(LAYERS, 8)
    lowered, start = small.jitted.lower(*small.arguments), time.process_time()
    lowered.compile()
    print(f"XLA, partitioning and generating code: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    main()
