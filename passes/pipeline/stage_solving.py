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

from mesh_dialect.analysis.calls import callee_of, callees_first, defined_functions, is_private
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.shardings import ENTRY
from mesh_dialect.ir.symbols import modules_in, symbol_names, unused_name
from mesh_dialect.ir.tasks import STAGES
from mesh_dialect.ir.types import tensor_type
from mesh_dialect.passes.partitioning_pass import MEMORY_LIMIT, PartitioningPass
from mesh_dialect.passes.pipeline.alike import AlikeStages
from mesh_dialect.passes.pipeline.ends import Ends
from mesh_dialect.passes.pipeline.loops import end_of
from mesh_dialect.passes.pipeline.merging import merge_parts
from mesh_dialect.passes.pipeline.projection import (
    Part,
    Projection,
    step_of,
)
from mesh_dialect.passes.pipeline.stage_assignment import StageAssignment
from mesh_dialect.passes.pipeline.turns import mark_turns
from mesh_dialect.passes.support.unreached import erase_unreached
from mesh_dialect.sharding.sharding import REPLICATED
from mesh_dialect.solver.solution import Solution

Solved = tuple[ModuleOp, list[Solution]]


class _StagedFunction:
    def __init__(self, projection: Projection, module: ModuleOp, options: PartitioningPass) -> None:
        self.projection = projection
        self.module = module
        self.options = options
        self.stages = projection.stages
        self.parts = projection.parts
        mark_turns(projection, options.schedule_for(projection.function))
        self.modules = {part: self._module_of(part) for part in self.parts}
        self._ends = Ends(projection)
        self._alike = AlikeStages(options)

    def _module_of(self, part: Part) -> ModuleOp:
        callees: dict[FuncOp, None] = {}
        for task in part.tasks:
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
        limit = self.options.limit_for(self.projection.function)
        options = replace(self.options, memory_limit=limit, machine=self.options.target)
        for part in sorted(self.parts, key=self._first_step):
            self._ends.add_stubs(part, self.modules[part])
            self._name_mesh(part)
            (problem,) = options.problems(self.modules[part])
            self._ends.keep_arrivals_split(problem)
            solution = self._alike.solve(problem)
            self._ends.record(part, solution)
            yield self.modules[part], [solution]

    def finish(self, following: Operation) -> None:
        root = self.projection.function
        block = self.module.body.block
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


def solved_parts(module: ModuleOp, options: PartitioningPass) -> Iterator[Solved]:
    """Each module in `module` with its solutions, which the caller writes before it asks for more.

    Each stage that `assign_stages` has given a function comes as a module of its own, and is put
    back afterwards.
    """
    for inner in modules_in(module):
        roots = [f for f in defined_functions(inner).values() if STAGES in f.attributes]
        names = symbol_names(inner)
        projections = [Projection(StageAssignment(root), names) for root in roots]
        callees = {callee for root in roots for callee in callees_first(root)} - set(roots)
        staged = [_StagedFunction(each, inner, options) for each in projections]
        # Until its stages are solved, a function is only a declaration.
        bodies = {root: root.body.detach_block(root.body.block) for root in roots}
        if roots:
            erase_unreached(inner, lambda op, gone=callees: op in gone and is_private(op))  # pyright: ignore[reportArgumentType]
        yield inner, options.solve(inner)
        for root, function in zip(roots, staged, strict=True):
            yield from function.solved_parts()
            root.body.add_block(bodies[root])
            function.finish(root)
