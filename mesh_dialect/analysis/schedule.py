"""A driver's calls and transfers in the order in which they run, without its loops and branches.

Every device goes through the same steps and does its own part of each. It waits only for what an
earlier step has sent, so no schedule can deadlock.

For estimates, a long loop is *folded*: once its trips repeat, one of them stands for all but the
first and the last few.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of, reachable_ops
from mesh_dialect.analysis.counters import Number, evaluate
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.interface import INTERFACE, Interface, read_interface
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.queries import MeshShapeOp
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.tasks import TASK, is_driver_op, task_mesh
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, is_tensor, known_product, shape_of
from mesh_dialect.limits import MAX_OPS_THROUGH_CALLS, MAX_TRANSFER_MESSAGES
from mesh_dialect.sharding.mesh import Mesh, same_devices
from mesh_dialect.sharding.tiles import ceil_div

_FEWEST_FOLDED_TRIPS = 64
"""Over all runs of a loop. Fewer cost little, and can be drawn one by one."""
_MOST_UNFOLDED_STEPS = 4096
"""A shorter loop is folded too if the steps would grow past this, as those of nested loops do."""
_MOST_TRIPS_TO_REPEAT = 256
_LEAST_TRIPS_OF_A_FOLD = 3
"""That are listed: the first, the folded one and the last."""


@dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """A value at run time. An op in a loop gives a new one in each trip."""

    type: Attribute
    mesh: str | None
    """Whose devices hold it. None for a scalar that every device has."""
    constant: Number | None = None

    @property
    def tile_bytes(self) -> int:
        return known_product(shape_of(self.type)) * byte_size(element_of(self.type))


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    op: CallOp
    callee: FuncOp
    mesh: str
    operands: tuple[Slot, ...]
    results: tuple[Slot, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Send:
    """Starts a transfer. No device waits here."""

    op: TransferOp
    operand: Slot
    result: Slot


@dataclass(frozen=True, eq=False, slots=True)
class Receive:
    """The target's devices wait for a transfer and relay it, just before it is first read."""

    op: TransferOp
    result: Slot


Step = Call | Send | Receive


class Access(NamedTuple):
    reads: tuple[Slot, ...]
    writes: tuple[Slot, ...]


def access_of(step: Step) -> Access:
    if isinstance(step, Call):
        return Access(step.operands, step.results)
    if isinstance(step, Send):
        return Access((step.operand,), (step.result,))
    return Access((step.result,), ())


class Fold(NamedTuple):
    """The steps from `start` to `stop` are one trip of a loop, and stand for `trips` like it.

    Where carried values swap places, it is as many trips as take them back to their own.
    """

    start: int
    stop: int
    trips: int
    successors: dict[Slot, Slot]
    """For each slot that the trip is handed, the one that it hands on in that place."""
    inner: tuple["Fold", ...]


@dataclass(frozen=True)
class Schedule:
    meshes: dict[str, Mesh]
    """All that hold a value or run a task."""
    arguments: tuple[Slot, ...]
    steps: tuple[Step, ...]
    results: tuple[Slot, ...]
    folds: tuple[Fold, ...] = ()

    @cached_property
    def devices(self) -> list[int]:
        return sorted({device for mesh in self.meshes.values() for device in mesh.devices})

    def meshes_with(self, device: int) -> frozenset[str | None]:
        """A device holds the slots whose `mesh` is among these, and runs those meshes' tasks."""
        return frozenset([None, *(n for n, mesh in self.meshes.items() if device in mesh.devices)])

    @cached_property
    def runs(self) -> list[int]:
        """How many steps each stands for."""
        runs = [1] * len(self.steps)
        pending = list(self.folds)
        while pending:
            fold = pending.pop()
            runs[fold.start : fold.stop] = [runs[fold.start] * fold.trips] * (
                fold.stop - fold.start
            )
            pending += fold.inner
        return runs

    @cached_property
    def released(self) -> list[list[Slot]]:
        """For each step, the slots that nothing needs after it. Constants are not listed."""
        needed = set(self.results)
        released = []
        for step in reversed(self.steps):
            reads, writes = access_of(step)
            slots = dict.fromkeys(reads + writes)
            released.append([s for s in slots if s not in needed and s.constant is None])
            needed.update(slots)
        return released[::-1]


def _length(counts: range) -> int:
    """`len` fails past 2**63."""
    return max(ceil_div(counts.stop - counts.start, counts.step), 0)


def _trips_are_alike(body: Block) -> bool:
    """False if an inner loop's bounds, or a branch's condition, may change from trip to trip."""
    varying: set[SSAValue] = set(body.args)
    for op in body.walk():
        if op.regions:
            if not varying.isdisjoint(op.operands[:3]):
                return False
            varying.update(op.results)
            varying.update(value for block in op.regions[0].blocks for value in block.args[1:])
        elif not varying.isdisjoint(op.operands):
            varying.update(op.results)
    return True


def _least_ops(block: Block, may_fold: bool) -> int:
    """That one run of `block` goes through."""
    total = 0
    for op in block.ops:
        total += 1
        if op.name == "scf.for":
            trips = trip_count(op) or 0
            if may_fold and _trips_are_alike(op.regions[0].block):
                trips = min(trips, _LEAST_TRIPS_OF_A_FOLD)
            total += trips * _least_ops(op.regions[0].block, may_fold)
        elif op.name == "scf.if" and all(region.blocks for region in op.regions):
            total += min(_least_ops(region.block, may_fold) for region in op.regions)
    return total


def check_message_count(op: TransferOp) -> None:
    """Call it before the transfer's messages are listed."""
    if (messages := op.move.messages) > MAX_TRANSFER_MESSAGES:
        limit = f"the limit is {MAX_TRANSFER_MESSAGES} (MAX_TRANSFER_MESSAGES)"
        raise MeshError(f"this transfer takes up to {messages} messages; {limit}", op)


class _Progress(NamedTuple):
    """Where a trip of a loop has ended."""

    trips: int
    steps: int
    folds: int
    carried: list[Slot]


class _Unroller:
    def __init__(self, driver: FuncOp, fold: bool) -> None:
        self.driver = driver
        self._may_fold = fold
        self.folds: list[Fold] = []
        self.meshes: dict[str, Mesh] = {}
        self.steps: list[Step] = []
        self.in_flight: dict[Slot, TransferOp] = {}
        self._slots: dict[SSAValue, Slot] = {}
        self._tasks: dict[FuncOp, str] = {}
        self._alike: set[tuple[str, str]] = set()
        self._ops_run = 0
        self._trips_around = 1
        """Of the loops around the op that runs."""
        self._written_at: dict[Slot, int] = {}
        self._checked_transfers: set[TransferOp] = set()

    def mesh(self, name: str) -> Mesh:
        if name not in self.meshes:
            self.meshes[name] = find_mesh(self.driver, name)
            if not self.meshes[name].is_static:
                cause = f"@{name} has a `?` axis, but a program on several meshes needs its devices"
                raise MeshError(cause, self.driver)
        return self.meshes[name]

    def read(self, slot: Slot, mesh: str | None, what: str, op: Operation) -> None:
        if slot.mesh and mesh and (slot.mesh, mesh) not in self._alike:
            if not same_devices(self.mesh(slot.mesh), self.mesh(mesh)):
                raise MeshError(
                    f"{what} is on @{slot.mesh}, but is needed on @{mesh}, which has other "
                    "devices; move it there with mesh.transfer",
                    op,
                )
            self._alike.add((slot.mesh, mesh))
        if transfer := self.in_flight.pop(slot, None):
            self.steps.append(Receive(transfer, slot))

    def _check_room_for(self, ops: int, op: Operation) -> None:
        if self._ops_run + ops > MAX_OPS_THROUGH_CALLS:
            limit = f"{MAX_OPS_THROUGH_CALLS} ops, the limit (MAX_OPS_THROUGH_CALLS)"
            raise MeshError(f"with its loops, this driver runs more than {limit}", op)

    def run(self, block: Block, arguments: Sequence[Slot]) -> list[Slot]:
        self._slots.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            self._check_room_for(1, op)
            self._ops_run += 1
            operands = [self._slots[value] for value in op.operands]
            if op.next_op is None:
                return operands
            self._slots.update(zip(op.results, self._run_op(op, operands), strict=True))
        return []

    def _run_op(self, op: Operation, operands: list[Slot]) -> Sequence[Slot]:
        if isinstance(op, CallOp):
            return self._call(op, operands)
        if isinstance(op, TransferOp):
            return [self._transfer(op, operands[0])]
        if op.name == "scf.for":
            start, stop, step = map(int, self._numbers(op, operands[:3]))
            if step <= 0:
                raise MeshError(f"the step of scf.for must be positive, got {step}", op)
            counts = range(start, stop, step)
            around = self._trips_around
            self._trips_around *= _length(counts)
            results = self._loop(op, counts, operands[3:])
            self._trips_around = around
            return results
        if op.name == "scf.if":
            region = op.regions[0 if self._numbers(op, operands)[0] else 1]
            return self.run(region.block, ()) if region.blocks else ()
        if op.regions or len(op.results) != 1 or any(map(is_tensor, (*op.operands, *op.results))):
            raise MeshError(f"{op.name} cannot stand in a driver; move it into a task", op)
        with errors_at(op, f"{op.name}: "):
            return [Slot(op.results[0].type, None, evaluate(op, self._numbers(op, operands)))]

    def _loop(self, loop: Operation, counts: range, carried: list[Slot]) -> list[Slot]:
        body = loop.regions[0].block
        ops_per_trip = _least_ops(body, self._may_fold)
        if self._may_fold and _trips_are_alike(body):
            self._check_room_for(min(_length(counts), _LEAST_TRIPS_OF_A_FOLD) * ops_per_trip, loop)
            counts, carried = self._run_until_folded(body, counts, carried)
        self._check_room_for(_length(counts) * ops_per_trip, loop)
        for count in counts:
            carried = self._trip(body, count, carried)
        return carried

    def _trip(self, body: Block, count: int, carried: list[Slot]) -> list[Slot]:
        return self.run(body, [Slot(body.args[0].type, None, count), *carried])

    def _run_until_folded(
        self, body: Block, counts: range, carried: list[Slot]
    ) -> tuple[range, list[Slot]]:
        """Returns the trips that are left to run, and what the first of them is handed."""
        first_step = len(self.steps)
        seen: dict[Hashable, _Progress] = {}
        for done, count in enumerate(counts[:_MOST_TRIPS_TO_REPEAT], 1):
            carried = self._trip(body, count, carried)
            now = _Progress(done, len(self.steps), len(self.folds), carried)
            earlier = seen.setdefault(self._state(carried, first_step), now)
            if earlier is not now:
                skipped = self._fold(earlier, now, _length(counts))
                return counts[done + skipped :], carried
        return counts[_MOST_TRIPS_TO_REPEAT:], carried

    def _state(self, carried: list[Slot], first_step: int) -> Hashable:
        """Equal after two trips if the same steps follow both.

        What the loop has written counts only by its place. Any other slot, such as a number that
        later ops may depend on, must be the very same.
        """
        places = {slot: place for place, slot in enumerate(carried)}
        slots = tuple(
            places[slot] if self._written_at.get(slot, -1) >= first_step else slot
            for slot in carried
        )
        # Transfers that nothing reads would pile up from trip to trip.
        return slots, tuple(map(self.in_flight.get, carried)), len(self.in_flight)

    def _fold(self, earlier: _Progress, now: _Progress, trips: int) -> int:
        """Lets the steps in between stand for more, if that pays. Returns the trips saved."""
        period = now.trips - earlier.trips
        # The last trips differ too: they free what no later trip reads.
        last_trips = max(earlier.trips, period)
        repeats = (trips - earlier.trips - last_trips) // period
        steps_unfolded = earlier.steps + repeats * (now.steps - earlier.steps)
        trips_in_all = repeats * period * (self._trips_around // trips)
        is_long = trips_in_all >= _FEWEST_FOLDED_TRIPS or steps_unfolded > _MOST_UNFOLDED_STEPS
        if repeats < 2 or not is_long:
            return 0
        if now.steps > earlier.steps:
            successors = dict(zip(earlier.carried, now.carried, strict=True))
            inner = tuple(self.folds[earlier.folds :])
            self.folds[earlier.folds :] = [
                Fold(earlier.steps, now.steps, repeats, successors, inner)
            ]
        return (repeats - 1) * period

    def _numbers(self, op: Operation, slots: Sequence[Slot]) -> list[Number]:
        numbers = [slot.constant for slot in slots if slot.constant is not None]
        if len(numbers) < len(slots):
            cause = "in a driver it may depend only on constants and loop counters"
            raise MeshError(
                f"this {op.name} reads a value that is computed at run time; {cause}", op
            )
        return numbers

    def _call(self, op: CallOp, operands: list[Slot]) -> Sequence[Slot]:
        callee = task_called_by(op)
        if callee not in self._tasks:
            self._tasks[callee] = self._checked_mesh(callee)
        mesh = self._tasks[callee]
        for number, slot in enumerate(operands):
            self.read(slot, mesh, f"operand {number}", op)
        results = tuple(Slot(result.type, mesh) for result in op.results)
        self._add(Call(op, callee, mesh, tuple(operands), results))
        return results

    def _checked_mesh(self, task: FuncOp) -> str:
        name = task_mesh(task)
        assert name is not None
        own = self.mesh(name)
        subject = f"the task @{task.sym_name.data}"
        for op in reachable_ops(task):
            if is_driver_op(op):
                raise MeshError(f"only a driver may transfer or call tasks, not {subject}", op)
            if not isinstance(op, OnMeshOp) or isinstance(op, MeshShapeOp):
                continue
            if not same_devices(own, op.find_mesh()):
                cause = f"this {op.name} is on @{op.mesh_name}, which has other devices"
                raise MeshError(f"{subject} runs on @{name}, but {cause}", op)
        return name

    def _transfer(self, op: TransferOp, operand: Slot) -> Slot:
        self.read(operand, op.source.mesh, "the operand", op)
        self.mesh(op.target.mesh)
        self.in_flight[result := Slot(op.result.type, op.target.mesh)] = op
        self._add(Send(op, operand, result))
        if not self._may_fold and op not in self._checked_transfers:
            self._checked_transfers.add(op)
            check_message_count(op)
        return result

    def _add(self, step: Call | Send) -> None:
        self._written_at.update(dict.fromkeys(access_of(step).writes, len(self.steps)))
        self.steps.append(step)


def task_called_by(call: CallOp) -> FuncOp:
    callee = callee_of(call)
    if callee is None or TASK not in callee.attributes:
        advice = f"give it a body and `{TASK} = @mesh`"
        raise MeshError(f"a driver calls only tasks, and {call.callee} is none; {advice}", call)
    return callee


def interface_of_driver(driver: FuncOp) -> Interface:
    interface = read_interface(driver)
    if interface is None or len(driver.body.blocks) != 1:
        cause = f"so it needs one block, and a `{INTERFACE}` that places its arguments"
        raise MeshError(f"@{driver.sym_name.data} is a driver, {cause}", driver)
    return interface


def unroll(driver: FuncOp, *, fold: bool = False) -> Schedule:
    """Raises a MeshError if `driver` is not well formed.

    With `fold`, a long loop gives only a few trips. That serves estimates, but cannot be run.
    """
    interface = interface_of_driver(driver)
    values = (*driver.args, *(driver.body.block.last_op or driver).operands)
    tensors = interface.arguments + interface.results
    if any(is_tensor(v) and tensor is None for v, tensor in zip(values, tensors, strict=True)):
        raise MeshError(f"a driver's `{INTERFACE}` must place each of its tensors", driver)
    unroller = _Unroller(driver, fold)
    for name in (*interface.meshes, *(tensor.placement.mesh for tensor in tensors if tensor)):
        unroller.mesh(name)
    arguments = tuple(
        Slot(argument.type, tensor.placement.mesh if tensor else None)
        for argument, tensor in zip(driver.args, interface.arguments, strict=True)
    )
    results = unroller.run(driver.body.block, arguments)
    end = driver.get_return_op() or driver
    for number, (slot, tensor) in enumerate(zip(results, interface.results, strict=True)):
        unroller.read(slot, tensor.placement.mesh if tensor else None, f"result {number}", end)
    unread = [Receive(op, slot) for slot, op in unroller.in_flight.items()]
    steps = (*unroller.steps, *unread)
    return Schedule(unroller.meshes, arguments, steps, tuple(results), tuple(unroller.folds))
