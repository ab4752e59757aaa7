"""A driver's calls and transfers in the order in which they run, without its loops and branches.

Every device goes through the same steps and does its own part of each. It waits only for what an
earlier step has sent, so no schedule can deadlock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of, reachable_ops
from mesh_dialect.analysis.counters import Number, evaluate
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.interface import INTERFACE, read_interface
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.queries import MeshShapeOp
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.tasks import TASK, is_driver_op, task_mesh
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, is_tensor, known_product, shape_of
from mesh_dialect.limits import MAX_OPS_THROUGH_CALLS
from mesh_dialect.sharding.mesh import Mesh, same_devices

_FEWEST_FOLDED_TRIPS = 64
"""Fewer cost little, and can be drawn one by one."""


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
    """The steps from `start` to `stop` are one trip of a loop, and stand for `trips` like it."""

    start: int
    stop: int
    trips: int
    successors: dict[Slot, Slot]
    """For each slot that the trip is handed, the one that it hands on in that place."""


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
    def released(self) -> list[list[Slot]]:
        """For each step, the slots that nothing needs after it. Constants are not listed."""
        needed, released = set(self.results), []
        for step in reversed(self.steps):
            reads, writes = access_of(step)
            slots = dict.fromkeys(reads + writes)
            released.append([s for s in slots if s not in needed and s.constant is None])
            needed.update(slots)
        return released[::-1]


def _trips_to_settle(body: Block) -> int | None:
    """After so many, all trips are alike. None if the body branches, or swaps carried values."""
    if body.last_op is None or any(op.regions for op in body.ops):
        return None
    handed_on = {
        argument: value
        for argument, value in zip(body.args[1:], body.last_op.operands, strict=True)
        if isinstance(value, BlockArgument) and value.block is body and value is not argument
    }
    waiting, trips = set(handed_on), 2
    while waiting:
        if waiting == (waiting := {each for each in waiting if handed_on[each] in waiting}):
            return None
        trips += 1
    return trips


class _Unroller:
    def __init__(self, driver: FuncOp, fold: bool) -> None:
        self.driver, self._may_fold = driver, fold
        self.folds: list[Fold] = []
        self.meshes: dict[str, Mesh] = {}
        self.steps: list[Step] = []
        self.in_flight: dict[Slot, TransferOp] = {}
        self._slots: dict[SSAValue, Slot] = {}
        self._tasks: dict[FuncOp, str] = {}
        self._alike: set[tuple[str, str]] = set()
        self._ops_run = 0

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

    def run(self, block: Block, arguments: Sequence[Slot]) -> list[Slot]:
        self._slots.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            self._ops_run += 1
            if self._ops_run > MAX_OPS_THROUGH_CALLS:
                limit = f"{MAX_OPS_THROUGH_CALLS} ops, the limit (MAX_OPS_THROUGH_CALLS)"
                raise MeshError(f"with its loops, this driver runs more than {limit}", op)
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
            return self._loop(op.regions[0].block, range(start, stop, step), operands[3:])
        if op.name == "scf.if":
            region = op.regions[0 if self._numbers(op, operands)[0] else 1]
            return self.run(region.block, ()) if region.blocks else ()
        if op.regions or len(op.results) != 1 or any(map(is_tensor, (*op.operands, *op.results))):
            raise MeshError(f"{op.name} cannot stand in a driver; move it into a task", op)
        with errors_at(op, f"{op.name}: "):
            return [Slot(op.results[0].type, None, evaluate(op, self._numbers(op, operands)))]

    def _loop(self, body: Block, counts: range, carried: list[Slot]) -> list[Slot]:
        def run(counts: range, carried: list[Slot]) -> list[Slot]:
            for count in counts:
                carried = self.run(body, [Slot(body.args[0].type, None, count), *carried])
            return carried

        ends = _trips_to_settle(body) if self._may_fold else None
        if ends is None or (trips := len(counts) - 2 * ends) < _FEWEST_FOLDED_TRIPS:
            return run(counts, carried)
        before, start = run(counts[:ends], carried), len(self.steps)
        in_flight, after = len(self.in_flight), run(counts[ends : ends + 1], before)
        if len(self.in_flight) > in_flight:  # What nothing reads piles up from trip to trip.
            return run(counts[ends + 1 :], after)
        if any(
            s.constant is not None and s is not old for old, s in zip(before, after, strict=True)
        ):
            return run(counts[ends + 1 :], after)  # What follows may depend on that number.
        self.folds.append(
            Fold(start, len(self.steps), trips, dict(zip(before, after, strict=True)))
        )
        return run(counts[-ends:], after)

    def _numbers(self, op: Operation, slots: Sequence[Slot]) -> list[Number]:
        numbers = [slot.constant for slot in slots if slot.constant is not None]
        if len(numbers) < len(slots):
            cause = "in a driver it may depend only on constants and loop counters"
            raise MeshError(
                f"this {op.name} reads a value that is computed at run time; {cause}", op
            )
        return numbers

    def _call(self, op: CallOp, operands: list[Slot]) -> Sequence[Slot]:
        if (callee := callee_of(op)) is None or TASK not in callee.attributes:
            advice = f"give it a body and `{TASK} = @mesh`"
            raise MeshError(f"a driver calls only tasks, and {op.callee} is none; {advice}", op)
        if callee not in self._tasks:
            self._tasks[callee] = self._checked_mesh(callee)
        mesh = self._tasks[callee]
        for number, slot in enumerate(operands):
            self.read(slot, mesh, f"operand {number}", op)
        results = tuple(Slot(result.type, mesh) for result in op.results)
        self.steps.append(Call(op, callee, mesh, tuple(operands), results))
        return results

    def _checked_mesh(self, task: FuncOp) -> str:
        name = task_mesh(task)
        assert name is not None
        own, subject = self.mesh(name), f"the task @{task.sym_name.data}"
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
        self.steps.append(Send(op, operand, result))
        return result


def unroll(driver: FuncOp, *, fold: bool = False) -> Schedule:
    """Raises a MeshError if `driver` is not well formed.

    With `fold`, a long loop gives only a few trips. That serves estimates, but cannot be run.
    """
    if (interface := read_interface(driver)) is None or len(driver.body.blocks) != 1:
        cause = f"so it needs one block, and a `{INTERFACE}` that places its arguments"
        raise MeshError(f"@{driver.sym_name.data} is a driver, {cause}", driver)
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
    results, end = unroller.run(driver.body.block, arguments), driver.get_return_op() or driver
    for number, (slot, tensor) in enumerate(zip(results, interface.results, strict=True)):
        unroller.read(slot, tensor.placement.mesh if tensor else None, f"result {number}", end)
    unread = [Receive(op, slot) for slot, op in unroller.in_flight.items()]
    steps = (*unroller.steps, *unread)
    return Schedule(unroller.meshes, arguments, steps, tuple(results), tuple(unroller.folds))
