"""Ending a plan with the general exchange, where that is cheaper than its collectives."""

from collections.abc import Sequence
from fractions import Fraction
from math import prod

from mesh_dialect.cost.links import is_timed
from mesh_dialect.resharding.box_exchange import exchange_between
from mesh_dialect.resharding.plan import Plan, Step
from mesh_dialect.resharding.space import Request
from mesh_dialect.resharding.steps import seconds_of
from mesh_dialect.sharding.mesh import Shape
from mesh_dialect.sharding.sharding import Sharding
from mesh_dialect.sharding.tiles import local_shape


def _known(shape: Shape) -> list[int]:
    return [size or 0 for size in shape]


def _after_reducing(request: Request, steps: Sequence[Step]) -> tuple[int, Sharding] | None:
    """How many steps it takes until only whole elements have yet to move, and their sharding."""
    mesh, source, target, shape = request[:4]
    passed = [(source, local_shape(mesh, source, shape), shape)]
    passed += ((step.sharding, step.tile, step.shape) for step in steps)
    for count, (sharding, tile, own) in enumerate(passed):
        is_reduced = (sharding.partial, sharding.kind) == (target.partial, target.kind)
        if is_reduced and own == shape and tile == local_shape(mesh, sharding, shape):
            return count, sharding
    return None


def with_exchange(request: Request, found: Plan) -> Plan:
    mesh, _, target, shape, element_bytes = request[:5]
    if request.portable or None in shape or not mesh.is_static:
        return found
    if (start := _after_reducing(request, found.steps)) is None:
        return found
    count, source = start
    old, new = (_known(local_shape(mesh, end, shape)) for end in (source, target))
    rest = found.steps[count:]
    is_by_time = is_timed(mesh, request.machine)
    least = (prod(new) - prod(map(min, old, new))) * element_bytes
    if sum(step.bytes_sent for step in rest) <= least and not is_by_time:
        return found
    if (exchange := exchange_between(mesh, source, target, _known(shape))) is None:
        return found
    sent = Fraction(exchange.elements * element_bytes)
    rounds = len(exchange.sent)
    last = Step("exchange", exchange.axes, shape, target, (*new,), sent, rounds, exchange=exchange)
    steps = *found.steps[:count], last
    ends = _known(local_shape(mesh, request.source, shape)), new
    widened = [size + sum(own) for size, own in zip(new, exchange.margins(old, new), strict=True)]
    peak = max(map(prod, (*ends, widened, *(_known(step.tile) for step in steps)))) * element_bytes
    seconds = sum(seconds_of(request, step) for step in steps) if is_by_time else None

    def rank(plan: Plan) -> tuple[bool, Fraction | float, int]:
        too_large = request.bounded and plan.peak_bytes > max(map(prod, ends)) * element_bytes
        return too_large, plan.seconds or plan.bytes_sent, plan.collectives

    return min(found, Plan(steps, peak, seconds), key=rank)
