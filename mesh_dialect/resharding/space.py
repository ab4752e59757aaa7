"""A request for a plan, and its start and goal in the terrain of layouts."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.atoms import atoms_in
from mesh_dialect.resharding.terrain import Atoms, Layout, Move, Terrain
from mesh_dialect.sharding.mesh import Axes, Mesh, Shape
from mesh_dialect.sharding.sharding import Sharding

_terrain = lru_cache(maxsize=512)(Terrain)


class Request(NamedTuple):
    mesh: Mesh
    source: Sharding
    target: Sharding
    shape: Shape
    element_bytes: int
    portable: bool
    bounded: bool
    machine: Machine | None = None
    exchange: bool = False


PathCost = tuple[int, int, int]
"""Cost, collectives and peak elements: the order in which plans compare."""


def path_cost(path: Iterable[Move]) -> PathCost:
    moves = list(path)
    peak = max((move.peak for move in moves), default=0)
    return sum(move.cost for move in moves), sum(move.collectives for move in moves), peak


class Space:
    def __init__(self, request: Request, atoms: Axes) -> None:
        mesh, source, target, shape, element_bytes, portable = request[:6]
        self.request = request
        self.atoms = atoms
        kinds_differ = bool(source.partial and target.partial) and source.kind != target.kind
        self.start = self._layout(source, kinds_differ)
        self.goal = self._layout(target, False)
        # With a `?`, a dimension is only known to divide by the axes that it has at either end.
        divisors = tuple(
            (d, frozenset(first), frozenset(last))
            for d, (first, last) in enumerate(zip(self.start.split, self.goal.split, strict=True))
            if shape[d] is None or mesh.group_size(atoms[n] for n in first + last) is None
        )
        terrain = _terrain(mesh, atoms, shape, element_bytes, portable, request.machine, divisors)
        self.terrain = terrain
        self.move = terrain.move
        self.parts = terrain.parts
        self.lengths = terrain.lengths
        self.idle = terrain.idle
        self.goal_lengths = self.lengths(self.goal)
        self.goal_tile = prod(self.goal_lengths)
        self.largest_end = max(self.goal_tile, prod(self.lengths(self.start)))
        self._elements = prod(terrain.shape)
        self._goal_parts = self.parts(sum(self.goal.split, ()))
        self.goal_is_even = self.goal_tile * self._goal_parts == self._elements

    def _layout(self, sharding: Sharding, old_kind: bool) -> Layout:
        split = (atoms_in(sharding.split_of(d), self.atoms) for d in range(len(self.request.shape)))
        return Layout(tuple(split), atoms_in(sharding.partial, self.atoms), old_kind)

    def to_reduce(self, layout: Layout) -> Atoms:
        """The partial atoms that the goal does not keep."""
        if layout.old_kind:
            return layout.partial
        return tuple(atom for atom in layout.partial if atom not in self.goal.partial)

    def is_goal(self, layout: Layout) -> bool:
        """Idle atoms become partial for nothing, so that is left to the end."""
        return layout.split == self.goal.split and not self.to_reduce(layout)

    def lower_bound(self, layout: Layout) -> int:
        """A cost that no path from `layout` to the goal goes below."""
        least_cost = self.terrain.least_cost
        devices = self.terrain.devices
        terms = self.parts(layout.partial)
        if self.goal.partial:
            kept = 1 if layout.old_kind else self.parts(self.goal.partial)
            return least_cost(max(terms - kept, 0) * self._elements)
        if terms > 1:
            # An element's terms must meet, and then reach every other device that wants it.
            wanted_by = devices // self._goal_parts
            mean = (terms + wanted_by - 2) * self._elements
            return least_cost(max(mean, self.goal_tile * devices))
        held = 1
        for atoms, goal, length, goal_length in zip(
            layout.split, self.goal.split, self.lengths(layout), self.goal_lengths, strict=True
        ):
            if self.goal_is_even and atoms[: len(goal)] != goal[: len(atoms)]:
                return least_cost(self.goal_tile * devices)  # Some device has nothing.
            held *= min(length, goal_length)
        return least_cost((self.goal_tile - held) * devices)
