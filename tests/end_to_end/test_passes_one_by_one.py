"""The four passes, one by one through text, give what `mesh-partition` gives.

ALL_MODELS=1 takes every shared model, and not just the small ones.
"""

import os
from dataclasses import replace

import pytest
from partitioning import after, staged
from support import ROOT, SHARED, shared
from torch_exports import annotated_export

from mesh_dialect import PartitionPass
from mesh_dialect.analysis.calls import entry_functions
from mesh_dialect.analysis.summary import summarize

pytestmark = pytest.mark.slow

SMALL = ("convnet_dp", "megatron_block_sp", "moe_ep")
MODELS = [p.stem for p in sorted(SHARED.glob("models/*.mlir")) if not p.stem.startswith("torch")]
OWN = [
    *sorted(ROOT.glob("examples/*.mlir")),
    *sorted(ROOT.glob("examples/report/*.mlir")),
    *(ROOT / f"tests/lit/partition/{name}.mlir" for name in ("control_flow", "rolls")),
]


def without_ops(summary):
    """A sub-mesh's tasks and bars are ops, which equal only themselves."""
    stages = [replace(s, stage=s.stage.devices, bars=s.idle_share) for s in summary.stages]
    return replace(summary, stages=stages)


def figures(module):
    names = (function.sym_name.data for function in entry_functions(module))
    return {name: without_ops(summarize(module, name)) for name in names}


def assert_passes_agree(text):
    at_once = figures(after(text, PartitionPass()))
    assert figures(staged(text)) == at_once
    limit = max(summary.peak_bytes for summary in at_once.values()) * 4 // 5
    limited = figures(after(text, PartitionPass(memory_limit=limit), tolerated="memory limit"))
    assert figures(staged(text, memory_limit=limit)) == limited


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.stem)
def test_our_programs(path):
    assert_passes_agree(path.read_text())


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"cases/{n}"
            for n in ("control-flow", "partial-traps", "spelled-out", "uneven-and-position")
        ),
        *(f"models/{n}" for n in (MODELS if os.environ.get("ALL_MODELS") else SMALL)),
    ],
)
def test_shared_programs(name):
    assert_passes_agree(shared(f"{name}.mlir").read_text())


@pytest.mark.parametrize(
    "dialect", ["linalg", "tosa"] if os.environ.get("ALL_MODELS") else ["tosa"]
)
@pytest.mark.parametrize("model", ["bert", "gpt2"] if os.environ.get("ALL_MODELS") else ["bert"])
def test_pytorch_exports(model, dialect, tmp_path):
    assert_passes_agree(annotated_export(model, dialect, (2, 4), tmp_path)[0])
