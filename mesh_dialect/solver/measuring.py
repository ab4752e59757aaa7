"""From an outline to its listing, and so to the figures that the report will give for it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.listings import Buffers, kept_arguments
from mesh_dialect.analysis.pipeline import TransferSeconds, transfer_seconds
from mesh_dialect.analysis.work import extent_of
from mesh_dialect.cost.arranging import Arrangement, Arranger
from mesh_dialect.cost.buffers import Memory, Usage
from mesh_dialect.cost.fusion import fuse, work_of_call
from mesh_dialect.cost.listing import INDEX, Buffer, Extent, Flow, Item, Listing, Role, Work
from mesh_dialect.cost.scheduler import StepTime, in_turn
from mesh_dialect.cost.sequences import rearranged
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.blocks import Blocks
from mesh_dialect.ir.interface import blocks_in
from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.move import Move
from mesh_dialect.rules.halo import Halo
from mesh_dialect.solver.outline import (
    AliasLine,
    BarrierLine,
    Copy,
    Line,
    Operand,
    OpLine,
    Outline,
    PlainLine,
    ReshardLine,
    StackLine,
)
from mesh_dialect.solver.placing import Outlines
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.staging import Staging, Step, TransferEnd
from mesh_dialect.solver.unrolling import Slot, unrolled

_Blocks = dict[int, dict[int, Blocks]]
"""As `Interface.blocks`."""


class Level(NamedTuple):
    """The bytes that are held while one item runs."""

    held: int
    item: Item
    time: int


def _extent(operand: Operand) -> Extent:
    if type(operand) is Copy:
        return operand.value.tensor.extent(operand.sharding)
    return extent_of(operand)  # pyright: ignore[reportArgumentType]


def _blocks_of(outlines: Outlines) -> _Blocks:
    function = outlines.problem.graph.root.function
    interface = outlines.interface
    with errors_at(function):
        return blocks_in(function, (*interface.arguments, *interface.results))


def _slicings(line: OpLine, reshards: dict[Operand, ReshardLine]) -> dict[int, ReshardLine]:
    """By port, the reshards that make its inputs without a collective."""
    found = {port: reshards[own] for port, own in enumerate(line.inputs) if own in reshards}
    return {port: reshard for port, reshard in found.items() if not reshard.sends}


def _earlier(line: OpLine, exchanges: dict[Operand, OpLine]) -> OpLine | None:
    """The first op that exchanged a halo of the same copy. It adds `line` to `exchanges`."""
    halos = (each for each in line.instance.rule.exchanges if isinstance(each, Halo))
    firsts = [exchanges.setdefault(line.inputs[halo.operand], line) for halo in halos]
    return next((first for first in firsts if first is not line), None)


def _count_reads(outline: Outline) -> Counter[Operand]:
    """Those of an alias count for what it stands for."""
    reads: Counter[Operand] = Counter()
    for line in reversed(list(outline.walk())):
        if type(line) is AliasLine:
            for operand, alias in zip(line.inputs, line.results, strict=True):
                reads[operand] += reads[alias]
        else:
            reads.update(line.inputs)
    return reads


def _levels(
    memory: Memory, listing: Listing, usage: Usage, base: int, shift: int = 0
) -> Iterator[Level]:
    for item in listing.walk():
        line = item.origin
        held = base + usage.live[item]
        is_call = item.callee is not None and not item.is_free
        yield Level(0 if is_call or item.bodies else held, item, line.time + shift)
        if is_call:
            assert item.callee is not None
            own = memory.of_callee(item.callee)
            delay = line.time + shift - line.callee.start
            yield from _levels(memory, item.callee, own, held - own.peak, delay)


class Measurement:
    """Of outlines as they are now."""

    def __init__(self, outlines: Outlines) -> None:
        self._outlines = outlines
        self._function = outlines.problem.graph.root.function
        self._given_up = frozenset(donated(self._function))
        self._memory = Memory()
        self._writer = _ListingWriter(outlines.problem)
        self.stage = _Stage(outlines, self._memory) if outlines.problem.graph.is_stage else None

    @cached_property
    def listing(self) -> Listing:
        """That of a stage takes one microbatch at a time, and so does not have its figures."""
        listing = self._writer.block(self._outlines.root, _blocks_of(self._outlines))
        listing.kept = kept_arguments(self._function, listing)
        return listing

    @property
    def buffers(self) -> Buffers:
        """Those of `listing`, by the outlines' operands."""
        _ = self.listing
        return self._writer.buffers

    @cached_property
    def usage(self) -> Usage:
        if self.stage:
            return Usage(self.stage.peak_bytes(self.stage.listings))
        return self._memory.usage(self.listing, self._given_up)

    def arranged(self, machine: Machine, limit: float) -> Arrangement:
        headroom = max(limit - self.usage.peak, 0)
        bundles = self._outlines.problem.fragments.of_bundle
        if self.stage:
            return self.stage.arranged(Arranger(machine, bundles, None, self._memory), headroom)
        arranger = Arranger(machine, bundles, self._given_up, self._memory)
        return arranger.arranged(self.listing, headroom)

    @cached_property
    def levels(self) -> list[Level]:
        """In program order, with each call followed. Loops and calls themselves hold nothing."""
        usage = self._memory.usage(self.listing, self._given_up)
        levels = list(_levels(self._memory, self.listing, usage, 0))
        return self.stage.at_their_fullest(levels) if self.stage else levels


@lru_cache(maxsize=1024)
def _seconds_of(move: Move, element_bytes: int, machine: Machine) -> TransferSeconds:
    return transfer_seconds(move.priced_route, element_bytes, machine) or TransferSeconds(0, 0)


def _slot_bytes(slot: Slot) -> int:
    return _extent(slot[0]).size


class _Stage:
    """As in the report, each task has a listing, and the driver holds what lies between them."""

    def __init__(self, outlines: Outlines, memory: Memory) -> None:
        self._staging = staging = Staging(outlines)
        self._memory = memory
        root = outlines.root
        end = root.lines[-1]
        writer = _ListingWriter(outlines.problem)
        self.listings: dict[Step, Listing] = {}
        for task in staging.tasks:
            lines = [*task.lines, replace(end, inputs=task.results, time=task.lines[-1].time)]
            self.listings[task] = writer.block(Outline(task.inputs, lines[0].time, lines))
        given_up = {root.arguments[n] for n in donated(outlines.problem.graph.root.function)}
        run = unrolled(staging, given_up)
        self._argument_bytes = sum(map(_slot_bytes, run.arguments))
        self._around: dict[tuple[Step, frozenset[int]], int] = {}
        """The most that is held beside a step, by the operands that it may overwrite."""
        for step, around, free in run.moments(_slot_bytes):
            self._around[step, free] = max(self._around.get((step, free), around), around)

    def peak_bytes(self, listings: Mapping[Step, Listing]) -> int:
        peak = self._argument_bytes
        for (step, free), around in self._around.items():
            own = self._memory.usage(listings[step], free).peak if step in listings else 0
            peak = max(peak, around + own)
        return peak

    def arranged(self, arranger: Arranger, headroom: float) -> Arrangement:
        tasks = {task: arranger.arranged(own, headroom) for task, own in self.listings.items()}
        parts = [(own.step, task.runs) for task, own in tasks.items()]
        for end in self._staging.ends:
            parts.append((StepTime(self._seconds_at(end, arranger.machine)), end.runs))
        step = in_turn(None, parts)
        return _StageArrangement(arranger, {}, Listing(), step, {}, headroom, self, tasks)

    def _seconds_at(self, end: TransferEnd, machine: Machine) -> float:
        """For how long a transfer keeps the stage from its tasks."""
        (copy,) = end.results or end.inputs
        assert type(copy) is Copy
        plan = self._staging.plan_of(end.line, copy)
        seconds = _seconds_of(plan.move, plan.element_bytes, machine)
        return seconds.relay if end.results else (1 - machine.overlap) * seconds.crossing

    def at_their_fullest(self, levels: Sequence[Level]) -> list[Level]:
        """`levels`, each with the most that the stage holds there for any microbatch."""
        listed = {level.item.origin for level in levels}
        # What the driver adds is in no outline, and counts for the lines of the same time.
        most: Counter[tuple[Line | None, int]] = Counter()
        for (step, free), around in self._around.items():
            if isinstance(step, TransferEnd):
                most[None, step.line.time] = max(most[None, step.line.time], around)
                continue
            listing = self.listings[step]
            usage = self._memory.usage(listing, free)
            for held, item, time in _levels(self._memory, listing, usage, around):
                key = item.origin if item.origin in listed else None, time
                most[key] = max(most[key], held)
        return [
            Level(max(most[item.origin, time], most[None, time]), item, time)
            for _, item, time in levels
        ]


@dataclass
class _StageArrangement(Arrangement):
    """`mesh-schedule` arranges each task on its own."""

    stage: _Stage
    tasks: dict[Step, Arrangement]

    @cached_property
    def peak_bytes(self) -> int:
        fragments = self.arranger.fragments
        tasks = self.tasks.items()
        final = {task: rearranged(own.bundled, own.order, fragments) for task, own in tasks}
        return self.stage.peak_bytes(final)


class _ListingWriter:
    def __init__(self, problem: Problem) -> None:
        self.buffers: Buffers = {}
        self._fragments = problem.fragments
        self._graph = problem.graph
        self._callees: dict[Outline, Listing] = {}
        self._reads: dict[Outline, Counter[Operand]] = {}

    def block(self, outline: Outline, blocks: _Blocks | None = None) -> Listing:
        listing = Listing()
        buffers = self.buffers
        for argument in outline.arguments:
            buffers[argument] = listing.add_argument(_extent(argument))
        if blocks:
            self._take_blocks(listing, outline, blocks)
        reshards: dict[Operand, ReshardLine] = {}
        exchanges: dict[Operand, OpLine] = {}
        for line in outline.lines:
            operands = [buffers.get(operand, INDEX) for operand in line.inputs]
            if type(line) is OpLine and not line.choice.sends:
                results = listing.paste(self._fragments.of_op(line), operands, line)
            elif type(line) is OpLine:
                slicings = _slicings(line, reshards)
                for port, slicing in slicings.items():
                    operands[port] = buffers[slicing.inputs[0]]
                fragment = self._fragments.of_exchange(line, slicings, _earlier(line, exchanges))
                results = listing.paste(fragment, operands, line)
            elif type(line) is ReshardLine:
                results = self._reshard(listing, outline, line, reshards.get(line.inputs[0]))
                reshards[line.results[0]] = line
            elif type(line) is BarrierLine:
                results = _barrier(listing, line, operands)
            elif type(line) is AliasLine:
                results = operands
                pairs = zip(line.results, line.inputs, strict=True)
                reshards.update([(new, reshards[old]) for new, old in pairs if old in reshards])
            elif type(line) is StackLine:
                results = listing.paste(line.fragment, operands, line)
            else:
                assert type(line) is PlainLine
                if blocks and line is outline.lines[-1]:
                    self._give_blocks(listing, outline, operands, blocks)
                results = self._plain(listing, line, operands).results
            for result, buffer in zip(line.results, results, strict=True):
                buffers[result] = buffer
        return fuse(listing, drops_unused=True)

    def _reshard(
        self, listing: Listing, outline: Outline, line: ReshardLine, first: ReshardLine | None
    ) -> list[Buffer]:
        """`first` is the reshard that made its operand, if one did."""
        operand = line.inputs[0]
        if first is None:
            return listing.paste(self._fragments.of_reshard(line), [self.buffers[operand]], line)
        if outline not in self._reads:
            self._reads[outline] = _count_reads(outline)
        is_shared = self._reads[outline][first.results[0]] > 1
        fragment = self._fragments.of_second_reshard(first, line, is_shared)
        return listing.paste(fragment, [self.buffers[copy] for copy in first.ends], line)

    def _take_blocks(self, listing: Listing, outline: Outline, blocks: _Blocks) -> None:
        for number, own in blocks.items():
            if number < len(outline.arguments):
                copy = outline.arguments[number]
                assert type(copy) is Copy
                fragment = self._fragments.of_blocks(copy, own, is_result=False)
                argument = self.buffers[copy]
                argument.size = fragment.arguments[0].size
                (self.buffers[copy],) = listing.paste(fragment, [argument], outline.lines[0])

    def _give_blocks(
        self, listing: Listing, outline: Outline, operands: list[Buffer], blocks: _Blocks
    ) -> None:
        end = outline.lines[-1]
        for number, own in blocks.items():
            i = number - len(outline.arguments)
            if i < 0:
                continue
            copy = end.inputs[i]
            assert type(copy) is Copy
            if copy in outline.arguments and blocks.get(n := outline.arguments.index(copy)) == own:
                operands[i] = listing.arguments[n]
            else:
                fragment = self._fragments.of_blocks(copy, own, is_result=True)
                (operands[i],) = listing.paste(fragment, [operands[i]], end)

    def _plain(self, listing: Listing, line: PlainLine, operands: list[Buffer]) -> Item:
        lister = self._fragments.lister
        work = lister.work(line.op)._replace(
            results=tuple(map(_extent, line.results)),
            reads=tuple([operand.size for operand in operands]),
        )
        flow = lister.flow(line.op)
        if flow is not None and len(line.bodies) == len(flow.runs):
            return listing.add_flow(line, work, operands, flow, [*map(self.block, line.bodies)])
        if line.callee is None:
            return listing.add(line, work, operands)
        if line.callee not in self._callees:
            self._callees[line.callee] = self.block(line.callee)
        callee = self._callees[line.callee]
        is_task = self._graph.is_stage and self._graph.root.function.is_ancestor(line.op)
        item = listing.add(line, work if is_task else work_of_call(work, callee), operands)
        item.callee = callee
        return item


def _barrier(listing: Listing, line: Line, operands: Sequence[Buffer]) -> list[Buffer]:
    sizes = tuple(operand.size for operand in operands)
    work = Work(Role.OPAQUE, tuple(map(_extent, line.results)), sizes, is_pure=True)
    flow = Flow((), False, {i: i for i in range(len(operands))}, ())
    return listing.add_flow(line, work, operands, flow, ()).results
