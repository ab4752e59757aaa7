"""A program on several meshes: a *driver* calls *tasks*, each of which runs on one mesh."""

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.ir.symbols import find_mesh, lookup_function
from mesh_dialect.ir.transfer import TransferOp

TASK = "mesh.task"
"""On a function: the mesh whose devices run it. All other devices skip its calls."""
STAGE = "mesh.stage"
"""Until the driver is written, on the call of a task: the mesh that runs it.

After `mesh-assign-stages`, a function and its loops list one for each argument and carried value.
"""
STAGES = "mesh.stages"
"""After `mesh-assign-stages`, on a function: all the meshes that it is annotated on."""


def mark_task(function: FuncOp, mesh_name: str) -> None:
    function.attributes[TASK] = SymbolRefAttr(mesh_name)


def task_mesh(function: FuncOp) -> str | None:
    """None if `function` is no task. A damaged mark is a MeshError."""
    if (mark := function.attributes.get(TASK)) is None:
        return None
    with errors_at(function, f"bad `{TASK}`: "):
        if not isinstance(mark, SymbolRefAttr):
            raise ValueError(f"it must name a mesh, as in `{TASK} = @stage0`")
        if not find_mesh(function, name := mark.root_reference.data).is_static:
            raise ValueError(f"@{name} has a `?` axis, so its devices are not known")
    return name


def is_driver_op(op: Operation) -> bool:
    """Whether `op` is a transfer, or the call of a task."""
    if isinstance(op, CallOp):
        callee = lookup_function(op, op.callee.string_value())
        return callee is not None and TASK in callee.attributes
    return isinstance(op, TransferOp)


def is_driver(function: FuncOp) -> bool:
    return any(map(is_driver_op, function.walk()))


def refuse_drivers(root: Operation, reason: str) -> None:
    """`reason` says what cannot hold a driver, and what to do instead."""
    if (op := next(filter(is_driver_op, root.walk()), None)) is not None:
        raise MeshError(f"this program runs on several meshes, but {reason}", op)
