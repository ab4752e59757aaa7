"""The shared JAX programs, beside XLA's partitioner: python benchmarks/versus_xla.py

XLA's bytes, collectives and FLOPs are the recorded ones. Its memory is measured here, if JAX is
installed: arguments, results and temporaries of the compiled program, which is fused. Ours is by
liveness, with nothing fused.
"""

import json
import os
import statistics
from importlib.util import find_spec

from common import SHARED, partitioned

from mesh_dialect.analysis.summary import summarize

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


def xla_peak_bytes(text: str) -> int | None:
    if find_spec("jax") is None:
        return None
    import jax
    from jax.extend.backend import get_backend, get_compile_options

    options = get_compile_options(1, 8)
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = True
    used = get_backend().compile_and_load(text, jax.devices(), options).get_compiled_memory_stats()  # pyright: ignore
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def main() -> None:
    peers = json.loads((SHARED / "models/peers.json").read_text())
    titles = (
        "bytes",
        "XLA",
        "ratio",
        "collectives",
        "XLA",
        "matmul FLOPs",
        "XLA",
        "peak bytes",
        "XLA",
    )
    widths = [max(len(title), 9) for title in titles]
    print(
        f"{'program':18}",
        *(f"{title:>{width}}" for title, width in zip(titles, widths, strict=True)),
    )
    ratios = []
    for name, xla in peers.items():
        if "xla_fused_merged" not in xla:
            continue
        text = (SHARED / f"models/{name}.mlir").read_text()
        ours = summarize(partitioned(text), "main")
        ratios.append(float(ours.bytes_sent / xla["xla_fused_merged"]))
        cells = (
            *(ours.bytes_sent, xla["xla_fused_merged"], f"{ratios[-1]:.3f}"),
            *(ours.collectives, xla["collectives_before_combining"]),
            *(ours.dot_flops, xla["dot_flops_per_device"]),
            *(ours.peak_bytes, xla_peak_bytes(text) or "-"),
        )
        print(
            f"{name:18}",
            *(f"{cell!s:>{width}}" for cell, width in zip(cells, widths, strict=True)),
            flush=True,
        )
    print(f"Geometric mean of our bytes over XLA's: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
