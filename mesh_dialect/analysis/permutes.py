"""Who sends to whom in a shift or a permute."""

import numpy as np

from mesh_dialect.ir.collectives import CollectivePermuteOp, ShiftOp
from mesh_dialect.sharding.mesh import Mesh


def senders(op: ShiftOp | CollectivePermuteOp, mesh: Mesh) -> dict[int, int]:
    """For each place in the group that receives something, the place that sends it."""
    if isinstance(op, CollectivePermuteOp):
        return {receiver: sender for sender, receiver in op.position_pairs(mesh)}
    sizes = [mesh.static_shape[axis] for axis in op.axes]
    along = op.axes.index(op.shift_axis.value.data)
    places = np.moveaxis(np.arange(np.prod(sizes)).reshape(sizes), along, 0)
    pairs: dict[int, int] = {}
    for source in range(len(places)):
        target = source + op.offset.value.data
        if op.rotate is not None or 0 <= target < len(places):
            receivers = places[target % len(places)].ravel().tolist()
            pairs.update(zip(receivers, places[source].ravel().tolist(), strict=True))
    return pairs
