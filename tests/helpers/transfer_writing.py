"""Writing a move between meshes into a driver."""

from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from mesh_dialect.dialects.elements import byte_size
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.symbols import find_mesh, find_mesh_op, symbol_names, unused_name
from mesh_dialect.ir.tasks import mark_task
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import element_of
from mesh_dialect.machine.machine import Machine
from mesh_dialect.resharding.plan import Plan
from mesh_dialect.resharding.transfer import plan_transfer
from mesh_dialect.rules.local.devices import DeviceBuilder
from mesh_dialect.rules.local.reshards import emit_plan
from mesh_dialect.sharding.mesh import Shape


def _resharding_task(
    module: ModuleOp, name: str, value: SSAValue, plan: Plan, start: Placement
) -> FuncOp:
    build = DeviceBuilder(body := Block(arg_types=[value.type]), find_mesh_op(module, start.mesh))
    result = emit_plan(build, body.args[0], plan, start.sharding, None)
    build.add(ReturnOp(result))
    name = unused_name(f"{name}_on_{start.mesh}", symbol_names(module))
    task = FuncOp(name, ([value.type], [result.type]), Region(body), "private")
    mark_task(task, start.mesh)
    module.body.block.add_op(task)
    return task


def emit_transfer(
    block: Block,
    value: SSAValue,
    shape: Shape,
    source: Placement,
    target: Placement,
    *,
    module: ModuleOp,
    machine: Machine | None = None,
    location: LocationAttr | None = None,
) -> SSAValue:
    """Appends to `block` what turns a tile of `source` into a tile of `target`.

    A partial source or target takes a task, which is added to `module`. Raises a ValueError where
    `plan_transfer` does.
    """
    here, there = find_mesh(module, source.mesh), find_mesh(module, target.mesh)
    size = byte_size(element_of(value))
    plan = plan_transfer(
        here, source.sharding, there, target.sharding, shape, size, machine=machine
    )

    def locate(root: Operation) -> None:
        for op in root.walk() if location is not None else ():
            op.location = location or op.location

    def append(op: Operation) -> SSAValue:
        locate(op)
        block.add_op(op)
        return op.results[0]

    def resharded(name: str, tile: SSAValue, steps: Plan, start: Placement) -> SSAValue:
        if not steps.steps:
            return tile
        locate(task := _resharding_task(module, name, tile, steps, start))
        return append(CallOp(task.sym_name.data, [tile], task.function_type.outputs.data))

    departure, arrival = (
        Placement(source.mesh, plan.departure),
        Placement(target.mesh, plan.arrival),
    )
    value = resharded("reduce", value, plan.before, source)
    sizes = tuple(size or 0 for size in shape)
    value = append(TransferOp(value, sizes, departure, arrival, there, plan.is_direct))
    return resharded("to_partial", value, plan.after, arrival)
