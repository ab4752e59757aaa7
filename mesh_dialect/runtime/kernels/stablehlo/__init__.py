"""StableHLO and chlo. Where the specification leaves a result open, we give XLA's."""

from mesh_dialect.runtime.kernels.stablehlo import (
    calls,
    contractions,
    elementwise,
    indexing,
    movement,
    random_bits,
    reductions,
    sorting,
    special_functions,
)

__all__ = [
    "calls",
    "contractions",
    "elementwise",
    "indexing",
    "movement",
    "random_bits",
    "reductions",
    "sorting",
    "special_functions",
]
