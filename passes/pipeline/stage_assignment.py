"""The stages that `mesh-assign-stages` leaves in the IR, which a user may have edited since.

    func.func @f(%x: tensor<4xf32>, %n: i32) -> tensor<4xf32>
        attributes {mesh.stages = [@a, @b], mesh.stage = [@a, unit]} {
      %0 = mesh.shard %x to <@a, [[0]]> : tensor<4xf32>
      %1 = func.call @f_b(%0, %n) {mesh.stage = @b} : (tensor<4xf32>, i32) -> tensor<4xf32>

A value crosses wherever another stage reads it. `unit` stands for a scalar that all devices have.
"""

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import ArrayAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.analysis.calls import callee_of, is_private, reachable_ops
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import meshes_of
from mesh_dialect.ir.tasks import STAGE, STAGES, TASK
from mesh_dialect.ir.types import is_tensor
from mesh_dialect.passes.pipeline.anchors import mesh_named_by
from mesh_dialect.passes.pipeline.loops import FIRST_CARRY, carries_of, trips_from_zero
from mesh_dialect.passes.pipeline.outlining import count_calls
from mesh_dialect.passes.pipeline.stages import Stages


def _listed(stages: Stages, numbers: Sequence[int | None]) -> Attribute:
    return ArrayAttr(UnitAttr() if n is None else SymbolRefAttr(stages.names[n]) for n in numbers)


def mark_function(function: FuncOp, stages: Stages, arguments: Sequence[int | None]) -> None:
    function.attributes[STAGES] = ArrayAttr(map(SymbolRefAttr, stages.meshes))
    function.attributes[STAGE] = _listed(stages, arguments)


def mark_loop(loop: scf.ForOp, stages: Stages, carries: Sequence[int]) -> None:
    loop.attributes[STAGE] = _listed(stages, carries)


def mark_call(call: CallOp, mesh: str) -> None:
    call.attributes[STAGE] = SymbolRefAttr(mesh)


def _mesh_in(attribute: Attribute | None, known: Sequence[str], op: Operation, key: str) -> str:
    if isinstance(attribute, SymbolRefAttr) and attribute.string_value() in known:
        return attribute.string_value()
    listed = ", ".join(f"@{name}" for name in known)
    found = "this op has none" if attribute is None else f"not {attribute}"
    raise MeshError(f"`{key}` must name one of the meshes {listed}, {found}", op)


def static_meshes(function: FuncOp) -> list[str]:
    """Those that a stage can be on."""
    meshes = meshes_of(function.parent_op())  # pyright: ignore[reportArgumentType]
    return [name for name, mesh in meshes.items() if mesh.is_static]


def marked_task(
    call: CallOp, meshes: Sequence[str], callers: Counter[FuncOp]
) -> tuple[FuncOp, str]:
    """The task that a call between the stages runs, and on which of `meshes`."""
    mesh = _mesh_in(call.attributes.get(STAGE), meshes, call, STAGE)
    task = callee_of(call)
    if task is None or callers[task] > 1 or not is_private(task) or TASK in task.attributes:
        cause = "each call needs a private callee that nothing else calls"
        raise MeshError(f"in a function on several meshes, {cause}", call)
    return task, mesh


def refuse_between_stages(op: Operation) -> MeshError:
    cause = "move it into a function that one mesh runs"
    return MeshError(f"{name_of(op)} cannot stand between the stages; {cause}", op)


def _list_in(op: Operation, key: str, count: int | None = None) -> Sequence[Attribute]:
    listed = op.attributes.get(key)
    if not isinstance(listed, ArrayAttr) or count not in (None, len(listed.data)):
        length = "" if count is None else f" with {count} entries"
        raise MeshError(f"this {name_of(op)} needs a list of meshes{length} in `{key}`", op)
    return listed.data


class StageAssignment:
    """Reads the stages of a function, and raises a MeshError where they do not fit together."""

    def __init__(self, function: FuncOp) -> None:
        self.function = function
        known = static_meshes(function)
        self._meshes = [_mesh_in(m, known, function, STAGES) for m in _list_in(function, STAGES)]
        self.stages = Stages(function, self._meshes)
        if not self.stages.are_several or len(function.body.blocks) != 1:
            cause = "needs one block, and meshes with different devices"
            raise MeshError(f"a function with `{STAGES}` {cause}", function)
        self.stage_of: dict[SSAValue | CallOp, int] = {}
        """A scalar that all devices have is not listed."""
        self.trips: dict[scf.ForOp, int] = {}
        self._callers = count_calls(function)
        homes = _list_in(function, STAGE, len(function.args))
        for argument, home in zip(function.args, homes, strict=True):
            if is_tensor(argument) or not isinstance(home, UnitAttr):
                self.stage_of[argument] = self._stage(home, function)
        for op in list(function.walk())[1:]:
            self._read(op)

    def _stage(self, attribute: Attribute, op: Operation) -> int:
        return self.stages[_mesh_in(attribute, self._meshes, op, STAGE)]

    def _read(self, op: Operation) -> None:
        if isinstance(op, CallOp):
            self._read_call(op)
        elif isinstance(op, scf.ForOp):
            self._read_loop(op)
        elif isinstance(op, ShardOp):
            self._read_annotation(op)
        elif not isinstance(op, scf.YieldOp | ReturnOp) and not _is_bound(op):
            raise refuse_between_stages(op)

    def _read_annotation(self, op: ShardOp) -> None:
        if op.placement.mesh not in self._meshes:
            raise MeshError(f"@{op.placement.mesh} is not in the function's `{STAGES}`", op)
        stage = self.stage_of[op.result] = self.stages[op.placement.mesh]
        home = self.stage_of.get(op.src)
        is_argument = op.src.owner is self.function.body.block
        if is_argument and not op.for_users and home != stage:
            cause = f"but the function's `{STAGE}` puts it elsewhere"
            raise MeshError(
                f"this annotation puts an argument on @{op.placement.mesh}, {cause}", op
            )

    def _read_call(self, call: CallOp) -> None:
        task, mesh = marked_task(call, self._meshes, self._callers)
        for op in reachable_ops(task):
            name = mesh_named_by(op)
            if name and (name not in self._meshes or self.stages[name] != self.stages[mesh]):
                cause = f"its task has a {name_of(op)} on @{name}"
                raise MeshError(f"this call runs on @{mesh}, but {cause}", call)
        self.stage_of.update(dict.fromkeys((call, *call.results), self.stages[mesh]))

    def _read_loop(self, loop: scf.ForOp) -> None:
        trips = trips_from_zero(loop)
        if not trips:
            cause = "must count from 0 to a positive constant, in steps of 1"
            raise MeshError(f"a loop over several stages {cause}", loop)
        self.trips[loop] = trips
        homes = _list_in(loop, STAGE, len(loop.results))
        for carry, home in zip(carries_of(loop), homes, strict=True):
            self.stage_of[carry.argument] = self.stage_of[carry.result] = self._stage(home, loop)


def _is_bound(op: Operation) -> bool:
    """Whether it is a constant that only says how loops count."""
    return isinstance(op, arith.ConstantOp) and all(
        isinstance(use.operation, scf.ForOp) and use.index < FIRST_CARRY for use in op.result.uses
    )
