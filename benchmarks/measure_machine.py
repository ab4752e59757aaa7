"""Measures JAX's devices, all at work at once, and prints a machine file for them.

    python benchmarks/measure_machine.py > mine.toml

It finds one level of links, so it suits one host. Each figure is the median of several runs.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from models import P, jax, jnp, make_mesh

RUNS = 31
ALL = "pairs", "pair"


def seconds(op: Callable[[Any], Any], shape: tuple[int, ...], repeats: int) -> float:
    """Of one `op` on every device's own f32 tile, in a chain that hides the cost of the call."""

    def chain(x: Any) -> Any:
        return jax.lax.fori_loop(0, repeats, lambda _, x: op(x), x)

    mesh = make_mesh(pairs=jax.device_count() // 2, pair=2)
    mapped = jax.shard_map(chain, mesh=mesh, in_specs=P(ALL), out_specs=P(ALL), check_vma=False)
    function = jax.jit(mapped)
    times = []
    x = function(jnp.zeros((jax.device_count() * shape[0], *shape[1:]))).block_until_ready()
    for _ in range(RUNS):
        start = time.perf_counter()
        function(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / repeats


def polynomial(x: Any) -> Any:
    """Takes 32 FLOPs for each element."""
    total = x
    for term in range(16):
        total = total * x + term / 16
    return total


def main() -> None:
    devices, side, large = jax.device_count(), 512, 1 << 20
    if devices % 2:
        raise SystemExit("links are measured between an even number of devices")
    stats = jax.devices()[0].memory_stats() or {}
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    small_sum = seconds(lambda x: jax.lax.psum(x, ALL), (8,), 100)
    large_sum = seconds(lambda x: jax.lax.psum(x, ALL), (large,), 4)
    one_hop = seconds(lambda x: jax.lax.psum(x, "pair"), (8,), 100)
    hop = max(small_sum - one_hop, 0) / max(devices - 2, 1)
    sent = 2 * (devices - 1) / devices * 4 * large
    print(f"memory = {stats.get('bytes_limit', host // devices)}")
    print(f"memory_bandwidth = {8 * large / seconds(lambda x: x + 1, (large,), 8):.2g}")
    print(f"vector_flops = {32 * (1 << 14) / seconds(polynomial, (1 << 14,), 100):.2g}")
    print(f"kernel_latency = {seconds(lambda x: x @ x, (8, 8), 1000):.2g}")
    print(f"\n[matrix_flops]\nf32 = {2 * side**3 / seconds(lambda x: x @ x, (side, side), 2):.2g}")
    print(f"\n[[links]]\nbandwidth = {sent / max(large_sum - small_sum, small_sum):.2g}")
    print(f"latency = {hop:.2g}")
    print(f"startup = {max(one_hop - hop, 0):.2g}")


if __name__ == "__main__":
    main()
