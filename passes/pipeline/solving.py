"""Running the solver on each function of a module, and on a staged one stage by stage."""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    i1,
)
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from mesh_dialect.analysis.calls import callee_of, callees_first, is_private, reachable_ops
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.shardings import ENTRY
from mesh_dialect.ir.symbols import modules_in, symbol_names, unused_name
from mesh_dialect.ir.types import tensor_type
from mesh_dialect.passes.functions import erase_unreached
from mesh_dialect.passes.pipeline.alike import AlikeStages
from mesh_dialect.passes.pipeline.anchors import mesh_named_by
from mesh_dialect.passes.pipeline.ends import Ends
from mesh_dialect.passes.pipeline.in_flight import InFlight
from mesh_dialect.passes.pipeline.loops import end_of
from mesh_dialect.passes.pipeline.merging import merge_parts
from mesh_dialect.passes.pipeline.placement import place_ops
from mesh_dialect.passes.pipeline.projection import (
    Part,
    Projection,
    step_of,
)
from mesh_dialect.passes.pipeline.stages import Stages
from mesh_dialect.passes.stage import MEMORY_LIMIT, StagePass
from mesh_dialect.sharding.sharding import REPLICATED
from mesh_dialect.solver.annotations import check_placement, check_producer_claims
from mesh_dialect.solver.functions import CallGraph
from mesh_dialect.solver.search import Solution

Solved = tuple[ModuleOp, list[Solution], StagePass]
"""The options are those that the solutions keep to."""
_FITTING_ROUNDS = 3


class _StagedFunction:
    def __init__(self, projection: Projection, module: ModuleOp, options: StagePass) -> None:
        self.projection, self.module, self.options = projection, module, options
        self.stages = projection.layout.stages
        self.parts = projection.parts
        self.modules = {part: self._module_of(part) for part in self.parts}
        self._ends, self._alike = Ends(projection), AlikeStages(options)
        self._in_flight = InFlight(projection, options.schedule)

    def _module_of(self, part: Part) -> ModuleOp:
        callees: dict[FuncOp, None] = {}
        for task in part.tasks:
            self.module.body.block.add_op(task)
            callees.update(dict.fromkeys(callees_first(task, callees)[:-1]))
            task.detach()
        copies = [callee.clone() for callee in callees]
        for copy in copies:
            copy.sym_visibility = StringAttr("private")
        meshes = [op.clone() for op in self.module.ops if isinstance(op, MeshOp)]
        return ModuleOp([*meshes, *copies, *part.tasks, part.function])

    def _name_mesh(self, part: Part) -> None:
        """The solver finds its mesh by the annotations, and a stage may have none left."""
        if not any(isinstance(op, ShardOp) for op in self.modules[part].walk()):
            block = part.function.body.block
            argument = block.insert_arg(tensor_type((), i1), len(block.args))
            placement = Placement(self.stages.names[part.stage], REPLICATED)
            block.insert_op_before(ShardOp(argument, placement), end_of(block))
            part.function.arg_attrs = ArrayAttr(
                [*(part.function.arg_attrs or ()), DictionaryAttr({})]
            )
            part.function.update_function_type()

    def _first_step(self, part: Part) -> tuple[bool, int]:
        """Splits spread along the forward pass, so the stages are solved in its order."""
        calls = (op for op in part.function.walk() if isinstance(op, CallOp))
        steps = ((op.parent_op() is part.function, step_of(op) or 0) for op in calls)
        return min(steps, default=(True, 0))

    def solved_parts(self) -> Iterator[Solved]:
        highest = 0
        for part in sorted(self.parts, key=self._first_step):
            self._ends.add_stubs(part, self.modules[part])
            self._name_mesh(part)
            solution, options, peak = self._fitted(self.modules[part])
            self._ends.record(part, solution)
            highest = max(highest, peak)  # The caller keeps the last part's figure.
            yield self.modules[part], [replace(solution, peak_bytes=highest)], options

    def _fitted(self, module: ModuleOp) -> tuple[Solution, StagePass, int]:
        """The solver gets a lower limit where the other microbatches in flight do not fit."""
        asked = limit = self.options.limit_for(self.projection.layout.function)
        tried = []
        for _ in range(_FITTING_ROUNDS):
            options = replace(self.options, memory_limit=asked, machine=self.options.target)
            (problem,) = options.problems(module)
            self._ends.keep_arrivals_split(problem)
            solution = self._alike.solve(problem)
            own = solution.peak_bytes or 0
            tried.append((solution, options, peak := own + self._in_flight.extra_bytes(solution)))
            if not limit or not asked or peak <= limit or own > asked:
                break
            asked = max(own * limit // peak, 1)
        return min(tried, key=lambda each: each[2])

    def finish(self, following: Operation) -> None:
        root, block = self.projection.layout.function, self.module.body.block
        stubs = {name for crossing in self.projection.crossings for name in crossing.stubs}
        taken = symbol_names(self.module) | {root.sym_name.data}
        for part, module in self.modules.items():
            functions = [
                f for f in callees_first(part.function)[:-1] if f.sym_name.data not in stubs
            ]
            calls = [(op, callee_of(op)) for f in (*functions, part.function) for op in f.walk()]
            for function in functions:
                taken.add(name := unused_name(function.sym_name.data, taken))
                module.body.block.detach_op(function)
                function.sym_name = StringAttr(name)
                block.insert_op_before(function, following)
            for call, callee in calls:
                if isinstance(call, CallOp) and callee is not None:
                    call.callee = SymbolRefAttr(callee.sym_name)
        merge_parts(self.projection, self.parts)
        if ENTRY in root.attributes:
            root.attributes.pop(MEMORY_LIMIT, None)


def _stages_of(root: FuncOp, calls: CallGraph) -> Stages:
    annotations = calls.annotations(root)
    stages = Stages(root, dict.fromkeys(op.placement.mesh for op in annotations))
    if not stages.are_several:
        return stages
    # In the order of their declarations.
    named = set(filter(None, map(mesh_named_by, reachable_ops(root))))
    declared = (op.sym_name.data for op in root.parent.ops if isinstance(op, MeshOp))  # pyright: ignore[reportOptionalMemberAccess]
    return Stages(root, (name for name in declared if name in named))


def _check(root: FuncOp, calls: CallGraph, options: StagePass) -> None:
    subject = f"@{root.sym_name.data} is on meshes with different devices"
    if options.portable:
        raise MeshError(f"{subject}, which takes mesh.transfer; that is not portable", root)
    if len(root.body.blocks) != 1 or calls.is_recursive(root):
        raise MeshError(f"{subject}, so it must have one block and not call itself", root)
    for op in calls.annotations(root):
        check_placement(op.src, op.placement, op)
        check_producer_claims(op)


def solved_parts(module: ModuleOp, options: StagePass) -> Iterator[Solved]:
    """Each module in `module` with its solutions, which the caller writes before it asks for more.

    Each stage of a function comes as a module of its own, and is put back afterwards.
    """
    for inner in modules_in(module):
        calls = CallGraph(inner)
        roots = {r: stages for r in calls.roots() if (stages := _stages_of(r, calls)).are_several}
        if not roots:
            yield inner, options.solve(inner), options
            continue
        for root in roots:
            _check(root, calls, options)
        callees, names = set(calls.reached_from(*roots)) - set(roots), symbol_names(inner)
        layouts = [place_ops(root, stages, calls) for root, stages in roots.items()]
        staged = [_StagedFunction(Projection(each, names), inner, options) for each in layouts]
        # Until its stages are solved, a function is only a declaration.
        bodies = {root: root.body.detach_block(root.body.block) for root in roots}
        erase_unreached(inner, lambda op, gone=callees: op in gone and is_private(op))  # pyright: ignore[reportArgumentType]
        yield inner, options.solve(inner), options
        for root, function in zip(roots, staged, strict=True):
            yield from function.solved_parts()
            root.body.add_block(bodies[root])
            function.finish(root)
