"""The estimated time of one run of a listing on a machine.

Each listing is scheduled once, as a latency-hiding compiler would. The device runs one kernel at a
time, each group of mesh axes carries one collective at a time, and whichever is idle takes the
first op in the text whose operands are ready. Nothing moves into or out of a loop or a call.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, NamedTuple

from mesh_dialect.cost.kernels import kernels_of
from mesh_dialect.cost.listing import Item, Listing, Role, called_listings
from mesh_dialect.machine.machine import Machine

_DEVICE = "device"


class Span(NamedTuple):
    """An op at work: a kernel, a collective, or a loop, branch or call with a `body`."""

    op: Any
    start: float
    seconds: float
    body: StepTime | None = None
    """One run of it, which `seconds` may hold many times."""


@dataclass(frozen=True)
class StepTime:
    """For a driver, the parts are those of the stage that is idle the least."""

    seconds: float = 0.0
    compute_seconds: float = 0.0
    traffic: Mapping[Hashable, float] = field(default_factory=dict)
    """Seconds in collectives, for each group of mesh axes."""
    spans: Sequence[Span] = field(default=(), repr=False)
    idle_seconds: float = 0.0
    """In which a stage waits for another one, or for a transfer to arrive."""
    bars: Sequence[Any] = field(default=(), repr=False)
    """When a stage works."""
    stages: Mapping[Any, StepTime] = field(default_factory=dict, repr=False)

    @property
    def exposed_seconds(self) -> float:
        """In which the device computes nothing, because of a collective."""
        return max(self.seconds - self.idle_seconds - self.compute_seconds, 0.0)

    @property
    def hidden_seconds(self) -> float:
        """Of collectives that run beside kernels, or beside each other."""
        return max(round(sum(self.traffic.values()) - self.exposed_seconds, 15), 0.0)


def in_turn(op: Any, parts: Sequence[tuple[StepTime, int]]) -> StepTime:
    """Each part so many times, one after the other."""
    seconds = compute = 0.0
    traffic: Counter[Hashable] = Counter()
    spans = []
    for part, runs in parts:
        spans.append(Span(op, seconds, part.seconds * runs, part))
        seconds += part.seconds * runs
        compute += part.compute_seconds * runs
        traffic.update({lane: time * runs for lane, time in part.traffic.items()})
    return StepTime(seconds, compute, traffic, spans)


class _Job(NamedTuple):
    """An item that takes time."""

    item: Item
    lane: Hashable
    """The device, or a group of mesh axes."""
    seconds: float
    body: StepTime | None = None


@dataclass(slots=True)
class _Lane:
    free_at: float = 0.0
    waiting: list[tuple[float, int]] = field(default_factory=list)
    """Jobs by the time at which their operands are ready."""
    ready: list[int] = field(default_factory=list)

    def next_start(self) -> float:
        return self.free_at if self.ready else max(self.free_at, self.waiting[0][0])

    def take(self, now: float) -> int:
        while self.waiting and self.waiting[0][0] <= now:
            heappush(self.ready, heappop(self.waiting)[1])
        return heappop(self.ready)


def _needs(listing: Listing, jobs: Sequence[_Job]) -> list[set[int]]:
    """For each job, the earlier ones whose results it reads, also through items without one."""
    numbers = {job.item: number for number, job in enumerate(jobs)}
    behind: dict[Item | None, set[int]] = {}
    needs = []
    for item in listing.items:
        own: set[int] = set()
        for buffer in (*item.operands, *item.captured):
            if buffer.producer in behind:
                own |= behind[buffer.producer]
        if item in numbers:
            needs.append(own)
            own = {numbers[item]}
        behind[item] = own
    return needs


def _schedule(jobs: Sequence[_Job], needs: Sequence[set[int]], overlap: float) -> StepTime:
    readers: list[list[int]] = [[] for _ in jobs]
    lanes: dict[Hashable, _Lane] = defaultdict(_Lane)
    device = lanes[_DEVICE]
    for number, own in enumerate(needs):
        for earlier in own:
            readers[earlier].append(number)
        if not own:
            lanes[jobs[number].lane].waiting.append((0.0, number))
    missing = [len(own) for own in needs]
    ready_at = [0.0] * len(jobs)
    compute = 0.0
    traffic: Counter[Hashable] = Counter()
    spans = []
    for _ in jobs:
        busy = [lane for lane in lanes.values() if lane.ready or lane.waiting]
        lane = min(busy, key=_Lane.next_start)
        start = lane.next_start()
        number = lane.take(start)
        item, where, seconds, body = jobs[number]
        lane.free_at = end = start + seconds
        if body is not None:
            compute += body.compute_seconds
            traffic.update(body.traffic)
            for axes, time in body.traffic.items():
                lanes[axes].free_at = max(lanes[axes].free_at, start) + time
        elif lane is device:
            compute += seconds
        else:
            traffic.update({where: seconds})
            device.free_at = max(device.free_at, start) + (1 - overlap) * seconds
        spans.append(Span(item.origin, start, seconds, body))
        for reader in readers[number]:
            ready_at[reader] = max(ready_at[reader], end)
            missing[reader] -= 1
            if not missing[reader]:
                heappush(lanes[jobs[reader].lane].waiting, (ready_at[reader], reader))
    return StepTime(max(lane.free_at for lane in lanes.values()), compute, traffic, spans)


class Scheduler:
    """Schedules each listing once, however often it is called."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._functions: dict[Listing, StepTime] = {}

    def step(self, entry: Listing) -> StepTime:
        for listing in called_listings(entry, self._functions):
            self._functions[listing] = self._time(listing)
        return self._functions[entry]

    def _time(self, listing: Listing) -> StepTime:
        machine = self._machine
        kernels = kernels_of(listing)
        jobs = []
        for item in listing.items:
            send = item.work.send
            if send is not None:
                jobs.append(_Job(item, send.lane, send.seconds(machine) or 0.0))
            elif (body := self._body(item)) is not None:
                jobs.append(_Job(item, _DEVICE, body.seconds, body))
            elif item in kernels:
                jobs.append(_Job(item, _DEVICE, kernels[item].seconds(machine)))
        jobs = [job for job in jobs if job.seconds]
        return _schedule(jobs, _needs(listing, jobs), machine.overlap)

    def _body(self, item: Item) -> StepTime | None:
        if item.flow is not None and item.bodies:
            bodies = [self._time(body) for body in item.bodies]
            if item.flow.is_branch:
                return max(bodies, key=lambda body: body.seconds)
            return in_turn(item.origin, list(zip(bodies, item.flow.runs, strict=True)))
        if item.callee is not None and item.work.role is not Role.INLINE:
            return self._functions[item.callee]
        return None
