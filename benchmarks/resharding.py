"""Pairs of shardings, resharded by us and by each peer that is installed.

python benchmarks/resharding.py [--torch-python PYTHON] [--seed 0] [--every 1] [--list]
"""

import argparse
import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common import SHARED, partitioned
from pairs import ELEMENT_BYTES, Pair, generated_pairs, random_sharding
from peers import mlir

from mesh_dialect import Mesh, Sharding, check, plan_resharding, read_module
from mesh_dialect.cost.links import bytes_sent
from mesh_dialect.resharding import planner

Columns = dict[str, Sequence[Fraction | None]]
"""Each partitioner's bytes for each pair. None is a refusal, a crash or wrong code."""


def shared_pairs() -> list[Pair]:
    file = SHARED / "resharding/cases.json"
    return [
        Pair(Mesh(c["mesh"]), tuple(c["shape"]), Sharding(**c["source"]), Sharding(**c["target"]))
        for c in (json.loads(file.read_text()) if file.exists() else ())
    ]


def ours(pairs: list[Pair]) -> Columns:
    """Raises if a value is wrong."""
    columns: Columns = {}
    for name, options in (
        ("mesh-opt", {}),
        ("mesh-opt, bound-memory", {"bound_memory": True}),
        ("mesh-opt, exchange", {"exchange": True}),
    ):
        runs = [
            check(read_module(pair.text), partitioned(pair.text, **options), "main")
            for pair in pairs
        ]
        columns[name] = [run.bytes_sent for run in runs]
        outgrown = [
            run.largest_buffer
            > ELEMENT_BYTES * max(math.prod(pair.tile(end)) for end in (pair.source, pair.target))
            for pair, run in zip(pairs, runs, strict=True)
            if pair.is_even
        ]
        print(
            f"{name}: a buffer outgrows both tiles in {sum(outgrown)} of {len(outgrown)} even pairs"
        )
    return columns


def xla_columns(pairs: list[Pair]) -> Columns:
    from peers import xla

    measured, name = [*map(xla.resharding_traffic, pairs)], f"XLA, jax {xla.jax.__version__}"
    return {name: [t.bytes for t in measured], f"{name}, credited": [t.credited for t in measured]}


def dtensor_columns(pairs: list[Pair], python: str) -> Columns:
    def end(pair: Pair, sharding: Sharding) -> dict[str, Any]:
        split = [[axis.number for axis in axes] for axes in sharding.split]
        partial = [axis.number for axis in sharding.partial]
        return {"split": split, "partial": partial, "tile": pair.tile(sharding)}

    request = [
        {
            "mesh": p.mesh.shape,
            "shape": p.shape,
            "source": end(p, p.source),
            "target": end(p, p.target),
        }
        for p in pairs
    ]
    command = [python, "-P", "-W", "ignore", Path(__file__).with_name("peers") / "dtensor.py"]
    answer = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))
    cheapest = [
        min(sum((bytes_sent(*collective) for collective in plan), Fraction(0)) for plan in plans)
        for plans in answer["plans"]
    ]
    return {f"DTensor, torch {answer['version']}": cheapest}


def compare(pairs: list[Pair], options: argparse.Namespace) -> None:
    columns, bounds = ours(pairs), [pair.lower_bound() for pair in pairs]
    if find_spec("jax"):
        columns |= xla_columns(pairs)
    if options.torch_python:
        columns |= dtensor_columns(pairs, options.torch_python)
    for tool in filter(shutil.which, mlir.PASSES):
        columns[tool] = [mlir.resharding_bytes(tool, pair) for pair in pairs]
    if options.list:
        print("mesh", "shape", "source", "target", "lower bound", *columns, sep="\t")
        for pair, *row in zip(pairs, bounds, *columns.values(), strict=True):
            print(pair.mesh.shape, pair.shape, pair.source, pair.target, *row, sep="\t")
    print(f"{'':32} solved  at the bound  below ours  over the bound: mean  worst")
    for name, column in columns.items():
        rows = zip(column, bounds, columns["mesh-opt"], strict=True)
        solved = [(sent, bound, own or 0) for sent, bound, own in rows if sent is not None]
        assert all(sent >= bound for sent, bound, _ in solved), f"{name} is below the bound"
        ratios = [float(sent / bound) for sent, bound, _ in solved if bound] or [math.nan]
        print(
            f"{name:32} {len(solved):6} {sum(sent == bound for sent, bound, _ in solved):13} "
            f"{sum(sent < own for sent, _, own in solved):11} "
            f"{statistics.geometric_mean(ratios):21.3f} {max(ratios):6.2f}"
        )
    for name in ("mesh-opt", "mesh-opt, exchange"):
        rows = zip(pairs, columns[name], bounds, strict=True)
        ratios = [(sent or 0) / bound for p, sent, bound in rows if bound and not p.source.partial]
        mean = statistics.geometric_mean(ratios or [math.nan])
        print(f"{name}: {mean:.3f} times the bound on {len(ratios)} pairs without partial sums")


def large_pairs(count: int = 100) -> list[Pair]:
    rng = random.Random(0)
    return [
        Pair(
            Mesh(rng.choice([(4, 4, 4, 8, 8), (2, 4, 8, 8, 8), (16, 16, 4, 2, 2)])),
            (4096,) * 6 if number % 2 else (100, 64, 37, 512, 9, 1000),
            *(random_sharding(rng, 5, 6, partial=True) for _ in range(2)),
        )
        for number in range(count)
    ]


def planning_time(pairs: list[Pair]) -> str:
    milliseconds = []
    for pair in pairs:
        planner.plan.cache_clear()
        start = time.process_time()
        plan_resharding(pair.mesh, pair.source, pair.target, pair.shape)
        milliseconds.append(1e3 * (time.process_time() - start))
    return f"median {statistics.median(milliseconds):.1f} ms, worst {max(milliseconds):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument(
        "--torch-python",
        default=find_spec("torch") and sys.executable,
        help="a Python that has torch, if this one does not",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth pair")
    parser.add_argument("--list", action="store_true", help="print the bytes of each pair")
    options = parser.parse_args()
    for title, every_pair in (
        ("generated", generated_pairs(options.seed)),
        ("shared", shared_pairs()),
    ):
        if pairs := every_pair[:: options.every]:
            print(f"{len(pairs)} {title} pairs", flush=True)
            compare(pairs, options)
            print(f"Planning with a cold cache: {planning_time(pairs)}\n", flush=True)
    print(f"Planning for 4,096 devices: {planning_time(large_pairs()[:: options.every])}")


if __name__ == "__main__":
    main()
