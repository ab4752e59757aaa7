"""The exports in ../shared. `after` fails on a fallback."""

import pytest
from partitioning import after, collectives_in, staged
from support import shared

from mesh_dialect import PartitionPass, check, print_module
from mesh_dialect.analysis.calls import entry_functions
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.passes.annotate import AnnotatePass

pytestmark = pytest.mark.slow

# The file, its plan, and the collectives. Those that cannot run in the simulator are marked.
CASES = [
    ("constant-weight", "constant-weight", {}),
    ("!custom-partitioning", None, {}),
    ("!custom-rule", None, {}),
    ("debug-print", None, {"all_reduce": 1}),
    ("dynamic-iota", None, {}),
    ("!host-offload", None, None),
    ("ragged-dot", None, None),
    ("reshape-dynamic", None, {}),
    ("sdy-qualified-in-list", None, {}),
    ("sdy-qualified-mesh", None, {}),
    ("sdy-unreduced-max", None, {"all_reduce": 1}),
    ("shape-dialect", None, {}),
    ("shard-map", None, {}),
    ("!shard-map-kernel", None, {}),
    ("shard-map-ring-matmul", None, {"shift": 7, "reduce_scatter": 1}),
    ("shard-scatter-dim", None, {"reduce_scatter": 1}),
    ("symbolic-batch", None, {}),
    ("tm-tensor-scan", None, {}),
    ("torch/llama.linalg.dyn", "torch/llama.dp", {}),
    ("torch/llama.stablehlo", "torch/llama.dp", {}),
    ("torch/llama.stablehlo", "torch/llama.tp", {"all_reduce": 2}),
    ("torch/resnet.stablehlo.dyn", "torch/resnet.dp", {}),
]


def annotated(name, plan):
    passes = [AnnotatePass(str(plan))] if plan else []
    return after(shared(f"exports/{name}.mlir").read_text(), *passes)


def assert_partitions(original, runs=True):
    partitioned = after(print_module(original), PartitionPass())
    if runs:
        check(original, partitioned, entry_functions(original)[0].sym_name.data)
    return partitioned


@pytest.mark.parametrize(("name", "plan", "expected"), CASES)
def test_export(name, plan, expected):
    original = annotated(name.lstrip("!"), plan and shared(f"exports/{plan}.toml"))
    sent = collectives_in(assert_partitions(original, runs=name[0] != "!"))
    assert expected is None or {k: n for k, n in sent.items() if "index" not in k} == expected
    assert collectives_in(staged(print_module(original))) == sent


@pytest.mark.parametrize("name", ["mlp_default", "topk", "train_mlp"])
def test_a_torch_export_with_its_batch_split(name, tmp_path):
    (plan := tmp_path / "plan.toml").write_text(
        f"[mesh]\nshape = [4]\n[[argument]]\nposition = {[0, 1] if 'train' in name else 0}\nsharding = [0]"
    )
    sent = collectives_in(assert_partitions(annotated(f"torch/{name}", plan)))
    assert bool(sent) == ("train" in name)


def test_offloaded_activations_keep_their_sharding():
    partitioned = assert_partitions(annotated("host-offload", None), runs=False)
    assert summarize(partitioned, "main").bytes_sent < 118e6


def test_experts_stay_where_they_are():
    text = print_module(assert_partitions(annotated("ragged-dot", None), runs=False))
    assert text.count("tensor<1x64x256xf32>, tensor<1xi32>) ->") == 1
    assert "-> tensor<8x64x256xf32>" not in text and "-> tensor<8x256x64xf32>" not in text
