"""Verifying the output of `mesh-insert-reshards` for a function on several meshes.

A user may have edited it. The tasks are verified as they are localized, like any function.
"""

from xdsl.dialects import arith, scf
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.shard_op import ReshardOp
from mesh_dialect.ir.shardings import ENTRY, SHARDINGS, defined_by, placements_in
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.pipeline.loops import carries_of, end_of
from mesh_dialect.passes.pipeline.outlining import count_calls
from mesh_dialect.passes.pipeline.stage_assignment import (
    marked_task,
    refuse_between_stages,
    static_meshes,
)
from mesh_dialect.sharding.mesh import same_devices
from mesh_dialect.solver.annotations import check_placement


class _Checker:
    def __init__(self, root: FuncOp, placements: dict[SSAValue, Placement]) -> None:
        self.root = root
        self.placements = placements
        self.tasks: dict[FuncOp, str] = {}
        self._meshes = static_meshes(root)
        self._callers = count_calls(root)
        self._scalars_on: dict[SSAValue, str] = {}
        """The meshes of those that tasks compute."""

    def check(self) -> None:
        ops = list(self.root.walk())
        for op in ops:
            self._check_values(op)
        for op in ops[1:]:
            if isinstance(op, CallOp):
                self._check_call(op)
            elif isinstance(op, scf.ForOp):
                self._check_loop(op)

    def _check_values(self, op: Operation) -> None:
        is_number = isinstance(op, arith.ConstantOp) and not is_tensor(op.result)
        is_step = isinstance(op, CallOp | ReshardOp | scf.ForOp | scf.YieldOp | ReturnOp)
        if not (is_number or is_step or op is self.root):
            raise refuse_between_stages(op)
        for value in filter(is_tensor, defined_by(op)):
            if value not in self.placements:
                raise MeshError(f"a tensor of this {name_of(op)} is not in `{SHARDINGS}`", op)
            check_placement(value, self.placements[value], op)

    def _require_alike(self, given: Placement, wanted: Placement, what: str, op: Operation) -> None:
        """Two meshes may be spelled differently and still put each tile on the same device."""
        if given == wanted:
            return
        here = find_mesh(op, given.mesh)
        there = find_mesh(op, wanted.mesh)
        is_same_grid = here.shape == there.shape and list(here.devices) == list(there.devices)
        if not is_same_grid or given.sharding.normalized(here) != wanted.sharding.normalized(there):
            raise MeshError(what.format(given, wanted), op)

    def _require_on(self, mesh: str, value: SSAValue, what: str, call: CallOp) -> None:
        home = self.placements[value].mesh if is_tensor(value) else self._scalars_on.get(value)
        if home not in (None, mesh) and not same_devices(
            find_mesh(call, home), find_mesh(call, mesh)
        ):
            raise MeshError(f"this call runs on @{mesh}, but {what} is on @{home}", call)

    def _check_call(self, call: CallOp) -> None:
        task, mesh = marked_task(call, self._meshes, self._callers)
        self.tasks[task] = mesh
        if SHARDINGS not in task.attributes or ENTRY in task.attributes:
            raise MeshError(f"the task {call.callee} needs `{SHARDINGS}`, and no `{ENTRY}`", call)
        inside = placements_in(task)
        returned = end_of(task.body.block).operands
        for kind, verb, outer, inner in (
            ("operand", "takes", call.operands, task.args),
            ("result", "returns", call.results, returned),
        ):
            for number, (value, own) in enumerate(zip(outer, inner, strict=True)):
                self._require_on(mesh, value, f"{kind} {number}", call)
                if not is_tensor(value):
                    continue
                if own not in inside:
                    raise MeshError(f"{kind} {number} is not in the callee's `{SHARDINGS}`", call)
                mismatch = f"{kind} {number} of this call is {{}}, but its callee {verb} {{}}"
                self._require_alike(self.placements[value], inside[own], mismatch, call)
        self._scalars_on.update((value, mesh) for value in call.results if not is_tensor(value))

    def _check_loop(self, loop: scf.ForOp) -> None:
        if trip_count(loop) is None:
            raise MeshError("a loop over several stages needs constant bounds", loop)
        for number, carry in enumerate(carries_of(loop)):
            if not is_tensor(carry.argument):
                continue
            mismatch = (
                f"carried value {number} of this loop is {{}} in one place and {{}} in another"
            )
            for value in (carry.initial, carry.yielded, carry.result):
                wanted = self.placements[carry.argument]
                self._require_alike(self.placements[value], wanted, mismatch, loop)


def checked_tasks(root: FuncOp, placements: dict[SSAValue, Placement]) -> dict[FuncOp, str]:
    """Each with its mesh. Raises a MeshError where `root` and its tasks do not fit together."""
    checker = _Checker(root, placements)
    checker.check()
    return checker.tasks
