"""Reading, verifying and printing a large model, beside xdsl-opt: python benchmarks/reading.py

The model is the gradient of a deep transformer, exported by JAX. xdsl-opt has no StableHLO, so it
gets the generic form and checks none of those ops. Files named as arguments are timed instead.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LAYERS = 112
RUNS = 3
BIN = Path(sys.executable).parent


def export_transformer() -> str:
    import jax
    import jax.numpy as jnp

    def block(x: Any, weights: Any) -> Any:
        qkv, out, up, down = weights
        q, k, v = jnp.einsum("bsd,dthe->tbshe", jax.nn.standardize(x), qkv)
        attention = jax.nn.softmax(jnp.einsum("bshe,bthe->bhst", q, k) / 4)
        x = x + jnp.einsum("bhst,bthe,hed->bsd", attention, v, out)
        return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down

    def loss(layers: Any, x: Any) -> Any:
        for weights in layers:
            x = block(x, weights)
        return jnp.mean(x * x)

    shapes = [(64, 3, 4, 16), (4, 16, 64), (64, 256), (256, 64), (8, 32, 64)]
    *weights, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return jax.jit(jax.grad(loss)).lower([weights] * LAYERS, x).as_text()


def cpu_seconds(*command: str | Path) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(RUNS):
        start = used()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(used() - start)
    return min(times)


def compare(custom: Path, generic: Path) -> None:
    subprocess.run([BIN / "mesh-opt", custom, "--mlir-print-op-generic", "-o", generic], check=True)
    ops = sum('"(' in line for line in generic.read_text().splitlines())
    print(f"{custom.name}: {ops} ops, {generic.stat().st_size / 1e6:.1f} MB in generic form")
    flags = ("--allow-unregistered-dialect", generic)
    commands = {
        "mesh-opt, custom form": (BIN / "mesh-opt", custom),
        "mesh-opt, generic form": (BIN / "mesh-opt", "--mlir-print-op-generic", generic),
        "xdsl-opt, generic form": (BIN / "xdsl-opt", "--print-op-generic", *flags),
    }
    if shutil.which("mlir-opt-22"):
        commands["mlir-opt-22, generic form"] = ("mlir-opt-22", "--mlir-print-op-generic", *flags)
    for title, command in commands.items():
        print(f"  {title:26} {cpu_seconds(*command):6.2f} CPU seconds", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(name) for name in sys.argv[1:]]
        if not files:
            files = [Path(folder, "transformer.mlir")]
            files[0].write_text(export_transformer())
        for file in files:
            compare(file, Path(folder, "generic.mlir"))


if __name__ == "__main__":
    main()
