"""From a staged function with global types and reshards to a driver, with tiles and transfers."""

from collections.abc import Iterable

from xdsl.dialects.builtin import FunctionType
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.pipeline_hosts import Reshard, guests_by_host
from mesh_dialect.diagnostics import errors_at
from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import GlobalTensor, Interface, blocks_in, write_interface
from mesh_dialect.ir.shard_op import ReshardOp
from mesh_dialect.ir.shardings import ENTRY, SHARDINGS, Entry, placements_in, write_shardings
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.tasks import STAGE, mark_task
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of, is_tensor, shape_of, with_shape
from mesh_dialect.passes.partitioning_pass import PartitioningPass
from mesh_dialect.passes.pipeline.checking import checked_tasks
from mesh_dialect.passes.pipeline.loops import end_of
from mesh_dialect.passes.pipeline.outlining import absorb, bypass_if_idle, call_new_task, task_of
from mesh_dialect.passes.pipeline.scheduling import schedule_driver
from mesh_dialect.passes.pipeline.stages import Stages
from mesh_dialect.resharding.transfer import TransferPlan, plan_transfer
from mesh_dialect.sharding.tiles import local_shape
from mesh_dialect.solver.annotations import check_interface


class Driver:
    """`tasks` are to be localized as usual, and then `finish` rewrites the function itself."""

    def __init__(self, root: FuncOp, entry: Entry, options: PartitioningPass) -> None:
        self.root = root
        self.entry = entry
        self.options = options
        self.placements = placements_in(root)
        self.tasks: dict[FuncOp, Entry] = {}
        for task, mesh in checked_tasks(root, self.placements).items():
            mark_task(task, mesh)
            self.tasks[task] = Entry((mesh,), ())
        named = (placement.mesh for placement in self.placements.values())
        self.stages = Stages(root, dict.fromkeys((*entry.meshes, *named)))
        for op in [op for op in root.walk() if self._crosses(op)]:
            assert isinstance(op, ReshardOp)
            self._make_ends_whole(op)
        for op in [op for op in root.walk() if op.regions]:
            self._absorb_reshards(op.regions[0].block)

    def _crosses(self, op: object) -> bool:
        if not isinstance(op, ReshardOp):
            return False
        return self.stages[self.placements[op.src].mesh] != self.stages[op.placement.mesh]

    def _cheapest_way(self, op: ReshardOp) -> TransferPlan:
        (here, source) = self.placements[op.src]
        (there, target) = op.placement
        ends = find_mesh(op, here), source, find_mesh(op, there), target
        with errors_at(op):
            size = byte_size(element_of(op.src))
            return plan_transfer(*ends, shape_of(op.src), size, machine=self.options.target)

    def _make_ends_whole(self, op: ReshardOp) -> None:
        """A partial value is reduced before it leaves, and made partial after it has arrived."""
        source = self.placements[op.src]
        target = op.placement
        if not source.sharding.partial and not target.sharding.partial:
            return
        way = self._cheapest_way(op)
        value = op.src
        ops = []
        route = Placement(source.mesh, way.departure), Placement(target.mesh, way.arrival), target
        for placement in route:
            if placement != self.placements[value]:
                new = ReshardOp(value, placement)
                new.location = op.location
                ops.append(new)
                value = new.result
                self.placements[value] = placement
        Rewriter.replace_op(op, ops)

    def _reshard_in(self, block: Block, op: ReshardOp) -> Reshard[Operation]:
        users = (block.find_ancestor_op_in_block(use.operation) for use in op.result.uses)
        return Reshard(
            op.src.op if isinstance(op.src, OpResult) else None,
            [user for user in users if user is not None],
            bool(self.placements[op.src].sharding.partial),
            self.stages[op.placement.mesh],
        )

    def _absorb_reshards(self, block: Block) -> None:
        ops = list(block.ops)
        calls: set[Operation] = {op for op in ops if isinstance(op, CallOp)}
        reshards: dict[Operation, Reshard[Operation]] = {
            op: self._reshard_in(block, op)
            for op in ops
            if isinstance(op, ReshardOp) and not self._crosses(op)
        }
        guests = guests_by_host(ops, calls, reshards)
        for host in filter(guests.__contains__, ops):
            if isinstance(host, CallOp):
                call = host
            else:
                mesh = self.stages.names[reshards[host].stage]
                call = call_new_task(self.root, mesh, "reshard", host)
                self.tasks[task_of(call)] = Entry((mesh,), ())
            new, outputs = absorb(call, guests[host].before, guests[host].after)
            for old, result in zip(outputs, new.results, strict=True):
                if old in self.placements:
                    self.placements[result] = self.placements[old]
            write_shardings(task_of(new), [*map(self.placements.get, new.operands)])

    def _type(self, value: SSAValue) -> Attribute:
        if not is_tensor(value):
            return value.type
        name, sharding = self.placements[value]
        return with_shape(
            value.type, local_shape(self.stages.meshes[name], sharding, shape_of(value))
        )

    def _local_block(self, old: Block, values: dict[SSAValue, SSAValue]) -> Block:
        block = Block(arg_types=map(self._type, old.args))
        for argument, new in zip(old.args, block.args, strict=True):
            new.name_hint = argument.name_hint
            new.location = argument.location
            values[argument] = new
        for op in old.ops:
            block.add_op(local := self._local_op(op, values))
            local.location = op.location
            for result, new in zip(op.results, local.results, strict=True):
                new.name_hint = result.name_hint
                values[result] = new
        return block

    def _local_op(self, op: Operation, values: dict[SSAValue, SSAValue]) -> Operation:
        if isinstance(op, ReshardOp):
            shape = tuple(size or 0 for size in shape_of(op.src))
            ends = self.placements[op.src], op.placement, self.stages.meshes[op.placement.mesh]
            return TransferOp(values[op.src], shape, *ends, self._cheapest_way(op).is_direct)
        return type(op).create(
            operands=[values[value] for value in op.operands],
            result_types=[*map(self._type, op.results)],
            properties=op.properties,
            regions=[Region(self._local_block(region.block, values)) for region in op.regions],
        )

    def _global_tensors(self, values: Iterable[SSAValue]) -> tuple[GlobalTensor | None, ...]:
        return tuple(
            GlobalTensor(shape_of(value), self.placements[value]) if is_tensor(value) else None
            for value in values
        )

    def finish(self) -> FuncOp:
        root = self.root
        old = root.body.block
        ends = [self._global_tensors(own) for own in (old.args, end_of(old).operands)]
        for tensor in filter(None, (*ends[0], *ends[1])):
            check_interface(tensor.placement, root)
        with errors_at(root):
            if blocks_in(root, (*ends[0], *ends[1])):
                raise ValueError("a function on several meshes cannot have halos in its signature")
        block = self._local_block(old, {})
        root.body.detach_block(old)
        root.body.add_block(block)
        root.function_type = FunctionType.from_lists(block.arg_types, end_of(block).operand_types)
        del root.attributes[SHARDINGS], root.attributes[ENTRY]
        for call in [op for op in root.walk() if isinstance(op, CallOp)]:
            bypass_if_idle(call)
        write_interface(root, Interface(self.entry.meshes, ends[0], ends[1], self.entry.fallbacks))
        schedule_driver(root, self.options.schedule_for(root))
        return root


def driver_for(root: FuncOp, entry: Entry, options: PartitioningPass) -> Driver | None:
    """None for a function on one mesh."""
    has_tasks = any(STAGE in op.attributes for op in root.walk())
    is_staged = has_tasks or Stages(root, entry.meshes).are_several
    return Driver(root, entry, options) if is_staged else None
