"""What a user hands in is read as it is meant, and is not lost."""

import shutil

import numpy as np
import pytest
from support import ROOT
from xdsl.context import Context

from mesh_dialect import AnnotatePass, AutoshardPass, MeshError, read_module, simulate
from mesh_dialect.tools import mesh_opt, mesh_report

MATMUL = """func.func @f(%x: tensor<8x16xf32>, %w: tensor<16x4xf32>) -> tensor<8x4xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>
  return %y : tensor<8x4xf32>
}"""
PLAN = """# The batch comes split.
[mesh]
shape = [2]

[[argument]]
position = 0
sharding = [0]
"""


@pytest.mark.parametrize("option", ["write-plan", "write-specs"])
def test_a_plan_that_was_applied_is_not_replaced(option, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(MATMUL)
    (plan := tmp_path / "plan.toml").write_text(PLAN)
    annotate = ["f.mlir", "--mesh-annotate=plan=plan.toml"]
    autoshard = f"--mesh-autoshard=machine=cpu quiet {option}="
    assert mesh_opt.main([*annotate, "-o", "annotated.mlir"]) == 0
    for start in (annotate, ["annotated.mlir"]):
        assert mesh_opt.main([*start, autoshard + "./plan.toml"]) == 1
        assert "plan.toml:1:1: error: cannot replace" in capsys.readouterr().err
        assert plan.read_text() == PLAN
    for _ in range(2):  # What we wrote may be replaced.
        assert mesh_opt.main([*annotate, autoshard + "more.toml"]) == 0


@pytest.mark.parametrize("option", ["write_plan", "write_specs"])
def test_the_pass_keeps_an_applied_plan_from_python_too(option, tmp_path):
    (plan := tmp_path / "plan.toml").write_text(PLAN)
    module = read_module(MATMUL)
    AnnotatePass(plan).apply(Context(), module)
    with pytest.raises(MeshError, match="cannot replace"):
        AutoshardPass(machine="cpu", **{option: str(plan)}).apply(Context(), module)
    assert plan.read_text() == PLAN


def passed_through(array, element):
    type_ = f"tensor<{len(array)}x{element}>"
    module = read_module(f"func.func @f(%x: {type_}) -> {type_} {{ return %x : {type_} }}")
    return simulate(module, "f", [np.array(array)]).results[0]


@pytest.mark.parametrize(
    ("value", "element"),
    [
        (1e39, "f32"),
        (-70000.0, "f16"),
        (70000, "f16"),
        (1e39, "bf16"),
        (500.0, "f8E4M3FN"),
        (np.inf, "f8E4M3FN"),
        (8.0, "f4E2M1FN"),
        (np.nan, "f4E2M1FN"),
        (1e39j, "complex<f32>"),
    ],
)
def test_an_input_beyond_its_type_is_refused(value, element):
    with pytest.raises(MeshError, match=f"arg0 of @f: the value .* does not fit into {element}"):
        passed_through([1, value], element)


def test_an_input_is_rounded_and_keeps_its_special_values():
    result = passed_through([65519.0, -np.inf, np.nan, 1e-20], "f16")
    np.testing.assert_array_equal(result, [65504, -np.inf, np.nan, 0])
    assert passed_through([6.5], "f4E2M1FN").tolist() == [6]


@pytest.mark.parametrize("name", ["MINE.TOML", "mine.cfg", "CPU"])
def test_a_machine_is_found_under_any_spelling(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if "." in name:
        shutil.copy(ROOT / "mesh_dialect/machine/presets/cpu.toml", name)
    outputs = []
    for machine in ("cpu", name):
        flags = ["--json", "--machine", machine]
        assert mesh_report.main([str(ROOT / "examples/mlp.mlir"), *flags]) == 0
        outputs.append(capsys.readouterr().out.partition('"functions"')[2])
    assert "step_seconds" in outputs[0] and outputs[0] == outputs[1]


def test_a_path_with_spaces_needs_no_quotes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(MATMUL)
    (tmp_path / "my plan (1).toml").write_text(PLAN)
    shutil.copy(ROOT / "mesh_dialect/machine/presets/cpu.toml", "my own.toml")
    passes = (
        "--mesh-annotate=plan=my plan (1).toml",
        "--mesh-partition=machine=my own.toml portable",
    )
    assert mesh_opt.main(["f.mlir", *passes]) == 0
    assert "tensor<4x16xf32>" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--plan", "--machine"])
def test_a_character_that_looks_right_is_named(flag, tmp_path, capsys):
    (file := tmp_path / "pasted.toml").write_text("\nshape =\u00a02\n", "utf-8")
    assert mesh_report.main([str(ROOT / "examples/mlp.mlir"), flag, str(file)]) == 1
    error = capsys.readouterr().err
    assert "pasted.toml:2:8: error: " in error and "NO-BREAK SPACE" in error
