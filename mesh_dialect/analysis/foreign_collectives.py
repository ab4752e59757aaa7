"""Ops that communicate, but are not the `mesh` dialect's, so that no cost is known for them."""

import re

from xdsl.dialects.builtin import DictionaryAttr, StringAttr
from xdsl.ir import Operation

from mesh_dialect.dialects.properties import name_of

_COLLECTIVE_NAME = re.compile(
    r"all_?(gather|reduce|to_?all)|reduce_?scatter|collective|update_halo|(\b|_)i?(send|recv)(\b|_)"
    r"|^(mpi|nccl|nvshmem)[._]|^shard\.(broadcast|gather|reduce|scatter|shift)$",
    re.IGNORECASE,
)
_PEER_KEYS = {"replica_groups", "source_target_pairs", "channel_handle"}


def foreign_collective(op: Operation) -> str | None:
    """The name of `op`, or of its custom call's target, if that or its attributes show peers."""
    fields = {**op.attributes, **op.properties}
    target = fields.get("call_target_name")
    name = target.data if isinstance(target, StringAttr) else name_of(op)
    nested = [
        key for each in fields.values() if isinstance(each, DictionaryAttr) for key in each.data
    ]
    if _COLLECTIVE_NAME.search(name) or not _PEER_KEYS.isdisjoint([*fields, *nested]):
        return name
    return None
