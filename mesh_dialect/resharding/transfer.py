"""The cheapest way from a sharding on one mesh to a sharding on another."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.move import Move
from mesh_dialect.resharding.plan import Plan
from mesh_dialect.resharding.planner import check_plannable, plan_resharding
from mesh_dialect.resharding.route import Route
from mesh_dialect.sharding.mesh import Mesh
from mesh_dialect.sharding.sharding import Sharding, divides

_MOST_DIRECT_MESSAGES = 1 << 16
"""A direct route lists up to as many messages as the relayed one sends, which takes time."""


@dataclass(frozen=True)
class TransferPlan:
    """A resharding on the source mesh, a `mesh.transfer`, and a resharding on the target mesh."""

    before: Plan
    """Reduces a partial source. It has no steps for any other."""
    move: Move
    after: Plan
    """Makes the value partial again, if the target is."""
    element_bytes: int
    machine: Machine | None

    @property
    def departure(self) -> Sharding:
        return self.move.source

    @property
    def arrival(self) -> Sharding:
        return self.move.target

    @property
    def is_direct(self) -> bool:
        return self.move.is_direct

    @property
    def route(self) -> Route:
        return self.move.route

    @cached_property
    def bytes_by_device(self) -> dict[int, Fraction]:
        route = self.move.priced_route
        sent = {d: Fraction(n) for d, n in route.bytes_by_device(self.element_bytes).items()}
        for mesh, plan in ((route.source, self.before), (route.target, self.after)):
            for device in mesh.devices if plan.steps else ():
                sent[device] += plan.bytes_sent
        return sent

    @property
    def bytes_sent(self) -> Fraction:
        """By the busiest device."""
        return max(self.bytes_by_device.values())

    @cached_property
    def seconds(self) -> float | None:
        """None without a machine, unless a mesh gives bandwidths."""
        between = self.move.priced_route.seconds(self.element_bytes, self.machine)
        if between is None:
            return None
        return (self.before.seconds or 0.0) + between + (self.after.seconds or 0.0)


def _reduced(mesh: Mesh, sharding: Sharding, shape: tuple[int, ...]) -> Iterator[Sharding]:
    """What an all_reduce gives, and what a reduce_scatter along each dimension gives."""
    yield Sharding(sharding.split)
    for d in range(len(shape)) if sharding.partial else ():
        split = [sharding.split_of(k) for k in range(len(shape))]
        split[d] += sharding.partial
        if not any(axis.is_unsplit for axis in split[d]) or divides(mesh, split[d], shape[d]):
            yield Sharding(split).normalized(mesh)


def plan_transfer(
    source_mesh: Mesh,
    source: Sharding,
    target_mesh: Mesh,
    target: Sharding,
    shape: Iterable[int | None],
    element_bytes: int = 4,
    *,
    machine: Machine | str | None = None,
) -> TransferPlan:
    """How a tensor of global `shape` gets from one mesh to another, and what that costs.

    Each element crosses once, unless `machine` makes a copy for each replica faster than relaying.
    Raises a ValueError if a size is not known, or a sharding does not fit its mesh or the shape.
    """
    sizes = tuple(shape)
    if None in sizes or not source_mesh.is_static or not target_mesh.is_static:
        raise ValueError("a move between meshes needs the tensor's and the meshes' sizes, not `?`")
    known = tuple(operator.index(size) for size in sizes if size is not None)
    check_plannable(source_mesh, source, known)
    check_plannable(target_mesh, target, known)
    machine = Machine.load(machine) if isinstance(machine, str) else machine
    return _cheapest(source_mesh, source, target_mesh, target, known, element_bytes, machine)


@lru_cache(maxsize=1 << 12)
def _cheapest(
    source_mesh: Mesh,
    source: Sharding,
    target_mesh: Mesh,
    target: Sharding,
    shape: tuple[int, ...],
    element_bytes: int,
    machine: Machine | None,
) -> TransferPlan:
    def within(mesh: Mesh, old: Sharding, new: Sharding) -> Plan:
        return plan_resharding(mesh, old, new, shape, element_bytes, machine=machine)

    def plans() -> Iterator[TransferPlan]:
        for departure in _reduced(source_mesh, source, shape):
            before = within(source_mesh, source, departure)
            for arrival in _reduced(target_mesh, target, shape):
                after = within(target_mesh, arrival, target)
                move = Move(source_mesh, departure, target_mesh, arrival, shape, is_direct=False)
                yield TransferPlan(before, move, after, element_bytes, machine)
                if machine and move.priced_route.relay and move.messages <= _MOST_DIRECT_MESSAGES:
                    direct = move._replace(is_direct=True)
                    yield TransferPlan(before, direct, after, element_bytes, machine)

    def cost(plan: TransferPlan) -> tuple[float, Fraction, int]:
        total = sum(plan.bytes_by_device.values(), Fraction(0))
        return plan.seconds or 0.0, total, plan.move.messages

    candidates = list(plans())
    # Pricing lists the devices, which a lone candidate can spare.
    return min(candidates, key=cost) if len(candidates) > 1 else candidates[0]
