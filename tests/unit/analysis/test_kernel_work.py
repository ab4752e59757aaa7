"""The kernels that a block becomes."""

import pytest

from mesh_dialect import read_module
from mesh_dialect.analysis.listings import Lister
from mesh_dialect.cost.kernels import kernels_of
from mesh_dialect.ir.symbols import functions_of


@pytest.mark.parametrize(("columns", "copies"), [(6, 0), (3, 1)])
def test_whole_rows_are_read_where_they_are(columns, copies):
    piece = f"tensor<1x{columns}xf32>"
    module = read_module(f"""
      func.func @f(%x: tensor<4x6xf32>, %i: tensor<i32>) -> {piece} {{
        %zero = stablehlo.constant dense<0> : tensor<i32>
        %row = stablehlo.dynamic_slice %x, %i, %zero, sizes = [1, {columns}]
          : (tensor<4x6xf32>, tensor<i32>, tensor<i32>) -> {piece}
        return %row : {piece}
      }}""")
    assert len(kernels_of(Lister().function(functions_of(module)["f"]))) == copies
