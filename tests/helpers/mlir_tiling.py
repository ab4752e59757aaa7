"""Tiles and bufferizes programs with MLIR's own transforms."""

import re
import subprocess

from support import peer_tool

from mesh_dialect import read_module
from mesh_dialect.dialects.linalg.structured import STRUCTURED_OPS, structured

OP = "!transform.any_op"
BUFFERIZE = (
    "--one-shot-bufferize=bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map"
)


def mlir_opt(text, *flags):
    command = [peer_tool("mlir-opt-22"), *flags]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def match(handle, what):
    return f"{handle} = transform.structured.match {what} in %root : ({OP}) -> {OP}\n"


def step(transform, results, name="%t"):
    """A transform on one handle."""
    return f"{name}:{results} = transform.structured.{transform} : ({OP}) -> ({', '.join([OP] * results)})\n"


def tile(kind, handle, sizes, name="%t", options=""):
    """`kind` is `for`, `forall` or `threads`. The tiled op is `name#0`."""
    if kind == "for":
        loops = sum(map(bool, sizes))
        return step(f"tile_using_for {handle} tile_sizes {list(sizes)} {options}", 1 + loops, name)
    key = "num_threads" if kind == "threads" else "tile_sizes"
    return step(f"tile_using_forall {handle} {key} {list(sizes)}", 2, name)


def fuse(producer, loop, name):
    operands = f"{producer} into {loop} : ({OP}, {OP}) -> ({OP}, {OP})"
    return f"{name}:2 = transform.structured.fuse_into_containing_op {operands}\n"


def transformed(text, script, *flags):
    """`script` finds the ops of `text` under `%root`."""
    sequence = f"""module attributes {{transform.with_named_sequence}} {{
      transform.named_sequence @__transform_main(%root: {OP}) {{ {script} transform.yield }} }}"""
    opening = re.search(r"^module.*\{$", text, re.MULTILINE)
    split = opening.end() if opening else 0
    printed = mlir_opt(
        f"{text[:split]}\n{sequence}\n{text[split:]}", "--transform-interpreter", *flags
    )
    return re.sub(r"  module attributes \{transform.*?\n  \}\n", "", printed, flags=re.DOTALL)


def tiled_throughout(text, kind, size):
    """Every linalg op, along each parallel loop. `scf.for` also tiles the reductions."""
    script = ""
    ops = [op for op in read_module(text).walk() if op.name in STRUCTURED_OPS]
    names = ", ".join(sorted({f'"{op.name}"' for op in ops}))
    script += match("%all", f"ops{{[{names}]}}")
    script += (
        f"%op:{len(ops)} = transform.split_handle %all : ({OP}) -> ({', '.join([OP] * len(ops))})\n"
    )
    for number, op in enumerate(ops):
        sizes = [size * (kind == "for" or own == "parallel") for own in structured(op).iterators]
        if any(sizes):
            script += tile(kind, f"%op#{number}", sizes, f"%t{number}")
    return transformed(text, script)
