"""Loops as MLIR's tiling leaves them are read as the ops on whole tensors that they compute."""

from collections.abc import Set

OTHER_LOOPS = frozenset(("affine.for", "scf.forall", "scf.parallel"))
"""`sequential` writes these as `scf.for`."""


def may_tile(op_names: Set[str]) -> bool:
    """Whether a module with these ops has work for `sequential` or `untiling`."""
    has_slices = not op_names.isdisjoint(("memref.subview", "tensor.extract_slice"))
    return not OTHER_LOOPS.isdisjoint(op_names) or (has_slices and "scf.for" in op_names)
