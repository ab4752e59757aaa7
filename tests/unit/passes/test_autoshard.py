"""`mesh-autoshard`: what it chooses, keeps, writes and says."""

import re
import runpy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, checked
from support import ROOT, peer_module

from mesh_dialect import (
    AnnotatePass,
    AutoshardPass,
    Machine,
    MeshError,
    PartitionPass,
    print_module,
    read_module,
)
from mesh_dialect.analysis.calls import entry_functions
from mesh_dialect.analysis.memory import peak_bytes
from mesh_dialect.analysis.timing import estimate_step
from mesh_dialect.diagnostics import MeshWarning
from mesh_dialect.ir.interface import read_interface
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.passes.autoshard.mesh_sizes import neighbours, refinements, shapes_of_rank

STEP = (ROOT / "examples/large_step.mlir").read_text()
# Slow arithmetic and fast links, so that splitting pays at sizes that the simulator can run.
TOY = (
    'memory = "1GB"\nmemory_bandwidth = 1e9\n[matrix_flops]\nf32 = 1e8\n[[links]]\nbandwidth = 1e9'
)


def step(batch, width, hidden):
    sizes = {"batch": (batch, width), "hidden": (batch, hidden)}
    text = STEP
    for name, (rows, columns) in (sizes | {"up": (width, hidden), "down": (hidden, width)}).items():
        text = re.sub(rf"!{name} = .*", f"!{name} = tensor<{rows}x{columns}xf32>", text)
    return text


def found(text, **options):
    return print_module(after(text, AutoshardPass(quiet=True, **options)))


def partitioned(text, machine, **options):
    """The step's seconds, its peak, and its interface."""
    (function,) = entry_functions(after(text, PartitionPass(machine=machine, **options)))
    seconds = estimate_step(function, Machine.load(machine)).seconds
    return seconds, peak_bytes(function), read_interface(function)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    (path := tmp_path_factory.mktemp("machine") / "toy.toml").write_text(TOY)
    return str(path)


@pytest.mark.slow
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.tuples(*[st.integers(3, 24)] * 3), st.sampled_from((2, 3, 4, 6)))
def test_values_stay_and_donated_weights_leave_as_they_came(toy, sizes, devices):
    text = found(step(*sizes), machine=toy, devices=devices)
    checked(text, "step", machine=toy)
    interface = partitioned(text, toy)[2]
    assert interface.arguments[:2] == interface.results
    assert any(tensor.placement.sharding.split for tensor in interface.arguments)


@pytest.mark.slow
def test_partitioning_gives_the_plan_that_was_found_and_so_does_the_plan_file(tmp_path):
    options = {"machine": "tpu-v5e", "memory_limit": "3GB"}
    plan = tmp_path / "plan.toml"
    result = autoshard(read_module(STEP).ops.first, 4, PartitionPass(machine="tpu-v5e"))
    seconds, peak, _ = partitioned(print_module(result.annotated.copy.module), "tpu-v5e")
    assert (seconds, peak) == (
        result.annotated.figures.seconds,
        result.annotated.figures.peak_bytes,
    )
    text = found(STEP, devices=14, write_plan=str(plan), **options)
    planned = print_module(after(STEP, AnnotatePass(str(plan))))
    assert partitioned(planned, **options) == partitioned(text, **options)
    assert partitioned(text, **options)[1] <= 3e9


@pytest.mark.slow
def test_a_small_batch_splits_the_weights_and_a_large_one_the_batch():
    for batch, split in ((64, 0), (1 << 20, 2)):
        text = found(step(batch, 4096, 8192), machine="a100-80gb", devices=2)
        arguments = partitioned(text, "a100-80gb")[2].arguments
        assert arguments[split].placement.sharding.split


@pytest.mark.slow
def test_annotations_stay_as_they_are_written():
    own = "mesh.shard %x to <@m, [[0]]>"
    text = "mesh.mesh @m(shape = 2x2)\n" + STEP.replace(
        "  %h = stablehlo.dot_general %x,",
        f"  %own = {own} : !batch\n  %h = stablehlo.dot_general %own,",
    )
    result = found(text, machine="a100-80gb")
    assert result.count(own) == 1 and result.count("mesh.shard %x ") == 1
    assert partitioned(result, "a100-80gb")[0] <= partitioned(text, "a100-80gb")[0]
    with pytest.raises(
        MeshError, match="11:3: error: devices is 8, but this annotation is on @m, which"
    ):
        found(text, machine="a100-80gb", devices=8)


def test_specs_are_even_and_names_stay_text(tmp_path, toy):
    peer_module("jax")
    name = "it's \\22quoted\\22\\0A"
    text = step(7, 6, 9).replace("%x: !batch", f'%x: !batch {{jax.arg_info = "{name}"}}')
    paths = {"write_specs": str(tmp_path / "specs.py"), "write_plan": str(tmp_path / "plan.toml")}
    found(text, machine=toy, devices=2, **paths)
    specs = runpy.run_path(paths["write_specs"])
    assert specs["MESH"] == {"x": 2}
    assert list(specs["ARGUMENTS"]) == ["up", "down", 'it\'s "quoted"\n', "target"]
    assert [tuple(spec) for spec in specs["RESULTS"].values()] == [("x",), (None, "x")]
    assert print_module(after(text, AnnotatePass(paths["write_plan"]))).count("mesh.shard") == 6


@pytest.mark.slow
def test_what_does_not_fit_is_explained():
    with pytest.raises(MeshError) as raised:
        found(STEP, machine="tpu-v5e", devices=2, memory_limit="8GB")
    assert re.search(
        r"least memory is [\d.]+ GiB, on mesh 2; 4 devices would do", str(raised.value)
    )
    assert re.search(r"2 GiB +tensor<16384x131072xbf16> as .* argument 'up'", str(raised.value))


def test_one_device_and_other_functions():
    other = "func.func @other(%x: tensor<4xf32>) -> tensor<4xf32> { return %x : tensor<4xf32> }"
    text = found(STEP + other, machine="h100-80gb", devices=1, function="step")
    assert "shape = 1)" in text and "mesh.shard" not in text.partition("@other")[2]
    with pytest.raises(MeshError, match="set `function` to one of: @step, @other"):
        found(STEP + other, machine="h100-80gb", devices=1)


TANH = """func.func @main(%x: tensor<Nx8xf32>) -> tensor<Nx8xf32> {
  %y = stablehlo.tanh %x : tensor<Nx8xf32>
  return %y : tensor<Nx8xf32>
}"""


def test_a_declared_mesh_is_used_if_it_has_the_devices(toy):
    text = "mesh.mesh @own(shape = 2x2)\n" + TANH.replace("N", "8")
    assert found(text, machine=toy).count("to <@own") == 2
    assert "to <@own" not in found(text, machine=toy, devices=2)


def test_unknown_sizes_get_a_warning(toy):
    with pytest.warns(MeshWarning, match="counts as 1"):
        autoshard(read_module(TANH.replace("N", "?")).ops.first, 2, PartitionPass(machine=toy))


def test_no_plan_is_written_that_cannot_be_read(tmp_path, toy):
    text, plan = found(TANH.replace("N", "8"), machine=toy, devices=2), tmp_path / "plan.toml"
    with pytest.raises(MeshError, match="a plan would be empty"):
        found(text, machine=toy, write_plan=str(plan))
    with pytest.raises(ValueError, match="the same file"):
        found(text, machine=toy, write_plan=str(plan), write_specs=str(plan))
    assert not plan.exists()


def test_shapes():
    assert shapes_of_rank(12, 2) == [(6, 2), (4, 3), (3, 4), (2, 6)] and not shapes_of_rank(7, 2)
    assert refinements((256,), Machine.load("h100-80gb")) == [(32, 8), (128, 2)]
    assert refinements((64,), Machine.load("tpu-v5e"))[0] == (8, 8)
    assert neighbours((16, 4)) == [(4, 16), (8, 8), (32, 2)]
