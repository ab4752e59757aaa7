"""The report quotes the op that it speaks of, and says what it has not counted."""

import json

import pytest

from mesh_dialect.tools import mesh_opt, mesh_report

CALLS_A_LAYER = """mesh.mesh @m(shape = 2)
func.func private @layer(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %rows = mesh.shard %x to <@m, [[0]]> annotate_for_users : tensor<4x6xf32>
  %y = arith.negf %rows : tensor<4x6xf32>
  %columns = mesh.shard %y to <@m, [[], [0]]> annotate_for_users : tensor<4x6xf32>
  %z = math.exp %columns : tensor<4x6xf32>
  %whole = mesh.shard %z to <@m, [[]]> annotate_for_users : tensor<4x6xf32>
  %w = math.tanh %whole : tensor<4x6xf32>
  return %w : tensor<4x6xf32>
}
func.func @f(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %rows = mesh.shard %x to <@m, [[0]]> : tensor<4x6xf32>
  %y = func.call @layer(%rows) : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
"""


def reported(file, capsys):
    assert mesh_report.main([str(file), "--json", "--allow-unregistered-dialect"]) == 0
    return json.loads(capsys.readouterr().out)["functions"]["f"]


def after(flags, tmp_path):
    (source := tmp_path / "in.mlir").write_text(CALLS_A_LAYER)
    assert mesh_opt.main([str(source), *flags, "-o", str(tmp_path / "out.mlir")]) == 0
    return tmp_path / "out.mlir"


def test_a_collective_in_a_callee_of_a_partitioned_file_has_its_own_line(tmp_path, capsys):
    file = after(["--mesh-partition"], tmp_path)
    lines = file.read_text().split("\n")
    collectives = reported(file, capsys)["by_cost"]
    assert {each["kind"] for each in collectives} == {"all_to_all", "all_gather"}
    for each in collectives:
        assert f"mesh.{each['kind']}" in lines[each["line"] - 1]
        assert each["origin"].endswith("of the annotated file")


def test_a_file_between_two_passes_is_quoted_at_its_reshards(tmp_path, capsys):
    file = after(["--sharding-propagation", "--mesh-insert-reshards"], tmp_path)
    lines = file.read_text().split("\n")
    collectives = reported(file, capsys)["by_cost"]
    assert len(collectives) == 2
    assert all("mesh.reshard" in lines[each["line"] - 1] for each in collectives)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("stablehlo.custom_call @ragged_all_to_all(%x)", "ragged_all_to_all"),
        ("stablehlo.custom_call @swap(%x) {mhlo.backend_config = {replica_groups = [0]}}", "swap"),
        (
            '"stablehlo.collective_permute"(%x) {source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}',
            "stablehlo.collective_permute",
        ),
        ('"my.allreduce"(%x)', "my.allreduce"),
        ("stablehlo.custom_call @lapack_spotrf(%x)", None),
    ],
)
def test_a_collective_of_another_dialect_is_a_caveat(op, name, tmp_path, capsys):
    (
        file := tmp_path / "in.mlir"
    ).write_text(f"""func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {{
      %y = {op} : (tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }}""")
    function = reported(file, capsys)
    caveat = {"line": 2, "message": f"what {name} sends is not counted"}
    assert function["caveats"] == ([caveat] if name else [])
    assert function["inexact"] == (["bytes_sent", "collectives"] if name else [])
