"""The search over meshes."""

import pytest
from partitioning import after

from mesh_dialect import AutoshardPass, MeshError, PartitionPass, check, print_module, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.passes.autoshard.annotating import annotate
from mesh_dialect.passes.autoshard.carrying import after_trades
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.trials import OnMesh
from mesh_dialect.sharding.mesh import Axis, Mesh
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.solver.solution import Solution

MATMUL = """
!t = tensor<256x256xf32>
func.func @main(%a: !t, %b: !t) -> !t {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (!t, !t) -> !t
  return %0 : !t
}"""


def test_the_devices_that_would_do_may_need_another_axis():
    with pytest.raises(MeshError, match=r"; (32|64) devices would do"):
        after(MATMUL, AutoshardPass(machine="cpu", devices=2, microbatches=1, memory_limit="100kB"))


def test_a_result_without_inputs_is_split():
    text = """func.func @main() -> tensor<1000000xf32> {
      %0 = stablehlo.iota dim = 0 : tensor<1000000xf32>
      %1 = stablehlo.sine %0 : tensor<1000000xf32>
      return %1 : tensor<1000000xf32>
    }"""
    module = after(text, AutoshardPass(machine="cpu", devices=2, quiet=True), PartitionPass())
    assert "-> tensor<500000xf32>" in print_module(module)


def test_no_file_is_written_unless_both_can_be(tmp_path):
    paths = {
        "write_plan": str(tmp_path / "plan.toml"),
        "write_specs": str(tmp_path / "no/specs.py"),
    }
    with pytest.raises(MeshError, match=r"cannot write .*specs.py"):
        after(MATMUL, AutoshardPass(machine="cpu", devices=2, **paths))
    assert not list(tmp_path.iterdir())


def test_two_axes_trade_dimensions():
    text = """mesh.mesh @m(shape = 2x4)
    !w = tensor<16x16xf32>
    !t = tensor<8x64x16xf32>
    func.func @main(%a: !t, %w: !w) -> !t {
      %x = mesh.shard %a to <@m, [[0], [1]]> : !t
      %0 = stablehlo.dot_general %x, %w, contracting_dims = [2] x [0] : (!t, !w) -> !t
      %1 = stablehlo.tanh %0 : !t
      %y = mesh.shard %1 to <@m, [[0], [1]]> annotate_for_users : !t
      return %y : !t
    }"""
    (problem,) = PartitionPass(machine="tpu-v5e").problems(read_module(text))
    product = next(node for node in problem.graph.nodes if node.signature.rule.heavy)
    crossed = product.signature.fit([None, None, Sharding([[1], [0]])])
    traded = after_trades(Solution(problem, problem.propagated | {product: crossed}))
    assert traded[product].shardings[-1] == Sharding([[0], [1]])


def test_replicas_keep_the_arguments_off_the_outer_axis():
    options = PartitionPass(machine="cpu")
    program = Program(find_function(read_module(MATMUL), "main"), 4, options, is_even=False)
    on_line = OnMesh(program, Mesh((4,)))
    trial = OnMesh(program, Mesh((2, 2))).with_replicas(on_line.solved(on_line.problem.propagated))
    arguments = program.original.function.args
    assert {axis for own in arguments for axis in trial.placements[own].sharding.axes} == {Axis(1)}
    annotated, _ = annotate(trial)
    check(read_module(MATMUL), after(print_module(annotated.copy.module), options), "main")
