"""The public view of a partitioned function, for callers that run it themselves."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.interface import GlobalTensor
from mesh_dialect.passes.support.importing import runnable
from mesh_dialect.runtime.inputs import prepared_inputs
from mesh_dialect.runtime.mesh_shapes import MeshShape
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results
from mesh_dialect.sharding.mesh import Mesh, Shape
from mesh_dialect.sharding.sharding import Sharding


class ShardedTensor(NamedTuple):
    shape: Shape
    """The global one."""
    mesh: Mesh
    sharding: Sharding


class PartitionedFunction:
    """The global signature of `entry`, and the way between global arrays and tiles.

    In `arguments` and `results`, None stands for a value that is no tensor.
    """

    def __init__(self, module: ModuleOp, entry: str, mesh_shape: MeshShape = None) -> None:
        self._program = program = Program(runnable(module), entry, mesh_shape)
        if program.interface is None:
            advice = "give the output of mesh-partition, before any lowering"
            raise MeshError(f"@{entry} has no record of a partitioning; {advice}", program.function)

        def sharded(tensor: GlobalTensor | None) -> ShardedTensor | None:
            if tensor is None:
                return None
            name, sharding = tensor.placement
            return ShardedTensor(tensor.shape, program.meshes[name], sharding)

        self.mesh = program.mesh
        self.arguments = tuple(map(sharded, program.interface.arguments))
        self.results = tuple(map(sharded, program.interface.results))

    def cut(self, arrays: Sequence[ArrayLike], device: int) -> list[np.ndarray]:
        """The arguments of the device with this global id, padded. Only its own data is read."""
        if device not in self.mesh.devices:
            raise ValueError(f"device {device} is not among {list(self.mesh.devices)}")
        tiles = Tiles(self._program, prepared_inputs(self._program, arrays))
        return [np.array(tile, order="C") for tile in tiles[self.mesh.devices.index(device)]]

    def join(self, tiles: Mapping[int, Sequence[ArrayLike]]) -> list[np.ndarray]:
        """The global results, from those of every device by its global id."""
        for device in self.mesh.devices:
            if device not in tiles or len(tiles[device]) != len(self.results):
                raise ValueError(f"expected {len(self.results)} results from device {device}")
        arrays = [list(map(np.asarray, tiles[device])) for device in self.mesh.devices]
        for own in arrays:
            for number, (tile, result) in enumerate(zip(own, self.results, strict=True)):
                if tile.ndim != (rank := len(result.shape) if result else 0):
                    raise ValueError(f"result{number} has rank {rank}, got the shape {tile.shape}")
        return join_results(self._program, arrays)
