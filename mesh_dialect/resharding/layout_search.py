"""A* over layouts, under a budget of moves tried."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from heapq import heappop, heappush
from itertools import chain, combinations, count, permutations
from math import prod

from mesh_dialect.resharding.direct import arranged, moves_toward_goal
from mesh_dialect.resharding.space import PathCost, Space
from mesh_dialect.resharding.terrain import Atoms, Layout, Move, Terrain

_MOST_ATOMS_TO_PERMUTE_FREELY = 6
_MOST_ATOMS_TO_ORDER_FREELY = 4
_MOST_ATOMS_TO_KEEP_MOVES = 3

_Moves = Callable[..., Iterator[Move | None]]


def _groups(atoms: Atoms) -> Iterator[Atoms]:
    if len(atoms) > _MOST_ATOMS_TO_ORDER_FREELY:
        yield from (*((atom,) for atom in atoms), atoms)
        return
    for size in range(1, len(atoms) + 1):
        yield from combinations(atoms, size)


def _orders(atoms: Atoms) -> Iterator[Atoms]:
    return permutations(atoms) if len(atoms) <= _MOST_ATOMS_TO_ORDER_FREELY else iter([atoms])


def _moves(terrain: Terrain, layout: Layout, ends_partial: bool) -> Iterator[Move | None]:
    """Every move on one dimension."""
    dimensions = range(len(layout.split))
    idle = tuple(terrain.idle(layout))
    for d in dimensions:
        # One at a time is as good, unless the tiles in between would not nest.
        nests = terrain.shape[d] % (terrain.parts(layout.split[d]) * terrain.parts(idle)) == 0
        singles = [(atom,) for atom in idle]
        for group in singles if nests else (o for g in _groups(idle) for o in _orders(g)):
            yield terrain.move("all_slice", layout, group, ((d, group),))
    for group in _groups(layout.partial):
        yield terrain.move("all_reduce", layout, group)
        for order in _orders(group):
            for d in dimensions:
                yield terrain.move("reduce_scatter", layout, order, ((d, order),))
    for giver, atoms in enumerate(layout.split):
        for start in range(len(atoms)):
            group = atoms[start:]
            joins = ((giver, group),)
            yield terrain.move("all_gather", layout, group, (), joins)
            if ends_partial and not layout.old_kind:
                yield terrain.move("to_partial", layout, group, (), joins)
            for d in dimensions:
                if d != giver:
                    yield terrain.move("all_to_all", layout, group, ((d, group),), joins)


def _assignments(
    terrain: Terrain, wanted: tuple[Atoms, ...], free: Atoms
) -> Iterator[tuple[Atoms, ...]]:
    """Every way to put `free` atoms into lists that have the group sizes of `wanted`."""
    if not wanted:
        yield ()
        return
    key = terrain.shape_key(wanted[0])
    for size in range(len(free) + 1):
        for group in combinations(free, size):
            if terrain.parts(group) == key[0] and terrain.shape_key(group) == key:
                rest = tuple(atom for atom in free if atom not in group)
                for others in _assignments(terrain, wanted[1:], rest):
                    for order in permutations(group):
                        yield (order, *others)


def _permutes(terrain: Terrain, layout: Layout) -> Iterator[Move | None]:
    """To each layout of the same tile shape. None stands for `layout` itself."""
    atoms = tuple(range(len(terrain.atoms)))
    for *split, partial in _assignments(terrain, (*layout.split, layout.partial), atoms):
        allowed = terrain.is_static or all(terrain.allows(d, a) for d, a in enumerate(split))
        if allowed and partial == tuple(sorted(partial)):
            result = Layout(tuple(split), partial, layout.old_kind)
            yield None if result == layout else terrain.permute(layout, result)


@lru_cache(maxsize=4096)
def _listed(moves: _Moves, *arguments: object) -> list[Move | None]:
    return list(moves(*arguments))


def _shared(moves: _Moves, terrain: Terrain, *arguments: object) -> Iterable[Move | None]:
    """The solver plans between many pairs of few layouts, and each search passes the same ones."""
    if len(terrain.atoms) > _MOST_ATOMS_TO_KEEP_MOVES:
        return moves(terrain, *arguments)
    return _listed(moves, terrain, *arguments)


class _Search:
    def __init__(self, space: Space, to_beat: PathCost) -> None:
        self.space = space
        self.to_beat = to_beat
        self.tried = 0
        self.best: dict[Layout, PathCost] = {}
        self.came_from: dict[Layout, tuple[Layout, Move]] = {}
        self.permuted_from: dict[object, PathCost] = {}
        self.heap: list[tuple[PathCost, int, int, bool, Layout, PathCost]] = []
        self.order = count()
        self.found: Layout | None = None

    def push(self, layout: Layout, so_far: PathCost, estimate: PathCost, permute: bool) -> None:
        heappush(self.heap, (estimate, -so_far[0], next(self.order), permute, layout, so_far))

    def relax(self, layout: Layout, so_far: PathCost, move: Move) -> None:
        space = self.space
        result = move.layout
        if space.request.bounded and move.peak > space.largest_end:
            return
        reached = (so_far[0] + move.cost, so_far[1] + move.collectives, max(so_far[2], move.peak))
        if reached >= self.best.get(result, self.to_beat):
            return
        rest = space.lower_bound(result)
        estimate = (reached[0] + rest, reached[1] + bool(rest), reached[2])
        if estimate >= self.to_beat:
            return
        self.best[result] = reached
        self.came_from[result] = (layout, move)
        if space.is_goal(result):
            self.found = result
            self.to_beat = reached
        else:
            self.push(result, reached, estimate, False)

    def postpone_permutes(self, layout: Layout, so_far: PathCost) -> None:
        """There are many, so they wait in the heap as one entry, and most are never listed."""
        space = self.space
        tile = prod(space.lengths(layout))
        lacking = 0 if space.goal.partial else max(space.goal_tile - tile, 0)
        rest = space.terrain.least_cost(lacking * space.terrain.devices)
        if layout.partial:
            rest = space.lower_bound(layout)
        cost = so_far[0] + space.terrain.least_cost(tile * space.terrain.devices) + rest
        estimate = (cost, so_far[1] + 1 + bool(rest), so_far[2])
        if estimate < self.to_beat:
            self.push(layout, so_far, estimate, True)

    def expand_permutes(self, layout: Layout, so_far: PathCost) -> None:
        space = self.space
        if not space.terrain.timed:  # Then all permutes of one tile shape cost the same.
            key = (*map(space.terrain.shape_key, (*layout.split, layout.partial)), layout.old_kind)
            if so_far >= self.permuted_from.get(key, self.to_beat):
                return
            self.permuted_from[key] = so_far
        if len(space.atoms) <= _MOST_ATOMS_TO_PERMUTE_FREELY:
            permutes = _shared(_permutes, space.terrain, layout)
        else:
            result = arranged(space, layout)
            permutes = [space.terrain.permute(layout, result)] if result else []
        for move in permutes:
            self.tried += 1
            if move is not None:
                self.relax(layout, so_far, move)

    def run(self, budget: int) -> list[Move] | None:
        space = self.space
        start = self.best[space.start] = (0, 0, space.largest_end)
        rest = space.lower_bound(space.start)
        self.push(space.start, start, (rest, int(rest > 0), space.largest_end), False)
        while self.heap and self.tried < budget:
            estimate, _, _, permute, layout, so_far = heappop(self.heap)
            if estimate >= self.to_beat:
                break
            if so_far != self.best[layout]:
                continue
            if permute:
                self.expand_permutes(layout, so_far)
                continue
            if not space.request.portable:
                self.postpone_permutes(layout, so_far)
            others = _shared(_moves, space.terrain, layout, bool(space.goal.partial))
            for move in filter(None, chain(moves_toward_goal(space, layout), others)):
                self.tried += 1
                if so_far[0] + move.cost <= self.to_beat[0]:
                    self.relax(layout, so_far, move)
        if (layout := self.found) is None:
            return None
        path: list[Move] = []
        while layout != space.start:
            layout, move = self.came_from[layout]
            path.append(move)
        return path[::-1]


def better_path(space: Space, to_beat: PathCost, budget: int) -> list[Move] | None:
    """The best path found that is strictly better than `to_beat`."""
    return _Search(space, to_beat).run(budget)
