"""The `Machine` value."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from mesh_dialect.machine.network import Level, Link, link_through
from mesh_dialect.sharding.mesh import Axis, Mesh


class MatrixShape(NamedTuple):
    """Of each matrix product in a dot's batch. `depth` is the length of its sums."""

    rows: int
    columns: int
    depth: int

    @property
    def share_of_operands(self) -> float:
        """Among the elements of the three matrices."""
        operands = (self.rows + self.columns) * self.depth
        return operands / (operands + self.rows * self.columns)

    @staticmethod
    def of(flops: float, left: int, right: int, result: int) -> MatrixShape | None:
        """From the numbers of elements. A convolution gets about the shape of its im2col."""
        if not (flops and left and right and result):
            return None
        return MatrixShape(*(max(round(flops / 2 / each), 1) for each in (right, left, result)))


FUSED = MatrixShape(0, 0, 0)
"""Of a kernel that has its products inside, such as attention."""


@dataclass(frozen=True)
class Machine:
    """Like devices and their links. Rates are for one device, as kernels achieve them."""

    name: str
    memory_bytes: int
    memory_bandwidth: float
    matrix_flops: tuple[tuple[str, float], ...]
    """FLOP/s of dots and convolutions, by element type. Other types run as `f32` does."""
    vector_flops: float
    """FLOP/s of all other arithmetic."""
    links: tuple[Level, ...]
    """From the nearest devices outwards."""
    kernel_latency: float = 0.0
    """Seconds that any kernel or collective takes to start."""
    overlap: float = 0.0
    """The share of a collective's time in which the device can run kernels that do not need it."""
    matrix_overlap: float = 0.0
    """The share of a dot's other work, such as its loads, that can run beside its matrix FLOPs."""
    matrix_traffic: float = 1.0
    """How many times a dot's operands move: a CPU's library first copies them into panels."""
    matrix_efficiency: float = 1.0
    """The share of the peak that `matrix_flops` are."""
    matrix_tile: int = 1
    """The side of the matrix unit, to which the matrix that it holds is padded."""
    matrix_tail: int = 0
    """The results that idle units could have made while a dot's last tiles finish."""
    matrix_prologue: int = 0
    """Starting and storing a sum takes as long as so many of its terms do in bf16."""
    fused_efficiency: float = 1.0
    """The share of the matrix rate for an op that states its own FLOPs, such as attention."""
    dispatch: float = 0.0
    """Seconds in which the host issues a kernel or a collective, while the device works."""
    reserved_bytes: int = 0
    """The part of the memory that the runtime and its communication buffers take."""
    places: tuple[int, ...] = ()
    """Where each of a program's device ids sits, if not at its own number."""

    @staticmethod
    def load(source: str | os.PathLike[str]) -> Machine:
        """A preset by its name, or a `.toml` file. Raises a MeshError."""
        from mesh_dialect.machine.toml_files import read_machine

        return Machine(**read_machine(os.fspath(source)))

    def __hash__(self) -> int:
        # The planner's cache hashes the machine with every request.
        return hash(self.name)

    @property
    def usable_bytes(self) -> int:
        return self.memory_bytes - self.reserved_bytes

    def matrix_rate(self, element_name: str) -> float:
        rates = dict(self.matrix_flops)
        return rates.get(element_name) or rates["f32"]

    def peak_rate(self, element_name: str) -> float:
        return self.matrix_rate(element_name) / self.matrix_efficiency

    def _matrix_seconds(self, flops: float, element_name: str, shape: MatrixShape | None) -> float:
        rate = self.matrix_rate(element_name)
        if shape is None:
            return flops / rate
        rows, columns, depth = shape
        if shape == FUSED:
            return flops / (rate * self.fused_efficiency)
        results = flops / 2 / depth
        if (tile := self.matrix_tile) > 1:
            # The unit holds whichever operand wastes less of it.
            results *= min(ceil(rows / tile) / rows, ceil(columns / tile) / columns) * tile
            depth = ceil(depth / tile) * tile
        each = depth / rate
        if self.matrix_prologue:
            each += self.matrix_prologue / self.matrix_rate("bf16")
        return 2 * (results + self.matrix_tail) * each

    def kernel_seconds(
        self,
        matrix_flops: float,
        vector_flops: float,
        element_name: str,
        bytes_moved: float,
        shape: MatrixShape | None = None,
    ) -> float:
        """One kernel that reads and writes `bytes_moved`, on elements such as `bf16`.

        Without a `shape`, its matrices count as large.
        """
        if not (matrix_flops or vector_flops or bytes_moved):
            return 0.0
        if self.matrix_traffic > 1 and shape and shape != FUSED:
            bytes_moved *= 1 + (self.matrix_traffic - 1) * shape.share_of_operands
        vector = max(vector_flops / self.vector_flops, bytes_moved / self.memory_bandwidth)
        matrix = self._matrix_seconds(matrix_flops, element_name, shape) if matrix_flops else 0.0
        return self.kernel_latency + matrix + vector - self.matrix_overlap * min(matrix, vector)

    def link(self, mesh: Mesh, axes: Iterable[Axis | int], collective: str = "all_reduce") -> Link:
        """For a collective over `axes` of `mesh`, whose device ids say where each device sits."""
        parts = (axis if isinstance(axis, Axis) else Axis(axis) for axis in axes)
        if self.places and mesh.is_static and max(mesh.devices) < len(self.places):
            mesh = Mesh(mesh.shape, [self.places[device] for device in mesh.devices])
        link = link_through(self.links, mesh, parts, collective)
        return link._replace(latency=self.kernel_latency + link.latency)
