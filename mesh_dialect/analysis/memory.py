"""Bytes of tensors that a device holds, by liveness, in the order of the text.

As in XLA, a fused tensor takes no memory but keeps alive what it is computed from, an op may
overwrite an operand that nothing reads later, and an argument stays unless it is donated.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of, callees_first
from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.fusion import Fusion, forwarded
from mesh_dialect.analysis.pipeline import Stage, pipeline_of
from mesh_dialect.analysis.pipeline_memory import StageMemory, memory_by_stage
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.analysis.trips import unchanged_carry
from mesh_dialect.descriptions.control import CONTROL_FLOW, is_control_flow

_DEEPEST_EXACT_CALL = 4
"""Each level may walk a callee again. Deeper calls, and so recursive ones, keep an upper bound."""


@dataclass
class _Usage:
    """The memory of a region or a function."""

    peak: int
    captured: set[SSAValue]
    """What it reads from outside."""
    live: dict[Operation, int] = field(default_factory=dict)
    """At each op, nested ones included, without what belongs to the region around it."""
    temporaries: int = 0
    """The peak without the arguments."""


class Liveness:
    """Walks each function once, however often it is called."""

    def __init__(
        self,
        size_of: Callable[[SSAValue], int] | None = None,
        scratch_of: Callable[[Operation], int] = lambda _: 0,
        *,
        compiled: bool = True,
    ) -> None:
        """`size_of` measures tensors whose type is not that of a device's tile, and
        `scratch_of` the temporaries of ops that stand for several.

        Unless `compiled`, every op writes new buffers, as in an interpreter.
        """
        self.fusion, self.pipeline_of = Fusion(), cache(pipeline_of)
        self._size_of, self._compiled, self._scratch_of = size_of, compiled, scratch_of
        self._entries: dict[tuple[FuncOp, frozenset[int]], _Usage] = {}
        self._drivers: dict[FuncOp, dict[Stage, StageMemory]] = {}
        self._callees: dict[FuncOp, _Usage] = {}
        self._depth = 0
        self._sizes: dict[int, tuple[int, Attribute]] = {}

    def _size(self, value: SSAValue) -> int:
        if self._size_of is not None:
            return self._size_of(value)
        # By identity, since hashing a type takes longer than measuring it.
        if (known := self._sizes.get(id(value.type))) is None:
            known = self._sizes[id(value.type)] = tensor_bytes(value), value.type
        return known[0]

    def _total(self, values: Iterable[SSAValue]) -> int:
        return sum(map(self._size, values))

    def live_bytes(self, function: FuncOp) -> dict[Operation, int]:
        """The most held while each op runs, in program order. A driver has `stages` instead."""
        return dict(reversed(self._of(function, frozenset(donated(function))).live.items()))

    def peak_bytes(self, function: FuncOp) -> int:
        if fullest := self.fullest_stage(function):
            return fullest.peak_bytes
        return self._of(function, frozenset(donated(function))).peak

    def stages(self, function: FuncOp) -> dict[Stage, StageMemory]:
        """Empty unless `function` is a driver."""
        if function not in self._drivers:
            pipeline = self.pipeline_of(function)
            self._drivers[function] = (
                memory_by_stage(pipeline, cache(self._task)) if pipeline else {}
            )
        return self._drivers[function]

    def fullest_stage(self, function: FuncOp) -> StageMemory | None:
        return max(self.stages(function).values(), key=lambda own: own.peak_bytes, default=None)

    def _task(self, task: FuncOp, given_up: frozenset[int]) -> tuple[Operation, int]:
        usage = self._of(task, given_up)
        return max(reversed(usage.live), key=usage.live.__getitem__), usage.peak

    def _of(self, entry: FuncOp, given_up: frozenset[int]) -> _Usage:
        if (entry, given_up) not in self._entries:
            for function in callees_first(entry, self._callees):
                if function is not entry:
                    self._callees[function] = self._blocks(list(function.body.blocks))
            blocks = list(entry.body.blocks)
            arguments = blocks[0].args if blocks and self._compiled else ()
            kept = {argument for argument in arguments if argument.index not in given_up}
            self._entries[entry, given_up] = self._blocks(blocks, kept)
        return self._entries[entry, given_up]

    def _overwritten(self, op: Operation, dying: set[SSAValue]) -> int:
        """The bytes of a result that takes the place of a buffer which `op` is the last to read."""
        if not self._compiled or len(op.results) != 1:
            return 0
        size = self._size(op.results[0])
        if not (alike := {value for value in dying if self._size(value) == size}):
            return 0
        return size if self.fusion.can_overwrite(op, alike) else 0

    def _blocks(self, blocks: list[Block], kept: Collection[SSAValue] = ()) -> _Usage:
        """Walks backwards: a buffer comes alive at its last use and dies at its definition."""
        arguments = set(blocks[0].args if blocks else ())
        # What a loop hands on unchanged stays in the buffer of the loop's operand.
        aliases = {a: source for a in arguments if (source := unchanged_carry(a)) is not None}
        usage = _Usage(self._total(arguments - aliases.keys()), set(aliases.values()))
        own: set[SSAValue] = {v for block in blocks for v in block.args if v not in aliases}
        own.update(result for block in blocks for op in block.ops for result in op.results)
        ops = (op for block in blocks for op in block.ops if op.name in CONTROL_FLOW)
        same_as = {result: start for op in ops for result, start in forwarded(op).items()}
        alive: set[SSAValue] = set(kept)
        held = held_arguments = self._total(kept)

        def last_read(values: Iterable[SSAValue]) -> set[SSAValue]:
            """The buffers behind `values` that nothing reads later."""
            found, stack = set(), list(values)
            while stack:
                if (value := stack.pop()) not in own:
                    usage.captured.update(() if value in aliases else [value])
                elif value not in alive:
                    alive.add(value)
                    if value in same_as:
                        stack.append(same_as[value])
                    elif isinstance(op := value.owner, Operation) and self._is_free(op):
                        stack += op.operands
                    else:
                        found.add(value)
            return found

        for block in reversed(blocks):
            for op in reversed(block.ops):
                if self._is_free(op):
                    usage.live[op] = held
                    continue
                written = [result for result in op.results if result not in same_as]
                held -= self._total(alive.intersection(written))
                regions = [self._blocks(list(r.blocks)) for r in op.regions if is_control_flow(op)]
                last_captures = last_read(v for region in regions for v in region.captured)
                nested = () if regions or not op.regions else op.walk()
                last_uses = last_read([*op.operands, *(v for o in nested for v in o.operands)])
                after, held = held, held + self._total(last_uses | last_captures)
                held_arguments += self._total((last_uses | last_captures) & arguments)
                results = self._total(written)
                live = held + results - self._overwritten(op, last_uses)
                live += self.fusion.rearranged_bytes(op, self._size) if self._compiled else 0
                live += self._scratch_of(op)
                if regions:
                    # The other operands become the region's arguments, and its yields the results.
                    around = after + self._total(last_captures)
                    for region in reversed(regions):
                        usage.live.update((o, around + n) for o, n in region.live.items())
                    live = max(held, around + max(r.peak for r in regions), after + results)
                elif (called := callee_of(op)) and (callee := self._callees.get(called)):
                    # Both bound it from above: the operands are kept, or the callee has copies.
                    live = max(held, min(held + callee.temporaries, after + callee.peak))
                    if live > usage.peak:
                        live = min(live, held + self._growth(op, called, last_uses))
                usage.live[op] = live
                usage.peak = max(usage.peak, live)
                usage.temporaries = max(usage.temporaries, live - held_arguments)
            if block is not blocks[0]:
                held -= self._total(alive.intersection(block.args))
        return usage

    def _growth(self, call: Operation, callee: FuncOp, dying: set[SSAValue]) -> int:
        """What a call adds at its peak, if it may overwrite some operands and must keep others."""
        reads = Counter(call.operands)
        given_up = frozenset(n for n, v in enumerate(call.operands) if v in dying and reads[v] < 2)
        if not (given_up and self._compiled) or self._depth >= _DEEPEST_EXACT_CALL:
            return self._callees[callee].temporaries
        self._depth += 1
        peak = self._of(callee, given_up).peak
        self._depth -= 1
        return max(peak - self._total(callee.args), 0)

    def _is_free(self, op: Operation) -> bool:
        return self._compiled and self.fusion.is_free(op)


def peak_bytes(function: FuncOp) -> int:
    return Liveness().peak_bytes(function)
