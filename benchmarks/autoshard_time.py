"""What `mesh-autoshard` takes for a Llama 8B step on few and on many devices, from text to text."""

import tempfile
from pathlib import Path

from autoshard import CASES
from common import BIN, measure


def main() -> None:
    make, _, machine = CASES["llama-8b"]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "step.mlir").write_text(make().plain().text())
        for devices in (64, 4096):
            option = f"--mesh-autoshard=machine={machine} devices={devices}"
            seconds, megabytes = measure(BIN / "mesh-opt", path, option, runs=1)
            print(f"{devices} devices: {seconds:.1f} CPU seconds, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
