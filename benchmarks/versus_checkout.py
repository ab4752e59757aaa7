"""CPU time beside another checkout: python benchmarks/versus_checkout.py CHECKOUT [CASE...]

Each figure is of a whole `mesh-opt` command, from text to text. The two checkouts take turns.
The cases are `plain` and `machine`, which partition the annotated programs in `../shared`;
`layers`, the step of `compile_time.py`; and `autoshard`, the one of `autoshard_time.py`.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import BIN, SHARED, measure

ROOT = Path(__file__).parents[1]
MACHINE = "tpu-v5e"
OPTIONS = {
    "plain": "--mesh-partition",
    "machine": f"--mesh-partition=machine={MACHINE}",
    "layers": "--mesh-partition",
    "autoshard": f"--mesh-autoshard=machine={MACHINE} devices=4096 quiet=true",
}


def programs(case: str, folder: Path) -> Iterator[Path]:
    path = folder / f"{case}.mlir"
    if case == "layers":
        from compile_time import LAYERS, step

        path.write_text(step(LAYERS, 8).text())
        yield path
    elif case == "autoshard":
        from autoshard import CASES

        path.write_text(CASES["llama-8b"][0]().plain().text())
        yield path
    else:
        shared = (*SHARED.glob("large/*.mlir"), *SHARED.glob("models/*.mlir"))
        yield from (own for own in sorted(shared) if "sdy.mesh" in own.read_text())


def run(checkout: Path, folder: Path, *arguments: str | Path) -> tuple[float, float]:
    """With bytecode that is kept in `folder`, as an installed package has it."""
    variables = f"PYTHONPATH={checkout.resolve()}", f"PYTHONPYCACHEPREFIX={folder / 'bytecode'}"
    command = "env", "-u", "PYTHONDONTWRITEBYTECODE", *variables, BIN / "mesh-opt"
    return measure(*command, *arguments, runs=1)


def compare(case: str, other: Path, folder: Path) -> None:
    our_total = 0.0
    their_total = 0.0
    for path in programs(case, folder):
        ours, our_megabytes = run(ROOT, folder, path, OPTIONS[case])
        theirs, their_megabytes = run(other, folder, path, OPTIONS[case])
        our_total += ours
        their_total += theirs
        print(
            f"  {path.stem:24} {ours:5.2f} s, {our_megabytes:3.0f} MB; "
            f"the other {theirs:5.2f} s, {their_megabytes:3.0f} MB",
            flush=True,
        )
    ratio = our_total / their_total
    print(f"{case}: {our_total:.1f} CPU seconds, {ratio:.2f} times the other's", flush=True)


def main(other: Path, cases: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for checkout in (ROOT, other):  # The first runs compile the modules.
            run(checkout, folder, SHARED / "large" / "heat.mlir", OPTIONS["machine"])
            run(checkout, folder, SHARED / "models" / "convnet_dp.mlir", OPTIONS["machine"])
        for case in cases or OPTIONS:
            compare(case, other, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
