"""Running the solver on each function of a module, and on a staged one stage by stage."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    i1,
    i64,
)
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation

from mesh_dialect.analysis.calls import callee_of, callees_first, is_private, reachable_ops
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.shardings import ENTRY
from mesh_dialect.ir.symbols import modules_in, symbol_names, unused_name
from mesh_dialect.ir.types import shape_of, tensor_type
from mesh_dialect.passes.functions import erase_unreached
from mesh_dialect.passes.pipeline.anchors import mesh_named_by
from mesh_dialect.passes.pipeline.in_flight import InFlight
from mesh_dialect.passes.pipeline.loops import builder_at, end_of
from mesh_dialect.passes.pipeline.merging import merge_parts
from mesh_dialect.passes.pipeline.placement import place_ops
from mesh_dialect.passes.pipeline.projection import (
    Crossing,
    Part,
    Projection,
    annotated_like,
    private_function,
    step_of,
)
from mesh_dialect.passes.pipeline.stages import Stages
from mesh_dialect.passes.solver.annotations import check_placement, check_producer_claims, extends
from mesh_dialect.passes.solver.choices import Choice
from mesh_dialect.passes.solver.functions import CallGraph
from mesh_dialect.passes.solver.problem import Problem
from mesh_dialect.passes.solver.search import Solution, solve
from mesh_dialect.passes.stage import MEMORY_LIMIT, StagePass
from mesh_dialect.sharding.mesh import Axis, Mesh
from mesh_dialect.sharding.sharding import REPLICATED, Sharding

Solved = tuple[ModuleOp, list[Solution], StagePass]
"""The options are those that the solutions keep to."""
_FITTING_ROUNDS = 3


def _translated(sharding: Sharding, source: Mesh, target: Mesh) -> Sharding:
    """The split on another mesh, whose axes correspond by name, or else by number."""
    if source.shape == target.shape and source.axis_names == target.axis_names:
        return Sharding(sharding.split)
    names = source.axis_names, target.axis_names
    if names[0] and names[1] and set(names[0]) & set(names[1]):
        numbers = {i: names[1].index(name) for i, name in enumerate(names[0]) if name in names[1]}
    else:
        numbers = {i: i for i in range(target.rank)}

    def is_whole(axis: Axis) -> bool:
        return axis == Axis(axis.number) and axis.number in numbers

    return Sharding([numbers[a.number] for a in axes if is_whole(a)] for axes in sharding.split)


def _is_as_fine(least: Sharding, dimensions: range, choice: Choice) -> bool:
    return extends(choice.shardings[0], least, dimensions)


def _likeness(problem: Problem, options: StagePass) -> Hashable:
    """Equal for two stages that differ only in their devices."""
    mesh, graph, machine = problem.costs.mesh, problem.graph, options.target
    links = tuple(machine.link(mesh, [axis]) for axis in range(mesh.rank)) if machine else ()
    numbers = {value: number for number, value in enumerate(graph.values)}
    nodes = tuple(
        (
            node.role,
            node.op.name,
            node.trips,
            node.fixed is None,
            node.signature.factors,
            tuple(node.signature.dimensions),
            tuple((port.shape, port.element_bytes) for port in node.signature.ports),
            tuple((port, numbers[value]) for port, value in node.links),
            tuple(problem.propagated[node].shardings),
        )
        for node in graph.nodes
    )
    return mesh.shape, mesh.bandwidths, mesh.latencies, links, problem.memory_limit, nodes


def _carried_over(known: Solution, problem: Problem) -> Solution | None:
    assignment = {}
    for old, node in zip(known.problem.graph.nodes, problem.graph.nodes, strict=True):
        model = known.assignment[old]
        is_alike = len(model.shares) == len(problem.propagated[node].shares)
        choice = node.signature.choice(model.shares, model.kind) if is_alike else None
        if choice is None or not (choice is problem.propagated[node] or node.allows(choice)):
            return None
        assignment[node] = choice
    return replace(known, problem=problem, assignment=assignment)


class _StagedFunction:
    def __init__(self, projection: Projection, module: ModuleOp, options: StagePass) -> None:
        self.projection, self.module, self.options = projection, module, options
        self.stages = projection.layout.stages
        self.parts = projection.parts
        self.modules = {part: self._module_of(part) for part in self.parts}
        self._ends: dict[int, Placement] = {}
        """By step, how the stages that are solved already send and receive."""
        self._known: dict[Hashable, Solution] = {}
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

    def _hint(self, crossing: Crossing, is_sender: bool, body: Block) -> ShardOp:
        """How a value should leave or arrive, so that the two ends agree where they can."""
        reader, value = crossing.reader, body.args[0]
        wanted = reader if isinstance(reader, ShardOp) and reader.src is crossing.value else None
        if wanted and not is_sender:
            return annotated_like(wanted, value, False)
        name = self.stages.names[crossing.sender if is_sender else crossing.receiver]
        other = self._ends.get(crossing.step + is_sender, wanted.placement if wanted else None)
        mesh, sharding, is_closed = self.stages.meshes[name], REPLICATED, False
        if other is not None:
            sharding = _translated(other.sharding, self.stages.meshes[other.mesh], mesh)
            is_closed = is_sender and self.stages.meshes[other.mesh].shape == mesh.shape
        op = ShardOp(value, Placement(name, sharding))
        # A receiver can take any finer tiles at no cost.
        if not is_closed and (rank := len(shape_of(value))):
            op.attributes["open_dims"] = DenseArrayBase.from_list(i64, list(range(rank)))
        return op

    def _add_stubs(self, part: Part) -> None:
        block = self.modules[part].body.block
        for crossing in self.projection.crossings:
            if part.stage in (crossing.sender, crossing.receiver):
                is_sender = part.stage == crossing.sender
                body = Block(arg_types=[crossing.value.type])
                build = builder_at(crossing.reader.location, body)
                value = build.value(self._hint(crossing, is_sender, body))
                build.add(ReturnOp() if is_sender else ReturnOp(value))
                name = crossing.stubs[not is_sender]
                block.add_op(private_function(name, body, crossing.reader))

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

    def _keep_arrivals_split(self, problem: Problem) -> None:
        """To the solver a replica arrives for free, but its devices must relay it among themselves.

        So a value whose sender is not solved yet arrives as plain propagation splits it, or finer.
        """
        frame = problem.graph.root
        unknown = {c.step + 1 for c in self.projection.crossings if c.step not in self._ends}
        for call in (call for call in frame.callees if step_of(call) in unknown):
            (node,) = frame.callees[call].nodes.values()
            least, dimensions = (
                problem.propagated[node].shardings[0],
                range(len(shape_of(call.results[0]))),
            )
            node.constrain(partial(_is_as_fine, least, dimensions))

    def _solve(self, problem: Problem) -> Solution:
        known = self._known.get(key := _likeness(problem, self.options))
        solution = self._known[key] = (known and _carried_over(known, problem)) or solve(problem)
        return solution

    def _note_ends(self, part: Part, solution: Solution) -> None:
        sending = {crossing.step for crossing in self.projection.crossings}
        frame = solution.problem.graph.root
        for op in part.function.walk():
            step = step_of(op)
            if step is not None and not sending.isdisjoint((step, step - 1)):
                value = frame.values[op.operands[0] if step in sending else op.results[0]]
                assert value.producer is not None
                self._ends[step] = solution.placement(value.producer, value.port)

    def _first_step(self, part: Part) -> tuple[bool, int]:
        """Splits spread along the forward pass, so the stages are solved in its order."""
        calls = (op for op in part.function.walk() if isinstance(op, CallOp))
        steps = ((op.parent_op() is part.function, step_of(op) or 0) for op in calls)
        return min(steps, default=(True, 0))

    def solved_parts(self) -> Iterator[Solved]:
        highest = 0
        for part in sorted(self.parts, key=self._first_step):
            self._add_stubs(part)
            self._name_mesh(part)
            solution, options, peak = self._fitted(self.modules[part])
            self._note_ends(part, solution)
            highest = max(highest, peak)  # The last part speaks for the function.
            yield self.modules[part], [replace(solution, peak_bytes=highest)], options

    def _fitted(self, module: ModuleOp) -> tuple[Solution, StagePass, int]:
        """The solver gets a lower limit where the other microbatches in flight do not fit."""
        asked = limit = self.options.limit_for(self.projection.layout.function)
        tried = []
        for _ in range(_FITTING_ROUNDS):
            options = replace(self.options, memory_limit=asked, machine=self.options.target)
            (problem,) = options.problems(module)
            self._keep_arrivals_split(problem)
            solution = self._solve(problem)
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
