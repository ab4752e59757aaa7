"""The estimated time of one run of a per-device function on a machine.

Each block is scheduled once, as a latency-hiding compiler would. The device runs one kernel at a
time, each group of mesh axes carries one collective at a time, and whichever is idle takes the
first op in the text whose operands are ready. Nothing moves into or out of a loop or a call.
The tasks of a driver are timed in that way, and `pipeline_timing` puts them together.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region

from mesh_dialect.analysis.calls import callee_of, callees_first
from mesh_dialect.analysis.fusion import Fusion, Role, forwarded
from mesh_dialect.analysis.kernels import Kernel, Kernels
from mesh_dialect.analysis.pipeline import Pipeline, Stage, TransferSeconds, pipeline_of
from mesh_dialect.analysis.pipeline_timing import Bar, Timeline
from mesh_dialect.analysis.transfers import transfer_of
from mesh_dialect.analysis.trips import region_runs
from mesh_dialect.descriptions.control import is_branch, is_control_flow
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import AllSliceOp
from mesh_dialect.ir.types import element_of
from mesh_dialect.machine.machine import Machine

_DEVICE, _NOWHERE, _TRANSFERS = "device", "nowhere", "transfers"


class Span(NamedTuple):
    """An op at work: a kernel, a collective, or a loop, branch or call with a `body`."""

    op: Operation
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
    bars: Sequence[Bar] = field(default=(), repr=False)
    """When a stage works."""
    stages: Mapping[Stage, StepTime] = field(default_factory=dict, repr=False)

    @property
    def exposed_seconds(self) -> float:
        """In which the device computes nothing, because of a collective."""
        return max(self.seconds - self.idle_seconds - self.compute_seconds, 0.0)

    @property
    def hidden_seconds(self) -> float:
        """Of collectives that run beside kernels, or beside each other."""
        return max(round(sum(self.traffic.values()) - self.exposed_seconds, 15), 0.0)


def _in_turn(op: Operation, parts: Sequence[tuple[StepTime, int]]) -> StepTime:
    """Each part so many times, one after the other."""
    seconds = compute = 0.0
    traffic: Counter[Hashable] = Counter()
    spans = []
    for part, runs in parts:
        spans.append(Span(op, seconds, part.seconds * runs, part))
        seconds, compute = seconds + part.seconds * runs, compute + part.compute_seconds * runs
        traffic.update({lane: time * runs for lane, time in part.traffic.items()})
    return StepTime(seconds, compute, traffic, spans)


class _Task(NamedTuple):
    op: Operation
    lane: Hashable
    """The device, a group of mesh axes, or nowhere for an op that takes no time."""
    seconds: float = 0.0
    body: StepTime | None = None


@dataclass
class _Lane:
    free_at: float = 0.0
    waiting: list[tuple[float, int]] = field(default_factory=list)
    """Tasks by the time at which their operands are ready."""
    ready: list[int] = field(default_factory=list)

    def next_start(self) -> float:
        return self.free_at if self.ready else max(self.free_at, self.waiting[0][0])

    def take(self, now: float) -> int:
        while self.waiting and self.waiting[0][0] <= now:
            heappush(self.ready, heappop(self.waiting)[1])
        return heappop(self.ready)


def _readers(tasks: Sequence[_Task]) -> list[list[int]]:
    """For each task, the later ones that need its results."""
    numbers: dict[Operation | Block, int] = {}
    readers: list[list[int]] = [[] for _ in tasks]
    for number, (op, *_) in enumerate(tasks):
        owners = {value.owner for inner in op.walk() for value in inner.operands}
        for owner in owners:
            if owner in numbers:
                readers[numbers[owner]].append(number)
        numbers[op] = number
    return readers


def _schedule(tasks: Sequence[_Task], overlap: float) -> StepTime:
    readers, ready_at = _readers(tasks), [0.0] * len(tasks)
    missing = Counter(reader for each in readers for reader in each)
    lanes: dict[Hashable, _Lane] = defaultdict(_Lane)
    nowhere, device = lanes[_NOWHERE], lanes[_DEVICE]
    for number, task in enumerate(tasks):
        if not missing[number]:
            lanes[task.lane].waiting.append((0.0, number))
    compute, traffic, spans = 0.0, Counter[Hashable](), []
    while busy := [lane for lane in lanes.values() if lane.ready or lane.waiting]:
        if nowhere.waiting:
            start, number = heappop(nowhere.waiting)
        else:
            lane = min(busy, key=_Lane.next_start)
            number = lane.take(start := lane.next_start())
            lane.free_at = start + tasks[number].seconds
        op, where, seconds, body = tasks[number]
        if body is not None:
            compute += body.compute_seconds
            traffic.update(body.traffic)
            for axes, time in body.traffic.items():
                lanes[axes].free_at = max(lanes[axes].free_at, start) + time
        elif where == _DEVICE:
            compute += seconds
        elif seconds:
            traffic.update({where: seconds})
            device.free_at = max(device.free_at, start) + (1 - overlap) * seconds
        if seconds:
            spans.append(Span(op, start, seconds, body))
        for reader in readers[number]:
            ready_at[reader] = max(ready_at[reader], start + seconds)
            missing[reader] -= 1
            if not missing[reader]:
                heappush(lanes[tasks[reader].lane].waiting, (ready_at[reader], reader))
    return StepTime(max(lane.free_at for lane in lanes.values()), compute, traffic, spans)


class Timer:
    """Schedules each function once, however often it is called."""

    def __init__(
        self,
        machine: Machine,
        fusion: Fusion | None = None,
        pipelines: Callable[[FuncOp], Pipeline | None] = pipeline_of,
    ) -> None:
        """Several estimates of one program can share `fusion`, and a cache of `pipelines`."""
        self._machine, self._fusion, self._pipeline_of = machine, fusion or Fusion(), pipelines
        self._kernels = Kernels(self._fusion)
        self._functions: dict[FuncOp, StepTime] = {}

    def step(self, entry: FuncOp) -> StepTime:
        for function in callees_first(entry, self._functions):
            pipeline = self._pipeline_of(function)
            self._functions[function] = (
                self._driver(pipeline) if pipeline else self._region(function, function.body)
            )
        return self._functions[entry]

    def _driver(self, pipeline: Pipeline) -> StepTime:
        machine, tasks = self._machine, self._functions
        transfers = {c: c.seconds(machine) or TransferSeconds(0, 0) for c in pipeline.crossings}
        timeline = Timeline(pipeline, lambda task: tasks[task].seconds, transfers, machine.overlap)
        sending = dict.fromkeys(pipeline.stages, 0.0)
        for crossing, seconds in transfers.items():
            for end, part in zip((crossing.op.source, crossing.op.target), seconds, strict=True):
                for stage in pipeline.stages_of[end.mesh]:
                    sending[stage] += part * crossing.runs
        stages = {}
        for stage, bars in timeline.bars.items():
            work = _in_turn(pipeline.driver, [(tasks[task], n) for task, n in stage.tasks.items()])
            idle = max(timeline.seconds - sum(bar.busy_seconds for bar in bars), 0.0)
            traffic = {**work.traffic, _TRANSFERS: sending[stage]}
            stages[stage] = StepTime(
                timeline.seconds, work.compute_seconds, traffic, (), idle, bars
            )
        return replace(min(stages.values(), key=lambda own: own.idle_seconds), stages=stages)

    def _region(self, op: Operation, region: Region) -> StepTime:
        return _in_turn(op, [(self._block(block), 1) for block in region.blocks])

    def _block(self, block: Block) -> StepTime:
        kernels = self._kernels.of(block)
        return _schedule([self._task(op, kernels) for op in block.ops], self._machine.overlap)

    def _body(self, op: Operation) -> StepTime | None:
        if is_control_flow(op):
            regions = [self._region(op, region) for region in op.regions]
            if is_branch(op):
                return max(regions, key=lambda region: region.seconds)
            return _in_turn(op, list(zip(regions, region_runs(op), strict=True)))
        if self._fusion.role(op) is not Role.INLINE and (callee := callee_of(op)):
            return self._functions.get(callee, StepTime())
        return None

    def _task(self, op: Operation, kernels: dict[Operation, Kernel]) -> _Task:
        if isinstance(op, CollectiveOp) and not isinstance(op, AllSliceOp):
            seconds = transfer_of(op, self._machine).seconds or 0.0
            return _Task(op, (op.mesh_name, frozenset(op.axes)), seconds)
        if (body := self._body(op)) is not None:
            return _Task(op, _DEVICE, body.seconds, body)
        if forwarded(op) or (kernel := kernels.get(op)) is None:
            return _Task(op, _NOWHERE)
        element = str(element_of(op.operands[0])) if kernel.matrix_flops else ""
        flops = kernel.matrix_flops, kernel.vector_flops
        return _Task(op, _DEVICE, self._machine.kernel_seconds(*flops, element, kernel.bytes_moved))


def estimate_step(function: FuncOp, machine: Machine) -> StepTime:
    """A loop whose trip count is not known counts once, and of branches the slowest counts."""
    return Timer(machine).step(function)
