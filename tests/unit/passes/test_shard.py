"""LLVM 22's `shard` dialect, with mlir-opt-22 as the judge and the simulator for values."""

import re
import subprocess

import numpy as np
import pytest
from support import ROOT, peer_tool, run_tool, shared

from mesh_dialect import MeshError, check, simulate
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.passes.mesh_to_shard import MeshToShardPass
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.passes.propagation import PropagationPass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass

TO_SHARD, TO_MESH, PARTITION = MeshToShardPass(), ShardToMeshPass(), PartitionPass()


def after(text, *passes):
    ctx = make_context()
    module = read_module(text, ctx=ctx)
    for pass_ in passes:
        pass_.apply(ctx, module)
    return module


def through_upstream(module, *flags):
    """What mlir-opt-22 prints for `module`, once it has verified it."""
    command = [peer_tool("mlir-opt-22"), *flags]
    result = subprocess.run(command, input=print_module(module), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def functions_in(text):
    return re.findall(r"^\s*func\.func @(\w+)", text, re.MULTILINE)


@pytest.mark.slow
def test_llvm_19s_payload_verifies_in_22_and_keeps_its_values():
    text = (ROOT / "tests/lit/shard/Inputs/llvm-19.mlir").read_text()
    old, new = after(text), after(through_upstream(after(text, TO_SHARD)))
    for name in functions_in(text):
        expected, actual = (simulate(module, name).results[0] for module in (old, new))
        np.testing.assert_array_equal(actual, expected, name, strict=True)


@pytest.mark.parametrize(
    "name",
    ["spmdization", "resharding-spmdization", "sharding-propagation", "linalg-mesh-spmdization"],
)
def test_upstream_verifies_what_we_write_for_its_files(name):
    for text in shared(f"upstream/{name}.mlir").read_text().split("// -----"):
        written = through_upstream(after(text, PARTITION, TO_SHARD))
        assert functions_in(written) == functions_in(text)
        assert not re.search(r"= mesh\.", written)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["partial-traps", "uneven-and-position", "control-flow"])
def test_a_partitioned_program_still_runs_after_upstream_has_printed_it(name):
    text = shared(f"cases/{name}.mlir").read_text()
    back = after(through_upstream(after(text, PARTITION, TO_SHARD)), TO_MESH)
    for function in functions_in(text):
        check(after(text), back, function)


def resharding(mesh, source, target, type_="tensor<12x8xi32>"):
    return f"""mesh.mesh @m(shape = {mesh})
    func.func @main(%x: {type_}) -> {type_} {{
      %a = mesh.shard %x to <@m, {source}> : {type_}
      %b = mesh.shard %a to <@m, {target}> annotate_for_users : {type_}
      return %b : {type_}
    }}"""


@pytest.mark.parametrize(
    "case",
    [
        ("2x2", "[[0], [1]]", "[[1], [0]]"),
        ("2x3", "[[0, 1]]", "[[1, 0]]"),
        ("8", "[[0:(2)4], [0:(1)2]]", "[[], [0]]"),
        ("4", "[[]], partial = max[0]", "[[0]]", "tensor<10xi32>"),
    ],
    ids=["swap", "order", "parts", "uneven-partial"],
)
def test_what_the_dialect_lacks_is_written_with_what_it_has(case):
    text = resharding(*case)
    back = after(through_upstream(after(text, PARTITION, TO_SHARD)), TO_MESH)
    assert check(after(text), back, "main").collectives > 0


def test_annotations_on_a_finer_grid_cost_the_same():
    text = resharding("8", "[[0:(2)4], [0:(1)2]]", "[[0:(1)4]]")
    back = after(through_upstream(after(text, TO_SHARD)), PARTITION)
    sent = summarize(after(text, PARTITION), "main").bytes_sent
    assert check(after(text), back, "main").bytes_sent == sent > 0


def test_upstreams_pass_partitions_our_annotations():
    text = """mesh.mesh @m(shape = 2)
    func.func @main(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
      %a = mesh.shard %x to <@m, [[0]]> : tensor<4x6xf32>
      %y = tosa.negate %a : (tensor<4x6xf32>) -> tensor<4x6xf32>
      %b = mesh.shard %y to <@m, [[], [0]]> annotate_for_users : tensor<4x6xf32>
      return %b : tensor<4x6xf32>
    }"""
    pipeline = "--pass-pipeline=builtin.module(func.func(shard-partition))"
    theirs = after(through_upstream(after(text, PropagationPass(), TO_SHARD), pipeline), TO_MESH)
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    run = simulate(theirs, "main", [np.stack(np.split(x, 2))], per_device=True)
    np.testing.assert_array_equal(np.concatenate(run.results[0], 1), -x)


UNDEFINED = {"test_reduce_0d": (), "test_reduce_1d": (6,)}


@pytest.mark.slow
def test_upstreams_llvm_22_file_partitions():
    text = shared("upstream/partition.mlir").read_text()
    grids = "\n".join(re.findall(r"^shard\.grid.*", text, re.MULTILINE))
    functions = re.findall(r"^func\.func @(\w+)(.*?^})", text, re.MULTILINE | re.DOTALL)
    assert len(functions) == 15
    for name, rest in functions:
        alone = f"{grids}\nfunc.func @{name}{rest}"
        through_upstream(after(alone, PARTITION, TO_SHARD))
        if name in UNDEFINED:
            assert simulate(after(alone, PARTITION), name).results[0].shape == UNDEFINED[name]
        elif "-> !shard.sharding" not in alone:  # A sharding is nothing to compute with.
            check(after(alone, TO_MESH), after(alone, PARTITION), name)


@pytest.mark.slow
def test_the_tools_take_a_shard_file_as_it_is(tmp_path):
    path = tmp_path / "program.mlir"
    path.write_text(through_upstream(after(resharding("4", "[[0]]", "[[], [0]]"), TO_SHARD)))
    written = run_tool("mesh-opt", path, "--shard-partition", "--convert-mesh-to-shard").stdout
    assert "shard.all_to_all" in written
    assert run_tool("mesh-run", path, "--check").returncode == 0
    assert run_tool("mesh-run", "-", stdin=written).returncode == 0


def test_a_refusal_leaves_the_module_as_it_was():
    module = after(resharding("4", "[[]], partial = sum[0]", "[[0]]"))
    before = print_module(module)
    with pytest.raises(MeshError, match="partial argument"):
        TO_SHARD.apply(make_context(), module)
    assert print_module(module) == before
