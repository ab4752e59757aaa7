"""Between our padded tiles and DTensor, whose last shards are shorter."""

from collections.abc import Sequence
from itertools import permutations
from math import prod
from typing import Any

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.frontends.torch.peers import aten, dtensors, peer, torch
from mesh_dialect.ir.interface import GlobalTensor
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh
from mesh_dialect.sharding.sharding import Sharding, divides
from mesh_dialect.sharding.tiles import held_runs, local_shape

_StridedShard = peer("torch.distributed.tensor.placement_types")._StridedShard


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, dtensors.DTensor)


def mesh_of(device_mesh: Any) -> Mesh:
    """Its device ids are ranks."""
    ranks = device_mesh.mesh.flatten().tolist()
    return Mesh(device_mesh.shape, ranks, device_mesh.mesh_dim_names)


def _cutting(dimension: int, axes: Axes, mesh: Mesh) -> dict[int, Any]:
    """DTensor cuts in the order of the mesh's axes, and is told of those that should come first."""
    placements = {}
    for i, axis in enumerate(axes):
        ahead = prod(mesh.static_shape[a.number] for a in axes[:i] if a.number > axis.number)
        strided = ahead > 1 and _StridedShard(dimension, split_factor=ahead)
        placements[axis.number] = strided or dtensors.Shard(dimension)
    return placements


def placements_of(sharding: Sharding, shape: Sequence[Any], mesh: Mesh) -> tuple[Any, ...]:
    """Where several axes do not divide a dimension, DTensor has other blocks than we do."""
    placements = {}
    for d, axes in enumerate(sharding.split):
        placements |= _cutting(d, axes if divides(mesh, axes, shape[d]) else (*sorted(axes),), mesh)
    return tuple(placements.get(number, dtensors.Replicate()) for number in range(mesh.rank))


def sharding_of(placements: Sequence[Any], shape: Sequence[int], mesh: Mesh) -> Sharding:
    """The one with the same tiles, or else a coarser one to which DTensor can redistribute."""
    split = []
    for d, size in enumerate(shape):
        own = {n: each for n, each in enumerate(placements) if getattr(each, "dim", None) == d}
        orders = permutations(map(Axis, own)) if divides(mesh, (*map(Axis, own),), size) else ()
        plain = [Axis(number) for number, each in own.items() if type(each) is dtensors.Shard]
        split.append(next((axes for axes in orders if _cutting(d, axes, mesh) == own), plain[:1]))
    return Sharding(split).normalized(mesh)


def on_mesh(tensor: Any, device_mesh: Any) -> Any:
    """A DTensor on some axes of the mesh, such as `mesh["tp"]`, is replicated along the others."""
    if not is_dtensor(tensor) or tensor.device_mesh == device_mesh:
        return tensor
    names = tensor.device_mesh.mesh_dim_names or (None,)
    ours = device_mesh.mesh_dim_names or ()
    if not set(names) <= set(ours) or device_mesh[names] != tensor.device_mesh:
        raise MeshError(f"a DTensor lies on {tensor.device_mesh}, which is not part of the mesh")
    given = dict(zip(names, tensor.placements, strict=True))
    placements = [given.get(name, dtensors.Replicate()) for name in ours]
    return _wrapped(tensor.to_local(), device_mesh, placements, tensor.shape)


def _wrapped(local: Any, device_mesh: Any, placements: Sequence[Any], shape: Sequence[Any]) -> Any:
    strides = tuple(prod(shape[d + 1 :]) for d in range(len(shape)))
    return dtensors.DTensor.from_local(
        local, device_mesh, placements, shape=torch.Size(shape), stride=strides
    )


class Layout:
    """Of one argument or result, on this rank."""

    def __init__(self, tensor: GlobalTensor, mesh: Mesh, device_mesh: Any) -> None:
        sharding = tensor.placement.sharding
        position = list(mesh.devices).index(device_mesh.get_rank())
        self._device_mesh = device_mesh
        self._shape = tensor.shape
        self._tile = local_shape(mesh, sharding, tensor.shape)
        self.placements = placements_of(sharding, tensor.shape, mesh)
        self._held = {
            d: held_runs(mesh, axes, tensor.shape[d] or 0, position)[0]
            for d, axes in enumerate(sharding.split)
            if axes
        }
        self._padding = {
            d: rows for d, own in self._held.items() if (rows := (self._tile[d] or 0) - len(own))
        }
        self._specs: dict[Any, Any] = {}

    def tile_of(self, tensor: Any) -> Any:
        """From a DTensor, or from a whole tensor. Autograd must be off."""
        if not is_dtensor(tensor):
            for d, rows in self._held.items():
                tensor = tensor.narrow(d, rows.start, len(rows))
        elif tensor.placements == self.placements:
            tensor = tensor.to_local()
        else:
            tensor = tensor.redistribute(placements=self.placements).to_local()
        if not self._padding:
            return tensor
        margins = ((0, self._padding.get(d, 0)) for d in reversed(range(tensor.dim())))
        return aten.constant_pad_nd(tensor, [rows for margin in margins for rows in margin])

    def distributed(self, tile: Any) -> Any:
        for d in self._padding:
            tile = tile.narrow(d, 0, len(self._held[d]))
        tile = tile.contiguous()
        # Making a spec takes long, and so does hashing a new one in each of an optimizer's ops.
        if tile.dtype not in self._specs:
            first = _wrapped(tile, self._device_mesh, self.placements, self._shape)
            self._specs[tile.dtype] = first._spec
        return dtensors.DTensor(tile.detach(), self._specs[tile.dtype], requires_grad=False)

    def whole(self, tile: Any) -> Any:
        return self.distributed(tile).full_tensor() if self._held else tile

    def like(self, tile: Any, model: Any) -> Any:
        """As `model` is placed, which is how its gradient or its new value must be."""
        if not is_dtensor(model):
            return self.whole(tile)
        wanted = tuple(dtensors.Replicate() if p.is_partial() else p for p in model.placements)
        tensor = self.distributed(tile)
        return tensor if wanted == self.placements else tensor.redistribute(placements=wanted)
