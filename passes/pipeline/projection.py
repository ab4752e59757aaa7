"""Each stage's part of a function, as an annotated function on one mesh that the solver can take.

It calls the stage's tasks inside the original loops, so that the solver knows what is repeated. A
value leaves or arrives through a call of a stub. Calls and loops are numbered across all stages.
"""

from dataclasses import dataclass, field
from itertools import count

from xdsl.dialects import scf
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, UnitAttr, i64
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.donation import ALIASED, donated
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.spec_limits import read_spec_limits, write_spec_limits
from mesh_dialect.ir.symbols import unused_name
from mesh_dialect.passes.pipeline.anchors import inputs_of
from mesh_dialect.passes.pipeline.grouping import Grouping, Task
from mesh_dialect.passes.pipeline.layout import Layout, block_of, is_manual
from mesh_dialect.passes.pipeline.loops import append_loop, builder_at, end_of
from mesh_dialect.rules.local.scalars import INDEX

STEP = "mesh.step"
NO_INLINE = "no_inline"


def step_of(op: Operation) -> int | None:
    number = op.attributes.get(STEP)
    return number.value.data if isinstance(number, IntegerAttr) else None


@dataclass(eq=False)
class Crossing:
    """The call numbered `step` sends a value, and the next one receives it."""

    step: int
    value: SSAValue
    sender: int
    receiver: int
    reader: Operation
    """The first that needs it. If that is an annotation, it says how the value is to arrive."""
    stubs: tuple[str, str]


@dataclass(eq=False)
class Part:
    stage: int
    function: FuncOp
    tasks: list[FuncOp] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    """The positions of its first arguments among the original's. The others feed stubs."""
    results: list[int] = field(default_factory=list)


def private_function(name: str, body: Block, like: Operation) -> FuncOp:
    types = body.arg_types, end_of(body).operand_types
    function = FuncOp(name, types, Region(body), "private")
    function.location = like.location
    return function


def annotated_like(model: ShardOp, value: SSAValue, for_users: bool) -> ShardOp:
    op = ShardOp(value, model.placement, for_users)
    op.shard, op.location = model.shard, model.location
    op.attributes.update(model.attributes)
    op.result.name_hint = model.result.name_hint
    return op


class _TaskBody:
    def __init__(self, task: Task, grouping: Grouping) -> None:
        self.task, self.grouping, self.layout = task, grouping, grouping.layout
        self.block = Block()
        self.inputs: dict[SSAValue, Operation] = {}
        """What the arguments stand for, each with its first reader."""
        self.values: dict[SSAValue, SSAValue] = {}
        for op in task.ops:
            self._fetch(op)
            self._copy(op)

    def _copy(self, op: Operation) -> None:
        self.block.add_op(copy := op.clone(self.values))
        # A constant is computed on whichever stage needs it.
        for inner in list(copy.walk()):
            if isinstance(inner, ShardOp) and not self._is_here(inner):
                self.values.update(dict.fromkeys(op.results if inner is copy else (), inner.src))
                Rewriter.replace_op(inner, [], [inner.src])

    def _is_here(self, annotation: ShardOp) -> bool:
        return self.layout.stages[annotation.placement.mesh] == self.task.stage

    def _is_made_here(self, value: SSAValue) -> bool:
        while isinstance(op := value.owner, ShardOp) and self.grouping.is_loose(op):
            if not self._is_here(op):
                return False
            value = op.src
        if not isinstance(op := value.owner, Operation):
            return False
        return op in self.layout.cheap or self.grouping.task_of.get(op) is self.task

    def _fetch(self, reader: Operation) -> None:
        pending = list(inputs_of(reader))[::-1]
        while pending:
            if (value := pending[-1]) in self.values:
                pending.pop()
            elif not self._is_made_here(value):
                self._take(value, reader)
            elif isinstance(op := value.owner, Operation):
                missing = [each for each in inputs_of(op) if each not in self.values]
                pending += reversed(missing)
                if not missing:
                    self._copy(op)

    def _take(self, value: SSAValue, reader: Operation) -> None:
        if is_manual(value):
            raise MeshError("a manual region must lie within one task of its stage", reader)
        self.inputs[value] = reader
        own = self.values[value] = self.block.insert_arg(value.type, len(self.block.args))
        own.name_hint = value.name_hint
        # An annotation binds only the ops right beside it.
        if isinstance(op := value.owner, ShardOp) and op.for_users and self._is_here(op):
            self.block.add_op(annotation := annotated_like(op, own, True))
            self.values[value] = annotation.result


class Projection:
    def __init__(self, layout: Layout, taken_names: set[str]) -> None:
        self.layout, self.grouping, self._taken = layout, Grouping(layout), taken_names
        self.crossings: list[Crossing] = []
        self._numbers = count()
        self._values: dict[tuple[SSAValue, int], SSAValue] = {}
        function = layout.function
        name = function.sym_name.data
        self.parts = [Part(stage, FuncOp(name, ((), ()))) for stage in range(len(layout.stages))]
        top = function.body.block
        self._blocks = {top: [part.function.body.block for part in self.parts]}
        steps = (step for own in self.grouping.steps.values() for step in own)
        self._bodies = {t: _TaskBody(t, self.grouping) for t in steps if isinstance(t, Task)}
        self._exported = self._find_exported()
        self._add_arguments()
        self._add_steps(top)
        self._add_results()

    def _name(self, suffix: str) -> str:
        name = unused_name(f"{self.layout.function.sym_name.data}_{suffix}", self._taken)
        self._taken.add(name)
        return name

    def _find_exported(self) -> set[SSAValue]:
        values = [value for body in self._bodies.values() for value in body.inputs]
        values += (v for node, v in self.layout.reads() if not isinstance(node, Operation))
        for value in values:
            if isinstance(value.owner, ShardOp) and self.grouping.is_loose(value.owner):
                values.append(value.owner.src)
        return set(values)

    def _add_arguments(self) -> None:
        layout = self.layout
        for argument in layout.function.args:
            is_everywhere = layout.is_everywhere(argument)
            for part in self.parts if is_everywhere else [self.parts[layout.stage[argument]]]:
                block = part.function.body.block
                own = block.insert_arg(argument.type, len(block.args))
                own.name_hint = argument.name_hint
                part.arguments.append(argument.index)
                if claim := layout.claims.get(argument):
                    block.add_op(annotation := annotated_like(claim, own, False))
                    own = annotation.result
                    if not claim.for_users:
                        self._values[claim.result, part.stage] = own
                self._values[argument, part.stage] = own

    def _add_results(self) -> None:
        layout, function = self.layout, self.layout.function
        end = end_of(function.body.block)
        returned: list[list[SSAValue]] = [[] for _ in self.parts]
        for position, value in enumerate(end.operands):
            part = self.parts[0 if layout.is_everywhere(value) else layout.stage_of(value)]
            own = self._on(part.stage, value, end)
            if isinstance(value.owner, ShardOp) and not isinstance(own.owner, ShardOp):
                part.function.body.block.add_op(claim := annotated_like(value.owner, own, True))
                own = claim.result
            part.results.append(position)
            returned[part.stage].append(own)
        pairs = donated(function)
        for part, values in zip(self.parts, returned, strict=True):
            builder_at(end.location, part.function.body.block).add(ReturnOp(*values))
            part.function.location = function.location
            part.function.update_function_type()
            numbers = {position: n for n, position in enumerate(part.results)}
            attributes = [DictionaryAttr({})] * len(part.function.args)
            for i, position in enumerate(part.arguments):
                if (number := numbers.get(pairs.get(position, -1))) is not None:
                    attributes[i] = DictionaryAttr({ALIASED: IntegerAttr(number, i64)})
            part.function.arg_attrs = ArrayAttr(attributes)
            self._hand_on_spec_limits(part)

    def _hand_on_spec_limits(self, part: Part) -> None:
        function = self.layout.function
        limits = read_spec_limits(function)
        originals = dict(enumerate(part.arguments))
        for number, position in enumerate(part.results, len(part.function.args)):
            originals[number] = len(function.args) + position
        own = {number: limits[old] for number, old in originals.items() if old in limits}
        if own:
            write_spec_limits(part.function, own)

    def _call(self, block: Block, call: CallOp, like: Operation) -> int:
        number = next(self._numbers)
        call.attributes.update({STEP: IntegerAttr(number, i64), NO_INLINE: UnitAttr()})
        builder_at(like.location, block).add(call)
        return number

    def _on(self, stage: int, value: SSAValue, reader: Operation) -> SSAValue:
        """It crosses in the block that defines it, so once for all trips of an inner loop."""
        if (value, stage) not in self._values:
            blocks, op = self._blocks[block_of(value)], value.owner
            if (home := self.layout.stage_of(value)) != stage:
                own = self._cross(value, home, stage, reader)
            else:
                assert isinstance(op, ShardOp)
                source = self._on(stage, op.src, op)
                blocks[stage].add_op(annotation := annotated_like(op, source, op.for_users))
                own = annotation.result
            self._values[value, stage] = own
        return self._values[value, stage]

    def _cross(self, value: SSAValue, sender: int, receiver: int, reader: Operation) -> SSAValue:
        blocks, sent = self._blocks[block_of(value)], self._on(sender, value, reader)
        stubs = tuple(self._name(f"{end}_{len(self.crossings)}") for end in ("send", "receive"))
        step = self._call(blocks[sender], CallOp(stubs[0], [sent], []), reader)
        entry = self.parts[receiver].function.body.block
        source = entry.insert_arg(value.type, len(entry.args))
        self._call(blocks[receiver], call := CallOp(stubs[1], [source], [value.type]), reader)
        self.crossings.append(Crossing(step, value, sender, receiver, reader, (stubs[0], stubs[1])))
        call.results[0].name_hint = value.name_hint
        return call.results[0]

    def _add_steps(self, block: Block) -> None:
        for step in self.grouping.steps[block]:
            if isinstance(step, Task):
                self._add_task(step, block)
            else:
                self._add_loop(step, block)

    def _add_task(self, task: Task, block: Block) -> None:
        body, first = self._bodies[task], task.ops[0]
        operands = [self._on(task.stage, *each) for each in body.inputs.items()]
        results = [value for op in task.ops for value in op.results if value in self._exported]
        builder_at(first.location, body.block).add(ReturnOp(*map(body.values.__getitem__, results)))
        name = self._name("_".join(filter(None, (self.layout.stages.names[task.stage], task.role))))
        self.parts[task.stage].tasks.append(private_function(name, body.block, first))
        call = CallOp(name, operands, [value.type for value in results])
        task.step = self._call(self._blocks[block][task.stage], call, first)
        for value, own in zip(results, call.results, strict=True):
            own.name_hint, self._values[value, task.stage] = value.name_hint, own

    def _add_loop(self, loop: scf.ForOp, block: Block) -> None:
        layout, old = self.layout, loop.body.block
        bodies = self._blocks[old] = [Block(arg_types=[INDEX]) for _ in self.parts]
        carries = [
            [carry for carry in layout.carries(loop) if layout.stage[carry.argument] == stage]
            for stage in range(len(bodies))
        ]
        initial = [[self._on(s, c.initial, loop) for c in own] for s, own in enumerate(carries)]
        for stage, body in enumerate(bodies):
            self._values[old.args[0], stage] = body.args[0]
            for carry in carries[stage]:
                own = body.insert_arg(carry.argument.type, len(body.args))
                own.name_hint, self._values[carry.argument, stage] = carry.argument.name_hint, own
        self._add_steps(old)
        yielded = [[self._on(s, c.yielded, loop) for c in own] for s, own in enumerate(carries)]
        number = IntegerAttr(next(self._numbers), i64)
        for stage, body in enumerate(bodies):
            builder_at(loop.location, body).add(scf.YieldOp(*yielded[stage]))
            build = builder_at(loop.location, self._blocks[block][stage])
            new = append_loop(build, range(layout.trips[old]), initial[stage], body)
            new.attributes[STEP] = number
            for carry, own in zip(carries[stage], new.results, strict=True):
                self._values[carry.result, stage] = own
