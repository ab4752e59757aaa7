"""What `mesh-autoshard` takes for Llama's training steps, from text to text.

    python benchmarks/autoshard_time.py [8b] [70b] [405b]

8B has checkpoints, and gets few and many TPUs. The others are plain steps, for H100s.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from autoshard import CASES
from common import BIN, measure

_plain = partial(CASES["llama-70b"][0], length=8192, checkpoint=lambda layer: layer)
_405B = {"width": 16384, "heads": 128, "hidden": 53248, "layers": 126}
STEPS = {
    "8b": (CASES["llama-8b"][0], "tpu-v5e", (64, 4096)),
    "70b": (partial(_plain, batch=256), "h100-80gb", (64,)),
    "405b": (partial(_plain, **_405B, batch=2048), "h100-80gb", (1024,)),
}


def main() -> None:
    for name in sys.argv[1:] or STEPS:
        make, machine, counts = STEPS[name]
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "step.mlir").write_text(make().plain().text())
            for devices in counts:
                option = f"--mesh-autoshard=machine={machine} devices={devices}"
                seconds, megabytes = measure(BIN / "mesh-opt", path, option, runs=1)
                cost = f"{seconds:.1f} CPU seconds, {megabytes:.0f} MB"
                print(f"{name} on {devices} devices: {cost}", flush=True)


if __name__ == "__main__":
    main()
