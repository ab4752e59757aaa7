"""`mesh-schedule`: joins small collectives, and orders per-device code for overlap."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mesh_dialect.analysis.bundle_fragments import bundle_reader
from mesh_dialect.analysis.calls import callees_first, entry_functions, reachable_ops
from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.listings import Lister
from mesh_dialect.analysis.memory import Liveness
from mesh_dialect.cost.arranging import Arranger
from mesh_dialect.cost.listing import Item
from mesh_dialect.cost.sequences import Sequences
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.symbols import modules_in
from mesh_dialect.ir.tasks import is_driver, task_mesh
from mesh_dialect.machine.machine import Machine
from mesh_dialect.passes.buffers import read_tiles_as_tensors, restore_buffers
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.rules.local.bundles import Bundled
from mesh_dialect.rules.local.tensors import TensorBuilder


def _write(sequences: Sequences, settled: Collection[FuncOp]) -> None:
    for listing, sequence in sequences.items():
        blocks = {item.origin.parent for item in listing.items}
        if len(blocks) > 1:  # A control-flow graph keeps its order.
            continue
        if any(function.is_ancestor(listing.items[0].origin) for function in settled):
            continue
        build = TensorBuilder(blocks.pop())
        packed: dict[Item, tuple[Bundled, int, SSAValue]] = {}
        for entry in sequence:
            if not isinstance(entry, Item):
                members = [member.origin for member in entry]
                bundled = Bundled(members, members[0].group_size())
                result = bundled.send(build, [member.input for member in members])
                packed.update((member, (bundled, n, result)) for n, member in enumerate(entry))
            elif entry in packed:
                _unpack(build, entry.origin, *packed[entry])
            else:
                build.block.add_op(build.block.detach_op(entry.origin))
        for member in packed:
            build.block.erase_op(member.origin)


def _unpack(
    build: TensorBuilder, member: CollectiveOp, bundled: Bundled, number: int, packed: SSAValue
) -> None:
    result = bundled.unpack(build, number, packed)
    result.name_hint = member.result.name_hint
    member.result.replace_all_uses_with(result)


def _arrange(
    function: FuncOp,
    lister: Lister,
    machine: Machine,
    headroom: float,
    settled: Collection[FuncOp],
    is_entry: bool,
) -> None:
    """With its callees, but for those that are `settled`."""
    given_up = frozenset(donated(function)) if is_entry else None
    arranger = Arranger(machine, bundle_reader(lister), given_up)
    arrangement = arranger.arranged(lister.function(function), headroom)
    if arrangement.bundles:
        _write(arrangement.bundles, settled)
        lister.forget_order()
        arrangement = arranger.ordered(lister.function(function), arrangement.headroom)
    _write(arrangement.order, settled)


def _roots(entry: FuncOp) -> list[FuncOp]:
    """The functions that run as a whole: a driver's tasks, or else the entry itself."""
    return [*filter(task_mesh, callees_first(entry))] if is_driver(entry) else [entry]


def _peaks(entry: FuncOp, liveness: Liveness) -> dict[FuncOp, int]:
    """For each root, that of the fullest device that runs it."""
    if not is_driver(entry):
        return {entry: liveness.peak_bytes(entry)}
    peaks: dict[FuncOp, int] = {}
    for stage, memory in liveness.stages(entry).items():
        for task in stage.tasks:
            peaks[task] = max(peaks.get(task, 0), memory.peak_bytes)
    return peaks


def _shared_callees(entries: Sequence[FuncOp]) -> dict[FuncOp, list[FuncOp]]:
    """Those with collectives that several roots reach, callees first. Each has their entries."""
    users = defaultdict(list)
    for entry in entries:
        for root in _roots(entry):
            for callee in callees_first(root):
                users[callee].append(entry)
    return {
        callee: own
        for callee, own in users.items()
        if len(own) > 1 and any(isinstance(op, CollectiveOp) for op in reachable_ops(callee))
    }


def schedule(entries: Sequence[FuncOp], machine: Machine, limit: int) -> None:
    """A shared callee comes first, and takes only the memory that all its entries can spare."""
    shared = _shared_callees(entries)
    settled: list[FuncOp] = []
    for callee, users in shared.items():
        peak = max(map(Liveness().peak_bytes, users))
        _arrange(callee, Lister(), machine, max(limit - peak, 0), settled, is_entry=False)
        settled.append(callee)
    for entry in entries:
        liveness = Liveness()
        for root, peak in _peaks(entry, liveness).items():
            lister = liveness.lister if root is entry else Lister()
            headroom = max(limit - peak, 0)
            _arrange(root, lister, machine, headroom, settled, is_entry=root is entry)


@dataclass(frozen=True)
class SchedulePass(PartitioningPass):
    """Joins small collectives, and orders per-device code so that the others run beside kernels.

    It needs `machine`, and does only what makes the estimated step faster. The peak stays within
    `memory-limit`, or else the machine's memory. `mesh-partition` runs it if there is a machine.
    """

    name = "mesh-schedule"

    def applies_to(self, module: ModuleOp) -> bool:
        return True

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        if self.target is None or self.limit is None:
            raise MeshError("mesh-schedule needs a machine, as in machine=h100-80gb", module)
        if not any(isinstance(op, CollectiveOp) for op in all_ops(module)):
            return
        read_tiles_as_tensors(module)
        for inner in modules_in(module):
            schedule(entry_functions(inner), self.target, self.limit)
        restore_buffers(module)
