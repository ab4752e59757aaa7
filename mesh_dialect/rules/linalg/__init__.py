"""linalg. Importing this registers the rules."""

from mesh_dialect.rules.linalg import softmax, structured

__all__ = ["softmax", "structured"]
