"""A driver as one function for each stage, with its loops unrolled."""

from collections.abc import Sequence
from heapq import heappop, heappush

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from mesh_dialect.analysis.schedule import Call, Receive, Schedule, Send, Slot, unroll
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.queries import ProcessLinearIndexOp
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.ir.types import element_of, is_dynamic, is_tensor, shape_of
from mesh_dialect.passes.mesh_to_mpi import layouts
from mesh_dialect.passes.mesh_to_mpi.conversions import look_up
from mesh_dialect.passes.mesh_to_mpi.library import Library
from mesh_dialect.passes.mesh_to_mpi.transfers import TAGS_PER_TRANSFER, Transfers
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import static_shape
from mesh_dialect.sharding.mesh import Mesh

Stage = frozenset[str | None]
"""Devices that are in the same meshes do the same steps."""


def _tags(schedule: Schedule) -> dict[Slot, int]:
    """Transfers that are in flight together may be received in another order, so theirs differ."""
    tags: dict[Slot, int] = {}
    free: list[int] = []
    unused = 0
    for step in schedule.steps:
        if isinstance(step, Send):
            if not free:
                free, unused = [unused], unused + TAGS_PER_TRANSFER
            tags[step.result] = heappop(free)
        elif isinstance(step, Receive):
            heappush(free, tags[step.result])
    return tags


class _Writer:
    def __init__(self, schedule: Schedule, build: DeviceBuilder, library: Library) -> None:
        self.schedule, self.build, self.library = schedule, build, library
        self.transfers, self.tags = Transfers(build, library), _tags(schedule)

    def driver(self, arguments: Sequence[SSAValue]) -> Sequence[SSAValue]:
        build, of_device = self.build, [*map(self.schedule.meshes_with, self.schedule.devices)]
        stages = list(dict.fromkeys(of_device))
        position = build.value(ProcessLinearIndexOp(build.mesh_name))
        self.transfers.communicator()
        own = look_up(build, [*map(stages.index, of_device)], position, INDEX)

        def one_of(numbers: range) -> Sequence[SSAValue]:
            if len(numbers) == 1:
                return self._run_stage(numbers[0], stages[numbers[0]], arguments)
            middle, branches = len(numbers) // 2, []
            for half in (numbers[:middle], numbers[middle:]):
                with build.inside(block := Block()):
                    build.add(scf.YieldOp(*one_of(half)))
                branches.append(Region(block))
            is_first = build.compare("ult", own, numbers[middle])
            types = [slot.type for slot in self.schedule.results]
            return build.add(scf.IfOp(is_first, types, *branches)).results

        return one_of(range(len(stages)))

    def _run_stage(self, number: int, stage: Stage, given: Sequence[SSAValue]) -> list[SSAValue]:
        build, schedule = self.build, self.schedule
        pairs = zip(schedule.arguments, given, strict=True)
        arguments = {slot: value for slot, value in pairs if slot.mesh in stage}
        results = [slot for slot in dict.fromkeys(schedule.results) if slot.mesh in stage]

        def body(*own: SSAValue) -> list[SSAValue]:
            return self._steps(stage, dict(zip(arguments, own, strict=True)), results)

        name, types = (build.mesh_name, "stage", number), [slot.type for slot in results]
        returned = self.library.helper(build, name, body, [*arguments.values()], types)
        held = dict(zip(results, returned, strict=True))
        return [held.get(slot) or self._undefined(slot) for slot in schedule.results]

    def _undefined(self, slot: Slot) -> SSAValue:
        build = self.build
        if slot.type == element_of(slot.type):
            return build.scalar(0, slot.type)
        sizes = [build.index(0) if size is None else size for size in shape_of(slot.type)]
        return build.empty(sizes, element_of(slot.type))

    def _steps(
        self, stage: Stage, values: dict[Slot, SSAValue], results: Sequence[Slot]
    ) -> list[SSAValue]:
        def value(slot: Slot) -> SSAValue:
            return (
                values[slot]
                if slot.constant is None
                else self.build.scalar(slot.constant, slot.type)
            )

        for step in self.schedule.steps:
            self.build.location = step.op.location
            with errors_at(step.op):
                if isinstance(step, Call) and step.mesh in stage:
                    made = self._call(step, [*map(value, step.operands)])
                    values.update(zip(step.results, made, strict=True))
                elif isinstance(step, Send) and step.operand.mesh in stage:
                    self.transfers.send(step.op, values[step.operand], self.tags[step.result])
                elif isinstance(step, Receive) and step.result.mesh in stage:
                    values[step.result] = self.transfers.receive(step.op, self.tags[step.result])
        return [*map(value, results)]

    def _call(self, step: Call, operands: Sequence[SSAValue]) -> list[SSAValue]:
        """Results are copied into the caller's buffers, which MLIR frees after their last use.

        What a call returns it would free only at the end, after all microbatches. Scalars go
        the same way, since LLVM 22 takes a returned one for an alias of the call's buffers.
        """
        build, results = self.build, step.op.results
        buffers = {
            i: layouts.new_buffer(build, layouts.count_of(build, static_shape(v)), element_of(v))
            for i, v in enumerate(results)
            if not is_dynamic([v])
        }

        def body(*given: SSAValue) -> list[SSAValue]:
            inputs, outputs = given[: len(operands)], given[len(operands) :]
            made = build.add(func.CallOp(step.op.callee, inputs, step.op.result_types)).results
            for i, buffer in zip(buffers, outputs, strict=True):
                tensor = made[i] if is_tensor(made[i]) else build.full([], made[i])
                layouts.copy_into(build, tensor, buffer)
            return [value for i, value in enumerate(made) if i not in buffers]

        types = [result.type for i, result in enumerate(results) if i not in buffers]
        name, arguments = (step.callee.sym_name.data, "into"), [*operands, *buffers.values()]
        others = iter(self.library.helper(build, name, body, arguments, types))

        def read(i: int) -> SSAValue:
            tensor = layouts.tensor_of(build, buffers[i], static_shape(results[i]))
            return tensor if is_tensor(results[i]) else build.element(tensor)

        return [read(i) if i in buffers else next(others) for i in range(len(results))]


def lower_driver(module: ModuleOp, driver: func.FuncOp, library: Library) -> None:
    """What it writes still asks for the device's position with `mesh` ops."""
    schedule = unroll(driver)
    name = unused_name(f"{driver.sym_name.data}.devices", symbol_names(module))
    everywhere = MeshOp(name, Mesh([len(schedule.devices)], schedule.devices))
    module.body.block.insert_op_before(everywhere, driver)
    build = DeviceBuilder(block := Block(arg_types=driver.body.block.arg_types), everywhere)
    build.location = driver.location
    build.add(func.ReturnOp(*_Writer(schedule, build, library).driver(block.args)))
    driver.body.erase_block(driver.body.block)
    driver.body.add_block(block)
