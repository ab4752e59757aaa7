"""Turning a path of moves into the steps of a plan."""

from fractions import Fraction
from math import prod

from mesh_dialect.cost.links import bytes_sent, seconds_taken
from mesh_dialect.resharding.plan import DimensionAxes, Plan, Step
from mesh_dialect.resharding.space import Request, Space, path_cost
from mesh_dialect.resharding.terrain import Atoms, Changes, Layout, Move, Realignment
from mesh_dialect.sharding.mesh import Axes
from mesh_dialect.sharding.sharding import Sharding, merge_axes
from mesh_dialect.sharding.tiles import local_shape


def _merge_slices(space: Space, path: list[Move]) -> list[Move]:
    """Slices of one dimension become one, where no collective lies between them."""
    merged: list[Move] = []
    for move in path:
        last = merged[-1] if merged else None
        same_dimension = last and last.cuts and move.cuts and last.cuts[0][0] == move.cuts[0][0]
        if last and same_dimension and last.name == move.name == "all_slice":
            layout = merged[-2].layout if len(merged) > 1 else space.start
            group = last.group + move.group
            both = space.move("all_slice", layout, group, ((move.cuts[0][0], group),))
            if (
                both
                and both.cost <= last.cost + move.cost
                and both.peak <= max(last.peak, move.peak, space.largest_end)
            ):
                merged[-1] = both
                continue
        merged.append(move)
    return merged


class _Writer:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.request = space.request
        self.layout = space.start
        self.lengths = list(space.lengths(space.start))
        self.kind = self.request.source.kind
        self.steps: list[Step] = []

    def axes(self, atoms: Atoms) -> Axes:
        return merge_axes(self.request.mesh, (self.space.atoms[atom] for atom in atoms))

    def changes(self, changes: Changes) -> DimensionAxes:
        return tuple((d, self.axes(atoms)) for d, atoms in changes)

    def add(self, name: str, group: Atoms, layout: Layout, **fields: object) -> None:
        mesh = self.request.mesh
        shape = self.request.shape
        self.layout = layout
        sharding = Sharding(map(self.axes, layout.split), self.axes(layout.partial), self.kind)
        tile = tuple(
            unpadded if d in self.space.terrain.known_to_divide else self.lengths[d]
            for d, unpadded in enumerate(local_shape(mesh, sharding, shape))
        )
        self.steps.append(Step(name, self.axes(group), shape, sharding, tile, **fields))  # pyright: ignore[reportArgumentType]

    def realign(self, realignments: tuple[Realignment, ...]) -> None:
        for d, length, elements, hops in realignments:
            self.lengths[d] = length
            sent = Fraction(elements * self.request.element_bytes)
            group = self.layout.split[d]
            self.add("realign", group, self.layout, bytes_sent=sent, collectives=hops, dimension=d)

    def write(self, move: Move) -> None:
        space = self.space
        self.realign(move.before)
        operand = prod(self.lengths) * self.request.element_bytes
        for d, atoms in move.cuts:
            self.lengths[d] = -(-self.lengths[d] // space.parts(atoms))
        for d, atoms in move.joins:
            self.lengths[d] *= space.parts(atoms)
        group = move.group
        target = ()
        if move.name == "collective_permute":
            group, target = space.terrain.permuted_atoms(self.layout, move.layout)
        if move.name == "to_partial":
            self.kind = self.request.target.kind
        sent = bytes_sent(move.name, operand, space.parts(group))
        self.add(
            move.name,
            group,
            move.layout,
            bytes_sent=sent,
            collectives=int(sent > 0),
            cuts=self.changes(move.cuts),
            joins=self.changes(move.joins),
            target_axes=self.axes(target),
        )
        self.realign(move.after)
        self.lengths = list(space.lengths(move.layout))


def plan_of(space: Space, path: list[Move]) -> Plan:
    writer = _Writer(space)
    for move in _merge_slices(space, path):
        writer.write(move)
    if idle := tuple(atom for atom in space.goal.partial if atom not in writer.layout.partial):
        move = space.move("to_partial", writer.layout, idle)
        assert move is not None
        writer.write(move)
    seconds = None
    if space.terrain.timed:
        seconds = sum(seconds_of(space.request, step) for step in writer.steps)
    peak = max(path_cost(path)[2], space.largest_end) * space.request.element_bytes
    return Plan(tuple(writer.steps), peak, seconds)


def seconds_of(request: Request, step: Step) -> float:
    if not step.collectives:
        return 0.0
    name = {"realign": "shift", "exchange": "collective_permute"}.get(step.name, step.name)
    sent = step.bytes_sent / step.collectives
    each = seconds_taken(request.mesh, step.axes, sent, request.machine, name)
    return step.collectives * (each or 0.0)
