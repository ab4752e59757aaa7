"""Runs one device's part of a driver, as a generator that also stops to post and await messages."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mesh_dialect.analysis.schedule import Call, Schedule, Send, Slot
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of
from mesh_dialect.resharding.route import Messages, Route
from mesh_dialect.runtime.interpreter import Interpreter
from mesh_dialect.runtime.kernels.session import once_per_session
from mesh_dialect.runtime.numbers import Arrays
from mesh_dialect.runtime.poison import poison


class Phase(NamedTuple):
    """The crossing or the relay of one run of a transfer."""

    slot: Slot
    is_relay: bool


class Post(NamedTuple):
    """Starts messages, and does not wait. All devices post crossings in one order, and relays."""

    phase: Phase
    outgoing: list[tuple[int, np.ndarray]]
    """Receivers, each with an array that never changes."""
    incoming: list[tuple[int, np.ndarray]]
    """Senders, each with the view that their message fills."""


class Wait(NamedTuple):
    """Goes on once the incoming messages that were posted for `phase` have filled their views."""

    phase: Phase


Execution = Generator[tuple[OnMeshOp | Post | Wait, Arrays], Arrays, Arrays]


def absent(slot: Slot) -> np.ndarray:
    """What stands for an argument or result on a device that does not hold it."""
    return np.empty(0, dtype_of(element_of(slot.type)))


def box_in(corner: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    return (*(slice(at, at + size) for at, size in zip(corner, shape, strict=True)), ...)


@once_per_session
def _route_of(op: TransferOp) -> Route:
    return op.route


def _post(phase: Phase, messages: Messages, source: np.ndarray, target: np.ndarray) -> Execution:
    if messages.sent or messages.received:
        outgoing = [(box.receiver, source[box_in(box.source, box.shape)]) for box in messages.sent]
        incoming = [
            (box.sender, target[box_in(box.target, box.shape)]) for box in messages.received
        ]
        yield Post(phase, outgoing, incoming), ()
    return ()


class _Device:
    def __init__(self, schedule: Schedule, device: int, interpreter: Interpreter) -> None:
        self.id, self.interpreter = device, interpreter
        self.meshes = schedule.meshes_with(device)
        self.values: dict[Slot, np.ndarray] = {}

    def value(self, slot: Slot) -> np.ndarray:
        if slot.constant is not None:
            return np.array(slot.constant, dtype_of(slot.type))
        return self.values[slot] if slot.mesh in self.meshes else absent(slot)

    def send(self, step: Send) -> Execution:
        if (own := _route_of(step.op).by_device.get(self.id)) is None:
            return ()
        source = target = self.value(step.operand)
        if step.result.mesh in self.meshes:
            padding = poison(step.op.result.type.get_shape(), source.dtype, self.id)
            self.values[step.result] = target = padding.copy()
            for box in own.kept:
                target[box_in(box.target, box.shape)] = source[box_in(box.source, box.shape)]
        return (yield from _post(Phase(step.result, False), own.crossing, source, target))

    def receive(self, op: TransferOp, slot: Slot) -> Execution:
        own, tile = _route_of(op).by_device[self.id], self.values[slot]
        if own.crossing.received:
            yield Wait(Phase(slot, False)), ()
        yield from _post(Phase(slot, True), own.relay, tile, tile)
        if own.relay.received:
            yield Wait(Phase(slot, True)), ()
        return ()

    def call(self, step: Call) -> Execution:
        operands = [self.value(slot) for slot in step.operands]
        results = yield from self.interpreter.run_function(step.callee, operands)
        self.values.update(zip(step.results, results, strict=True))
        return ()


def run_driver(
    schedule: Schedule, device_id: int, interpreter: Interpreter, arguments: Arrays
) -> Execution:
    device = _Device(schedule, device_id, interpreter)
    device.values.update(zip(schedule.arguments, arguments, strict=True))
    for step, released in zip(schedule.steps, schedule.released, strict=True):
        if isinstance(step, Send):
            yield from device.send(step)
        elif isinstance(step, Call):
            if step.mesh in device.meshes:
                yield from device.call(step)
        elif step.result.mesh in device.meshes:
            yield from device.receive(step.op, step.result)
        for slot in released:
            device.values.pop(slot, None)
    return [device.value(slot) for slot in schedule.results]
