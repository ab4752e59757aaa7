"""Lookups into a `?` dimension, with the index arithmetic that exporters put around them."""

import numpy as np
import pytest
from partitioning import after

from mesh_dialect import PartitionPass, simulate

X = np.arange(6, dtype=np.float32) ** 2
NEGATIVE = "%c = arith.cmpi slt, %i, %c0 : index  %w = arith.addi %i, %n : index"
SINGLE = "%c = arith.cmpi eq, %n, %c1 : index"
SIZE = "%m = arith.muli %n, %c3 : index  %size = arith.divsi %m, {} : index"


@pytest.mark.parametrize(
    ("divisor", "index", "expected", "is_free"),
    [
        ("%c3", f"{NEGATIVE} %j = arith.select %c, %w, %i : index", X, True),
        ("%c3", f"{SINGLE} %j = arith.select %c, %c0, %i : index", X, True),
        ("%c3", "%j = arith.muli %c1, %i : index", X, True),
        ("%c3", f"{SINGLE} %j = arith.select %c, %i, %c0 : index", X[[0] * 6], False),
        ("%c3", "%j = arith.divsi %i, %c3 : index", X[np.arange(6) // 3], False),
        ("%n", "%j = arith.addi %i, %c0 : index", X[:3], False),
        ("%c6", "%j = arith.addi %i, %c0 : index", X[:3], False),
    ],
)
def test_only_a_lookup_of_each_row_in_its_place_is_free(divisor, index, expected, is_free):
    constants = " ".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 3, 6))
    text = f"""mesh.mesh @m(shape = 3)
    func.func @main(%a: tensor<?xf32>) -> tensor<?xf32> {{
      {constants}
      %x = mesh.shard %a to <@m, [[0]]> : tensor<?xf32>
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      {SIZE.format(divisor)}
      %e = tensor.empty(%size) : tensor<?xf32>
      %r = linalg.generic {{indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}}
          outs(%e : tensor<?xf32>) {{
        ^bb0(%unused: f32):
          %i = linalg.index 0 : index
          {index}
          %v = tensor.extract %x[%j] : tensor<?xf32>
          linalg.yield %v : f32
      }} -> tensor<?xf32>
      return %r : tensor<?xf32>
    }}"""
    run = simulate(after(text, PartitionPass(), tolerated="costs communication"), "main", [X])
    np.testing.assert_array_equal(run.results[0], expected)
    assert (run.bytes_sent == 0) == is_free
