"""What exporters and our own passes put into a program in linalg also runs as native code."""

import numpy as np
import pytest
from drivers import run_on
from partitioning import after
from support import peer_module, peer_tool

from mesh_dialect import PartitionPass
from mesh_dialect.tools import mesh_opt

peer_tool("mlir-runner-22")
peer_module("mpi4py")

EXPORTED = """
mesh.mesh @m(shape = 2)
func.func @main(%x: tensor<7x3xf32>, %n: tensor<5x11xi32>, %h: tensor<600xbf16>, %i: tensor<7x1xi64>)
    -> (tensor<7x3xf32>, tensor<5x11xi32>, tensor<600xbf16>, tensor<5x11xi32>, tensor<5x11xi32>, tensor<5x3xf32>, tensor<5x3xf32>) {
  %rows = mesh.shard %x to <@m, [[0]]> : tensor<7x3xf32>
  %ints = mesh.shard %n to <@m, [[0]]> : tensor<5x11xi32>
  %e = tensor.empty() : tensor<3xf32>
  %sums:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%rows : tensor<7x3xf32>) outs(%rows, %e : tensor<7x3xf32>, tensor<3xf32>) {
  ^bb0(%p: f32, %q: f32):
    %s = arith.addf %p, %q : f32
    tm_tensor.yield %s : f32
  } -> tensor<7x3xf32>, tensor<3xf32>
  %split = mesh.shard %sums#0 to <@m, [[0]]> : tensor<7x3xf32>
  %f = tensor.empty() : tensor<5xi32>
  %peaks:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%ints : tensor<5x11xi32>) outs(%ints, %f : tensor<5x11xi32>, tensor<5xi32>) {
  ^bb0(%p: i32, %q: i32):
    %s = arith.maxsi %p, %q : i32
    tm_tensor.yield %s : i32
  } -> tensor<5x11xi32>, tensor<5xi32>
  %g = tensor.empty() : tensor<bf16>
  %counts:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%h : tensor<600xbf16>) outs(%h, %g : tensor<600xbf16>, tensor<bf16>) {
  ^bb0(%p: bf16, %q: bf16):
    %s = arith.addf %p, %q : bf16
    tm_tensor.yield %s : bf16
  } -> tensor<600xbf16>, tensor<bf16>
  %places = linalg.generic {indexing_maps = [affine_map<(a, b) -> (a, b)>], iterator_types = ["parallel", "parallel"]} outs(%ints : tensor<5x11xi32>) {
  ^bb0(%out: i32):
    %b = linalg.index 1 : index
    %number = arith.index_cast %b : index to i32
    linalg.yield %number : i32
  } -> tensor<5x11xi32>
  %sorted:2 = tm_tensor.sort dimension(1) outs(%ints, %places : tensor<5x11xi32>, tensor<5x11xi32>) {
  ^bb0(%p: i32, %q: i32, %r: i32, %s: i32):
    %c = arith.cmpi sge, %p, %q : i32
    tm_tensor.yield %c : i1
  } -> tensor<5x11xi32>, tensor<5x11xi32>
  %ones = arith.constant dense<1.0> : tensor<5x3xf32>
  %added = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false) ins(%rows, %i : tensor<7x3xf32>, tensor<7x1xi64>) outs(%ones : tensor<5x3xf32>) {
  ^bb0(%new: f32, %old: f32):
    %s = arith.addf %old, %new : f32
    tm_tensor.yield %s : f32
  } -> tensor<5x3xf32>
  %table = mesh.shard %ones to <@m, [[0]]> annotate_for_users : tensor<5x3xf32>
  %set = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false) ins(%rows, %i : tensor<7x3xf32>, tensor<7x1xi64>) outs(%table : tensor<5x3xf32>) {
  ^bb0(%new: f32, %old: f32):
    tm_tensor.yield %new : f32
  } -> tensor<5x3xf32>
  %kept = mesh.shard %set to <@m, [[0]]> : tensor<5x3xf32>
  return %split, %peaks#0, %counts#0, %sorted#0, %sorted#1, %added, %kept : tensor<7x3xf32>, tensor<5x11xi32>, tensor<600xbf16>, tensor<5x11xi32>, tensor<5x11xi32>, tensor<5x3xf32>, tensor<5x3xf32>
}
"""


@pytest.mark.slow
def test_scans_sorts_and_scatters_give_numpys_values():
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (7, 3)).astype(np.float32)
    n = rng.integers(-3, 3, (5, 11)).astype(np.int32)
    i = np.array([4, 0, 4, 2, 0, 3, 4])
    added, overwritten = np.ones((2, 5, 3), np.float32)
    np.add.at(added, i, x)
    overwritten[i] = x
    order = np.argsort(-n, axis=1, kind="stable")
    module = after(EXPORTED, PartitionPass())
    results = run_on("llvm", module, [x, n, np.ones(600), i[:, None]])
    counts = np.arange(1, 601).astype(results[2].dtype)  # A sum in bf16 would stop at 256.
    ordered = np.take_along_axis(n, order, 1)
    expected = x.cumsum(0), np.maximum.accumulate(n, 1), counts, ordered, order, added, overwritten
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_attributes_of_other_dialects_and_simple_stablehlo_compile(tmp_path):
    (file := tmp_path / "in.mlir").write_text("""
    module attributes {dlti.dl_spec = #dlti.dl_spec<index = 64 : i32>, my.mark = #my.thing<1>} {
      func.func @f(%x: tensor<4xui8> {my.mark = [#my.thing<2>]}) -> tensor<4xi64> attributes {my.mark = #my.thing<3>} {
        %wide = stablehlo.convert %x : (tensor<4xui8>) -> tensor<4xi64>
        %late = stablehlo.optimization_barrier %wide : tensor<4xi64>
        %sum = stablehlo.add %late, %wide : tensor<4xi64>
        %y = arith.muli %sum, %sum {my.mark = {inner = #my.thing<4>}} : tensor<4xi64>
        return %y : tensor<4xi64>
      }
    }""")
    flags = ["--allow-unregistered-dialect", "--convert-mesh-to-mpi", "--emit-object"]
    assert mesh_opt.main([str(file), *flags, "-o", str(tmp_path / "f.o")]) == 0
    assert b"_mlir_ciface_f" in (tmp_path / "f.o").read_bytes()
