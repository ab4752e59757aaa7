"""Sizes past which we refuse at once. Each lies well above real use; see docs/limits.md."""

MAX_MESH_RANK = 16
MAX_DEVICES = 2**24
MAX_CALL_DEPTH = 64
MAX_OPS_THROUGH_CALLS = 5_000_000
MAX_FILE_BYTES = 2**30
MAX_NESTING_DEPTH = 200
MAX_ALIAS_EXPANSION = 2**20
