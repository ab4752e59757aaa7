"""The attributes with which tiling maps an `scf.forall` and its buffers to a GPU."""

from xdsl.dialects import gpu

from mesh_dialect.dialects.definitions import KeywordAttr, define_attr, extended

_DIMENSIONS = ("x", "y", "z", *(f"linear_dim_{number}" for number in range(10)))
_SPACES = ("global", "workgroup", "private")
_KEYWORDS = {
    **dict.fromkeys(("block", "lane", "thread", "warp", "warpgroup"), _DIMENSIONS),
    **dict.fromkeys(("address_space", "memory_space"), _SPACES),
}

GPU = extended(
    gpu.GPU,
    [],
    [define_attr(f"gpu.{name}", KeywordAttr, KEYWORDS=words) for name, words in _KEYWORDS.items()],
)
