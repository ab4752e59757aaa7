"""Pipelining the loops of a driver.

Every schedule is one sequential order of calls and transfers, in which each value is made before
it is read. Each device keeps to that order, so none can deadlock.
"""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import NameLoc
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from mesh_dialect.analysis.calls import reachable_ops
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.diagnostics import warn
from mesh_dialect.dialects.properties import integer, name_of
from mesh_dialect.ir.cause import place_of
from mesh_dialect.ir.tasks import task_mesh
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import is_dynamic
from mesh_dialect.passes.pipeline.gpipe import split_into_phases
from mesh_dialect.passes.pipeline.lags import Unit, lags_of, phases_of, round_order
from mesh_dialect.passes.pipeline.loops import Carry, carries_of, end_of, without_unchanged_carries
from mesh_dialect.passes.pipeline.outlining import task_of
from mesh_dialect.passes.pipeline.rotation import overlap_trips
from mesh_dialect.passes.pipeline.stages import Stages


def _origin(value: SSAValue) -> SSAValue:
    """`value` before any transfers."""
    while isinstance(value.owner, TransferOp):
        value = value.owner.input
    return value


def _has_effect(op: Operation) -> bool:
    is_marked = op.name == "stablehlo.custom_call" and integer(op, "has_side_effect", 0)
    is_call = isinstance(op, CallOp) and not op.results
    return bool(is_marked or is_call) or any(v.type.name == "memref" for v in op.operands)


class _Body:
    """The calls of a loop, and which of them makes each value."""

    def __init__(self, loop: scf.ForOp, stages: Stages) -> None:
        self.loop, self.stages = loop, stages
        self.calls = [op for op in loop.body.block.ops if isinstance(op, CallOp)]
        self.makers = {r: n for n, call in enumerate(self.calls) for r in call.results}
        self.carries = carries_of(loop)
        for carry in self.carries:
            if isinstance(origin := _origin(carry.yielded), OpResult) and origin in self.makers:
                self.makers[carry.argument] = self.makers[origin]  # pyright: ignore[reportArgumentType]

    def maker(self, value: SSAValue) -> int | None:
        """For a carried value, that is the call which updates it."""
        return self.makers.get(_origin(value))  # pyright: ignore[reportArgumentType]

    def units(self) -> list[Unit]:
        return [
            Unit(
                self.stages[task_mesh(task_of(call)) or ""],
                {m for m in map(self.maker, call.operands) if m is not None and m != number},
            )
            for number, call in enumerate(self.calls)
        ]

    def dependence(self) -> str | None:
        """What makes a trip wait for the end of the one before."""
        for carry in self.carries:
            if (writer := self.maker(carry.argument)) is None:
                return f"{_name(carry)} is replaced by a value that the trip does not compute"
            for call in self.calls[:writer]:
                if read := [v for v in call.operands if _origin(v) is carry.argument]:
                    return self._describe(carry, call, read[0], self.calls[writer])
            if carry.yielded is not _origin(carry.yielded) and any(
                _origin(v) is carry.argument for v in self.calls[writer].operands
            ):
                return f"{_name(carry)} goes to another mesh and back in each trip"
        effects = [next(filter(_has_effect, reachable_ops(task_of(c))), None) for c in self.calls]
        if len(found := [op for op in effects if op is not None]) > 1:
            first, second = (f"the {name_of(op)} at {place_of(op)}" for op in found[:2])
            return f"{first} and {second} have side effects"
        return None

    def _describe(self, carry: Carry, reader: CallOp, operand: SSAValue, writer: CallOp) -> str:
        reading, writing, written = task_of(reader), task_of(writer), _origin(carry.yielded)
        assert isinstance(written, OpResult)
        uses = list(reading.args[list(reader.operands).index(operand)].uses)
        maker = end_of(writing.body.block).operands[written.index].owner
        read_at = place_of(uses[-1].operation if uses else reader)
        written_at = place_of(maker if isinstance(maker, Operation) else writer)
        return (
            f"@{task_mesh(reading)} reads {_name(carry)} at {read_at}, which the trip before "
            f"computes only later, on @{task_mesh(writing)} at {written_at}"
        )


def _name(carry: Carry) -> str:
    """JAX names only the arguments of the function."""
    first, hint = _origin(carry.initial), carry.argument.name_hint
    if isinstance(first, BlockArgument) and isinstance(first.location, NameLoc):
        return f"the carried value {first.location.desc.data}"
    is_named = hint and not hint.startswith("iterArg")
    return f"the carried value %{hint}" if is_named else "a carried value"


def _with_transfers(
    steps: Sequence[Operation], sent_by: dict[Operation | None, list[TransferOp]], stages: Stages
) -> list[Operation]:
    """A transfer starts before its sender's next task, and no sooner: its buffer takes memory."""
    ops: list[Operation] = []
    pending = list(sent_by.get(None, ()))
    for step in steps:
        due = len(pending)
        if isinstance(step, CallOp):
            stage, operands = stages[task_mesh(task_of(step)) or ""], set(step.operands)
            while due and (last := pending[due - 1]).result not in operands:
                if stages[last.source.mesh] == stage:
                    break
                due -= 1
        ops += (*pending[:due], step)
        pending = pending[due:] + sent_by.get(step, [])
    return ops + pending


def _order_transfers(block: Block, stages: Stages) -> None:
    sent_by: dict[Operation | None, list[TransferOp]] = {}
    *ops, end = block.ops
    for op in ops:
        if isinstance(op, TransferOp):
            maker = _origin(op.input).owner
            is_here = isinstance(maker, Operation) and maker.parent is block
            sent_by.setdefault(maker if is_here else None, []).append(op)  # pyright: ignore[reportArgumentType]
    steps = [op for op in ops if not isinstance(op, TransferOp)]
    for op in _with_transfers(steps, sent_by, stages):
        op.detach()
        block.insert_op_before(op, end)


def _pipeline(body: _Body, driver: FuncOp, schedule: str | None, trips: int) -> None:
    units, block = body.units(), body.loop.body.block
    phases = phases_of(units)
    if not any(phases):  # Sends do not block, so the stages overlap as the loop stands.
        return
    transfers = [op for op in block.ops if isinstance(op, TransferOp)]
    values = (value for op in block.ops for value in op.results)
    if schedule == "gpipe" and not is_dynamic((*values, *block.args)):
        return split_into_phases(
            driver, body.loop, trips, dict(zip(body.calls, phases, strict=True))
        )
    lags: dict[Operation, int] = dict(zip(body.calls, lags_of(units), strict=True))
    sent_by: dict[Operation | None, list[TransferOp]] = {}
    for op in transfers:
        maker = None if (number := body.maker(op.input)) is None else body.calls[number]
        sent_by.setdefault(maker, []).append(op)
        lags[op] = lags[maker] if maker else 0
    order = _with_transfers([body.calls[n] for n in round_order(units)], sent_by, body.stages)
    overlap_trips(body.loop, trips, {op: lags[op] for op in order})


def schedule_driver(driver: FuncOp, stages: Stages, schedule: str | None) -> list[str]:
    """Warns of each loop that must run in order, and returns those warnings for the record."""
    notes, loops = [], [op for op in driver.walk() if isinstance(op, scf.ForOp)]
    loops = [*map(without_unchanged_carries, loops)]
    for op in (driver, *loops):
        _order_transfers(op.body.block, stages)
    innermost = [
        loop
        for loop in loops
        if all(isinstance(op, CallOp | TransferOp | scf.YieldOp) for op in loop.body.block.ops)
    ]
    for loop in innermost:
        if (trips := trip_count(loop) or 0) < 2:
            continue
        if (dependence := (body := _Body(loop, stages)).dependence()) is None:
            _pipeline(body, driver, schedule, trips)
        else:
            warn(message := f"this loop is not pipelined, and runs in order: {dependence}", loop)
            notes.append(f"{place_of(loop)}: {message}")
    erase_dead_ops(driver)
    return notes
