"""A driver as its estimates see it: which devices work alike, and how often each step runs."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.schedule import Call, Send, unroll
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.tasks import is_driver
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of
from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.route import Route


@dataclass(frozen=True, eq=False)
class Stage:
    """The devices that belong to the same meshes. Only where meshes overlap are those several."""

    meshes: tuple[str, ...]
    """Of meshes with the same devices, only the first."""
    devices: tuple[int, ...]
    tasks: Counter[FuncOp] = field(default_factory=Counter, repr=False)
    """The times that it runs each."""

    @property
    def name(self) -> str:
        return " & ".join(f"@{name}" for name in self.meshes)


class TransferSeconds(NamedTuple):
    crossing: float
    relay: float


def transfer_seconds(
    route: Route, element_bytes: int, machine: Machine | None
) -> TransferSeconds | None:
    crossing = replace(route, relay=()).seconds(element_bytes, machine)
    relay = replace(route, crossing=()).seconds(element_bytes, machine)
    return None if crossing is None or relay is None else TransferSeconds(crossing, relay)


class Crossing:
    """A transfer, together with the copies of it that a schedule has made."""

    def __init__(self, op: TransferOp) -> None:
        self.op = op
        self.runs = 0
        self._element_bytes = byte_size(element_of(op.input))

    @cached_property
    def route(self) -> Route:
        return self.op.move.priced_route

    @cached_property
    def bytes_by_device(self) -> dict[int, int]:
        return self.route.bytes_by_device(self._element_bytes)

    @cached_property
    def collectives_by_device(self) -> Counter[int]:
        """The crossing and the relay each count as one."""
        crossing = {device for box in self.route.crossing for device in (box.sender, box.receiver)}
        shares = (own.replicas for own in self.route.relay if own.pieces and len(own.replicas) > 1)
        return Counter(crossing) + Counter({device for replicas in shares for device in replicas})

    def seconds(self, machine: Machine | None) -> TransferSeconds | None:
        return transfer_seconds(self.route, self._element_bytes, machine)


class Pipeline:
    """Long loops are folded, so its size does not grow with the number of microbatches."""

    def __init__(self, driver: FuncOp) -> None:
        self.driver = driver
        self.schedule = unroll(driver, fold=True)
        self.stages: list[Stage] = []
        self.stages_of: dict[str | None, list[Stage]] = defaultdict(list)
        """By mesh."""
        self._find_stages()
        self.crossing_of: dict[TransferOp, Crossing] = {}
        self._crossings: dict[Hashable, Crossing] = {}
        for step, runs in zip(self.schedule.steps, self.schedule.runs, strict=True):
            if isinstance(step, Call):
                for stage in self.stages_of[step.mesh]:
                    stage.tasks[step.callee] += runs
            elif isinstance(step, Send):
                self._crossing(step.op).runs += runs

    @property
    def crossings(self) -> Sequence[Crossing]:
        return list(self._crossings.values())

    def _crossing(self, op: TransferOp) -> Crossing:
        if op not in self.crossing_of:
            key = op.source, op.target, op.global_shape, op.direct, op.input.type, op.location
            if key not in self._crossings:
                self._crossings[key] = Crossing(op)
            self.crossing_of[op] = self._crossings[key]
        return self.crossing_of[op]

    def _find_stages(self) -> None:
        meshes_with: dict[int, list[str]] = defaultdict(list)
        first_with: dict[frozenset[int], str] = {}
        for name, mesh in self.schedule.meshes.items():
            first_with.setdefault(frozenset(mesh.devices), name)
            for device in mesh.devices:
                meshes_with[device].append(name)
        devices_in: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for device, names in meshes_with.items():
            devices_in[tuple(names)].append(device)
        firsts = set(first_with.values())
        for names, devices in devices_in.items():
            stage = Stage(tuple(name for name in names if name in firsts), tuple(sorted(devices)))
            self.stages.append(stage)
            for name in names:
                self.stages_of[name].append(stage)


def pipeline_of(function: FuncOp) -> Pipeline | None:
    """None unless `function` is a driver."""
    return Pipeline(function) if is_driver(function) else None
