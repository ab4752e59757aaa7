"""The graph in which plans are paths: layouts of one tensor, and what a move between two costs."""

from functools import cache
from math import prod
from typing import NamedTuple

from mesh_dialect.cost.links import is_timed, link_of, share_sent
from mesh_dialect.machine.machine import Machine
from mesh_dialect.machine.network import NOMINAL_AXIS, Link
from mesh_dialect.resharding.exchange import realignment
from mesh_dialect.sharding.mesh import Axes, Mesh, Shape

NOMINAL_DIMENSION = 1024
_TIME_RESOLUTION = 2**20

Atoms = tuple[int, ...]
"""Indices into `Terrain.atoms`."""
Changes = tuple[tuple[int, Atoms], ...]
"""Atoms at the minor end of some dimensions."""


class Layout(NamedTuple):
    split: tuple[Atoms, ...]
    partial: Atoms
    """Sorted."""
    old_kind: bool
    """The partial atoms are of the source's kind, and the target has another."""


class Realignment(NamedTuple):
    dimension: int
    length: int
    elements: int
    hops: int


class Move(NamedTuple):
    name: str
    layout: Layout
    group: Atoms
    cuts: Changes
    joins: Changes
    cost: int
    collectives: int
    peak: int
    before: tuple[Realignment, ...] = ()
    after: tuple[Realignment, ...] = ()


class _Rate(NamedTuple):
    """A `Link` in units of cost."""

    element: int
    start: int
    bulk_delay: int = 0
    small_element: int = 0


Divisors = tuple[tuple[int, frozenset[int], frozenset[int]], ...]
"""Each dimension with a `?`, and the two sets of atoms by which it is known to divide."""


class Terrain:
    """Costs are integers: elements sent times the device count, weighed by time if it is known.

    It knows no start and no goal, so the plans for one tensor share it.
    """

    def __init__(
        self,
        mesh: Mesh,
        atoms: Axes,
        shape: Shape,
        element_bytes: int,
        portable: bool,
        machine: Machine | None,
        divisors: Divisors,
    ) -> None:
        self.mesh = mesh
        self.atoms = atoms
        self.shape = [NOMINAL_DIMENSION if size is None else size for size in shape]
        self.element_bytes = element_bytes
        self.portable = portable
        self.machine = machine
        self.sizes = [mesh.axis_size(atom) or NOMINAL_AXIS for atom in atoms]
        self.devices = prod(self.sizes)
        self.parts = cache(self._parts)
        self._lengths: dict[tuple[Atoms, ...], tuple[int, ...]] = {}
        self.unknown_atoms = {i for i, atom in enumerate(atoms) if mesh.axis_size(atom) is None}
        self.known_to_divide = {d: ends for d, *ends in divisors}
        self.is_static = not self.unknown_atoms and not self.known_to_divide
        self.timed = is_timed(mesh, machine)
        self._rates: dict[tuple[str, Atoms], _Rate] = {}
        self._least_rate = _Rate(1, 0)
        if self.timed and atoms:
            groups = [*zip(range(len(atoms))), tuple(range(len(atoms)))]
            names = "all_gather", "all_reduce", "shift"
            links = [self._link(name, group) for group in groups for name in names]
            best = Link(max(x.bandwidth for x in links), min(x.latency for x in links))
            # The same for any atoms, so that their costs compare.
            levels = machine.links if machine else ()
            speeds = mesh.bandwidths or [level.bandwidth for level in levels]
            self._time_unit = _TIME_RESOLUTION * max(speeds)
            self._least_rate = self._in_units(best)

    def _link(self, name: str, group: Atoms) -> Link:
        axes = tuple([self.atoms[atom] for atom in group])
        return link_of(self.mesh, axes, self.machine, name)

    def _in_units(self, link: Link) -> _Rate:
        per_second = self._time_unit * self.devices / self.element_bytes
        element = self._time_unit / link.bandwidth
        return _Rate(
            round(element),
            round(per_second * link.latency),
            round(per_second * link.bulk_delay),
            round(element / link.small_share),
        )

    def _parts(self, atoms: Atoms) -> int:
        return prod(self.sizes[atom] for atom in atoms)

    def lengths(self, layout: Layout) -> tuple[int, ...]:
        if (lengths := self._lengths.get(layout.split)) is None:
            pairs = zip(self.shape, layout.split, strict=True)
            lengths = tuple([-(-size // self.parts(atoms)) for size, atoms in pairs])
            self._lengths[layout.split] = lengths
        return lengths

    def idle(self, layout: Layout) -> list[int]:
        used = set(layout.partial).union(*layout.split)
        return [atom for atom in range(len(self.atoms)) if atom not in used]

    def allows(self, dimension: int, atoms: Atoms) -> bool:
        if dimension in self.known_to_divide:
            return any(end.issuperset(atoms) for end in self.known_to_divide[dimension])
        return self.unknown_atoms.isdisjoint(atoms)

    def _weigh(self, name: str, scaled_elements: int, group: Atoms, collectives: int = 1) -> int:
        if not self.timed:
            return scaled_elements
        if (rate := self._rates.get((name, group))) is None:
            rate = self._rates[name, group] = self._in_units(self._link(name, group))
        bulk = scaled_elements * rate.element + collectives * rate.bulk_delay
        return collectives * rate.start + min(bulk, scaled_elements * rate.small_element)

    def least_cost(self, scaled_elements: int) -> int:
        rate = self._least_rate
        return scaled_elements * rate.element + rate.start if scaled_elements else 0

    def _realign(self, d: int, atoms: Atoms, lengths: list[int], new: int) -> Realignment | None:
        old = lengths[d]
        edges = realignment(self.shape[d], old, new)
        width = edges.rows
        # `mesh.shift` runs along one axis, and a permute is not portable.
        if width and self.portable and atoms != tuple(range(atoms[0], atoms[-1] + 1)):
            return None
        if width and self.unknown_atoms and len(atoms) > 1:
            return None
        elements = width * prod(lengths) // old
        lengths[d] = new
        return Realignment(d, new, elements, len(edges.sent))

    def move(
        self, name: str, layout: Layout, group: Atoms, cuts: Changes = (), joins: Changes = ()
    ) -> Move | None:
        """The collective `name` over `group`, with the realignments that uneven sizes need."""
        split = list(layout.split)
        lengths = list(self.lengths(layout))
        before: list[Realignment] = []
        after: list[Realignment] = []
        for d, atoms in cuts:
            split[d] += atoms
            if not self.is_static and not self.allows(d, split[d]):
                return None
            wanted = -(-self.shape[d] // self.parts(split[d])) * self.parts(atoms)
            if wanted != lengths[d] and d not in self.known_to_divide:
                if (step := self._realign(d, layout.split[d], lengths, wanted)) is None:
                    return None
                before.append(step)
        operand = prod(lengths)
        for d, atoms in cuts:
            lengths[d] = -(-lengths[d] // self.parts(atoms))
        for d, atoms in joins:
            split[d] = split[d][: -len(atoms)]
            lengths[d] *= self.parts(atoms)
        peak = max(operand, prod(lengths))
        for d, _ in joins:
            wanted = -(-self.shape[d] // self.parts(split[d]))
            if wanted != lengths[d] and d not in self.known_to_divide:
                if (step := self._realign(d, split[d], lengths, wanted)) is None:
                    return None
                after.append(step)

        numerator, denominator = share_sent(name, self.parts(group))
        sent = numerator * operand * self.devices // denominator
        partial = layout.partial
        if name == "to_partial":
            partial = tuple(sorted(partial + group))
        elif name in ("all_reduce", "reduce_scatter"):
            partial = tuple([atom for atom in partial if atom not in group])
        cost, collectives = (self._weigh(name, sent, group), 1) if sent else (0, 0)
        for steps, cut_by in ((before, layout.split), (after, split)):
            for d, _, elements, hops in steps:
                if hops:
                    cost += self._weigh("shift", elements * self.devices, cut_by[d], hops)
                    collectives += hops
        result = Layout(tuple(split), partial, layout.old_kind and bool(partial))
        return Move(
            name, result, group, cuts, joins, cost, collectives, peak, (*before,), (*after,)
        )

    def permuted_atoms(self, layout: Layout, result: Layout) -> tuple[Atoms, Atoms]:
        """The two lists of a permute between layouts of one tile shape, less what stays put."""
        source, target = ((*sum(x.split, ()), *x.partial, *self.idle(x)) for x in (layout, result))
        stay = {
            atom
            for i, atom in enumerate(source)
            if self.shape_key(source[:i]) == self.shape_key(target[: target.index(atom)])
        }
        return tuple(a for a in source if a not in stay), tuple(a for a in target if a not in stay)

    def permute(self, layout: Layout, result: Layout) -> Move:
        tile = prod(self.lengths(layout))
        group = self.permuted_atoms(layout, result)[0] if self.timed else ()
        cost = self._weigh("collective_permute", tile * self.devices, group)
        return Move("collective_permute", result, group, (), (), cost, 1, tile)

    def shape_key(self, atoms: Atoms) -> tuple[int, frozenset[int]]:
        """Equal for two groups exactly when they are known to have the same size."""
        return self.parts(atoms), frozenset(self.unknown_atoms.intersection(atoms))
