"""Times the plan of `mesh-autoshard` beside the textbook's strategies under `jax.jit`.

    python benchmarks/autoshard_steps.py [NAME ...]

All run on 8 of XLA's CPU devices, and take turns, so a busy machine slows them alike.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from models import jax
from plain_models import Model, decoding, stencil, transformer, unet

from mesh_dialect import partition_jit
from mesh_dialect.sharding.mesh import format_shape

DEVICES, ROUNDS = 8, 9
_SIZES = {"width": 256, "heads": 8, "groups": 8, "hidden": 1024, "layers": 2, "vocabulary": 1024}
MODELS: dict[str, Callable[[], Model]] = {
    "llama": partial(transformer, "f4", **_SIZES, batch=16, length=64),
    "u-net": partial(unet, 2, 128, 16, 2, "f4"),
    "decoding": partial(decoding, "f4", **_SIZES, batch=16, length=256),
    "stencil": partial(stencil, 128, 10),
}


def timer(function: Callable[..., Any], state: Any, inputs: Any) -> Callable[[], float]:
    """Each call runs a step from the state that the last one left."""

    def seconds() -> float:
        nonlocal state
        start = time.perf_counter()
        state, _ = jax.block_until_ready(function(state, inputs))
        return time.perf_counter() - start

    seconds()
    return seconds


def compare(name: str, model: Model) -> None:
    plain = model.plain()
    ours = partition_jit(plain.jitted, *plain.arguments, devices=DEVICES, machine="cpu")
    timers = {"ours": timer(ours, *jax.device_put(plain.inputs(), ours.input_shardings[0]))}
    for strategy, shape in model.layouts(DEVICES):
        step = model.split(model.strategies[strategy], shape)
        timers[f"{strategy} on {format_shape(shape)}"] = timer(step.jitted, *step.device_inputs())
    rounds = [{key: run() for key, run in timers.items()} for _ in range(ROUNDS)]
    medians = {key: statistics.median(each[key] for each in rounds) for key in timers}
    print(f"{name}: {ours.explanation}")
    for key in sorted(medians, key=medians.__getitem__):
        ratio = statistics.median(each["ours"] / each[key] for each in rounds)
        print(f"  {key:32} {1e3 * medians[key]:8.1f} ms   ours takes {ratio:.2f} of it", flush=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MODELS:
        compare(chosen, MODELS[chosen]())
