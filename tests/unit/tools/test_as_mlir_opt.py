"""mesh-opt in place of mlir-opt, which judges the text. The simulator judges the values."""

import re
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, resharding
from support import ROOT, peer_tool, shared

from mesh_dialect import PartitionPass, read_module, simulate
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass
from mesh_dialect.tools import mesh_opt


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opt")

    def run(text, *flags):
        (folder / "in").write_text(text)
        words = [str(folder / "in"), "-o", str(folder / "out"), "--print-as-mlir-opt", *flags]
        assert mesh_opt.main(words) == 0
        return (folder / "out").read_text()

    return run


def upstream(version, text, *flags):
    command = [peer_tool(f"mlir-opt-{version}"), *flags]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def functions(text):
    found = re.findall(r"^  func\.func @(\w+)(.*?^  })", text, re.MULTILINE | re.DOTALL)
    return {name: body.split() for name, body in found}


def on_functions(passes):
    return f"--pass-pipeline=builtin.module(func.func({passes}))"


@pytest.mark.parametrize(
    ("version", "file", "flag", "differing"),
    [
        (22, "partition", on_functions("shard-partition,test-single-fold"), set()),
        (19, "spmdization", on_functions("mesh-spmdization,test-constant-fold"), set()),
        (19, "simplifications", "-test-mesh-simplifications", set()),
        # We assert that a `?` divides.
        (
            19,
            "resharding-spmdization",
            "-test-mesh-resharding-spmdization",
            {"split_replicated_tensor_axis_dynamic", "move_split_axis_dynamic_mesh"},
        ),
    ],
)
def test_upstreams_files_print_as_upstream_prints_them(opt, version, file, flag, differing):
    text = shared(f"upstream/{file}.mlir").read_text()
    ours, theirs = functions(opt(text, flag)), functions(upstream(version, text, flag))
    assert ours.keys() == theirs.keys()
    assert {name for name in ours if ours[name] != theirs[name]} == differing


NEGATED = """shard.grid @g(shape = 2)
func.func @main(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
  %y = tosa.abs %x : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %z = shard.shard %y to %s : tensor<4x6xf32>
  return %z : tensor<4x6xf32>
}"""


def test_propagation_annotates_around_ops_only(opt):
    flag = on_functions("sharding-propagation{traversal=backward}")
    ours, theirs = opt(NEGATED, flag), upstream(22, NEGATED, flag)
    for pattern in (r"= shard\.shard ", "annotate_for_users"):
        assert len(re.findall(pattern, ours)) == len(re.findall(pattern, theirs))
    assert "(%arg0: tensor<2x6xf32>) -> tensor<2x6xf32> {" in opt(ours, "--shard-partition")


def test_the_users_own_annotations_stay(opt):
    text = resharding([2], "[[0]]", "[[0]]", (4,))
    assert opt(text, "-mesh-sharding-propagation").count("= mesh.shard") == 2


def test_an_option_of_upstreams_is_checked(capsys):
    with pytest.raises(SystemExit, match="2"):
        mesh_opt.parse_arguments(["--sharding-propagation=traversal=sideways"])
    assert "forward-backward" in capsys.readouterr().err


def test_a_conversion_that_is_asked_for_stands(opt):
    assert "mesh.shard" in opt(NEGATED, "--convert-shard-to-mesh")


SLICED = """shard.grid @g(shape = 2)
func.func @main(%x: tensor<4xf32>) -> (tensor<2xf32>, index) {
  %y = shard.all_slice %x on @g grid_axes = [0] slice_axis = 0 : tensor<4xf32> -> tensor<2xf32>
  %n = shard.grid_shape @g : index
  return %y, %n : tensor<2xf32>, index
}"""


@pytest.mark.parametrize(
    ("flag", "text", "expected"),
    [
        ("--test-grid-simplifications", SLICED, "%c2 = arith.constant 2 : index"),
        ("--test-grid-all-slice-op-lowering", SLICED, "tensor.extract_slice"),
        ("--test-grid-resharding-partition", NEGATED, "tensor<4x6xf32> to tensor<2x6xf32>"),
    ],
)
def test_llvm_22s_test_passes_stay_in_its_dialect(opt, flag, text, expected):
    printed = opt(text, flag)
    assert expected in printed and "shard.grid @g" in upstream(22, printed)


def test_the_branch_on_the_first_device_keeps_the_values(opt):
    text = (ROOT / "tests/lit/shard/as_mlir_opt.mlir").read_text()
    module = after(upstream(22, opt(text, "--shard-partition")), ShardToMeshPass())
    a, b, c = (
        np.float32(np.random.default_rng(0).integers(9, size=s)) for s in ((2, 60), (60, 5), (2, 5))
    )
    tiles = [np.stack(np.split(a, 3, 1)), np.stack(np.split(b, 3)), np.stack([c] * 3)]
    name = "the_first_device_starts_from_the_initial_value"
    run = simulate(module, name, [tile.repeat(2, 0) for tile in tiles], per_device=True)
    np.testing.assert_array_equal(run.results[0], np.stack([a @ b + c] * 6))


HALOS = st.lists(st.integers(0, 4), min_size=4, max_size=4)
WORK = ["arith.addi %0, %0", "arith.divsi %0, %0", "arith.muli %0, %three"]


@pytest.mark.slow
@given(HALOS, HALOS | st.none(), st.sampled_from(WORK))
@settings(max_examples=15, deadline=None)
def test_halos_hold_the_neighbours_values(opt, given_halos, wanted, work):
    wanted = wanted or given_halos
    type_ = "tensor<8x9xi32>"
    text = f"""shard.grid @g(shape = 2x3)
    func.func @main(%x: {type_}) -> {type_} {{
      %s = shard.sharding @g split_axes = [[0], [1]] halo_sizes = {given_halos} : !shard.sharding
      %t = shard.sharding @g split_axes = [[0], [1]] halo_sizes = {wanted} : !shard.sharding
      %three = arith.constant dense<3> : {type_}
      %0 = shard.shard %x to %s : {type_}
      %1 = {work} : {type_}
      %2 = shard.shard %1 to %t annotate_for_users : {type_}
      return %2 : {type_}
    }}"""

    def tiles(whole, halos):
        padded = np.pad(whole, [halos[:2], halos[2:]])
        rows, columns = 4 + sum(halos[:2]), 3 + sum(halos[2:])
        return np.stack([padded[4 * i :, 3 * j :][:rows, :columns] for i, j in np.ndindex(2, 3)])

    x = np.arange(1, 73, dtype=np.int32).reshape(8, 9)
    (whole,) = simulate(after(text, PartitionPass()), "main", [x]).results
    module = read_module(opt(text, "--shard-partition"))
    (results,) = simulate(module, "main", [tiles(x, given_halos)], per_device=True).results
    expected = tiles(whole, wanted)
    np.testing.assert_array_equal(results[expected > 0], expected[expected > 0])
