"""A driver on XLA: an executable for each task, placed on its mesh, and a host that never waits.

Calls and copies are queued on the devices, which run them as their operands arrive.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.schedule import Call, Schedule, Send, Slot
from mesh_dialect.backends.xla.executable import Executable
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of
from mesh_dialect.resharding.boxes import Box
from mesh_dialect.resharding.route import Route
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.runtime.driver import box_in

Shards = Mapping[int, Any]
"""A value's tiles by global device id, each a `jax.Array` on that device."""
_Region = tuple[tuple[int, ...], tuple[int, ...]]
"""A corner and a shape."""
_Shapes = tuple[tuple[int, ...], ...]


def _as_bits(array: Any) -> Any:
    """XLA's CPU code moves narrow floats as wider ones, which changes NaNs and subnormals."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or jnp.finfo(array.dtype).bits not in (8, 16):
        return array
    return jax.lax.bitcast_convert_type(array, jnp.dtype(f"u{array.dtype.itemsize}"))


def _from_bits(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)


@cache
def _cutter(regions: tuple[_Region, ...]) -> Callable[[Any], list[Any]]:
    def cut(tile: Any) -> list[Any]:
        return [_from_bits(_as_bits(tile)[box_in(*region)], tile.dtype) for region in regions]

    return jax.jit(cut)


@cache
def _joiner(shape: tuple[int, ...], regions: tuple[_Region, ...]) -> Callable[..., Any]:
    def join(*pieces: Any) -> Any:
        tile = jnp.zeros(shape, _as_bits(pieces[0]).dtype)
        for (corner, _), piece in zip(regions, pieces, strict=True):
            tile = jax.lax.dynamic_update_slice(tile, _as_bits(piece), corner)
        return _from_bits(tile, pieces[0].dtype)

    return jax.jit(join)


def _donors(schedule: Schedule, donated: Collection[int]) -> dict[FuncOp, set[int]]:
    """The operands of each task that no call of it leaves in use, so results may overwrite them."""
    in_use = {slot for i, slot in enumerate(schedule.arguments) if i not in donated}
    for step in schedule.steps:
        if isinstance(step, Send) and step.op.route.kept:  # Its two ends may share a buffer.
            in_use.update((step.operand, step.result))
    donors: dict[FuncOp, set[int]] = {}
    for step, released in zip(schedule.steps, schedule.released, strict=True):
        if isinstance(step, Call):
            reads = Counter(step.operands)
            ending = {slot for slot in released if reads[slot] == 1 and slot.mesh} - in_use
            free = {i for i, slot in enumerate(step.operands) if slot in ending}
            donors[step.callee] = donors.get(step.callee, free) & free
    return donors


def _shared_results(schedule: Schedule) -> set[int]:
    """The results whose buffers an argument, a constant or an earlier result may have too."""
    sends = (step for step in schedule.steps if isinstance(step, Send))
    taken = {*schedule.arguments, *(send.result for send in sends if send.op.route.kept)}
    shared = set()
    for number, slot in enumerate(schedule.results):
        if slot in taken or slot.constant is not None:
            shared.add(number)
        taken.add(slot)
    return shared


class DriverExecutable:
    def __init__(
        self,
        module: ModuleOp,
        schedule: Schedule,
        devices: Mapping[int, Any],
        donated: Collection[int] = (),
    ) -> None:
        """`devices` has JAX's device for each id. A run may overwrite `donated` arguments."""
        self._donors = _donors(schedule, donated)
        self._shared_results = _shared_results(schedule)
        self._module = module
        self.schedule = schedule
        self._devices = devices
        self._executables: dict[tuple[FuncOp, _Shapes], Executable] = {}
        self._routes: dict[TransferOp, Route] = {}
        self._scalars: dict[tuple[object, ...], Any] = {}

    def run(self, arguments: Sequence[Shards]) -> list[Shards]:
        """Returns as soon as all is queued. Each result has buffers of its own."""
        values = dict(zip(self.schedule.arguments, arguments, strict=True))

        def value(slot: Slot, devices: Sequence[int]) -> Shards:
            if slot.constant is None:
                return values[slot]
            return {device: self._scalar(slot, device) for device in devices}

        with jax.enable_x64(True):
            for step, released in zip(self.schedule.steps, self.schedule.released, strict=True):
                if isinstance(step, Call):
                    devices = self.schedule.meshes[step.mesh].devices
                    results = self._call(step, [value(slot, devices) for slot in step.operands])
                    values.update(zip(step.results, results, strict=True))
                elif isinstance(step, Send):
                    values[step.result] = self._transfer(step.op, values[step.operand])
                for slot in released:
                    del values[slot]
            results = [value(slot, self.schedule.devices) for slot in self.schedule.results]
            for number in self._shared_results:
                results[number] = jax.device_put(results[number], may_alias=False)
            return results

    def _scalar(self, slot: Slot, device: int) -> Any:
        if (key := (repr(slot.constant), slot.type, device)) not in self._scalars:
            number = np.array(slot.constant, dtype_of(slot.type))
            self._scalars[key] = jax.device_put(number, self._devices[device])
        return self._scalars[key]

    def compile_all(self) -> dict[str, Executable]:
        """By task, for static shapes. Otherwise a run compiles each when it first calls it."""
        calls = {s.callee.sym_name.data: s for s in self.schedule.steps if isinstance(s, Call)}
        return {
            name: self._compiled(call, tuple(tuple(static_shape(v)) for v in call.op.operands))
            for name, call in calls.items()
        }

    def _compiled(self, step: Call, shapes: _Shapes) -> Executable:
        if (key := (step.callee, shapes)) not in self._executables:
            name, mesh = step.callee.sym_name.data, self.schedule.meshes[step.mesh]
            self._executables[key] = Executable(
                self._module, name, mesh, self._devices, shapes, self._donors[step.callee]
            )
        return self._executables[key]

    def _call(self, step: Call, operands: Sequence[Shards]) -> list[Shards]:
        mesh = self.schedule.meshes[step.mesh]
        shapes = tuple(operand[mesh.devices[0]].shape for operand in operands)
        replicas = [[operand[device] for device in mesh.devices] for operand in operands]
        results = self._compiled(step, shapes).start(replicas)
        return [dict(zip(mesh.devices, shards, strict=True)) for shards in results]

    def _transfer(self, op: TransferOp, source: Shards) -> Shards:
        if op not in self._routes:
            self._routes[op] = op.route
        route, shape = self._routes[op], tuple(static_shape(op.result))
        pieces: dict[int, dict[_Region, Any]] = {device: {} for device in route.target.devices}

        def deliver(boxes: Sequence[Box], arrays: Sequence[Any]) -> None:
            moved = jax.device_put(list(arrays), [self._devices[box.receiver] for box in boxes])
            for box, piece in zip(boxes, moved, strict=True):
                pieces[box.receiver][box.target, box.shape] = piece

        boxes, arrays = [], []
        for device in route.source.devices:
            own, tile = route.by_device[device], source[device]
            regions = tuple((box.source, box.shape) for box in own.kept + own.crossing.sent)
            is_whole = all(size == tile.shape for _, size in regions)
            boxes += own.kept + own.crossing.sent
            arrays += [tile] * len(regions) if is_whole else _cutter(regions)(tile)
        deliver(boxes, arrays)
        deliver(
            route.relay_boxes,
            [pieces[box.sender][box.source, box.shape] for box in route.relay_boxes],
        )
        return {device: self._joined(op, shape, own, device) for device, own in pieces.items()}

    def _joined(
        self, op: TransferOp, shape: tuple[int, ...], pieces: dict[_Region, Any], device: int
    ) -> Any:
        if not pieces:
            padding = np.zeros(shape, dtype_of(element_of(op.result)))
            return jax.device_put(padding, self._devices[device])
        first = next(iter(pieces.values()))
        return first if first.shape == shape else _joiner(shape, tuple(pieces))(*pieces.values())
