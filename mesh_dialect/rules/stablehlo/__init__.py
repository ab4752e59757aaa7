"""StableHLO and chlo. Importing this registers the rules."""

from mesh_dialect.rules.stablehlo import (
    custom_calls,
    elementwise,
    indexing,
    movement,
    reductions,
    sliding,
)

__all__ = ["custom_calls", "elementwise", "indexing", "movement", "reductions", "sliding"]
