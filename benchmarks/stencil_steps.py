"""Times the heat equation and a spatially split CNN step on XLA, beside `jax.jit`'s partitioning.

    python benchmarks/stencil_steps.py [--rounds 9] [--size 1024]

Both sides take their arguments from the host and bring their results back. They take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from models import jax  # isort: skip  # It sets JAX's flags.

import numpy as np
from common import partitioned
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.analysis.summary import summarize
from mesh_dialect.backends.partitioned import PartitionedFunction
from mesh_dialect.backends.xla.executable import Executable

DEVICES, HEAT_STEPS, CHANNELS = 4, 100, 16
MESH = jax.sharding.Mesh(np.array(jax.devices()[:DEVICES]), ("rows",))


class Case(NamedTuple):
    text: str
    entry: str
    jitted: Any
    inputs: list[np.ndarray]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def heat(size: int) -> Case:
    """`examples/heat.mlir`, on a larger grid."""
    text = (Path(__file__).parents[1] / "examples/heat.mlir").read_text()
    for old, new in {
        "64x48": f"{size}x{size}",
        "62x46": f"{size - 2}x{size - 2}",
        "[62, 46]": f"[{size - 2}, {size - 2}]",
        "constant 10 ": f"constant {HEAT_STEPS} ",
    }.items():
        text = text.replace(old, new)

    def step(_: Any, u: Any) -> Any:
        total = (u[:-2, 1:-1] + u[2:, 1:-1]) + (u[1:-1, :-2] + u[1:-1, 2:])
        return u.at[1:-1, 1:-1].set(total * 0.25)

    def solve(u: Any) -> Any:
        return (jax.lax.fori_loop(0, HEAT_STEPS, step, u),)

    rows = jax.NamedSharding(MESH, jax.P("rows"))
    return Case(
        text, "heat", jax.jit(solve, in_shardings=rows, out_shardings=rows), [_normal(size, size)]
    )


def cnn(size: int) -> Case:
    """The gradients of three convolutions and a max pool, on one image of half that size."""

    def loss(kernels: Sequence[Any], x: Any) -> Any:
        for kernel in kernels:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)
            )
        pooled = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        return (pooled**2).mean()

    rows, whole = (jax.NamedSharding(MESH, spec) for spec in (jax.P(None, "rows"), jax.P()))
    inputs = [
        _normal(1, size // 2, size // 2, CHANNELS),
        *[_normal(3, 3, CHANNELS, CHANNELS) / 9] * 3,
    ]
    jitted = jax.jit(
        lambda x, *kernels: jax.grad(loss)(kernels, x),
        in_shardings=(rows, whole, whole, whole),
        out_shardings=whole,
    )
    return Case(jitted.lower(*inputs).as_text(), "main", jitted, inputs)


def _runner(module: ModuleOp, case: Case) -> Callable[[], list[np.ndarray]]:
    function = PartitionedFunction(module, case.entry)
    executable = Executable(module, case.entry, function.mesh, dict(enumerate(jax.devices())))
    tiles = [function.cut(case.inputs, device) for device in range(DEVICES)]
    return lambda: function.join(dict(enumerate(executable.run_on_tiles(tiles))))


def compare(name: str, case: Case, rounds: int) -> None:
    modules = {"ours": partitioned(case.text)}
    sides = {side: _runner(module, case) for side, module in modules.items()}
    sides["jax.jit"] = lambda: list(map(np.asarray, case.jitted(*case.inputs)))
    results = {side: run() for side, run in sides.items()}
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, run in sides.items():
            start = time.perf_counter()
            run()
            times[side].append(time.perf_counter() - start)
    for side, seconds in times.items():
        pairs = zip(results[side], results["jax.jit"], strict=True)
        difference = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
        ratio = statistics.median(a / b for a, b in zip(seconds, times["jax.jit"], strict=True))
        sent = round(summarize(modules[side], case.entry).bytes_sent) if side in modules else ""
        milliseconds = 1e3 * statistics.median(seconds)
        print(f"{name:5} {side:8} {milliseconds:9.1f} {ratio:6.2f} {sent:>11} {difference:11.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--size", type=int, default=1024, help="rows of the grid, a multiple of 16")
    options = parser.parse_args()
    if options.rounds < 1 or options.size < 16 or options.size % 16:
        parser.error("give at least 1 round, and a size that is a multiple of 16")
    print(f"{'':14} {'ms':>9} {'ratio':>6} {'bytes':>11} {'difference':>11}")
    for case in (heat, cnn):
        compare(case.__name__, case(options.size), options.rounds)


if __name__ == "__main__":
    main()
