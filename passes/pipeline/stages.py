"""The stages of a function: its meshes, grouped by their devices."""

from collections.abc import Iterable

from xdsl.ir import Operation

from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.sharding.mesh import Mesh, same_devices


class Stages:
    """Numbers them in the order of `names`."""

    def __init__(self, user: Operation, names: Iterable[str]) -> None:
        self.meshes: dict[str, Mesh] = {name: find_mesh(user, name) for name in names}
        self.names: list[str] = []
        """The first mesh of each stage."""
        self._numbers: dict[str, int] = {}
        for name, mesh in self.meshes.items():
            alike = (n for n in self.names if same_devices(self.meshes[n], mesh))
            if (first := next(alike, None)) is None:
                self.names.append(first := name)
            self._numbers[name] = self.names.index(first)

    def __getitem__(self, name: str) -> int:
        return self._numbers[name]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def are_several(self) -> bool:
        """A mesh with a `?` has no known devices, so the solver refuses it beside another."""
        return len(self) > 1 and all(mesh.is_static for mesh in self.meshes.values())
