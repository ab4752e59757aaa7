"""Ops that compute nothing: annotations and assertions."""

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from mesh_dialect.runtime.kernels.registry import register_kernel


@register_kernel("mesh.shard", "sdy.propagation_barrier", "sdy.reshard", "sdy.sharding_constraint")
def _annotation(op: Operation, value: np.ndarray) -> np.ndarray:
    return value


@register_kernel("sdy.sharding_group")
def _group(op: Operation, value: np.ndarray) -> None:
    return None


@register_kernel("cf.assert")
def _assert(op: Operation, condition: np.ndarray) -> None:
    if not condition.all():
        message = op.get_attr_or_prop("msg")
        raise ValueError(f"failed: {message.data}" if isinstance(message, StringAttr) else "failed")
