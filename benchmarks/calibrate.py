"""Fits the presets' figures, each to its own measurements, and prints their errors on unseen ones.

    python benchmarks/calibrate.py links COLLECTIVES.json
    python benchmarks/calibrate.py matmuls TABLE
    python benchmarks/calibrate.py steps RUNS.json ... [--cache DIR] [--jobs N]

Every error is that of a source on figures that were fitted without it. docs/machines.md has the
formats.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mesh_dialect import Machine
from mesh_dialect.machine.calibration import Figures, TimedCollective, collective_seconds, fit
from mesh_dialect.machine.machine import MatrixShape

MIB = 2**20
PRESETS = {"a100": "a100-80gb", "a100-40gb": "a100-80gb", "gh200": "h100-80gb"}
"""For the machines that have none of their own, one with the same NVLink."""
NETWORKS = {"p4de": 6.25e9, "A3 Mega": 25e9, "Polaris": 12.5e9, "Alps": 25e9}
"""For each device, of the clusters whose network is known to be slower than their preset's."""
NETWORK_EFFICIENCY = 0.9
NVLINK = {"a100-80gb": 300e9, "h100-80gb": 450e9, "h200": 450e9, "b200": 900e9}
COLLECTIVES = {"alltoall": "all_to_all", "sendrecv": "shift"}
MULTIPROCESSORS = {"h100-80gb": 132, "b200": 148}
TABLES = {"sm_90": "h100-80gb", "sm_100": "b200"}
STEP_SPREAD = 0.05
"""Runs of one code base scatter by about this much, and those of different ones by far more."""
BEST_MATMULS = {"a100-80gb": 0.87, "h100-80gb": 0.80, "h200": 0.80, "b200": 0.74}
"""As shares of the peak. Long steps sustain less, since they meet the limit on power."""


def fits_without_each(sources: Sequence[str], fitted: Callable[[Any], Figures]) -> dict[str, Any]:
    """Prints the fit to all. `fitted` takes a mask of the measurements that it may see."""
    for name, value in fitted(np.ones(len(sources), bool)).items():
        print(f"{name} = {value:.3g}")
    return {source: fitted(np.array(sources) != source) for source in dict.fromkeys(sources)}


def median_factor(ratios: Any) -> float:
    return float(np.exp(np.median(abs(np.log(ratios)))))


def with_links(preset: str, network: float | None, has_switch: bool, own: Figures) -> Machine:
    machine = Machine.load(preset)
    near, far = machine.links
    near = replace(
        near,
        bandwidth=NVLINK[preset] * own["NVLink efficiency"],
        bulk_startup=own["NVLink bulk_startup"],
        small_share=own["NVLink small_share"],
        send_share=own["send_share"],
        switch_share=own["switch_share"] if near.switch_share and has_switch else 0,
    )
    far = replace(
        far,
        bandwidth=network * NETWORK_EFFICIENCY if network else far.bandwidth,
        bulk_latency=own["network bulk_latency"],
        small_share=own["network small_share"],
        send_share=own["send_share"],
    )
    return replace(machine, links=(near, far))


def calibrate_links(file: Path) -> None:
    rows = [
        row
        for row in json.loads(file.read_text())["rows"]
        if PRESETS.get(row["machine"], row["machine"]) in NVLINK and row["bytes"] >= MIB
    ]
    clusters: dict[Any, dict[int, TimedCollective]] = {}
    for number, row in enumerate(rows):
        network = next((rate for key, rate in NETWORKS.items() if key in row.get("note", "")), None)
        # A GH200 node has its four devices wired directly.
        cluster = PRESETS.get(row["machine"], row["machine"]), network, row["machine"] != "gh200"
        name = COLLECTIVES.get(row["collective"], row["collective"])
        timing = TimedCollective(name, row["devices"], row["nodes"], row["bytes"], row["seconds"])
        clusters.setdefault(cluster, {})[number] = timing
    measured, sizes, nodes = (
        np.array([row[key] for row in rows]) for key in ("seconds", "bytes", "nodes")
    )
    sources = [row["source"].partition("@")[0] for row in rows]
    counts = Counter(sources)
    weights = np.array([1 / counts[source] for source in sources])

    def estimates(figures: Figures, knows_networks: bool = True) -> np.ndarray:
        seconds = np.zeros(len(rows))
        for (preset, network, has_switch), timings in clusters.items():
            machine = with_links(preset, network if knows_networks else None, has_switch, figures)
            seconds[list(timings)] = collective_seconds(machine, list(timings.values()))
        return seconds

    start = {"NVLink efficiency": 0.8, "NVLink bulk_startup": 30e-6, "NVLink small_share": 0.25}
    start |= {"network bulk_latency": 10e-6, "network small_share": 0.1}
    start |= {"send_share": 0.5, "switch_share": 0.75}
    fits = fits_without_each(sources, lambda seen: fit(start, estimates, measured, weights * seen))
    has_preset = np.array([row["machine"] in NVLINK for row in rows])
    cases = (
        ("Machines with a preset, as it is", has_preset, False),
        ("The same, at the bandwidth of their own network", has_preset, True),
        ("Other machines, likewise", ~has_preset, True),
        ("All machines, likewise", np.full(len(rows), True), True),
    )
    bands = {"4 to 128 MiB": (sizes > 3.9 * MIB) & (sizes <= 128 * MIB), "more": sizes > 128 * MIB}
    for title, chosen, knows_networks in cases:
        each = {source: estimates(own, knows_networks) for source, own in fits.items()}
        ratios = np.array([each[source][n] for n, source in enumerate(sources)]) / measured
        print(f"{title}: the median factor that we are off by")
        for band, in_band in bands.items():
            for place, is_there in (("within a node", nodes == 1), ("across nodes", nodes > 1)):
                own = ratios[chosen & in_band & is_there]
                if len(own):
                    print(f"  {band:12} {place:13} {median_factor(own):.2f} over {len(own)}")


def with_efficiency(machine: Machine, efficiency: float) -> Machine:
    scale = efficiency / machine.matrix_efficiency
    rates = tuple((name, rate * scale) for name, rate in machine.matrix_flops)
    return replace(machine, matrix_flops=rates, matrix_efficiency=efficiency)


def calibrate_matmuls(file: Path) -> None:
    """Each GPU is a source. Only its best large matmul sets its level, as in the presets."""
    entry = r'b: (\d+)\s+m: (\d+)\s+n: (\d+)\s+k: (\d+).*?"bf16xbf16->bf16"\s+value: (\d+)'
    _, *sections = re.split(r'key: "(sm_\d+|gfx)\w*"', file.read_text())
    rows = [
        (TABLES[key], *map(int, found))
        for key, text in zip(sections[::2], sections[1::2], strict=True)
        if key in TABLES
        for found in re.findall(entry, text, re.DOTALL)
    ]
    sources = [row[0] for row in rows]
    measured = np.array([2 * b * m * n * k / rate for _, b, m, n, k, rate in rows])

    def estimates(own: Figures) -> np.ndarray:
        machines = {
            name: replace(
                with_efficiency(Machine.load(name), BEST_MATMULS[name] * own["burst / best"]),
                matrix_prologue=own["matrix_prologue"],
                matrix_tail=own["matrix_tail of a multiprocessor"] * count,
            )
            for name, count in MULTIPROCESSORS.items()
        }
        return np.array([
            machines[name].kernel_seconds(
                2 * b * m * n * k, 0, "bf16", 2 * b * (m * k + k * n + m * n), MatrixShape(m, n, k)
            )
            for name, b, m, n, k, _ in rows
        ])  # fmt: skip

    start = {"burst / best": 1, "matrix_prologue": 128, "matrix_tail of a multiprocessor": 8192}
    fits = fits_without_each(sources, lambda seen: fit(start, estimates, measured, 1.0 * seen))
    for source, own in fits.items():
        ratios = (estimates(own) / measured)[np.array(sources) == source]
        print(f"{source}: off by {median_factor(ratios):.2f} in the median, over {len(ratios)}")


def _sustained(hardware: str) -> str:
    if hardware.startswith("tpu"):
        return "TPUs' matrix_efficiency"
    return "sustained / best, A100" if hardware.startswith("a100") else "sustained / best, later"


def calibrate_steps(files: Sequence[Path], cache: Path | None, jobs: int) -> None:
    import published
    from published_step import Estimate, Framework, estimate, machine_of

    runs = published.runs_in(files)
    prepared = published.prepared(runs, cache, jobs)
    timed = [number for number, run in enumerate(runs) if run.get("step_time_s")]

    def estimate_of(number: int, own: Figures) -> Estimate:
        hardware = runs[number]["hardware"]
        efficiency = BEST_MATMULS.get(hardware, 1) * own[_sustained(hardware)]
        machine = with_efficiency(machine_of(runs[number]), efficiency)
        machine = replace(machine, fused_efficiency=own["fused_efficiency"])
        eager = Framework(own["eager traffic"], own["eager dispatch"])
        return estimate(*prepared[number], machine, eager)

    def seconds(own: Figures) -> np.ndarray:
        return np.array([estimate_of(number, own).seconds for number in timed])

    rates = [_sustained(name) for name in ("a100", "h100", "tpu")]
    start = dict.fromkeys(rates, 0.85)
    start |= {"fused_efficiency": 0.5, "eager traffic": 2, "eager dispatch": 100e-6}
    # A step is nearly linear in these slownesses, or else in the host's. So a few estimates of each
    # run give the fits all that they need. The errors below are of real estimates again.
    on_device = start | {"eager dispatch": 0}
    base = seconds(on_device)
    fused = seconds(on_device | {"fused_efficiency": 0.25}) - base
    matrix = (seconds(on_device | dict.fromkeys(rates, 0.85 / 1.2)) - base) / 0.2 - fused
    traffic = seconds(on_device | {"eager traffic": 3}) - base
    host = seconds(start | {"eager dispatch": 1})
    # The update of the weights waits for the host, which two estimates tell apart.
    update = 2 * host - seconds(start | {"eager dispatch": 2})
    kinds = [_sustained(runs[number]["hardware"]) for number in timed]

    def linear(own: Figures) -> np.ndarray:
        slowness = 0.85 / np.array([own[kind] for kind in kinds])
        device = base + matrix * (slowness - 1) + traffic * (own["eager traffic"] - 2)
        device += fused * (slowness * 0.5 / own["fused_efficiency"] - 1)
        is_eager = host > update * (1 + 1e-9)
        return np.maximum(device, is_eager * (update + (host - update) * own["eager dispatch"]))

    measured = [runs[number]["step_time_s"] for number in timed]
    highest = dict.fromkeys([*rates, "fused_efficiency"], 1.0)
    fits = fits_without_each(
        [published.source_of(runs[number]) for number in timed],
        lambda seen: fit(start, linear, measured, 1.0 * seen, highest, STEP_SPREAD),
    )
    own_fits = (fits.get(published.source_of(run), start) for run in runs)
    published.print_totals([(runs[n], estimate_of(n, own)) for n, own in enumerate(own_fits)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["links", "matmuls", "steps"])
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="as for published.py")
    parser.add_argument("--jobs", type=int, default=2, metavar="N")
    options = parser.parse_args()
    if options.part == "steps":
        calibrate_steps(options.files, options.cache, options.jobs)
        return
    for file in options.files:
        (calibrate_links if options.part == "links" else calibrate_matmuls)(file)


if __name__ == "__main__":
    main()
