"""`mesh-autoshard` beside the textbook's strategies, each on its best mesh, by estimated step time.

    python benchmarks/autoshard.py [NAME ...]

The models are lowered by JAX and never run. A strategy that does not fit in memory does not count.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import groupby
from math import inf
from typing import NamedTuple

from plain_models import Model, decoding, stencil, transformer, unet

from mesh_dialect import Machine, MeshWarning, PartitionPass, print_module, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.sharding.mesh import format_shape

_LLAMA_8B = {"width": 4096, "heads": 32, "groups": 8, "hidden": 14336, "layers": 32}
_LLAMA_70B = {"width": 8192, "heads": 64, "groups": 8, "hidden": 28672, "layers": 80}
_llama = partial(transformer, vocabulary=128256)

CASES: dict[str, tuple[Callable[[], Model], int, str]] = {
    "llama-8b": (partial(_llama, **_LLAMA_8B, batch=64, length=2048), 64, "tpu-v5e"),
    "llama-70b": (partial(_llama, **_LLAMA_70B, batch=128, length=4096), 256, "tpu-v5p"),
    "experts": (partial(_llama, **_LLAMA_8B, experts=8, batch=64, length=2048), 64, "tpu-v4"),
    "long-context": (partial(_llama, **_LLAMA_8B, batch=2, length=32768), 64, "tpu-v5p"),
    "u-net": (partial(unet, batch=4, size=4096, channels=64, levels=3), 32, "tpu-v5e"),
    "decoding": (
        partial(decoding, **_LLAMA_70B, vocabulary=128256, batch=64, length=4096),
        32,
        "tpu-v5e",
    ),
    "stencil": (partial(stencil, size=2048, steps=100), 64, "tpu-v5p"),
}
"""The model, its devices, and its TPU. The GPU is always an H100."""


class Result(NamedTuple):
    seconds: float
    compute_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        share = self.compute_seconds / self.seconds
        return f"{1e3 * self.seconds:8.1f} {share:7.0%} {self.peak_bytes / 1e9:6.1f}"


def estimated(text: str, machine: Machine) -> Result:
    module = read_module(text, ctx=(ctx := make_context()))
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        PartitionPass(machine=machine).apply(ctx, module)
    step = estimate_step(main := find_function(module, "main"), machine)
    return Result(step.seconds, step.compute_seconds, peak_bytes(main))


def textbook(model: Model, devices: int, machine: Machine) -> tuple[str, Result] | None:
    """The fastest that fits. A strategy's second axis grows until that makes the step slower."""
    results: dict[str, Result] = {}
    for name, group in groupby(model.textbook(devices), key=lambda each: each[0]):
        least = inf
        for _, shape, step in group:
            result = estimated(step.text(), machine)
            if result.peak_bytes <= machine.memory_bytes:
                results[f"{name} on {format_shape(shape)}"] = result
                if result.seconds > (least := min(least, result.seconds)):
                    break
    return min(results.items(), key=lambda pair: pair[1], default=None)


def main() -> None:
    columns = f"{'ms':>8} {'compute':>7} {'GB':>6}"
    ours = f"{'model':12} {'machine':10} {'ours':8} {columns} {'CPU s':>5}"
    print(f"{ours}  ratio {columns} textbook")
    for name in sys.argv[1:] or CASES:
        make, devices, tpu = CASES[name]
        for machine in map(Machine.load, ("h100-80gb", tpu)):
            function, start = (
                find_function(read_module(make().plain().text()), "main"),
                time.process_time(),
            )
            found = autoshard(function, devices, PartitionPass(machine=machine))
            seconds, shape = time.process_time() - start, format_shape(found.shardings.mesh.shape)
            ours = estimated(print_module(found.annotated.copy.module), machine)
            line = f"{name:12} {machine.name:10} {shape:8} {ours} {seconds:5.0f}"
            best = textbook(make(), devices, machine)
            other = (
                f"{ours.seconds / best[1].seconds:.3f} {best[1]} {best[0]}" if best else "none fits"
            )
            print(f"{line}  {other}", flush=True)


if __name__ == "__main__":
    main()
