"""The user's function, and copies of it on other meshes."""

from collections.abc import Iterator
from copy import copy as shallow_copy
from dataclasses import dataclass
from itertools import chain
from math import prod

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.calls import (
    callees_first,
    defined_functions,
    find_function,
    symbols_used_by,
)
from mesh_dialect.analysis.listings import Lister
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.shortcuts import clone
from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.ir.manual import BoundaryOp
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.shardings import SHARDINGS, defined_by
from mesh_dialect.ir.symbols import find_mesh, meshes_of, symbol_names, unused_name
from mesh_dialect.passes.autoshard.mesh_sizes import MeshShape, shape_of_mesh
from mesh_dialect.passes.partition import Forecast, PartitionPass
from mesh_dialect.passes.recipe import AS_WRITTEN, Recipe, simplify
from mesh_dialect.sharding.mesh import Mesh, Shape, same_devices
from mesh_dialect.sharding.sharding import Sharding, divides
from mesh_dialect.solver.call_graph import CallGraph
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.graph import Frame, NodeRole
from mesh_dialect.solver.problem import Problem, build_problem
from mesh_dialect.solver.restating import restate_on_mesh
from mesh_dialect.solver.solution import Solution

MESH_NAME = "mesh"
_AXIS_NAMES = "xyz"


def _payload_ops(entry: FuncOp) -> Iterator[Operation]:
    ops = (op for function in callees_first(entry) for op in function.walk())
    return (op for op in ops if not isinstance(op, ShardOp))


@dataclass(frozen=True)
class ModuleCopy:
    """A module that may be changed."""

    module: ModuleOp
    function: FuncOp
    origins: dict[SSAValue, SSAValue]
    """From each value that the user wrote to that value in the user's module."""

    @staticmethod
    def of(function: FuncOp, original: FuncOp | None = None) -> "ModuleCopy":
        """`original` is the user's, where that is another lowering of the same program."""
        module = function.parent_op()
        original = original or function
        assert isinstance(module, ModuleOp)
        own, theirs = ([*_payload_ops(each)] for each in (function, original))
        if [op.name for op in own] != [op.name for op in theirs]:
            own = [function]
            theirs = [original]
        pairs = (
            zip(defined_by(a), defined_by(b), strict=False)
            for a, b in zip(own, theirs, strict=True)
        )
        return ModuleCopy(module, function, dict(chain.from_iterable(pairs)))

    def cloned(self) -> "ModuleCopy":
        copies: dict[SSAValue, SSAValue] = {}
        module = clone(self.module, copies)
        origins = {new: self.origins[old] for old, new in copies.items() if old in self.origins}
        return ModuleCopy(module, find_function(module, self.function.sym_name.data), origins)

    def prepared(self) -> "ModuleCopy":
        """A clone of the function and its callees alone, as the solver reads them."""
        copy = self.cloned()
        functions = defined_functions(copy.module)
        pending = [copy.function.sym_name.data]
        while pending:
            if function := functions.pop(pending.pop(), None):
                pending += symbols_used_by(function)
        for op in [
            *functions.values(),
            *(op for op in copy.module.ops if isinstance(op, ModuleOp)),
        ]:
            Rewriter.erase_op(op)
        copy.function.sym_visibility = None
        simplify(copy.function)
        return copy

    def declare(self, mesh: Mesh) -> MeshOp:
        """The module's declaration of `mesh`, which is added if there is none."""
        declared = (op for op in self.module.ops if isinstance(op, MeshOp))
        if (declaration := next((op for op in declared if op.value == mesh), None)) is None:
            declaration = MeshOp(unused_name(MESH_NAME, symbol_names(self.module)), mesh)
            declaration.location = self.function.location
            Rewriter.insert_op(declaration, InsertPoint.at_start(self.module.body.block))
        return declaration

    def annotations(self) -> list[ShardOp]:
        ops = (op for function in callees_first(self.function) for op in function.walk())
        return [op for op in ops if isinstance(op, ShardOp)]

    def move_to(self, mesh: Mesh) -> MeshOp:
        """Restates on `mesh` each annotation for which every device can keep its tile."""
        name = (declaration := self.declare(mesh)).sym_name.data
        for op in self.annotations():
            old = find_mesh(op, op.placement.mesh)
            sharding, holders = restate_on_mesh(mesh, old, op.placement.sharding)
            if holders is None and op.placement.mesh != name:
                op.shard = ShardingAttr.of(Placement(name, sharding))
        return declaration

    def placements(self, solution: Solution) -> dict[SSAValue, Placement]:
        """Of the user's values, except in functions whose calls shard them differently."""

        def frames(frame: Frame) -> Iterator[Frame]:
            yield frame
            for callee in frame.callees.values():
                yield from frames(callee)

        found: dict[SSAValue, set[Placement]] = {}
        for frame in frames(solution.problem.graph.root):
            for ssa, value in frame.values.items():
                if value.producer and ssa in self.origins:
                    placement = solution.placement(value.producer, value.port)
                    found.setdefault(self.origins[ssa], set()).add(placement)
        return {value: own.pop() for value, own in found.items() if len(own) == 1}


def suits_callers(mesh: Mesh, sharding: Sharding, shape: Shape) -> bool:
    """Whether it has whole axes, as plans and `PartitionSpec`s name them, that divide `shape`."""
    cuts = zip(sharding.split, shape, strict=False)
    return not any(axis.size for axis in sharding.axes) and all(divides(mesh, *cut) for cut in cuts)


class Program:
    """`function` has our own annotations, if any, and follows `recipe` already.

    `is_even` bars padded arguments and results.
    """

    def __init__(
        self,
        function: FuncOp,
        devices: int | None,
        options: PartitionPass,
        is_even: bool,
        keeps_mesh: bool = False,
        recipe: Recipe = AS_WRITTEN,
    ) -> None:
        if is_partitioned(function) or SHARDINGS in function.attributes:
            name = function.sym_name.data
            raise MeshError(f"@{name} is already partitioned; give the original", function)
        self.original = ModuleCopy.of(function)
        self.options = Forecast.of(options)
        self.is_even = is_even
        self.recipe = recipe
        self.base = self.original.prepared()
        self.lister = Lister()
        CallGraph(self.base.module).roots()  # It refuses per-device code.
        ops = [op for f in callees_first(self.base.function) for op in f.walk()]
        naming = [op for op in ops if isinstance(op, ShardOp | BoundaryOp)]
        self._stated: dict[tuple[Mesh, Sharding], ShardOp | BoundaryOp] = {}
        """The first annotation with each mesh and sharding."""
        for op in naming:
            name, sharding = op.shard.placement
            self._stated.setdefault((find_mesh(op, name), sharding), op)
        self.given = self._annotated_mesh(devices) or self._declared_mesh(devices)
        """The user's own mesh."""
        if self.given is None and devices is None:
            raise MeshError("give the number of devices, as in devices=8", function)
        self.devices = self.given.size if self.given else devices or 1
        self.is_mesh_fixed = self.given is not None and (
            keeps_mesh
            or bool(self.given.bandwidths or self.given.latencies)
            or any(isinstance(op, BoundaryOp) for op in naming)
        )

    def _annotated_mesh(self, devices: int | None) -> Mesh | None:
        first = None
        for (mesh, _), op in self._stated.items():
            name = f"@{op.shard.placement.mesh}"
            first = first or mesh
            if not mesh.is_static:
                message = f"cannot estimate a step on {name}, whose shape has a `?`"
                raise MeshError(f"{message}; give the mesh its sizes", op)
            if not same_devices(mesh, first):
                message = f"{name} has other devices than an earlier annotation's mesh"
                raise MeshError(
                    f"{message}; mesh-autoshard plans stages only from a plain step", op
                )
            if devices not in (None, mesh.size):
                raise MeshError(
                    f"devices is {devices}, but this annotation is on {name}, which has "
                    f"{mesh.size}; change one of them",
                    op,
                )
        return first

    def _declared_mesh(self, devices: int | None) -> Mesh | None:
        """The module's only mesh of that many devices, though no annotation names it."""
        declared = (mesh for mesh in meshes_of(self.original.module).values() if mesh.is_static)
        meshes = {mesh for mesh in declared if mesh.rank and devices in (None, mesh.size)}
        return meshes.pop() if len(meshes) == 1 else None

    def mesh_of(self, shape: MeshShape) -> Mesh | None:
        """None if the user's annotations cannot be stated with whole axes of that shape."""
        if self.given is None:
            return Mesh(shape, axis_names=_AXIS_NAMES[: len(shape)])
        if prod(shape) == 1 or shape == shape_of_mesh(self.given):
            return self.given
        mesh = Mesh(shape, self.given.device_ids, _AXIS_NAMES[: len(shape)])
        restated = (restate_on_mesh(mesh, *own) for own in self._stated)
        is_exact = all(not moved and not any(a.size for a in s.axes) for s, moved in restated)
        return mesh if is_exact and not self.is_mesh_fixed else None

    def grown(self, mesh: Mesh, larger: Mesh) -> "Program":
        """The program with its annotations moved from `mesh` to the same axes of `larger`."""
        declaration = (copy := self.original.cloned()).move_to(mesh)
        Rewriter.replace_op(declaration, MeshOp(declaration.sym_name.data, larger))
        return Program(copy.function, larger.size, self.options, self.is_even, recipe=self.recipe)

    def following(self, recipe: Recipe) -> "Program":
        """This program is as the user wrote it."""
        if recipe == AS_WRITTEN:
            return self
        function = recipe.apply(self.original.cloned().function)
        return Program(
            function, self.devices, self.options, self.is_even, self.is_mesh_fixed, recipe
        )

    def on(self, devices: int, options: Forecast) -> "Program":
        """The same for other devices. It has no mesh of the user's."""
        program = shallow_copy(self)
        program.devices = devices
        program.options = options
        return program

    def _suits_callers(self, choice: Choice) -> bool:
        shape = choice.signature.ports[-1].shape if self.is_even else ()
        return suits_callers(choice.signature.mesh, choice.shardings[-1], shape)

    def problem(self, copy: ModuleCopy, declaration: MeshOp) -> Problem:
        options = self.options.for_solver._replace(mesh=declaration, is_rough=True)
        problem = build_problem(CallGraph(copy.module), copy.function, options, self.lister)
        for node in problem.graph.nodes:
            if node.role in (NodeRole.ARGUMENT, NodeRole.RESULT) and node.fixed is None:
                node.constrain(self._suits_callers)
                if not node.allows(problem.propagated[node]):
                    problem.propagated[node] = node.signature.replicated
        return problem
