"""Which functions of a module are annotated, and how they call each other."""

from functools import cache

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.calls import callee_of, defined_functions, is_private
from mesh_dialect.descriptions.control import LOOPS, is_loop
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.shortcuts import all_ops
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.ir.manual import MANUAL
from mesh_dialect.ir.on_mesh import OnMeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.shardings import SHARDINGS

# By name, so that a program without StableHLO does not load that dialect.
_STABLEHLO_PER_DEVICE = """all_gather all_reduce all_to_all collective_broadcast collective_permute
    partition_id reduce_scatter replica_id"""
_PER_DEVICE_OPS = {f"stablehlo.{name}" for name in _STABLEHLO_PER_DEVICE.split()}


@cache
def _is_notable(kind: type[Operation]) -> bool:
    is_named = kind.name in _PER_DEVICE_OPS or kind.name in LOOPS
    return is_named or issubclass(kind, ShardOp | CallOp | OnMeshOp)


class _Summary:
    def __init__(self, function: FuncOp) -> None:
        self.annotations: list[ShardOp] = []
        self.callees: list[FuncOp] = []
        self.loops: list[Operation] = []
        is_done = is_partitioned(function) or SHARDINGS in function.attributes
        self.per_device: Operation | None = function if is_done else None
        for op in all_ops(function):
            if not _is_notable(type(op)):
                continue
            if isinstance(op, ShardOp):
                self.annotations.append(op)
            elif (callee := callee_of(op)) and callee.parent is function.parent:
                self.callees.append(callee)
            elif op.name in _PER_DEVICE_OPS or (
                isinstance(op, OnMeshOp) and MANUAL not in op.attributes
            ):
                self.per_device = self.per_device or op
            elif is_loop(op):
                self.loops.append(op)


class CallGraph:
    def __init__(self, module: ModuleOp) -> None:
        self.summaries = {f: _Summary(f) for f in defined_functions(module).values()}
        self._recursive: dict[FuncOp, bool] = {}

    def reached_from(self, *starts: FuncOp) -> list[FuncOp]:
        """`starts` first."""
        reached = list(dict.fromkeys(starts))
        seen = set(starts)
        for function in reached:
            for callee in self.summaries[function].callees:
                if callee not in seen:
                    seen.add(callee)
                    reached.append(callee)
        return reached

    def is_recursive(self, function: FuncOp) -> bool:
        if function not in self._recursive:
            self._recursive[function] = function in self.reached_from(
                *self.summaries[function].callees
            )
        return self._recursive[function]

    def annotations(self, root: FuncOp) -> list[ShardOp]:
        return [op for f in self.reached_from(root) for op in self.summaries[f].annotations]

    def roots(self) -> list[FuncOp]:
        """The annotated functions that the outside may call."""
        called = {c for f in self.summaries for c in self.summaries[f].callees if c is not f}
        roots = [
            function
            for function in self.summaries
            if (function not in called or not is_private(function)) and self.annotations(function)
        ]
        for root in roots:
            for function in self.reached_from(root):
                if (op := self.summaries[function].per_device) is not None:
                    advice = "; write `mesh.reshard` there" * (SHARDINGS in op.attributes)
                    state = "sharded" if advice else "per-device code"
                    raise MeshError(
                        f"@{root.sym_name.data} is annotated, so it must be a program for one "
                        f"device, but this {op.name} is already {state}{advice}",
                        op,
                    )
        return roots
