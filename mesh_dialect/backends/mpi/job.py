"""The folder through which a launcher and its ranks hand over the program, tiles and errors."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


class Job:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.program = self.folder / "program.mlir"
        self.log = self.folder / "log"
        self.lock = self.folder / "lock"
        """The launcher holds it. Ranks end when it comes free, however the launcher ended."""

    def write_note(self, name: str, **fields: Any) -> None:
        unfinished = self.folder / f"{name}.tmp"
        unfinished.write_text(json.dumps(fields))
        unfinished.replace(self.folder / f"{name}.json")

    def read_note(self, name: str) -> dict[str, Any] | None:
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def write_arrays(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        with open(self.folder / f"{name}.npy", "wb") as file:
            for array in arrays:
                np.save(file, array.view(f"V{array.itemsize}"))  # The format has no bf16.

    def read_arrays(self, name: str, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
        with open(self.folder / f"{name}.npy", "rb") as file:
            return [np.load(file).view(dtype) for dtype in dtypes]
