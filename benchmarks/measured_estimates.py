"""Measures this host with mesh-measure, and sets the estimates for it beside `mesh-run --repeat`.

    python benchmarks/measured_estimates.py [--backends llvm xla] [--only NAME ...]

`--models` takes steps that JAX lowers in place of the programs here.
The programs run on two devices. Use idle cores: other work slows the two sides unequally.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import native_programs

from mesh_dialect.backends.mpi.installation import find_mpiexec
from mesh_dialect.units import format_seconds, parse_seconds

DEVICES = 2
REPEATS = 9


def tosa(arguments: dict[str, str], types: dict[str, str], body: str) -> str:
    """`arguments` have the type `!t` and these shardings. `%r` is returned."""
    aliases = "\n".join(f"!{name} = tensor<{shape}xf32>" for name, shape in types.items())
    signature = ", ".join(f"%{name}_in: !t" for name in arguments)
    annotations = "\n".join(
        f"%{name} = mesh.shard %{name}_in to <@m, {sharding}> : !t"
        for name, sharding in arguments.items()
    )
    return f"""{aliases}
        mesh.mesh @m(shape = {DEVICES})
        func.func @main({signature}) -> !t {{
          {annotations}
          {body}
          return %r : !t
        }}"""


SOFTMAX = """%top = tosa.reduce_max %x {axis = 1 : i32} : (!t) -> !column
          %low = tosa.sub %x, %top : (!t, !column) -> !t
          %e = tosa.exp %low : (!t) -> !t
          %sum = tosa.reduce_sum %e {axis = 1 : i32} : (!t) -> !column
          %r = tosa.sub %e, %sum : (!t, !column) -> !t"""
RESHARDED = """%sum = tosa.add %x, %y : (!t, !t) -> !t
          %r = tosa.tanh %sum : (!t) -> !t"""
GATHERED = """%whole = mesh.shard %x to <@m, [[]]> annotate_for_users : !t
          %r = tosa.add %whole, %y : (!t, !t) -> !t"""
SQUARE = {"t": "2048x2048", "column": "2048x1"}
PROGRAMS = {
    "heat": native_programs.heat(DEVICES, 3072, 10)[0],
    "small heat": native_programs.heat(DEVICES, 512, 200)[0],
    "mlp": native_programs.mlp(DEVICES, 512, 1024)[0],
    "wide mlp": native_programs.mlp(DEVICES, 32, 2048)[0],
    "long mlp": native_programs.mlp(DEVICES, 8192, 128)[0],
    "fsdp": native_programs.fully_sharded_step(4, 1024, 768),
    "small fsdp": native_programs.fully_sharded_step(12, 128, 512),
    "softmax": tosa({"x": "[[0]]"}, SQUARE, SOFTMAX),
    "all-to-all": tosa({"x": "[[0]]", "y": "[[], [0]]"}, SQUARE, RESHARDED),
    "gather": tosa({"x": "[[0]]", "y": "[[]]"}, SQUARE, GATHERED),
}


def lowered_models() -> dict[str, str]:
    import models

    steps = {
        "gpt dp": models.gpt_step("dp", 2, 256, 8, DEVICES, length=128),
        "gpt fsdp": models.gpt_step("fsdp", 2, 512, 4, DEVICES, length=64),
        "gpt tp": models.gpt_step("megatron_sp", 2, 256, 4, DEVICES, length=128),
        "experts": models.expert_layer(256, 8, DEVICES, length=128, experts=4),
        "convnet": models.convnet_step(32, 32, DEVICES, length=32),
        "decode": models.decode_step(1024, 16, DEVICES, length=256),
        "gelu mlp": models.megatron_mlp(512, 8, DEVICES, length=128),
    }
    return {name: step.text() for name, step in steps.items()}


def tool(name: str) -> list[str]:
    return [sys.executable, "-m", f"mesh_dialect.tools.{name}"]


def measure_host(backend: str, file: Path) -> None:
    command = [*tool("mesh_measure"), "-o", str(file)]
    if backend == "llvm":
        command = [find_mpiexec(), "-host", "localhost", "-n", str(DEVICES), *command]
    else:
        command += ["--devices", str(DEVICES)]
    subprocess.run(command, check=True)


def timed(program: str, backend: str, machine: Path) -> tuple[float, float]:
    """The seconds of a call, and their estimate."""
    flags = ["--backend", backend, "--repeat", str(REPEATS), "--machine", str(machine)]
    flags += ["--threads", "1"] * (backend == "llvm")
    output = subprocess.check_output([*tool("mesh_run"), "-", *flags], input=program, text=True)
    found = re.search(r"a call takes (.*?),.* is (.*)", output)
    assert found, output
    return parse_seconds(found[1]), parse_seconds(found[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", nargs="+", choices=["llvm", "xla"], default=["llvm", "xla"])
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS, metavar="NAME")
    parser.add_argument("--models", action="store_true")
    options = parser.parse_args()
    programs = lowered_models() if options.models else {n: PROGRAMS[n] for n in options.only}
    errors = {backend: [] for backend in options.backends}
    for backend, own in errors.items():
        with tempfile.TemporaryDirectory() as folder:
            machine = Path(folder, "host.toml")
            measure_host(backend, machine)
            print(machine.read_text())
            for name, program in programs.items():
                seconds, estimate = timed(program, backend, machine)
                own.append(abs(estimate / seconds - 1))
                times = f"{format_seconds(seconds):>9}, estimate {format_seconds(estimate):>9}"
                print(f"{backend:4} {name:11} {times} {estimate / seconds - 1:+5.0%}", flush=True)
    errors["all"] = [error for own in errors.values() for error in own]
    for name, own in errors.items():
        print(f"{name}: median error {statistics.median(own):.0%} over {len(own)} runs")


if __name__ == "__main__":
    main()
