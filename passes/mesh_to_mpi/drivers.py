"""A driver as one function for each stage, with its loops unrolled."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Attribute, Block, Region, SSAValue

from mesh_dialect.analysis.schedule import Call, Receive, Schedule, Send, Slot, unroll
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.queries import ProcessLinearIndexOp
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.ir.types import element_of, is_tensor, known_product, shape_of
from mesh_dialect.passes.mesh_to_mpi import layouts
from mesh_dialect.passes.mesh_to_mpi.conversions import look_up
from mesh_dialect.passes.mesh_to_mpi.library import Library, Name
from mesh_dialect.passes.mesh_to_mpi.transfers import TAGS_PER_TRANSFER, Transfers
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX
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


class _Results:
    """A buffer for each result of static shape, which the callee fills.

    MLIR frees such a buffer after its last use, but what a call returns only at the end, after all
    microbatches. Scalars get one too: LLVM 22 takes a returned one for an alias of the operands.
    """

    def __init__(self, build: DeviceBuilder, types: Sequence[Attribute]) -> None:
        self._build, self.types = build, types
        self.buffers = {
            i: layouts.new_buffer(build, known_product(shape_of(type_)), element_of(type_))
            for i, type_ in enumerate(types)
            if None not in shape_of(type_)
        }
        self.dynamic = [i for i in range(len(types)) if i not in self.buffers]

    def read(self, dynamic: Sequence[SSAValue]) -> list[SSAValue]:
        values = dict(zip(self.dynamic, dynamic, strict=True))
        for i, buffer in self.buffers.items():
            sizes = [size or 0 for size in shape_of(self.types[i])]
            tensor = layouts.tensor_of(self._build, buffer, sizes)
            is_scalar = not isinstance(self.types[i], TensorType)
            values[i] = self._build.element(tensor) if is_scalar else tensor
        return [values[i] for i in range(len(self.types))]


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
        results = _Results(build, [slot.type for slot in self.schedule.results])

        def one_of(numbers: range) -> Sequence[SSAValue]:
            if len(numbers) == 1:
                return self._stage(numbers[0], stages[numbers[0]], arguments, results)
            middle, branches = len(numbers) // 2, []
            for half in (numbers[:middle], numbers[middle:]):
                with build.inside(block := Block()):
                    build.add(scf.YieldOp(*one_of(half)))
                branches.append(Region(block))
            is_first = build.compare("ult", own, numbers[middle])
            types = [results.types[i] for i in results.dynamic]
            return build.add(scf.IfOp(is_first, types, *branches)).results

        return results.read(one_of(range(len(stages))))

    def _fill(
        self,
        name: Name,
        compute: Callable[..., Sequence[SSAValue]],
        operands: Sequence[SSAValue],
        results: _Results,
        numbers: Sequence[int],
    ) -> dict[int, SSAValue]:
        """Calls a function that computes the results `numbers`. Gives those without a buffer."""
        build = self.build
        buffers = {i: results.buffers[i] for i in numbers if i in results.buffers}
        returned = [i for i in numbers if i not in buffers]

        def body(*given: SSAValue) -> list[SSAValue]:
            made = dict(zip(numbers, compute(*given[: len(operands)]), strict=True))
            for i, buffer in zip(buffers, given[len(operands) :], strict=True):
                tensor = made[i] if is_tensor(made[i]) else build.full([], made[i])
                layouts.copy_into(build, tensor, buffer)
            return [made[i] for i in returned]

        arguments, types = [*operands, *buffers.values()], [results.types[i] for i in returned]
        values = self.library.helper(build, name, body, arguments, types)
        return dict(zip(returned, values, strict=True))

    def _stage(
        self, number: int, stage: Stage, given: Sequence[SSAValue], results: _Results
    ) -> list[SSAValue]:
        """Gives the results without a buffer. Those of other stages are empty."""
        build, schedule = self.build, self.schedule
        pairs = zip(schedule.arguments, given, strict=True)
        arguments = {slot: value for slot, value in pairs if slot.mesh in stage}
        own = {i: slot for i, slot in enumerate(schedule.results) if slot.mesh in stage}

        def compute(*values: SSAValue) -> list[SSAValue]:
            return self._steps(stage, dict(zip(arguments, values, strict=True)), [*own.values()])

        def empty(type_: Attribute) -> SSAValue:
            sizes = [build.index(0) if size is None else size for size in shape_of(type_)]
            return build.empty(sizes, element_of(type_))

        name = build.mesh_name, "stage", number
        made = self._fill(name, compute, [*arguments.values()], results, [*own])
        return [made[i] if i in own else empty(results.types[i]) for i in results.dynamic]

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
        build, types = self.build, step.op.result_types

        def compute(*values: SSAValue) -> Sequence[SSAValue]:
            return build.add(func.CallOp(step.op.callee, values, types)).results

        name, results = (step.callee.sym_name.data, "into"), _Results(build, types)
        made = self._fill(name, compute, operands, results, range(len(types)))
        return results.read([*made.values()])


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
