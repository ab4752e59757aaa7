"""A driver with its own loops and branches, which every device runs.

Each tensor becomes the address of a tile on the heap, or 0 on the devices that do not hold it. The
block that defines a tensor has a reference to the tile, and gives that up at the last use.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, TensorType, UnitAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mesh_dialect.analysis.schedule import Call, Schedule, Send, unroll
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.passes.mesh_to_mpi import layouts
from mesh_dialect.passes.mesh_to_mpi.groups import is_member
from mesh_dialect.passes.mesh_to_mpi.heap import Heap, Tiles
from mesh_dialect.passes.mesh_to_mpi.library import Library
from mesh_dialect.passes.mesh_to_mpi.messages import Messages
from mesh_dialect.passes.mesh_to_mpi.scf_builder import counted_loop, when
from mesh_dialect.passes.mesh_to_mpi.transfers import Transfers
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.sharding.mesh import Mesh


def _lowered(type_: Attribute) -> Attribute:
    return INDEX if isinstance(type_, TensorType) else type_


def _reads(op: Operation) -> Counter[SSAValue]:
    """How often `op` and the ops inside it use each value."""
    return Counter(value for inner in op.walk() for value in inner.operands)


class _Writer:
    def __init__(self, schedule: Schedule, build: DeviceBuilder, library: Library) -> None:
        self._schedule = schedule
        self._build, self._library = build, library
        self._calls = {step.op: step for step in schedule.steps if isinstance(step, Call)}
        self._moves = dict.fromkeys(step.op for step in schedule.steps if isinstance(step, Send))
        self._transfers = Transfers(build, library, [*self._moves])
        self._tiles = Tiles(build, library)
        self._messages = Messages(build, library)
        self._values: dict[SSAValue, SSAValue] = {}

    def driver(self, body: Block, given: Sequence[SSAValue]) -> list[SSAValue]:
        self._transfers.communicator()
        for old, new, slot in zip(body.args, given, self._schedule.arguments, strict=True):
            self._values[old] = self._borrow(new, slot.mesh) if is_tensor(new) else new
        # The body does not own the arguments, so no task may overwrite them.
        values = self._block(body, owned=())
        assert body.last_op is not None
        results = [
            self._hand_over(value, type_) if isinstance(type_, TensorType) else value
            for value, type_ in zip(values, body.last_op.operand_types, strict=True)
        ]
        self._messages.finish_sends()
        for argument in filter(is_tensor, body.args):
            self._transfers.release(self._values[argument])
        return results

    def _zeros(self, types: Sequence[Attribute]) -> list[SSAValue]:
        """What a device has for values that it does not hold."""
        return [self._build.scalar(0, _lowered(type_)) for type_ in types]

    def _borrow(self, argument: SSAValue, mesh: str | None) -> SSAValue:
        assert mesh is not None
        absent = partial(self._zeros, [INDEX])
        holds = is_member(self._build, self._library, mesh)
        return when(self._build, holds, lambda: [self._tiles.borrowing(argument)], absent)[0]

    def _hand_over(self, tile: SSAValue, type_: TensorType) -> SSAValue:
        """Moves `tile` into a buffer for the caller. A `?` of another stage's result is 0."""
        build, tiles = self._build, self._tiles
        sizes = [*shape_of(type_)]
        if None in sizes:
            sizes = when(
                build,
                build.compare("ne", tile, 0),
                lambda: [*map(build.index, tiles.sizes(tile, type_))],
                lambda: [build.index(size or 0) for size in shape_of(type_)],
            )
        sizes = [size or 0 for size in sizes]
        buffer = layouts.new_buffer(build, layouts.count_of(build, sizes), element_of(type_))

        def fill() -> None:
            self._transfers.await_tile(tile)
            layouts.copy_buffer(build, tiles.buffer(tile, type_), buffer)

        Heap(build, self._library).if_present(tile, fill)
        self._transfers.release(tile)
        return build.cast(layouts.tensor_of(build, buffer, sizes), type_)

    def _block(self, block: Block, owned: Sequence[SSAValue]) -> list[SSAValue]:
        """Gives what it yields, with a reference to each tile."""
        last_users = {value: op for op in block.ops for value in _reads(op)}
        held: set[SSAValue] = set()

        def define(values: Sequence[SSAValue]) -> None:
            for value in filter(is_tensor, values):
                if value in last_users:
                    held.add(value)
                else:
                    self._transfers.release(self._values[value])

        define(owned)
        results: Sequence[SSAValue] = ()
        for op in block.ops:
            reads = _reads(op)
            ending = [value for value in reads if value in held and last_users[value] is op]
            # A branch runs once, so it can give up what it reads. A loop's body cannot.
            is_branch = isinstance(op, scf.IfOp)
            given_up = [v for v in ending if is_branch or (reads[v] == 1 and v in op.operands)]
            self._build.location = op.location
            with errors_at(op):
                results = self._op(op, given_up)
            for value in ending:
                if value not in given_up:
                    self._transfers.release(self._values[value])
            if op.next_op is not None:
                self._values.update(zip(op.results, results, strict=True))
                define(op.results)
        return [*results]

    def _op(self, op: Operation, given_up: Sequence[SSAValue]) -> Sequence[SSAValue]:
        """Takes over the references to the values that are `given_up`."""
        build = self._build
        operands = [self._values[value] for value in op.operands]
        if op.next_op is None:
            return self._references(op.operands, given_up)
        if isinstance(op, scf.ForOp):
            start, stop, step = operands[:3]
            carried = self._references(op.iter_args, given_up)
            trip = partial(self._trip, op.body.block)
            return counted_loop(build, start, stop, trip, carried, step)
        if isinstance(op, scf.IfOp):
            blocks = [region.first_block or Block() for region in op.regions]
            return when(build, operands[0], *(partial(self._block, b, given_up) for b in blocks))
        if isinstance(op, func.CallOp) and op in self._calls:
            return self._call(self._calls[op], operands, given_up)
        if isinstance(op, TransferOp) and op in self._moves:
            target = self._transfers.start(op, operands[0])
            if given_up:
                self._transfers.release(operands[0])
            return [target]
        has_tensors = any(map(is_tensor, (*op.operands, *op.results)))
        if has_tensors or op.regions or isinstance(op, func.CallOp):  # It never runs.
            return self._zeros(op.result_types)
        return build.add(op.clone(dict(zip(op.operands, operands, strict=True)))).results

    def _trip(self, block: Block, *arguments: SSAValue) -> list[SSAValue]:
        self._values.update(zip(block.args, arguments, strict=True))
        return self._block(block, owned=block.args)

    def _references(
        self, values: Sequence[SSAValue], given_up: Collection[SSAValue]
    ) -> list[SSAValue]:
        for value in values:
            if is_tensor(value) and value not in given_up:
                self._tiles.retain(self._values[value])
        return [self._values[value] for value in values]

    def _call(
        self, step: Call, operands: Sequence[SSAValue], given_up: Collection[SSAValue]
    ) -> Sequence[SSAValue]:
        build, types = self._build, step.op.result_types
        writable = [n for n, value in enumerate(step.op.operands) if value in given_up]

        def body(*operands: SSAValue) -> Sequence[SSAValue]:
            runs = is_member(build, self._library, step.mesh)
            run = partial(self._run_task, step.op, operands, writable)
            return when(build, runs, run, partial(self._zeros, types))

        name = build.mesh_name, "call", step.callee.sym_name.data, *writable
        return self._library.helper(build, name, body, operands, [*map(_lowered, types)])

    def _run_task(
        self, call: func.CallOp, operands: Sequence[SSAValue], writable: Sequence[int]
    ) -> list[SSAValue]:
        """The task may compute in the operands that are `writable`, which are then freed."""
        build, tiles = self._build, self._tiles
        self._messages.poll_sends()
        arguments, spent = [], []
        for number, (value, type_) in enumerate(zip(operands, call.operand_types, strict=True)):
            if isinstance(type_, TensorType):
                self._transfers.await_tile(value)
                if number in writable:
                    value = tiles.unshared(value, type_)
                    spent.append(value)
                value = tiles.tensor(value, type_, writable=number in writable)
            arguments.append(value)
        made = build.add(func.CallOp(call.callee, arguments, call.result_types)).results
        results = [tiles.copy_of(value) if is_tensor(value) else value for value in made]
        for tile in spent:
            tiles.drop(tile)
        return results


def lower_driver(module: ModuleOp, driver: func.FuncOp, library: Library) -> None:
    """What it writes still asks for the device's position with `mesh` ops."""
    schedule = unroll(driver, fold=True)
    name = unused_name(f"{driver.sym_name.data}.devices", symbol_names(module))
    everywhere = MeshOp(name, Mesh([len(schedule.devices)], schedule.devices))
    module.body.block.insert_op_before(everywhere, driver)
    old = driver.body.block
    build = DeviceBuilder(new := Block(arg_types=old.arg_types), everywhere)
    build.location = driver.location
    build.add(func.ReturnOp(*_Writer(schedule, build, library).driver(old, new.args)))
    driver.body.erase_block(old)
    driver.body.add_block(new)
    # Inlined, an argument's last use would be the op that takes its address.
    driver.attributes["no_inline"] = UnitAttr()
