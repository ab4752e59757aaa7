"""From an outline to its listing, and so to the figures that the report will give for it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.listings import Buffers, kept_arguments
from mesh_dialect.analysis.work import extent_of
from mesh_dialect.cost.arranging import Arrangement, Arranger
from mesh_dialect.cost.buffers import Memory, Usage
from mesh_dialect.cost.fusion import fuse, work_of_call
from mesh_dialect.cost.listing import INDEX, Buffer, Extent, Flow, Item, Listing, Role, Work
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.blocks import Blocks
from mesh_dialect.ir.interface import blocks_in
from mesh_dialect.machine.machine import Machine
from mesh_dialect.rules.halo import Halo
from mesh_dialect.solver.outline import (
    BarrierLine,
    Copy,
    Line,
    Operand,
    OpLine,
    Outline,
    PlainLine,
    ReshardLine,
)
from mesh_dialect.solver.placing import Outlines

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


class Measurement:
    """Of outlines as they are now."""

    def __init__(self, outlines: Outlines) -> None:
        self.buffers: Buffers = {}
        """By the outlines' operands."""
        self._fragments = outlines.problem.fragments
        self._graph = outlines.problem.graph
        self._function = self._graph.root.function
        self._callees: dict[Outline, Listing] = {}
        self._reads: dict[Outline, Counter[Operand]] = {}
        self._memory = Memory()
        self.listing = self._block(outlines.root, _blocks_of(outlines))
        self.listing.kept = kept_arguments(self._function, self.listing)

    @cached_property
    def usage(self) -> Usage:
        return self._memory.usage(self.listing, frozenset(donated(self._function)))

    def arranged(self, machine: Machine, limit: float) -> Arrangement:
        given_up = frozenset(donated(self._function))
        arranger = Arranger(machine, self._fragments.of_bundle, given_up, self._memory)
        return arranger.arranged(self.listing, max(limit - self.usage.peak, 0))

    @cached_property
    def levels(self) -> list[Level]:
        """In program order, with each call followed. Loops and calls themselves hold nothing."""
        return list(self._levels(self.listing, self.usage, 0, 0))

    def _levels(self, listing: Listing, usage: Usage, base: int, shift: int) -> Iterator[Level]:
        for item in listing.walk():
            line = item.origin
            held = base + usage.live[item]
            is_call = item.callee is not None and not item.is_free
            yield Level(0 if is_call or item.bodies else held, item, line.time + shift)
            if is_call:
                assert item.callee is not None
                own = self._memory.of_callee(item.callee)
                delay = line.time + shift - line.callee.start
                yield from self._levels(item.callee, own, held - own.peak, delay)

    def _block(self, outline: Outline, blocks: _Blocks | None = None) -> Listing:
        listing = Listing()
        buffers = self.buffers
        for argument in outline.arguments:
            buffers[argument] = listing.add_argument(_extent(argument))
            if type(argument) is Copy and argument.value in self._graph.received:
                buffers[argument].size = 0
        if blocks:
            self._take_blocks(listing, outline, blocks)
        in_flight = []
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
            else:
                assert type(line) is PlainLine
                if blocks and line is outline.lines[-1]:
                    self._give_blocks(listing, outline, operands, blocks)
                results = self._plain(listing, line, operands).results
                in_flight += (r for r in line.results if type(r) is Copy and r.value.in_flight)
            for result, buffer in zip(line.results, results, strict=True):
                buffers[result] = buffer
        if in_flight:
            _hold_throughout(listing, sum(_extent(c).size * c.value.in_flight for c in in_flight))
        return fuse(listing, drops_unused=True)

    def _reshard(
        self, listing: Listing, outline: Outline, line: ReshardLine, first: ReshardLine | None
    ) -> list[Buffer]:
        """`first` is the reshard that made its operand, if one did."""
        operand = line.inputs[0]
        if first is None:
            return listing.paste(self._fragments.of_reshard(line), [self.buffers[operand]], line)
        if outline not in self._reads:
            self._reads[outline] = Counter(own for each in outline.walk() for own in each.inputs)
        is_shared = self._reads[outline][operand] > 1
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
            return listing.add_flow(line, work, operands, flow, [*map(self._block, line.bodies)])
        if line.callee is None:
            return listing.add(line, work, operands)
        if line.callee not in self._callees:
            self._callees[line.callee] = self._block(line.callee)
        callee = self._callees[line.callee]
        is_task = self._graph.is_stage and self._function.is_ancestor(line.op)
        item = listing.add(line, work if is_task else work_of_call(work, callee), operands)
        item.callee = callee
        return item


def _barrier(listing: Listing, line: Line, operands: Sequence[Buffer]) -> list[Buffer]:
    sizes = tuple(operand.size for operand in operands)
    work = Work(Role.OPAQUE, tuple(map(_extent, line.results)), sizes, is_pure=True)
    flow = Flow((), False, {i: i for i in range(len(operands))}, ())
    return listing.add_flow(line, work, operands, flow, ()).results


def _hold_throughout(listing: Listing, size: int) -> None:
    """Adds a buffer that takes no time to make, and that the last item reads."""
    work = Work(Role.OPAQUE, (Extent(size, False),), is_pointer=True)
    holder = Item(listing.items[0].origin, work, (), listing)
    listing.items.insert(0, holder)
    listing.items[-1].captured = holder.results
