"""`mesh-autoshard` beside the best of the textbook's grid, by estimated step time.

    python benchmarks/autoshard.py [MODEL ...] [--machine NAME] [--slow-links | --own-links]

The models are lowered by JAX and never run. Both sides start from a step without microbatches or
checkpoints. A case with layers takes up to a quarter of an hour, nearly all for the grid.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

from plain_models import Model, decoding, stencil, transformer, unet
from textbook import Textbook, estimated

from mesh_dialect import Machine, PartitionPass, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.machine.network import Level
from mesh_dialect.passes.autoshard import autoshard_with_stages
from mesh_dialect.passes.autoshard.recipe_search import Wishes
from mesh_dialect.tools import collect_garbage_rarely

_NODE = 8
_ETHERNET = Level(bandwidth=100e9 / 8 / _NODE, latency=20e-6)
"""100 Gb/s for each node."""
_LLAMA_8B = {"width": 4096, "heads": 32, "groups": 8, "hidden": 14336, "layers": 32}
_LLAMA_70B = {"width": 8192, "heads": 64, "groups": 8, "hidden": 28672, "layers": 80}
_llama = partial(transformer, vocabulary=128256)

CASES: dict[str, tuple[partial[Model], int, str]] = {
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


def with_slow_links(machine: Machine) -> Machine:
    links = replace(machine.links[0], devices=_NODE), _ETHERNET
    return replace(machine, name=f"{machine.name} with slow links", links=links)


def compare(name: str, machine: Machine) -> None:
    make, devices, _ = CASES[name]
    model = make(checkpoint=lambda layer: layer) if make.func is transformer else make()
    function = find_function(read_module(model.plain().text()), "main")
    start = time.process_time()
    found = autoshard_with_stages(function, devices, PartitionPass(machine=machine), Wishes())
    seconds = time.process_time() - start
    ours = estimated(found.module, machine)
    choice = found.explanation.partition(" takes ")[2].partition(". ")[0]
    print(f"{name} on {devices} {machine.name}\n{'':10} {'ms':>8} {'compute':>7} {'GB':>6}")
    print(f"  {'ours':8} {ours}  {choice}; found in {seconds:.0f} CPU s", flush=True)
    if best := Textbook(model, devices, machine).best():
        print(f"  {'textbook':8} {best[1]}  {best[0]}; ratio {ours.seconds / best[1].seconds:.3f}")
    else:
        print("  nothing in the textbook fits")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--machine", help="in place of the H100 and the model's TPU")
    links = parser.add_mutually_exclusive_group()
    links.add_argument("--slow-links", action="store_true")
    links.add_argument("--own-links", action="store_true")
    flags = parser.parse_args()
    collect_garbage_rarely()
    for name in flags.models:
        names = [flags.machine] if flags.machine else ["h100-80gb", CASES[name][2]]
        for machine in map(Machine.load, names):
            if not flags.slow_links:
                compare(name, machine)
            if not flags.own_links:
                compare(name, with_slow_links(machine))


if __name__ == "__main__":
    main()
