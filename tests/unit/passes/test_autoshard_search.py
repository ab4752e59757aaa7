"""The search over meshes."""

import pytest
from partitioning import after

from mesh_dialect import AutoshardPass, MeshError

MATMUL = """
!t = tensor<256x256xf32>
func.func @main(%a: !t, %b: !t) -> !t {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (!t, !t) -> !t
  return %0 : !t
}"""


def test_the_devices_that_would_do_may_need_another_axis():
    with pytest.raises(MeshError, match=r"; (32|64) devices would do"):
        after(MATMUL, AutoshardPass(machine="cpu", devices=2, memory_limit="100kB"))
