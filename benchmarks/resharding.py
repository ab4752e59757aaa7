"""Every shared case, planned and simulated beside the peers: python benchmarks/resharding.py"""

import json
import math
import random
import statistics
import time
from typing import Any

from common import SHARED, partitioned

from mesh_dialect import Mesh, Run, Sharding, check, plan_resharding, read_module
from mesh_dialect.resharding import planner
from mesh_dialect.sharding.tiles import local_shape

PEERS = ("xla", "xla_fused", "dtensor", "mlir19", "mlir22")


def planning_seconds(*request: Any, **options: bool) -> float:
    planner.plan.cache_clear()
    start = time.process_time()
    plan_resharding(*request, **options)
    return time.process_time() - start


def simulated(
    mesh: Mesh, source: Sharding, target: Sharding, shape: list[int], **options: bool
) -> Run:
    """Raises if a value is wrong."""
    type_ = f"tensor<{'x'.join(map(str, shape))}xf32>"
    text = f"""mesh.mesh @m(shape = {"x".join(map(str, mesh.shape))})
    func.func @main(%x: {type_}) -> {type_} {{
      %0 = mesh.shard %x to <@m, {source}> : {type_}
      %1 = mesh.shard %0 to <@m, {target}> annotate_for_users : {type_}
      return %1 : {type_}
    }}"""
    return check(read_module(text), partitioned(text, **options), "main")


def shared_cases() -> None:
    cases = json.loads((SHARED / "resharding/cases.json").read_text())
    columns = ("ours", "bounded", "lower_bound", "best_sub_axes", *PEERS)
    print("case ", *(f"{name:>13}" for name in columns))
    rows, seconds, even, overflows = [], [], [], {"ours": 0, "bounded": 0}
    for case in cases:
        mesh, shape = Mesh(case["mesh"]), case["shape"]
        ends = Sharding(**case["source"]), Sharding(**case["target"])
        seconds.append(planning_seconds(mesh, *ends, shape))
        runs = {
            "ours": simulated(mesh, *ends, shape),
            "bounded": simulated(mesh, *ends, shape, bound_memory=True),
        }
        row = {name: float(run.bytes_sent) for name, run in runs.items()}
        row |= {name: case[name] for name in ("lower_bound", "best_sub_axes")}
        row |= {name: peer["bytes"] for name, peer in case["peers"].items() if peer}
        rows.append(row)
        print(
            case["id"],
            "",
            *(f"{row[name]:13.0f}" if name in row else f"{'fails':>13}" for name in columns),
        )
        cuts = ((shape[d], axes) for end in ends for d, axes in enumerate(end.split))
        if all(size % (mesh.group_size(axes) or 1) == 0 for size, axes in cuts):
            even.append(row)
            tiles = (local_shape(mesh, end, tuple(shape)) for end in ends)
            larger = 4 * max(math.prod(size or 0 for size in tile) for tile in tiles)
            for name, run in runs.items():
                overflows[name] += run.largest_buffer > larger
    print(f"\nAll {len(rows)} cases give the right values. Geometric mean over the lower bound:")
    for name in columns:
        ratios = [
            row[name] / row["lower_bound"] for row in rows if row["lower_bound"] and name in row
        ]
        solved = sum(name in row for row in rows)
        mean = statistics.geometric_mean(ratios)
        print(f"  {name:14} {mean:.3f}, worst {max(ratios):.2f}, right on {solved}")
    above, below = (
        sum(sign * (r["ours"] - r["best_sub_axes"]) > 0 for r in rows) for sign in (1, -1)
    )
    at_bound = sum(math.ceil(row["ours"]) <= row["lower_bound"] for row in rows)
    print(f"Above best_sub_axes on {above} cases, below it on {below}, at the bound on {at_bound}.")
    dearer = [row["bounded"] / row["ours"] for row in even if row["bounded"] > row["ours"]]
    print(
        f"Of {len(even)} even cases, a buffer outgrows both tiles in {overflows['ours']}, "
        f"and with bound-memory in {overflows['bounded']}. That option costs bytes in "
        f"{len(dearer)}, at worst {max(dearer, default=1):.2f} times."
    )
    median, worst = 1e3 * statistics.median(seconds), 1e3 * max(seconds)
    print(f"Planning with a cold cache: median {median:.1f} ms, worst {worst:.0f} ms")


def large_mesh(count: int = 100) -> None:
    rng, seconds = random.Random(0), []

    def sharding() -> Sharding:
        roles: list[list[int]] = [[] for _ in range(8)]  # Six dimensions, partial and idle.
        for axis in rng.sample(range(5), 5):
            rng.choice(roles).append(axis)
        return Sharding(roles[:6], roles[6])

    for i in range(count):
        mesh = Mesh(rng.choice([(4, 4, 4, 8, 8), (2, 4, 8, 8, 8), (16, 16, 4, 2, 2)]))
        shape = [4096] * 6 if i % 2 else [100, 64, 37, 512, 9, 1000]
        seconds.append(planning_seconds(mesh, sharding(), sharding(), shape))
    print(
        f"{count} random pairs on 4,096 devices, mesh rank 5, tensor rank 6: "
        f"median {1e3 * statistics.median(seconds):.0f} ms, worst {1e3 * max(seconds):.0f} ms"
    )


if __name__ == "__main__":
    shared_cases()
    large_mesh()
