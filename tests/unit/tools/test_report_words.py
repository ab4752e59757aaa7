"""The report speaks of weights, gradients and batches, and says what it guesses."""

import json

import pytest
from partitioning import after

from mesh_dialect import AutoshardPass, Machine
from mesh_dialect.tools import mesh_report
from mesh_dialect.tools.report.memory_parts import grouped

X, H, UP, DOWN = (f"tensor<{shape}xf32>" for shape in ("512x16", "512x48", "16x48", "48x24"))
Y = "tensor<512x24xf32>"


def dot(result, left, right, dimensions, *types):
    signature = f"({types[0]}, {types[1]}) -> {types[2]}"
    return f"{result} = stablehlo.dot_general {left}, {right}, contracting_dims = {dimensions} : {signature}"


def step(x, up, down, is_training=True):
    """Two layers, and the gradients of half their squared output."""
    results = f"{UP}, {DOWN}" if is_training else Y
    backward = f"""{dot("%d_down", "%h", "%y", "[0] x [0]", H, Y, DOWN)}
      {dot("%d_h", "%y", "%down", "[1] x [1]", Y, DOWN, H)}
      %d_z = stablehlo.multiply %d_h, %h : {H}
      {dot("%d_up", "%x", "%d_z", "[0] x [0]", X, H, UP)}
      %r0 = mesh.shard %d_up to <@m, {up}> annotate_for_users : {UP}
      %r1 = mesh.shard %d_down to <@m, {down}> annotate_for_users : {DOWN}
      return %r0, %r1 : {results}"""
    return f"""mesh.mesh @m(shape = 4) {{axis_names = ["a"]}}
    func.func @f(%tokens: {X}, %w0: {UP} loc("params['up']"), %w1: {DOWN} loc("params['down']")) -> ({results}) {{
      %x = mesh.shard %tokens to <@m, {x}> : {X}
      %up = mesh.shard %w0 to <@m, {up}> : {UP}
      %down = mesh.shard %w1 to <@m, {down}> : {DOWN}
      {dot("%z", "%x", "%up", "[1] x [0]", X, UP, H)}
      %h = stablehlo.exponential %z : {H}
      {dot("%y", "%h", "%down", "[1] x [0]", H, DOWN, Y)}
      {backward if is_training else f"return %y : {Y}"}
    }}"""


@pytest.fixture
def report(tmp_path, capsys):
    def of(text, *flags):
        (file := tmp_path / "in.mlir").write_text(text)
        assert mesh_report.main([str(file), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["functions"]["f"]

    return of


@pytest.mark.parametrize(
    "program, words",
    [
        (step("[[0]]", "[[]]", "[[]]"), "batch split (tokens), gradients summed"),
        (
            step("[[0]]", "[[0]]", "[[0]]"),
            "batch split (tokens), weights split, weights gathered for each layer, gradients summed and scattered",
        ),
        (step("[[0]]", "[[]]", "[[]]", is_training=False), "batch split (tokens)"),
    ],
)
def test_an_axis_is_described_by_what_it_splits_and_carries(program, words, report):
    assert report(program)["axes"] == [{"mesh": "m", "axis": 0, "words": words}]


def test_weights_are_still_weights_when_they_travel_in_a_bundle(report):
    program = step("[[0]]", "[[0]]", "[[0]]", is_training=False)
    function = report(program, "--machine", "cpu")
    assert function["by_kind"]["all_gather"]["collectives"] == 1
    assert function["axes"][0]["words"] == "batch split (tokens), weights split, weights gathered"
    parts = {part["kind"]: part["bytes"] for part in function["peak_parts"]}
    assert parts["gathered or converted arguments"] >= 48 * 24 * 4


def test_weights_may_stand_on_the_left_and_have_a_bias_of_two_dimensions(report):
    w, bias, h = "tensor<48x16xf32>", "tensor<48x512xf32>", "tensor<24x512xf32>"
    program = f"""mesh.mesh @m(shape = 4)
    func.func @f(%w: {w} loc("net.w"), %b: {bias} loc("net.b"), %v: {DOWN} loc("net.v"), %tokens: {X}) -> {h} {{
      %x = mesh.shard %tokens to <@m, [[0]]> : {X}
      {dot("%z", "%w", "%x", "[1] x [1]", w, X, bias)}
      %h = stablehlo.add %z, %b : {bias}
      {dot("%y", "%v", "%h", "[0] x [0]", DOWN, bias, h)}
      return %y : {h}
    }}"""
    assert report(program)["axes"][0]["words"] == "batch split (tokens), weights split"


def test_the_peak_is_split_into_what_a_user_can_change(report):
    function = report(step("[[0]]", "[[]]", "[[]]"))
    parts = {part["name"] or part["kind"]: part["bytes"] for part in function["peak_parts"]}
    assert sum(parts.values()) == function["peak_bytes"]
    assert parts["tokens"] == 128 * 16 * 4
    assert parts["params"] == (16 * 48 + 48 * 24) * 4
    assert parts["saved activations"] == 128 * 48 * 4
    assert parts["gradients"] == 48 * 24 * 4


def test_a_program_without_a_backward_pass_has_no_gradients(report):
    parts = report(step("[[0]]", "[[]]", "[[]]", is_training=False))["peak_parts"]
    assert {part["kind"] for part in parts} == {"arguments", "temporaries"}


def test_a_tree_that_has_most_of_the_bytes_is_shown_by_its_members():
    names = ["state.params['a']", "state.params['b']", "state.mu['a']", "batch"]
    groups = grouped(names, dict(enumerate([3, 3, 5, 1])))
    assert groups == {"state.params": [0, 1], "state.mu": [2], "batch": [3]}


def test_the_share_of_peak_is_against_the_data_sheet(report):
    function = report(step("[[0]]", "[[]]", "[[]]"), "--machine", "a100-80gb")
    at_peak = function["dot_flops"] / 156e12
    assert function["share_of_peak"] == pytest.approx(at_peak / function["step_seconds"])
    assert report(step("[[0]]", "[[]]", "[[]]"))["share_of_peak"] is None


UNKNOWN_KERNEL = f"""func.func @f(%x: {X}) -> {X} {{
  %y = stablehlo.custom_call @mystery(%x) : ({X}) -> {X}
  return %y : {X}
}}"""
GUESS = "the FLOPs of mystery are not known, so only its bytes are timed"


def test_an_unknown_kernel_makes_the_step_a_guess(report):
    function = report(UNKNOWN_KERNEL, "--machine", "h200")
    assert function["caveats"] == [{"line": 2, "message": GUESS}]
    assert function["inexact"] == ["step_seconds"]


def test_the_table_of_autoshard_repeats_guesses_and_waste(capsys):
    text = UNKNOWN_KERNEL.replace("512x16", "65536x4096")
    after(text, AutoshardPass(machine=Machine.load("h200"), devices=4))
    table = capsys.readouterr().err
    assert f"warning: line 2: {GUESS}" in table
    assert "of each device's work is repeated on others" in table
