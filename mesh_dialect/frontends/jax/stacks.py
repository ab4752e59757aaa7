"""A stack of layers is one `jax.Array` over all its stages, and our program takes its pieces.

The array has a *slab* of equally many rows on each stage. Pieces that are those slabs share their
buffers, and others are copied.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mesh_dialect.ir.symbols import unused_name


def is_key(array: Any) -> bool:
    return jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)


def _as_keys(data: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))


def _with_whole_rows(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec[1:]))


def _rows(parts: Sequence[tuple[range, Any]], wanted: range, sharding: Any) -> Any:
    """`parts` are arrays, each with the rows of the stack that it has."""
    found = []
    for rows, array in parts:
        if rows == wanted:
            return jax.device_put(array, sharding)
        start = max(rows.start, wanted.start) - rows.start
        stop = min(rows.stop, wanted.stop) - rows.start
        if start < stop:
            found.append(jax.device_put(array[start:stop], _with_whole_rows(sharding)))
    return jax.device_put(jax.numpy.concatenate(found), sharding)


class Stack:
    """An array that is not dealt to stages is its own only piece."""

    def __init__(self, aval: Any, shapes: Sequence[Any], shardings: Sequence[Any]) -> None:
        """`shapes` and `shardings` are those of the pieces."""
        self._layers = aval.shape[:1]
        self._shardings = shardings
        self.sharding = shardings[0]
        if len(shardings) == 1:
            return
        bounds = accumulate((shape[0] for shape in shapes), initial=0)
        self._rows = [range(*ends) for ends in pairwise(bounds)]
        meshes = list(dict.fromkeys(own.mesh for own in shardings))
        layers = aval.shape[0]
        share, left_over = divmod(layers, len(meshes))
        slabs = [range(n * share, (n + 1) * share) for n in range(len(meshes))]
        spec = (shardings[0] if slabs == self._rows else _with_whole_rows(shardings[0])).spec
        axis = unused_name("stage", set(meshes[0].axis_names))
        within = spec[0] or () if spec else ()
        along_rows = (axis, within) if isinstance(within, str) else (axis, *within)
        if left_over:  # JAX cannot pad, so each stage holds all rows.
            slabs = [range(layers)] * len(meshes)
            along_rows = None
        self._slabs: list[tuple[range, Any]] = [
            *zip(slabs, (NamedSharding(mesh, spec) for mesh in meshes), strict=True)
        ]
        devices = np.stack([mesh.devices for mesh in meshes])
        whole = jax.sharding.Mesh(devices, (axis, *meshes[0].axis_names))
        self.sharding = NamedSharding(whole, PartitionSpec(along_rows, *spec[1:]))

    def split(self, array: Any) -> list[Any]:
        if len(self._shardings) == 1:
            return [array]
        if is_key(array):
            return [_as_keys(data, array) for data in self.split(jax.random.key_data(array))]
        tiles = {shard.device: shard.data for shard in array.addressable_shards}
        slabs = {}
        for rows, sharding in self._slabs:
            own = [tiles[device] for device in sharding.mesh.devices.flat]
            shape = len(rows), *array.shape[1:]
            slabs[rows] = jax.make_array_from_single_device_arrays(shape, sharding, own)
        return [
            _rows([*slabs.items()], *own) for own in zip(self._rows, self._shardings, strict=True)
        ]

    def join(self, pieces: Iterator[Any]) -> Any:
        """It takes its own from the front of `pieces`."""
        if len(self._shardings) == 1:
            return next(pieces)
        own = list(islice(pieces, len(self._rows)))
        if is_key(own[0]):
            return _as_keys(self.join(map(jax.random.key_data, own)), own[0])
        parts = list(zip(self._rows, own, strict=True))
        slabs = (_rows(parts, rows, sharding) for rows, sharding in self._slabs)
        tiles = [shard.data for slab in slabs for shard in slab.addressable_shards]
        shape = *self._layers, *own[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self.sharding, tiles)
