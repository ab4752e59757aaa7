"""The planner's entry: the cheapest way from one sharding to another."""

import operator
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise, takewhile
from math import prod

from mesh_dialect.cost.links import is_timed
from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.atoms import coarsest_atoms, cut_points, is_chain, prime_atoms
from mesh_dialect.resharding.direct import direct_path, path_through_whole
from mesh_dialect.resharding.layout_search import better_path
from mesh_dialect.resharding.plan import Plan, Step
from mesh_dialect.resharding.shortcut import with_exchange
from mesh_dialect.resharding.space import PathCost, Request, Space, path_cost
from mesh_dialect.resharding.steps import plan_of
from mesh_dialect.resharding.terrain import Move
from mesh_dialect.sharding.factors import combine, distribute
from mesh_dialect.sharding.mesh import Axes, Axis, Mesh, Shape
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.sharding.tiles import is_padded, local_shape

SEARCH_BUDGET = 40_000
"""Moves tried on meshes small enough to search to the end."""
ESTIMATE_BUDGET = 200
"""For a quick upper bound. It leaves axes whole, so it takes as long on any number of devices."""
_LARGE_MESH_BUDGET = 6_000
_MOST_ATOMS_TO_SEARCH = 6
_MACHINE_BUDGET = 1_000
_MOST_ATOMS_ON_A_MACHINE = 3
"""No path meets the lower bound on a machine's links, so every search there takes its budget."""
_UNREACHABLE = 1 << 200


def plan_resharding(
    mesh: Mesh,
    source: Sharding,
    target: Sharding,
    shape: Iterable[int | None],
    element_bytes: int = 4,
    *,
    portable: bool = False,
    bound_memory: bool = False,
    machine: Machine | str | None = None,
    exchange: bool = False,
) -> Plan:
    """The steps that take a tensor of global `shape` from `source` to `target`, with their cost.

    The plan has the fewest bytes (the least time, with a `machine` or the mesh's bandwidths), then
    the fewest collectives, then the smallest buffers. `portable` leaves out `collective_permute`.
    `bound_memory` keeps every buffer within the larger of the two tiles, wherever a plan can.
    `exchange` lets devices send boxes straight to those that lack them.
    Raises a ValueError if a sharding does not fit the mesh or the shape.
    """
    shape = tuple(None if size is None else operator.index(size) for size in shape)
    if any(size is not None and size < 0 for size in shape) or element_bytes < 1:
        raise ValueError("sizes cannot be negative, and an element has at least one byte")
    for sharding in (source, target):
        check_plannable(mesh, sharding, shape)
    source = source.normalized(mesh)
    target = target.normalized(mesh)
    machine = Machine.load(machine) if isinstance(machine, str) else machine
    options = portable, bound_memory, machine, exchange
    return plan(Request(mesh, source, target, shape, element_bytes, *options))


def check_plannable(mesh: Mesh, sharding: Sharding, shape: Shape | None = None) -> None:
    sharding.check(mesh, shape)
    if sharding.kind == Reduction.GENERIC:
        raise ValueError("`generic` names no operation, so a value cannot be partial in it")
    for d, (axes, size) in enumerate(zip(sharding.split, shape or (), strict=False)):
        known = tuple(axis for axis in axes if mesh.axis_size(axis))
        if known != axes and is_padded(mesh, known, size):
            raise ValueError(
                f"dimension {d} of size {size} is split over a `?` axis, so it must divide evenly, "
                f"but its other axes already cut it into {mesh.group_size(known)} parts"
            )


@lru_cache(maxsize=1 << 16)
def plan(request: Request, budget: int = SEARCH_BUDGET) -> Plan:
    """`plan_resharding` for shardings that are checked and normalized."""
    source = request.source
    target = request.target
    if source.kind == Reduction.SELECTION and target.partial and target.kind == Reduction.SUM:
        # The devices that lack an element hold the neutral element of a sum too.
        return plan(request._replace(source=Sharding(source.split, source.partial)), budget)
    if source == target:
        return _reshaping(request, request.target, request.shape, steps=False)
    if 0 in request.shape:
        return _reshaping(request, request.target, request.shape)
    has_unsplit = request.source.has_unsplit_factor or request.target.has_unsplit_factor
    if has_unsplit and (view := _view(request)) is not None:
        first = _reshaping(request, view.source, view.shape)
        return _chain(first, plan(view, budget), _reshaping(request, request.target, request.shape))
    if (middle := _intermediate_sharding(request)) is not None:
        halves = (request._replace(target=middle), request._replace(source=middle))
        found = _chain(*(plan(half, budget) for half in halves))
    else:
        found = plan_of(*_best_path(request, budget))
    # Around an unsplit factor that has no view, the collectives can only gather.
    may_exchange = request.exchange or has_unsplit
    return with_exchange(request, found) if may_exchange else found


def _chain(*plans: Plan) -> Plan:
    timed = [plan.seconds for plan in plans if plan.seconds is not None]
    return Plan(
        tuple(step for plan in plans for step in plan.steps),
        max(plan.peak_bytes for plan in plans),
        sum(timed) if timed else None,
    )


def _reshaping(request: Request, sharding: Sharding, shape: Shape, steps: bool = True) -> Plan:
    tile = local_shape(request.mesh, sharding, shape)
    peak = prod(1 if size is None else size for size in tile) * request.element_bytes
    seconds = 0.0 if is_timed(request.mesh, request.machine) else None
    return Plan((Step("reshape", (), shape, sharding, tile),) if steps else (), peak, seconds)


def _view(request: Request) -> Request | None:
    """The same request on a shape that has a new dimension after every unsplit factor."""
    mesh = request.mesh
    ends = (request.source, request.target)
    if None in request.shape or not mesh.is_static:
        return None
    shape: list[int | None] = []
    splits: tuple[list[Axes], ...] = ([], [])
    for d, size in enumerate(request.shape):
        points = {1, size or 1}
        for axes in (end.split_of(d) for end in ends):
            sizes = [mesh.axis_size(axis) or 1 for axis in axes]
            points |= {prod(sizes[: i + 1]) for i, axis in enumerate(axes) if axis.is_unsplit}
        if not is_chain(points):
            return None
        factors = tuple(end // start for start, end in pairwise(sorted(points))) or (size,)
        shape += factors
        for end, split in zip(ends, splits, strict=True):
            split += distribute(mesh, end.split_of(d), factors)
            if combine(mesh, split[-len(factors) :], factors) != end.split_of(d):
                return None
    source, target = (Sharding(s, e.partial, e.kind) for s, e in zip(splits, ends, strict=True))
    return request._replace(source=source, target=target, shape=tuple(shape))


def _intermediate_sharding(request: Request) -> Sharding | None:
    """A sharding to pass through when the two ends have no atoms in common."""
    mesh, source, target, shape = request[:4]

    def without(sharding: Sharding, unwanted: set[Axis]) -> Sharding:
        split = (takewhile(lambda axis: axis not in unwanted, axes) for axes in sharding.split)
        return Sharding(split, set(sharding.partial) - unwanted, sharding.kind)

    for end, other in ((source, target), (target, source)):
        if end.has_unsplit_factor:
            middle = without(end, {axis for axes in end.split for axis in axes if axis.is_unsplit})
            if middle == other:  # The mesh is dynamic, or there would be a view.
                raise ValueError("an unsplit factor needs a mesh and a tensor without `?`")
            return middle
    used = source.axes + target.axes
    for number in range(mesh.rank):
        if not is_chain(cut_points(mesh, number, used)):  # 6 as 2x3, and as 3x2.
            return without(source, {axis for axis in used if axis.number == number})
    for d, size in enumerate(shape):
        for end, other in ((source, target), (target, source)):
            if is_padded(mesh, end.split_of(d), size) and not mesh.group_size(other.split_of(d)):
                return without(end, set(end.split_of(d)))
    return None


def _best_path(request: Request, budget: int) -> tuple[Space, list[Move]]:
    """Direct plans first. Then a search on whole axes and on prime parts, each to beat the last."""
    mesh = request.mesh
    coarse = coarsest_atoms(mesh, request.source.axes + request.target.axes)
    choices = [coarse]
    if mesh.is_static and budget > ESTIMATE_BUDGET:
        choices += [prime_atoms(mesh, coarse, largest_first) for largest_first in (False, True)]
    choices = list(dict.fromkeys(choices))
    if len(choices[-1]) > _MOST_ATOMS_TO_SEARCH:
        budget = min(budget, _LARGE_MESH_BUDGET)
    most_atoms = _MOST_ATOMS_ON_A_MACHINE if request.machine else _MOST_ATOMS_TO_SEARCH
    budget = min(budget, _MACHINE_BUDGET) if request.machine else budget

    def rank(space: Space, path: list[Move]) -> PathCost:
        cost, collectives, peak = path_cost(path)
        too_large = request.bounded and peak > space.largest_end
        return cost + too_large * _UNREACHABLE, collectives, max(peak, space.largest_end)

    best: tuple[PathCost, Space, list[Move]] | None = None
    for atoms in choices:
        space = Space(request, atoms)
        paths = [direct_path(space, keep_small=False) or path_through_whole(space)]
        least = space.lower_bound(space.start)
        ideal = (least, int(least > 0), space.largest_end)
        if rank(space, paths[0]) > ideal and space.terrain.is_static and not request.portable:
            paths += filter(None, [direct_path(space, keep_small=True)])
        for path in paths:
            if best is None or rank(space, path) < best[0]:
                best = rank(space, path), space, path
        assert best is not None
        if best[0] <= ideal:
            break
        searchable = atoms is coarse or len(atoms) <= most_atoms
        if searchable and (path := better_path(space, best[0], budget)) is not None:
            best = rank(space, path), space, path
    assert best is not None
    return best[1], best[2]
