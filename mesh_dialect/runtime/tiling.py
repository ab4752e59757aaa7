"""Between the global arrays of a caller and the tiles that the devices hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.ir.blocks import Blocks, side_by_side
from mesh_dialect.ir.interface import GlobalTensor
from mesh_dialect.ir.types import shape_of
from mesh_dialect.runtime.numbers import Arrays, generator
from mesh_dialect.runtime.poison import poison
from mesh_dialect.runtime.reductions import combined, random_pieces
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tolerance import differs, first_index
from mesh_dialect.sharding.mesh import format_shape
from mesh_dialect.sharding.sharding import REPLICATED
from mesh_dialect.sharding.tiles import ceil_div, tile_indices

Held = tuple[Sequence[int], ...]


def _selector(held: Held) -> tuple[Any, ...]:
    ranges = [indices for indices in held if isinstance(indices, range)]
    if len(ranges) < len(held):
        return np.ix_(*(np.asarray(indices, np.intp) for indices in held))
    return (*(slice(indices.start, indices.stop) for indices in ranges), ...)


def _unpadded(held: Held) -> tuple[Any, ...]:
    return (*(slice(len(indices)) for indices in held), ...)


def _blocks(program: Program, number: int) -> Mapping[int, Blocks]:
    return program.interface.blocks.get(number, {}) if program.interface else {}


def _with_halos(array: np.ndarray, blocks: Mapping[int, Blocks]) -> np.ndarray:
    """The tiles side by side, so that an even cut parts them again."""
    for d, own in blocks.items():
        source = np.moveaxis(array, d, 0)
        tiles = poison((len(own.bounds) - 1, own.length, *source.shape[1:]), array.dtype).copy()
        for tile, rows in zip(tiles, own.with_halos(), strict=True):
            real = source[max(rows.start, 0) : rows.stop]
            tile[max(-rows.start, 0) :][: len(real)] = real
        array = np.moveaxis(tiles.reshape(-1, *source.shape[1:]), 0, d)
    return array


def _without_halos(array: np.ndarray, blocks: Mapping[int, Blocks]) -> np.ndarray:
    for d, own in blocks.items():
        cores = enumerate(np.diff(own.bounds))
        array = array.take(
            np.concatenate([k * own.length + own.before + np.arange(n) for k, n in cores]), d
        )
    return array


class _Layout:
    """The sharding of one argument or result. A value without one is replicated."""

    def __init__(self, program: Program, tensor: GlobalTensor | None, rank: int) -> None:
        self._program, self._tensor = program, tensor
        self.mesh = program.meshes[tensor.placement.mesh] if tensor else program.mesh
        self.sharding = tensor.placement.sharding if tensor else REPLICATED
        self.parts = [self.mesh.group_size(self.sharding.split_of(d)) or 1 for d in range(rank)]
        self.pieces = self.mesh.group_size(self.sharding.partial) or 1

    def tile_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(ceil_div, shape, self.parts))

    def share(self, device: int, shape: Sequence[int]) -> tuple[Held, tuple[int, ...], int]:
        """The indices that `device` holds, the coordinates of that block, and which piece of it."""
        tensor, mesh, sharding = self._tensor, self.mesh, self.sharding
        position = self._program.position_on(tensor.placement.mesh, device) if tensor else 0
        block = tuple(
            mesh.index_along([axis for axis in axes if not axis.is_unsplit], position)
            for axes in sharding.split
        )
        held = tile_indices(mesh, sharding, shape, position)
        return held, block, mesh.index_along(sharding.partial, position)


class Tiles(Sequence[Arrays]):
    """The arguments at each position of the mesh. Only what is asked for is read from `inputs`.

    An argument that lies on other devices is an empty array.
    """

    def __init__(self, program: Program, inputs: Arrays, seed: int = 0) -> None:
        self._program, self._inputs, self._seed = program, list(inputs), seed
        self._pieces: dict[tuple[int, ...], np.ndarray] = {}
        tensors = program.interface.arguments if program.interface else [None] * len(inputs)
        self._layouts: list[_Layout] = []
        for number, (array, tensor) in enumerate(zip(inputs, tensors, strict=True)):
            if not program.per_device:
                self._layouts.append(_Layout(program, tensor, array.ndim))
                self._check_dynamic_sizes_divide(number)
                self._inputs[number] = _with_halos(array, _blocks(program, number))

    def _check_dynamic_sizes_divide(self, number: int) -> None:
        local, parts = shape_of(self._program.arguments[number]), self._layouts[number].parts
        for dimension, size in enumerate(self._inputs[number].shape):
            if local[dimension] is None and size % parts[dimension]:
                raise MeshError(
                    f"dimension {dimension} of arg{number} has size {size}, which its "
                    f"{parts[dimension]} devices do not divide; a size or mesh axis that is `?` "
                    "cannot be padded",
                    self._program.function,
                )

    def __len__(self) -> int:
        return self._program.mesh.size

    def __getitem__(self, position: Any) -> Any:
        device = self._program.mesh.devices[position]
        if self._program.per_device:
            return [array[position, ...] for array in self._inputs]
        with np.errstate(all="ignore"):
            return [self._tile(number, device) for number in range(len(self._inputs))]

    def _tile(self, number: int, device: int) -> np.ndarray:
        array, layout = self._inputs[number], self._layouts[number]
        if not self._program.holds(number, device):
            return np.empty(0, array.dtype)
        if not layout.sharding.axes:
            return array
        held, block, piece = layout.share(device, array.shape)
        tile = array[_selector(held)]
        if layout.pieces > 1:
            tile = self._pieces_of(tile, number, block)[piece, ...]
        shape = layout.tile_shape(array.shape)
        if tile.shape == shape:
            return tile
        padded = poison(shape, array.dtype, self._seed + sum(block)).copy()
        padded[_unpadded(held)] = tile
        return padded

    def _pieces_of(self, tile: np.ndarray, number: int, block: tuple[int, ...]) -> np.ndarray:
        # Seeded by the block, so that MPI ranks agree although each cuts only its own block.
        key, layout = (self._seed, number, *block), self._layouts[number]
        if key not in self._pieces:
            rng = generator("pieces", *key)
            with errors_at(self._program.function, f"arg{number}: "):
                self._pieces[key] = random_pieces(layout.sharding.kind, tile, layout.pieces, rng)
        return self._pieces[key]


def _result_tensor(program: Program, number: int) -> GlobalTensor | None:
    return program.interface.results[number] if program.interface else None


def _holders(program: Program, result: int) -> list[int]:
    number = len(program.arguments) + result
    return [device for device in program.mesh.devices if program.holds(number, device)]


def join_results(program: Program, results: Sequence[Arrays]) -> list[np.ndarray]:
    """The global results, from those at each position. Replicas that disagree are an error."""
    joined, end = [], program.function.get_return_op() or program.function
    for number, everywhere in enumerate(zip(*results, strict=True)):
        by_device = dict(zip(program.mesh.devices, everywhere, strict=True))
        tiles = [by_device[device] for device in _holders(program, number)]
        with errors_at(end, f"result{number} of @{program.name}: "), np.errstate(all="ignore"):
            if len(shapes := {format_shape(tile.shape) for tile in tiles}) > 1:
                raise ValueError(f"the devices give different shapes: {', '.join(sorted(shapes))}")
            joined.append(np.stack(tiles) if program.per_device else _join(program, number, tiles))
    return joined


def _join(program: Program, number: int, tiles: Arrays) -> np.ndarray:
    tensor, local = _result_tensor(program, number), tiles[0].shape
    layout = _Layout(program, tensor, len(local))
    blocks = _blocks(program, len(program.arguments) + number)
    declared = side_by_side(tensor.shape, blocks) if tensor else local
    shape = [
        size * parts if known is None else known
        for known, size, parts in zip(declared, local, layout.parts, strict=True)
    ]
    if layout.tile_shape(shape) != local:
        raise ValueError(
            f"the tiles have shape [{format_shape(local)}], "
            f"not [{format_shape(layout.tile_shape(shape))}]"
        )
    pieces = np.empty((layout.pieces, *shape), tiles[0].dtype)
    holders: dict[tuple[tuple[int, ...], int], tuple[int, np.ndarray]] = {}
    for device, padded in zip(_holders(program, number), tiles, strict=True):
        held, block, piece = layout.share(device, shape)
        tile = padded[_unpadded(held)]
        holder, first = holders.setdefault((block, piece), (device, tile))
        if holder == device:
            pieces[piece, ...][_selector(held)] = tile
        elif (wrong := differs(tile, first, program.tolerances[number])).any():
            at = first_index(wrong)
            raise ValueError(
                f"replicas disagree at index {[h[i] for h, i in zip(held, at, strict=True)]}: "
                f"device {holder} has {first[at]!s}, but device {device} has {tile[at]!s}"
            )
    parts = [pieces[piece, ...] for piece in range(layout.pieces)]
    whole = combined(layout.sharding.kind, parts) if layout.pieces > 1 else parts[0]
    return _without_halos(whole, blocks)


def devices_holding(
    program: Program, number: int, shape: Sequence[int], index: Sequence[int]
) -> list[int]:
    """The device that gave an element of a result; for a partial result, one for each piece."""
    if program.per_device:
        return [program.mesh.devices[index[0]]]
    layout = _Layout(program, _result_tensor(program, number), len(shape))
    holders: dict[int, int] = {}
    for device in _holders(program, number):
        held, _, piece = layout.share(device, shape)
        if all(i in indices for i, indices in zip(index, held, strict=True)):
            holders.setdefault(piece, device)
    return list(holders.values())
