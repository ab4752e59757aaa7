"""`mesh-schedule-stages`: pipelining the loops of a driver.

Every schedule is one sequential order of calls and transfers, in which each value is made before
it is read. Each device keeps to that order, so none can deadlock.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, NameLoc, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from mesh_dialect.analysis.calls import defined_functions, is_private, reachable_ops
from mesh_dialect.analysis.dead_code import erase_dead_ops
from mesh_dialect.analysis.pipeline_marks import Pace
from mesh_dialect.analysis.schedule import interface_of_driver, task_called_by
from mesh_dialect.diagnostics import warn
from mesh_dialect.dialects.properties import integer, name_of
from mesh_dialect.ir.cause import place_of
from mesh_dialect.ir.interface import write_interface
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.ir.tasks import STAGE, is_driver, task_mesh
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import is_dynamic
from mesh_dialect.passes.partitioning_pass import SCHEDULE, PartitioningPass
from mesh_dialect.passes.pipeline.loops import (
    Carry,
    carries_of,
    end_of,
    trips_from_zero,
)
from mesh_dialect.passes.pipeline.outlining import call_new_task, copy_task, count_calls, task_of
from mesh_dialect.passes.pipeline.rounds import write_rounds
from mesh_dialect.passes.pipeline.stages import Stages
from mesh_dialect.passes.pipeline.tables import Table, Unit, table_for
from mesh_dialect.passes.support.carries import without_unchanged_carries


def _origin(value: SSAValue) -> SSAValue:
    """`value` before any transfers."""
    while isinstance(value.owner, TransferOp):
        value = value.owner.input
    return value


def _mesh_of(call: CallOp) -> str:
    """Until a driver is written, the call names it, and not the task."""
    mark = call.attributes.get(STAGE)
    named = mark.string_value() if isinstance(mark, SymbolRefAttr) else ""
    return task_mesh(task_of(call)) or named


def _has_effect(op: Operation) -> bool:
    is_marked = op.name == "stablehlo.custom_call" and integer(op, "has_side_effect", 0)
    is_call = isinstance(op, CallOp) and not op.results
    return bool(is_marked or is_call) or any(v.type.name == "memref" for v in op.operands)


class _Body:
    """The calls of a loop, and which of them makes each value."""

    def __init__(self, loop: scf.ForOp, stages: Stages) -> None:
        self.loop = loop
        self.stages = stages
        self.microbatches = trips_from_zero(loop) or 0
        self.transfers = [op for op in loop.body.block.ops if isinstance(op, TransferOp)]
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
                self.stages[_mesh_of(call)],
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
        reading = task_of(reader)
        writing = task_of(writer)
        written = _origin(carry.yielded)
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
    first = _origin(carry.initial)
    hint = carry.argument.name_hint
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
            stage = stages[_mesh_of(step)]
            operands = set(step.operands)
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


def _sent_when_made(body: _Body, starts: dict[Operation, int]) -> dict[Operation, int]:
    """Adds the transfers, each in the round of the task that makes its value."""
    sent_by: dict[Operation | None, list[TransferOp]] = {}
    rounds = dict(starts)
    for op in body.transfers:
        number = body.maker(op.input)
        maker = None if number is None else body.calls[number]
        sent_by.setdefault(maker, []).append(op)
        rounds[op] = starts[maker] if maker else 0
    return {op: rounds[op] for op in _with_transfers(list(starts), sent_by, body.stages)}


def _sent_when_read(body: _Body, starts: dict[Operation, int]) -> dict[Operation, int]:
    """Adds the transfers, each in the round of its first reader."""
    rounds = dict(starts)
    last = max(starts.values())

    def first_reading(value: SSAValue) -> int:
        readers = (use.operation for use in value.uses if use.operation in rounds)
        return min(map(rounds.__getitem__, readers), default=last)

    for op in reversed(body.transfers):
        rounds[op] = first_reading(op.result)
    for carry in body.carries:
        wanted = first_reading(carry.argument)
        op = carry.yielded.owner
        while isinstance(op, TransferOp) and op in rounds:
            rounds[op] = min(rounds[op], wanted)
            op = op.input.owner
    return {op: rounds[op] for op in body.loop.body.block.ops if op in rounds}


def _table(body: _Body, schedule: str) -> Table[Operation] | None:
    """Of its calls and transfers. None if the loop is to stay as it is."""
    units = body.units()
    if len({unit.stage for unit in units}) == len(units):
        return None  # Sends do not block, so the stages overlap as the loop stands.
    block = body.loop.body.block
    values = (*(value for op in block.ops for value in op.results), *block.args)
    if schedule == "gpipe" and is_dynamic(values):
        schedule = "1f1b"  # A stack needs rows of a known size.
    table = table_for(schedule, units, body.microbatches)
    starts: dict[Operation, int] = {body.calls[n]: start for n, start in table.starts.items()}
    # A receiver that stacked a value for a later phase would have to wait for it at once.
    add_transfers = _sent_when_read if len(table.phases()) > 1 else _sent_when_made
    paces: dict[Operation, Pace] = {body.calls[n]: pace for n, pace in table.paces.items()}
    for op in body.transfers if paces else ():
        paces[op] = table.paces[body.maker(op.input) or 0]
    return Table(body.microbatches, add_transfers(body, starts), paces)


def _stages_of(driver: FuncOp) -> Stages:
    names = []
    for op in driver.walk():
        if isinstance(op, CallOp):
            names.append(task_mesh(task_called_by(op)))
        elif isinstance(op, TransferOp):
            names += op.source.mesh, op.target.mesh
    return Stages(driver, dict.fromkeys(names))


def _simplified_loops(driver: FuncOp) -> list[scf.ForOp]:
    loops = [op for op in driver.walk() if isinstance(op, scf.ForOp)]
    return [*map(without_unchanged_carries, loops)]


def _bodies_to_pipeline(
    driver: FuncOp, loops: Sequence[scf.ForOp], stages: Stages
) -> Iterator[_Body]:
    """It orders the transfers of every block first."""
    for op in (driver, *loops):
        _order_transfers(op.body.block, stages)
    for loop in loops:
        ops = loop.body.block.ops
        is_innermost = all(isinstance(op, CallOp | TransferOp | scf.YieldOp) for op in ops)
        if is_innermost and (trips_from_zero(loop) or 0) > 1:
            yield _Body(loop, stages)


def tables_by_block(driver: FuncOp, stages: Stages, schedule: str) -> Iterator[Table[Operation]]:
    """The order that `schedule_driver` would write. It changes `driver`, but not its tasks."""
    loops = _simplified_loops(driver)
    bodies = () if schedule == "none" else _bodies_to_pipeline(driver, loops, stages)
    tables: dict[Operation, Table[Operation] | None] = {
        body.loop: _table(body, schedule) for body in bodies if not body.dependence()
    }
    for op in (driver, *loops):
        yield tables.get(op) or Table(1, dict.fromkeys(op.body.block.ops, 0))


def _pipeline_loops(driver: FuncOp, loops: Sequence[scf.ForOp], schedule: str) -> list[str]:
    """Warns of each loop that must run in order, and returns those warnings for the record."""
    callers = count_calls(driver)
    notes = []
    for body in _bodies_to_pipeline(driver, loops, _stages_of(driver)):
        loop = body.loop
        if dependence := body.dependence():
            message = f"this loop is not pipelined, and runs in order: {dependence}"
            warn(message, loop)
            notes.append(f"{place_of(loop)}: {message}")
            continue
        for call in body.calls if schedule == "gpipe" else ():  # Its tasks get more to do.
            if callers[task_of(call)] > 1 or not is_private(task_of(call)):
                copy_task(call)
        if table := _table(body, schedule):
            write_rounds(driver, loop, table)
    return notes


def schedule_driver(driver: FuncOp, schedule: str) -> None:
    interface = interface_of_driver(driver)
    loops = _simplified_loops(driver)
    notes = [] if schedule == "none" else _pipeline_loops(driver, loops, schedule)
    if schedule != "none":
        driver.attributes.pop(SCHEDULE, None)
    erase_dead_ops(driver)
    if not is_driver(driver):  # Back ends know a driver by its calls and transfers.
        call_new_task(driver, interface.meshes[0], "idle", end_of(driver.body.block))
    new_notes = [note for note in notes if note not in interface.fallbacks]
    write_interface(driver, replace(interface, fallbacks=(*interface.fallbacks, *new_notes)))


@dataclass(frozen=True)
class ScheduleStagesPass(PartitioningPass):
    """Pipelines the innermost loops of each driver by `schedule`, and orders its transfers.

    It takes the loops that count from 0 in steps of 1, and hold only calls and transfers. It warns
    of one whose trips depend on each other. `mesh-localize` ends with it, unless `schedule=none`.
    """

    name = "mesh-schedule-stages"

    def applies_to(self, module: ModuleOp) -> bool:
        return bool(_drivers_in(module))

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        for driver in _drivers_in(module):
            schedule_driver(driver, self.schedule_for(driver))


def _drivers_in(module: ModuleOp) -> list[FuncOp]:
    functions = (f for inner in modules_in(module) for f in defined_functions(inner).values())
    return [function for function in functions if is_driver(function)]
