"""A function that is ready to run: its meshes, with every `?` bound, and its global signature."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np
from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, i64
from xdsl.ir import Attribute, Operation

from mesh_dialect.analysis.calls import find_function, reachable_ops
from mesh_dialect.analysis.dependence import elements_behind
from mesh_dialect.analysis.memory import Liveness
from mesh_dialect.analysis.schedule import Call, Schedule, Slot, access_of, unroll
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.buffer_marks import output_names
from mesh_dialect.ir.interface import DEFAULT_VALUE, INTERFACE, GlobalTensor, read_interface
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.queries import MeshShapeOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import functions_of, meshes_of
from mesh_dialect.ir.tasks import is_driver, is_driver_op
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.limits import MAX_SIMULATED_BYTES, MAX_SIMULATED_DEVICES
from mesh_dialect.runtime.driver import Execution, run_driver
from mesh_dialect.runtime.interpreter import Interpreter, body_of
from mesh_dialect.runtime.mesh_shapes import MeshShape, dividing_shape, match_mesh_shape
from mesh_dialect.runtime.numbers import Arrays, is_inexact
from mesh_dialect.runtime.tolerance import tolerance_of
from mesh_dialect.sharding.mesh import Mesh, Shape, positions_in, same_devices


def _dtype_or_none(type_: Attribute) -> np.dtype | None:
    try:
        return dtype_of(element_of(type_))
    except ValueError:
        return None


def _bytes_on_all_devices(schedule: Schedule) -> int:
    """At the peak, if the steps run one after another."""
    liveness = Liveness(compiled=False)

    def total(slots: Sequence[Slot]) -> int:
        return sum(s.tile_bytes * schedule.meshes[s.mesh].size for s in slots if s.mesh)

    held = peak = total(schedule.arguments)
    for step, released in zip(schedule.steps, schedule.released, strict=True):
        if isinstance(step, Call):
            inside = liveness.peak_bytes(step.callee) * schedule.meshes[step.mesh].size
            peak = max(peak, held - total(step.operands) + inside)
        held += total(access_of(step).writes)
        peak, held = max(peak, held), held - total(released)
    return peak


class Program:
    """A function that was not partitioned, and does not ask for its device, runs on one device."""

    def __init__(
        self,
        module: ModuleOp,
        entry: str,
        mesh_shape: MeshShape = None,
        per_device: bool = False,
        original: "Program | None" = None,
    ) -> None:
        """With `per_device`, arrays have a leading device dimension in place of a sharding.

        The annotations of `original`, from which this was partitioned, guide default mesh sizes.
        """
        self.module, self.name, self.per_device = module, entry, per_device
        self.function = find_function(module, entry)
        self.arguments = body_of(self.function).args
        self.result_types = self.function.function_type.outputs.data
        self.result_names = output_names(self.function)
        for type_ in (*(argument.type for argument in self.arguments), *self.result_types):
            if _dtype_or_none(type_) is None:
                raise MeshError(
                    f"cannot run @{entry}: the type {type_} is not supported", self.function
                )
        self.ops = reachable_ops(self.function)
        self.interface = read_interface(self.function)
        self._mesh_ops = [op for op in self.ops if isinstance(op, OnMeshOp)]
        self.meshes = self._bind_meshes(match_mesh_shape(module, mesh_shape), original or self)
        self.schedule = self._schedule()
        self.mesh = self._choose_mesh(original)
        """For a driver, the devices of all its meshes in a row."""

    def _schedule(self) -> Schedule | None:
        if (op := next(filter(is_driver_op, self.ops), None)) is None:
            return None
        if not is_driver(self.function):
            cause = f"@{self.name} calls a driver, which can only be an entry itself"
            raise MeshError(f"{cause}; choose it with --entry", op)
        if self.per_device:
            cause = "its devices take different arguments, so it cannot run with --per-device"
            raise MeshError(f"@{self.name} is on several meshes; {cause}", self.function)
        return unroll(self.function)

    def start(self, device: int, interpreter: Interpreter, arguments: Arrays) -> Execution:
        """The part of the device with this global id."""
        if self.schedule:
            return run_driver(self.schedule, device, interpreter, arguments)
        return interpreter.run_function(self.function, arguments)

    def holds(self, number: int, device: int) -> bool:
        """Whether a device has a tile of an argument. Results count on from the arguments."""
        if self.schedule is None:
            return True
        name = (self.schedule.arguments + self.schedule.results)[number].mesh
        return name is None or device in self.meshes[name].devices

    def like(self, other: "Program") -> "Program":
        """This function with the mesh sizes of `other`, and taking the same arrays."""
        shapes = {n: mesh.static_shape for n, mesh in other.meshes.items() if n in self.meshes}
        if self.per_device == other.per_device and all(
            self.meshes[name].shape == shape for name, shape in shapes.items()
        ):
            return self
        return Program(self.module, self.name, shapes, other.per_device)

    def bound_module(self) -> ModuleOp:
        """The module with its `?` axes bound, for a back end. Tensor types stay as they are."""
        dynamic = {name for name, mesh in meshes_of(self.module).items() if not mesh.is_static}
        if not dynamic:
            return self.module
        copy = self.module.clone()
        for function in functions_of(copy).values():
            # Its record would no longer match its types.
            if (interface := read_interface(function)) and dynamic.intersection(interface.meshes):
                del function.attributes[INTERFACE]
        for op in copy.ops:
            if isinstance(op, MeshOp):
                op.shape = DenseArrayBase.from_list(i64, self.meshes[op.sym_name.data].static_shape)
        return copy

    @property
    def is_hand_written(self) -> bool:
        """Whether this is per-device code that has no record of a global signature."""
        ops = (op for op in self._mesh_ops if MANUAL not in op.attributes)
        return not self.interface and not all(isinstance(op, MeshShapeOp) for op in ops)

    def _sharded_tensors(self) -> Iterator[GlobalTensor]:
        if self.interface:
            yield from filter(None, (*self.interface.arguments, *self.interface.results))
        for op in self.ops:
            if isinstance(op, ShardOp):
                yield GlobalTensor(shape_of(op.src), op.placement)

    def _bind_meshes(self, given: Mapping[str, Sequence[int]], guide: "Program") -> dict[str, Mesh]:
        meshes = meshes_of(self.module)
        for name, mesh in meshes.items():
            if not mesh.is_static:
                tensors = [*self._sharded_tensors(), *guide._sharded_tensors()]
                shape = given.get(name) or dividing_shape(name, mesh, tensors)
                with errors_at(self.function, f"@{name}: "):
                    meshes[name] = Mesh(shape, axis_names=mesh.axis_names)
        return meshes

    def _choose_mesh(self, original: "Program | None") -> Mesh:
        if self.schedule:
            devices = self.schedule.devices
            return self._within_limit(self.name, Mesh([len(devices)], devices))
        users: dict[str, Operation] = {}
        if self.interface:
            users = dict.fromkeys(self.interface.meshes, self.function)
            users |= {t.placement.mesh: self.function for t in self._sharded_tensors()}
        for op in self._mesh_ops:
            if not isinstance(op, MeshShapeOp):
                users.setdefault(op.mesh_name, op)
        if not users and self.per_device and original:
            return original.mesh  # All of its collectives were optimized away.
        if not users:
            is_implied = self.per_device and len(self.meshes) == 1
            return next(iter(self.meshes.values())) if is_implied else Mesh([1])
        first, *others = users
        mesh = self._within_limit(first, self.meshes[first])
        for name in others:
            if not same_devices(mesh, self.meshes[name]):
                raise MeshError(
                    f"@{self.name} uses both @{first} and @{name}, which lie on different devices",
                    users[name],
                )
        return mesh

    def _within_limit(self, name: str, mesh: Mesh) -> Mesh:
        if mesh.size > MAX_SIMULATED_DEVICES:
            raise MeshError(
                f"@{name} has {mesh.size} devices; the limit for a run is "
                f"{MAX_SIMULATED_DEVICES} (MAX_SIMULATED_DEVICES)",
                self.function,
            )
        return mesh

    @cached_property
    def _positions(self) -> dict[str, dict[int, int]]:
        return {name: positions_in(mesh) for name, mesh in self.meshes.items() if mesh.device_ids}

    def position_on(self, mesh_name: str, device: int) -> int:
        """Where the device with the global id `device` stands in a mesh."""
        positions = self._positions.get(mesh_name)
        return positions[device] if positions else device

    @cached_property
    def defaults(self) -> list[Attribute]:
        """The values of the last arguments, as far as these have any."""
        entries = reversed(self.function.arg_attrs.data if self.function.arg_attrs else ())
        values = takewhile(
            lambda value: value is not None, (entry.data.get(DEFAULT_VALUE) for entry in entries)
        )
        return [] if self.per_device else [value for value in values if value is not None][::-1]

    def argument_shape(self, number: int) -> Shape:
        """The shape of the array that a caller hands over."""
        local = shape_of(self.arguments[number])
        if self.per_device:
            return (self.mesh.size, *local)
        tensor = self.interface.arguments[number] if self.interface else None
        return local if tensor is None else tensor.shape

    @cached_property
    def tolerances(self) -> list[float]:
        """For each result, that of the coarsest float type among the values that it depends on."""
        tolerances = []
        for elements in elements_behind(self.function):
            dtypes = (dtype for dtype in map(_dtype_or_none, elements) if dtype is not None)
            tolerances.append(max(map(tolerance_of, filter(is_inexact, dtypes)), default=0.0))
        return tolerances

    def check_memory(self) -> None:
        """Refuses a simulation that cannot fit, before anything is allocated."""
        if self.schedule:
            needed = _bytes_on_all_devices(self.schedule)
        else:
            needed = self.mesh.size * Liveness(compiled=False).peak_bytes(self.function)
        if needed > MAX_SIMULATED_BYTES:
            raise MeshError(
                f"simulating @{self.name} on {self.mesh.size} device{'s' * (self.mesh.size > 1)} "
                f"takes {needed} bytes; the limit is {MAX_SIMULATED_BYTES} "
                "(MAX_SIMULATED_BYTES)",
                self.function,
            )
