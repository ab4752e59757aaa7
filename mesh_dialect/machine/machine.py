"""The `Machine` value."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from mesh_dialect.machine.network import Level, Link, link_through
from mesh_dialect.sharding.mesh import Axis, Mesh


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

    @staticmethod
    def load(source: str | os.PathLike[str]) -> Machine:
        """A preset by its name, or a `.toml` file. Raises a MeshError."""
        from mesh_dialect.machine.toml_files import read_machine

        return Machine(**read_machine(os.fspath(source)))

    def __hash__(self) -> int:
        # The planner's cache hashes the machine with every request.
        return hash(self.name)

    def matrix_rate(self, element_name: str) -> float:
        rates = dict(self.matrix_flops)
        return rates.get(element_name) or rates["f32"]

    def kernel_seconds(
        self, matrix_flops: float, vector_flops: float, element_name: str, bytes_moved: float
    ) -> float:
        """One kernel that reads and writes `bytes_moved`, on elements such as `bf16`."""
        if not (matrix_flops or vector_flops or bytes_moved):
            return 0.0
        vector = max(vector_flops / self.vector_flops, bytes_moved / self.memory_bandwidth)
        matrix = matrix_flops / self.matrix_rate(element_name) if matrix_flops else 0.0
        return self.kernel_latency + matrix + vector - self.matrix_overlap * min(matrix, vector)

    def link(self, mesh: Mesh, axes: Iterable[Axis | int], collective: str = "all_reduce") -> Link:
        """For a collective over `axes` of `mesh`, whose device ids say where each device sits."""
        parts = (axis if isinstance(axis, Axis) else Axis(axis) for axis in axes)
        bandwidth, latency = link_through(self.links, mesh, parts, collective)
        return Link(bandwidth, self.kernel_latency + latency)
