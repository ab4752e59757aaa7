"""StableHLO and chlo. Importing this registers the rules."""

from mesh_dialect.rules.stablehlo import elementwise, indexing, movement, reductions

__all__ = ["elementwise", "indexing", "movement", "reductions"]
