"""Running LLVM 22's tools and the C compiler, with their errors at the user's lines."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mesh_dialect.diagnostics import MeshError, Position

_PLACE = r'"?(?P<file>[^"\n]+)"?:(?P<line>\d+):(?P<column>\d+)'
_ERROR = re.compile(rf"^{_PLACE}: error: (?P<cause>.*)", re.MULTILINE)
_LEFTOVER = re.compile(rf"(?:  |= )(?P<op>(?!llvm\.|builtin\.)\w+\.\w+ .*?) loc\([^\"]*{_PLACE}")


def find_tool(name: str) -> Path:
    for found in filter(None, map(shutil.which, (f"{name}-22", name))):
        if found.endswith("-22") or "LLVM version 22." in run_tool([found, "--version"]):
            return Path(found)
    raise MeshError(f"native code needs {name} of LLVM 22: apt install mlir-22-tools")


def find_c_compiler() -> str:
    if (compiler := shutil.which("cc")) is None:
        raise MeshError("native code needs a C compiler, cc: apt install gcc")
    return compiler


def run_tool(command: Sequence[str | Path], text: str = "", **variables: str | Path) -> str:
    environment = {**os.environ, **variables}
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode == 0:
        return done.stdout
    lines = done.stderr.splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[0])
    position = None
    if error := _ERROR.search(done.stderr):
        cause, position = error["cause"], _position(error)
    raise MeshError(f"{Path(command[0]).name} cannot compile this: {cause}", position)


def _position(found: re.Match[str]) -> Position:
    return Position(found["file"], int(found["line"]), int(found["column"]))


def refuse_leftovers(lowered: Path, is_users_pipeline: bool) -> None:
    """MLIR's conversions skip what they cannot convert, and mlir-runner does not say where."""
    flags = ["--mlir-print-debuginfo", "--mlir-print-local-scope"]
    if left := _LEFTOVER.search(run_tool([find_tool("mlir-opt"), *flags, lowered])):
        cause = "LLVM cannot compile this"
        if is_users_pipeline:
            cause = "the passes of --llvm-pipeline must end in the llvm dialect, but they leave"
        raise MeshError(f"{cause}: {left['op']}", _position(left))


def run_passes(passes: str, text: str, *flags: str | Path) -> str:
    pipeline = f"--pass-pipeline=builtin.module({passes})"
    return run_tool([find_tool("mlir-opt"), pipeline, *flags], text)
