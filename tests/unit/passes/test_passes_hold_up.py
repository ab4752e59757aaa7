"""No input makes a pass crash, hang, or leave invalid IR: PYTHONPATH=tests/helpers python tests/unit/passes/test_passes_hold_up.py COUNT"""

import os
import random
import re
import sys
import warnings

import pytest
from partitioning import after, collectives_in, resharding
from random_programs import generate
from support import ROOT, run_tool

from mesh_dialect import MeshError, PartitionPass, print_module, read_module
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.registry import PASSES

SOURCES = [
    chunk
    for path in sorted((ROOT / "tests/lit").rglob("*.mlir"))
    if "Output" not in path.parts
    for chunk in path.read_text().split("// -----")
    if re.search(r"(mesh\.mesh|shard\.grid|sdy\.mesh) ", chunk)
]
TOKEN = re.compile(r"%\w+|@\w+|\d+|\?|[a-z_]+\.[a-z_]+|\[[\d, ]*\]|\b[if]\d+\b|sum|max")


def mutated(rng):
    """Most changes swap a token for one of its kind, often everywhere, so that the text stays valid."""
    text = rng.choice(SOURCES) if rng.random() < 0.8 else generate(rng.randrange(1000))[0]
    text = re.sub(r"//.*", "", text)
    for _ in range(rng.randint(1, 3)):
        if not (tokens := list(TOKEN.finditer(text))):
            break
        chosen = rng.choice(tokens)
        old = chosen[0]
        alike = [t[0] for t in tokens if t[0][0] == old[0] or (t[0].isdigit() and old.isdigit())]
        new = rng.choice(
            alike + ["0", "1", "3", "?", "-1", "7"] * old.isdigit() * (len(alike) // 6)
        )
        if (draw := rng.random()) < 0.45:
            text = re.sub(rf"(?<![\d%@a-wyz]){re.escape(old)}(?!\d)", new, text)
        elif draw < 0.9:
            text = text[: chosen.start()] + new + text[chosen.end() :]
        else:
            lines = text.splitlines()
            lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
            text = "\n".join(lines)
    return text


def through_every_pass(seed):
    """Returns how many passes succeeded."""
    ctx, succeeded = make_context(), 0
    try:
        module = read_module(mutated(random.Random(seed)), ctx=ctx)
    except MeshError:
        return 0
    before = print_module(module)
    pipelines = [[name] for name in PASSES if name != "mesh-annotate"]
    pipelines += [["mesh-partition", f"convert-mesh-to-{name}"] for name in ("shard", "stablehlo")]
    for names in pipelines:
        copy = module.clone()
        try:
            for name in names:
                with warnings.catch_warnings(action="ignore"):
                    PASSES[name]()().apply(ctx, copy)
        except MeshError:
            assert len(names) > 1 or print_module(copy) == before, f"{names} failed half-way"
            continue
        try:
            read_module(print_module(copy))
        except MeshError as error:
            raise AssertionError(f"{names} gave invalid IR: {error}") from None
        succeeded += 1
    return succeeded


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 120, 30))
def test_mutated_lit_inputs(first):
    assert sum(map(through_every_pass, range(first, first + 30))) > 0


@pytest.mark.slow
def test_the_hash_seed_does_not_change_the_output():
    text = "\n// -----\n".join(generate(seed)[0] for seed in range(5))
    flags = "--split-input-file", "--mesh-partition=memory-limit=500"
    runs = [
        run_tool("mesh-opt", *flags, stdin=text, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "012"
    ]
    assert runs[0].returncode == 0 and len({(run.stdout, run.stderr) for run in runs}) == 1


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    count = 100_000
    chain = "".join(f"%v{i + 1} = arith.negf %v{i} : tensor<4xf32>\n" for i in range(count))
    text = resharding((2,), "[[0]]", "[[]]", (4,)).replace("%0 = ", "%v0 = ")
    text = text.replace("  %1 = mesh.shard %0", f"{chain}%1 = mesh.shard %v{count}")
    result = run_tool("mesh-opt", "--mesh-partition", stdin=text)
    assert result.stdout.count("mesh.all_gather") == 1, result.stderr


def test_a_mesh_of_millions_lists_no_device():
    text = resharding((4096, 4096), "[[0], [1]]", "[[1], [0]]", (8192, 8192))
    assert collectives_in(after(text, PartitionPass())) == {"collective_permute": 1}


if __name__ == "__main__":
    import traceback

    for seed in range(*map(int, sys.argv[1:])):
        try:
            through_every_pass(seed)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {frame.filename}:{frame.lineno}: {error!r}", flush=True)
