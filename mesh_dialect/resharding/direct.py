"""Moves that lead straight toward the goal, and the plans made of them alone."""

from collections.abc import Container, Iterator
from itertools import takewhile
from math import gcd

from mesh_dialect.resharding.space import Space
from mesh_dialect.resharding.terrain import Atoms, Changes, Layout, Move


def _matched(atoms: Atoms, goal: Atoms) -> int:
    pairs = zip(atoms, goal, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _wanted_next(space: Space, layout: Layout, available: Container[int]) -> Changes:
    """For each dimension that is on its way to the goal, the next atoms that are `available`."""
    wanted = (
        (d, tuple(takewhile(available.__contains__, goal[len(atoms) :])))
        for d, (atoms, goal) in enumerate(zip(layout.split, space.goal.split, strict=True))
        if len(atoms) < len(goal) and goal[: len(atoms)] == atoms
    )
    return tuple((d, atoms) for d, atoms in wanted if atoms)


def _group(changes: Changes) -> Atoms:
    return tuple(atom for _, atoms in changes for atom in atoms)


def _exchange(space: Space, layout: Layout) -> Move | None:
    """One all_to_all that brings as many atoms to their places as can leave theirs."""
    leaving = set().union(*layout.split)
    while cuts := _wanted_next(space, layout, leaving):
        taken = set(_group(cuts))
        suffixes = (tuple(takewhile(taken.__contains__, atoms[::-1])) for atoms in layout.split)
        joins = tuple((d, atoms[::-1]) for d, atoms in enumerate(suffixes) if atoms)
        leaving = set(_group(joins))
        if leaving == taken:
            simple = len(cuts) == 1 and _group(cuts) == _group(joins)
            if simple or space.terrain.is_static:
                return space.move("all_to_all", layout, _group(cuts), cuts, joins)
            return None
    return None


def moves_toward_goal(space: Space, layout: Layout) -> Iterator[Move | None]:
    for cut in _wanted_next(space, layout, space.idle(layout)):
        yield space.move("all_slice", layout, cut[1], (cut,))
    if layout.partial and (cuts := _wanted_next(space, layout, layout.partial)):
        if not space.terrain.is_static:  # Several at once need static reshapes.
            cuts = cuts[:1]
        yield space.move("reduce_scatter", layout, _group(cuts), cuts)
    yield _exchange(space, layout)


def _fill(space: Space, parts: int, candidates: list[int]) -> Atoms | None:
    """Takes atoms that multiply to `parts` out of `candidates`."""
    chosen: list[int] = []
    for atom in list(candidates):
        if parts % space.terrain.sizes[atom] == 0:
            parts //= space.terrain.sizes[atom]
            chosen.append(atom)
            candidates.remove(atom)
    return tuple(chosen) if parts == 1 else None


def arranged(space: Space, layout: Layout) -> Layout | None:
    """The layout of the same tile shape that agrees most with the goal, if that is another."""
    if space.request.portable or not space.terrain.is_static:
        return None
    prefixes: list[Atoms] = []
    for atoms, goal in zip(layout.split, space.goal.split, strict=True):
        prefix = tuple(takewhile(lambda atom: atom not in layout.partial, goal))
        while space.parts(atoms) % space.parts(prefix):
            prefix = prefix[:-1]
        prefixes.append(prefix)
    placed = set(layout.partial).union(*prefixes)
    order = (*sum(space.goal.split, ()), *space.goal.partial, *sum(layout.split, ()))
    spare = [a for a in dict.fromkeys((*order, *space.idle(layout))) if a not in placed]
    split: list[Atoms] = []
    for atoms, prefix in zip(layout.split, prefixes, strict=True):
        if (rest := _fill(space, space.parts(atoms) // space.parts(prefix), spare)) is None:
            return None
        split.append(prefix + rest)
    gained = sum(map(len, prefixes)) - sum(map(_matched, layout.split, space.goal.split))
    return layout._replace(split=tuple(split)) if gained > 0 else None


def _shape_moves(space: Space, layout: Layout) -> Iterator[Move | None]:
    """Moves that bring the tile's shape closer to the goal's, whichever atoms they use.

    On prime atoms there is one until only gathers remain, so no buffer outgrows both ends (Rink
    et al., "Memory-efficient array redistribution through portable collective communication").
    """
    now, goal = ([space.parts(atoms) for atoms in x.split] for x in (layout, space.goal))
    lacks = [want // gcd(have, want) for have, want in zip(now, goal, strict=True)]
    spares = [have // gcd(have, want) for have, want in zip(now, goal, strict=True)]
    for d, lack in enumerate(lacks):
        for atom in space.to_reduce(layout):
            if lack % space.terrain.sizes[atom] == 0:
                yield space.move("reduce_scatter", layout, (atom,), ((d, (atom,)),))
        for giver, atoms in enumerate(layout.split):
            movable = gcd(lack, spares[giver])
            extra = atoms[_matched(atoms, space.goal.split[giver]) :]
            suffixes = (extra[i:] for i in range(len(extra)))
            if suffix := next((s for s in suffixes if movable % space.parts(s) == 0), None):
                yield space.move("all_to_all", layout, suffix, ((d, suffix),), ((giver, suffix),))
            elif buried := [atom for atom in extra if movable % space.terrain.sizes[atom] == 0]:
                split = list(layout.split)
                split[giver] = tuple(sorted(atoms, key=lambda atom: atom in buried))
                yield space.terrain.permute(layout, layout._replace(split=tuple(split)))
        for atom in space.idle(layout):
            if lack % space.terrain.sizes[atom] == 0:
                yield space.move("all_slice", layout, (atom,), ((d, (atom,)),))


def _give_up_atoms(space: Space, layout: Layout) -> Iterator[Move | None]:
    """Takes misplaced atoms off a dimension: first those that are in no other's way."""
    wrong = [
        (d, atoms[_matched(atoms, goal) :], len(goal) > _matched(atoms, goal))
        for d, (atoms, goal) in enumerate(zip(layout.split, space.goal.split, strict=True))
    ]
    wanted = set().union(*space.goal.split)
    wrong.sort(key=lambda entry: (not entry[2], bool(wanted.intersection(entry[1]))))
    for d, atoms, _ in wrong:
        if atoms:
            stays = atoms[-1] in space.goal.partial
            same = takewhile(
                lambda atom, stays=stays: (atom in space.goal.partial) == stays, atoms[::-1]
            )
            suffix = tuple(same)[::-1]
            name = "to_partial" if stays else "all_gather"
            yield space.move(name, layout, suffix, (), ((d, suffix),))
            # Where tiles do not nest and no shift can mend that, a whole dimension always works.
            yield space.move("all_gather", layout, layout.split[d], (), ((d, layout.split[d]),))


def _candidates(space: Space, layout: Layout, keep_small: bool) -> Iterator[Move | None]:
    yield from moves_toward_goal(space, layout)
    if keep_small:
        yield from _shape_moves(space, layout)
    if group := space.to_reduce(layout):
        yield space.move("all_reduce", layout, group)
    if keep_small and (result := arranged(space, layout)):
        yield space.terrain.permute(layout, result)
    yield from _give_up_atoms(space, layout)
    # A cut that tiles do not nest into: start that dimension over.
    for d, (atoms, goal) in enumerate(zip(layout.split, space.goal.split, strict=True)):
        if atoms and atoms != goal:
            yield space.move("all_gather", layout, atoms, (), ((d, atoms),))


def direct_path(space: Space, keep_small: bool) -> list[Move] | None:
    """A correct plan without search. `keep_small` permutes rather than gathers early."""
    path: list[Move] = []
    layout = space.start
    seen = {space.start}
    while not space.is_goal(layout):
        moves = filter(None, _candidates(space, layout, keep_small))
        if (move := next((m for m in moves if m.layout not in seen), None)) is None:
            return None
        path.append(move)
        seen.add(layout := move.layout)
    return path


def path_through_whole(space: Space) -> list[Move]:
    """Reduces, gathers every dimension that differs, and slices. It never fails."""
    path: list[Move] = []

    def take(name: str, group: Atoms, cuts: Changes = (), joins: Changes = ()) -> None:
        move = space.move(name, path[-1].layout if path else space.start, group, cuts, joins)
        assert move is not None
        path.append(move)

    if group := space.to_reduce(space.start):
        take("all_reduce", group)
    ends = zip(space.start.split, space.goal.split, strict=True)
    differing = [(d, first, last) for d, (first, last) in enumerate(ends) if first != last]
    for d, first, _ in differing:
        if first:
            take("all_gather", first, joins=((d, first),))
    for d, _, last in differing:
        if last:
            take("all_slice", last, cuts=((d, last),))
    return path
